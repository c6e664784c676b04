"""The five sites with fights, and the non-violent footage, as laid out in the data directory."""

import random
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ctxviolence import Model, scan
from ctxviolence.cameras.incidents import NO_ALARM_SCORE, Scored
from ctxviolence.cameras.training.dataset_examples import read_window_embeddings
from ctxviolence.datasets.dataset import LabelledClip
from ctxviolence.datasets.loading import load_datasets
from ctxviolence.store.database import open_store
from ctxviolence.store.recordings import StoredWindows
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.choices import DEFAULT_STORE
from ctxviolence.support.tables import write_table

STARTER_SITE = "surveillance-fight"
SITES = (STARTER_SITE, "vioperu", "ut-interaction", "bus-violence", "hockey")
NEGATIVE_SOURCES = ("home", "movies", "room", "aboda", "campus", "office")
_DEVELOPMENT_CLIPS_PER_CLASS = {"bus-violence": 200, "hockey": 70}
_UT_VIOLENT_CLASSES = ("kick", "punch", "push")


@cache
def list_clips(data_directory: Path, site: str) -> list[LabelledClip]:
    if site in NEGATIVE_SOURCES:
        paths = sorted((data_directory / "calm" / site).iterdir())
        return [LabelledClip(path, False) for path in paths]
    if site == "ut-interaction":  # the second number in a file name identifies the sequence
        return [
            LabelledClip(
                path, path.parent.name in _UT_VIOLENT_CLASSES, group=path.stem.split("_")[1]
            )
            for path in sorted((data_directory / site).glob("*/*.mp4"))
        ]
    return list(load_datasets([data_directory / site])[0].clips)


def list_development_clips(data_directory: Path, site: str) -> list[LabelledClip]:
    """Return the clips that hyperparameters are selected on: a sample at the two large sites."""
    development_clips = []
    for is_violent in (True, False):
        clips = [clip for clip in list_clips(data_directory, site) if clip.violent == is_violent]
        clips.sort(key=lambda clip: str(clip.path))
        random.Random(0).shuffle(clips)
        development_clips += clips[: _DEVELOPMENT_CLIPS_PER_CLASS.get(site)]
    return development_clips


def write_manifest(name: str, clips: list[LabelledClip]) -> Path:
    rows = [(str(clip.path), int(clip.violent), clip.group or "") for clip in clips]
    path = Path(f"{name}.csv")
    write_table(path, ("path", "label", "group"), rows)
    return path


def assign_cameras(paths: Iterable[Path]) -> list[str]:
    """Give each video a separate camera, so that none is treated as continuing another."""
    return [f"{index}={path}" for index, path in enumerate(paths)]


def embed_windows(
    model: Model, clips: list[LabelledClip]
) -> list[tuple[list[FloatArray], list[float]]]:
    """Return each clip's window embeddings and their start times, from full inference."""
    result = scan(model, assign_cameras(clip.path for clip in clips), thorough=True)
    content_hashes = {recording.path: recording.content for recording in result.recordings}
    with open_store(DEFAULT_STORE) as store:
        return [
            read_window_embeddings(StoredWindows(store, content_hashes[clip.path], model.recipe))
            for clip in clips
        ]


def compute_peak_score(windows: Iterable[Scored]) -> float:
    """Return the highest score, with a finite lower bound so that the AUC can be computed."""
    return max(max((window.score for window in windows), default=NO_ALARM_SCORE), -50)
