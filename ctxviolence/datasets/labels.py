"""Parses class labels and split names, including custom class names such as kick and hug."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from ctxviolence.datasets.dataset import Dataset
from ctxviolence.support.errors import OptionError

CLASS_COLUMN = "class"  # stores a clip's original class name
LABEL_HELP = "violent or non-violent (also fight, no fight, violence, normal and the like)"
_VIOLENT_WORDS = {"violence", "violent", "fight", "fights", "fighting"}
_NON_VIOLENT_WORDS = {"normal", "calm", "peaceful"} | {
    negation + word for negation in ("no", "non", "not") for word in _VIOLENT_WORDS
}
_CLASS_WORDS = dict.fromkeys(_VIOLENT_WORDS, True) | dict.fromkeys(_NON_VIOLENT_WORDS, False)
# The file name prefixes of Hockey Fight, Surveillance Camera Fight, Movies and RLVS.
_FILE_PREFIXES = {"fi": True, "newfi": True, "v": True, "no": False, "nofi": False, "nv": False}
_BOOLEAN_WORDS = dict.fromkeys(("1", "true", "yes", "y", "positive"), True) | dict.fromkeys(
    ("0", "false", "no", "n", "negative"), False
)
_SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def normalize_word(text: str) -> str:
    """Return the text in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", text.casefold())


def normalize_cell(text: str) -> str:
    """Return the canonical form of a name or an integer, however it was typed or formatted."""
    normalized = unicodedata.normalize("NFKC", text).strip().casefold()
    return re.sub(r"^([0-9]+)(?:[.,]0+)?(?:e\+00)?$", r"\1", normalized)


def parse_directory_label(name: str) -> bool | None:
    return _CLASS_WORDS.get(_normalize_class_word(name))


def parse_file_label(name: str) -> bool | None:
    prefix = re.match(r"(\D+)\d", name)
    return (_CLASS_WORDS | _FILE_PREFIXES).get(_normalize_class_word(prefix[1])) if prefix else None


def parse_cell_label(text: str) -> bool | None:
    return _BOOLEAN_WORDS.get(normalize_cell(text), _CLASS_WORDS.get(_normalize_class_word(text)))


def parse_split(text: str) -> str | None:
    return _SPLIT_ALIASES.get(normalize_word(text))


class CustomClasses:
    """The class names given as violent. In a dataset that has any, all others are non-violent.

    A dataset that has none keeps its standard labels, so that both kinds can be loaded together.
    """

    def __init__(self, violent: str | Iterable[str]) -> None:
        names = violent.split(",") if isinstance(violent, str) else map(str, violent)
        self._names = {_normalize_class_name(name): name.strip() for name in names if name.strip()}
        if not self._names:
            raise OptionError("--violent needs at least one name, such as kick,punch")

    def get_label(self, name: str | None) -> bool | None:
        return _normalize_class_name(name) in self._names if name else None

    def matches_any(self, names: Iterable[str]) -> bool:
        return any(map(self.get_label, names))

    def infer_class_names(
        self, directories_by_clip: Sequence[tuple[str, ...]]
    ) -> list[str | None] | None:
        """Return each clip's class name, or None if no directory has a violent name.

        A non-violent clip's class is its directory at the most common depth of the violent ones.
        """
        violent_depths = [
            next((depth for depth, name in enumerate(directories) if self.get_label(name)), None)
            for directories in directories_by_clip
        ]
        depth_counts = Counter(depth for depth in violent_depths if depth is not None)
        if not depth_counts:
            return None
        default_depth = max(sorted(depth_counts), key=depth_counts.__getitem__)
        class_names = []
        for directories, depth in zip(directories_by_clip, violent_depths, strict=True):
            if depth is None:
                depth = min(default_depth, len(directories) - 1)
            class_names.append(normalize_cell(directories[depth]) if directories else None)
        return class_names

    def check_all_matched(self, datasets: Sequence[Dataset]) -> None:
        """Raise if a name matches no class, since a typo would make a violent class non-violent."""
        classes = {name for dataset in datasets for name in get_class_labels(dataset)}
        class_keys = set(map(_normalize_class_name, classes))
        if unmatched := [name for key, name in self._names.items() if key not in class_keys]:
            hint = f"; the classes are {', '.join(sorted(classes))}" if classes else ""
            raise OptionError(f"--violent {unmatched[0]} matches no directory or label{hint}")


def get_class_labels(dataset: Dataset) -> dict[str, bool]:
    """Return the dataset's custom classes, if it has any, and whether each is violent."""
    pairs = ((dict(clip.columns).get(CLASS_COLUMN), clip.violent) for clip in dataset.clips)
    return dict(sorted((name, violent) for name, violent in pairs if name))


def is_class_directory(name: str, custom_classes: CustomClasses | None) -> bool:
    """Return True if `name` is a standard class name, or a violent one of `custom_classes`."""
    if parse_directory_label(name) is not None:
        return True
    return bool(custom_classes and custom_classes.get_label(name))


def _normalize_class_word(text: str) -> str:
    return normalize_word(text).removesuffix("videos")  # as in UCF-Crime's NormalVideos


def _normalize_class_name(name: str) -> str:
    normalized = normalize_cell(name)
    return (
        normalized
        if normalized.lstrip("-").isdecimal()
        else normalize_word(normalized) or normalized
    )
