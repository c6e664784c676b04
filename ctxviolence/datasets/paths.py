"""Resolves the paths in table cells, and mirrors a dataset's paths in an output directory."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from ctxviolence.datasets.dataset import Dataset
from ctxviolence.support.errors import DatasetError
from ctxviolence.support.tables import TextFile, to_utf8_path
from ctxviolence.video.formats import MediaFragment

# The output of `escape_unprintable` for a non-UTF-8 byte, and for that or a control character.
_ESCAPED_BYTE_PATTERN = re.compile(r"\\udc[89a-f][0-9a-f]")
_ESCAPE_PATTERN = re.compile(
    rf"{_ESCAPED_BYTE_PATTERN.pattern}|\\[tnr]|\\x(?!00)([0189][0-9a-f]|7f)"
)


def resolve_cell_path(text: str, file: TextFile) -> Path:
    """Like `resolve_path`, but raise if the file is missing and the encoding is ambiguous."""
    if not text or "\0" in text:
        raise DatasetError("there is no path")
    directory = file.path.parent
    if not file.is_encoding_ambiguous(text):
        return resolve_path(text, directory)
    for candidate in (text, file.restore_raw_name(text)):
        if path := _find_existing_path(candidate, directory):
            return path
    raise DatasetError(f"there is no file {text}")


def resolve_path(text: str, directory: Path) -> Path:
    """Return the path in a cell that was typed, perhaps on Windows, or written by `escape_cell`.

    The file may be missing.
    """
    if path := _find_existing_path(text, directory):
        return path
    return _join_path(_unescape_text(text, _ESCAPED_BYTE_PATTERN).replace("\\", "/"), directory)


def casefold_name(name: str | Path) -> str:
    """Return a form of `name` that ignores letter case and Unicode normalization."""
    return _compose_name(name).casefold()


def make_mirrored_paths(dataset: Dataset, suffix: str) -> list[Path]:
    """Return each clip's path within the dataset, with `suffix` as its extension.

    A manifest's paths are relative to its directory or, if any is outside, to their common parent.
    """
    root = dataset.source if dataset.source.is_dir() else dataset.source.parent
    paths = [clip.path for clip in dataset.clips]
    if not all(path.is_relative_to(root) for path in paths):
        root = Path(os.path.commonpath([path.parent for path in paths]))
    mirrored = [_mirror_path(path, root, suffix) for path in paths]
    sources_by_name: dict[str, Path] = {}
    for path, output in zip(paths, mirrored, strict=True):
        if (first_path := sources_by_name.setdefault(casefold_name(output), path)) != path:
            raise DatasetError(f"{first_path} and {path} would both be named {output}; rename one")
    return mirrored


def get_dataset_directories(datasets: Sequence[Dataset], root: Path) -> list[Path]:
    """Return each dataset's output directory: `root`, or with several datasets, a subdirectory."""
    if len(datasets) == 1:
        return [root]
    names = [casefold_name(dataset.name) for dataset in datasets]
    for dataset in datasets:
        if names.count(casefold_name(dataset.name)) > 1:
            raise DatasetError(f"two datasets are named {dataset.name}; pass them one at a time")
    return [root / dataset.name for dataset in datasets]


def _compose_name(name: str | Path) -> str:
    """Return `name` in Unicode NFC. macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="surrogateescape"))


def _find_existing_path(text: str, directory: Path) -> Path | None:
    for spelling in _generate_spellings(text):
        fragment = MediaFragment.from_path(_join_path(spelling, directory))
        if path := _match_stored_path(fragment.source_path):
            return path.with_name(path.name + fragment.suffix) if fragment.suffix else path
    return None


def _generate_spellings(text: str) -> Iterator[str]:
    r"""Yield the paths that a cell may mean. Only the file system can disambiguate `a\new.mp4`."""
    patterns = (_ESCAPED_BYTE_PATTERN, _ESCAPE_PATTERN)
    for raw in dict.fromkeys([text, text.removeprefix("'")]):
        for name in dict.fromkeys([raw, *(_unescape_text(raw, pattern) for pattern in patterns)]):
            yield from dict.fromkeys([name, name.replace("\\", "/")])


def _unescape_text(text: str, pattern: re.Pattern[str]) -> str:
    return pattern.sub(lambda match: match[0].encode().decode("unicode_escape"), text)


def _join_path(text: str, directory: Path) -> Path:
    return Path(os.path.normpath(directory / to_utf8_path(text)))


def _match_stored_path(path: Path) -> Path | None:
    """Return `path` in the Unicode normalization that it has on disk, or None if it is missing."""
    if os.path.lexists(path):
        return path
    if str(path).isascii() or path == path.parent:
        return None
    if not (directory := _match_stored_path(path.parent)):
        return None
    try:
        names = _list_names(directory.absolute(), directory.stat().st_mtime_ns)
    except OSError:
        return None
    name = names.get(_compose_name(path.name))
    return directory / name if name else None


@lru_cache(maxsize=64)
def _list_names(directory: Path, mtime_ns: int) -> dict[str, str]:
    """Map NFC names to names on disk. `mtime_ns` only invalidates the cache entry on a change."""
    return {_compose_name(path.name): path.name for path in directory.iterdir()}


def _mirror_path(path: Path, root: Path, suffix: str) -> Path:
    """A segment keeps its times in its name: `a.avi#t=1,2` gives `a_t=1-2.mp4`."""
    fragment = MediaFragment.from_path(path)
    stem = fragment.source_path.name if fragment.source_path.is_dir() else fragment.source_path.stem
    name = stem + re.sub("[#,]", lambda match: "_" if match[0] == "#" else "-", fragment.suffix)
    return path.parent.relative_to(root) / (name.replace("*", "") + suffix)
