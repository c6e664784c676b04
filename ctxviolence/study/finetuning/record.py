"""The record of a completed fine-tuning, saved in the results directory for later reports."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

import numpy as np

from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.finetuning.settings import FinetuneSettings
from ctxviolence.study.results import Result
from ctxviolence.support.choices import Sigma, format_sigma
from ctxviolence.support.errors import StoreError
from ctxviolence.support.files import atomic_write, hash_value
from ctxviolence.support.serialization import Key, from_dict, to_dict

FORMAT = 1
_RECORDS_DIRECTORY = "finetuned"


@dataclass(frozen=True)
class RunRecord:
    """One run of a fine-tuning.

    Attributes
    ----------
    scores : list of float or None
        The log-odds of violence for each test clip, or None for an empty clip.
    best_epoch : int
        The epoch whose weights were tested, counted from 1.
    validation_accuracies : list of float
        The accuracy on the validation clips after each epoch.
    """

    scores: Annotated[list[float | None], Key("scores")]
    best_epoch: Annotated[int, Key("best_epoch")]
    validation_accuracies: Annotated[list[float], Key("validation_accuracies")]


@dataclass(frozen=True)
class Record:
    """A completed fine-tuning.

    Attributes
    ----------
    key : str
        A hash of the settings, the weights and the clips.
    recipe : str
        A short name for the settings, the weights and the tracker.
    settings : FinetuneSettings
        The training settings.
    sigma : float or None
        The overlap threshold of the masks, or None if nothing was masked.
    weights : list of dict
        The `name`, `sha256` and `published` of every weight file that was used.
    versions : dict of str to str
        The versions of ctxviolence, torch and torchvision.
    train, test : str
        The datasets' names.
    published_names : pair of str or None
        The public datasets that those two were identified as, if any.
    clips : list of (str, bool, str)
        Each test clip's name, whether it is violent, and its content hash.
    unread : int
        The number of unreadable clips, which are excluded from the results.
    runs : list of RunRecord
        One for each run.
    result : Result
        The test scores, with their metrics.
    """

    key: Annotated[str, Key("key")]
    recipe: Annotated[str, Key("recipe")]
    settings: Annotated[FinetuneSettings, Key("settings")]
    sigma: Annotated[Sigma, Key("sigma")]
    weights: Annotated[list[dict[str, str | bool | None]], Key("weights")]
    versions: Annotated[dict[str, str], Key("versions")]
    train: Annotated[str, Key("train")]
    test: Annotated[str, Key("test")]
    published_names: Annotated[tuple[str | None, str | None], Key("published_names")]
    clips: Annotated[list[tuple[str, bool, str]], Key("clips")]
    unread: Annotated[int, Key("unread")]
    runs: Annotated[list[RunRecord], Key("runs")]

    @cached_property
    def result(self) -> Result:
        clips = tuple(
            LabelledClip(Path(name), violent, content=content_hash)
            for name, violent, content_hash in self.clips
        )
        scores = np.array([run.scores for run in self.runs], np.float32)  # None becomes NaN
        has_frames = np.isfinite(scores[0])
        scores[:, ~has_frames] = -np.inf
        rows = np.arange(len(clips))
        dataset = Dataset(self.test, Path(), clips)
        vectors = np.zeros((len(clips), 0))
        test = Embeddings(dataset, self.recipe, self.sigma, rows, vectors, has_frames.astype(int))
        units = np.array([clip.content for clip in clips])
        return Result("finetune", self.settings.model, self.train, test, rows, scores, units)

    def save(self, folder: Path) -> None:
        path = _get_record_file(self, folder, [self.train, self.test], ".json")
        text = json.dumps({"format": FORMAT} | to_dict(self))
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")


def get_weights_path(record: Record, directory: Path) -> Path:
    """Return the path of the saved weights, which depends on the clips and the number of runs."""
    return _get_record_file(record, directory, [record.key, len(record.runs), record.unread], ".pt")


def _get_record_file(record: Record, directory: Path, key: list[object], suffix: str) -> Path:
    name = f"{record.recipe}_sigma_{format_sigma(record.sigma)}_{hash_value(key)[:8]}{suffix}"
    return directory / _RECORDS_DIRECTORY / name


def read_records(directory: Path) -> list[Record]:
    return list(map(_read_record, sorted(directory.glob(f"{_RECORDS_DIRECTORY}/[!.]*.json"))))


def _read_record(path: Path) -> Record:
    try:
        fields = json.loads(path.read_bytes())
        if (file_format := fields.pop("format")) > FORMAT:
            raise StoreError(
                f"{path} has format {file_format}, but this release reads up to {FORMAT}; "
                "upgrade ctxviolence"
            )
        record = from_dict(Record, fields)
        record.result.mean()  # raises unless the shape of the scores matches the clips
    except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        raise StoreError(f"{path} is corrupt; remove it, and run its finetune again") from error
    return record
