"""The `audit` operation: detection of duplicate clips and of label leakage in a dataset.

A *probe* is a classifier on an input that should not predict violence, such as the frame rate.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from typing import get_args

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.datasets.loading import load_datasets
from ctxviolence.learning.classifiers import Estimator, make_logistic_regression
from ctxviolence.learning.fitting import FitJob, run_fit_jobs
from ctxviolence.learning.folds import (
    folds_to_splits,
    make_stratified_folds,
    require_both_classes,
    restore_clip_order,
)
from ctxviolence.learning.groups import find_near_duplicates, get_content_keys, label_components
from ctxviolence.learning.metrics import compute_balanced_accuracy, compute_clip_accuracy
from ctxviolence.pipeline.extract import Extraction, embed_datasets
from ctxviolence.pipeline.options import Options
from ctxviolence.pipeline.recipes import make_recipes
from ctxviolence.pipeline.registration import register_datasets
from ctxviolence.pipeline.workers import ProgressCallback
from ctxviolence.store.database import Store, open_store
from ctxviolence.store.embeddings import read_dataset_embeddings
from ctxviolence.store.recipe import LegacyTracking, Recipe
from ctxviolence.study.audit_results import Audit, Duplicate, Probe, ProbeInput
from ctxviolence.study.box_statistics import compute_box_statistics, compute_mean_box_height
from ctxviolence.study.report.findings import write_audit_report
from ctxviolence.support.arrays import BoolArray, FloatArray, IntArray
from ctxviolence.support.choices import DEFAULT_STORE
from ctxviolence.support.errors import DatasetError
from ctxviolence.support.files import PathLike

_FOLD_COUNT = 4
_REPEAT_COUNT = 3
_CONFIDENCE_LEVEL = 0.99
_MAX_PAIRED_COPIES = 20  # with more copies of a file, each is paired with the first only

_DatasetClip = tuple[Dataset, LabelledClip]


@dataclass(frozen=True)
class AuditReport:
    """The result of `audit`.

    Attributes
    ----------
    audits : list of Audit
        One for each dataset.
    extraction : Extraction
        The outcome of reading the clips. Its ``failures`` are the clips that were not checked.
    """

    audits: list[Audit]
    extraction: Extraction


def audit(
    datasets: PathLike | Iterable[PathLike] = (),
    *,
    options: Options | None = None,
    store: PathLike = DEFAULT_STORE,
    out: PathLike | None = "results",
    context: bool = True,
    violent: str | Iterable[str] | None = None,
    progress: ProgressCallback | None = None,
) -> AuditReport:
    """Check datasets for duplicate clips and for label leakage.

    Leakage is measured by training classifiers (probes) on inputs that should not predict violence:
    a clip's length, frame rate and size; a thumbnail of its first frame; the mean height of its
    people's boxes; and its context, which is the video with the people masked out. The findings are
    saved in the store, and the next report from `classify` includes them.

    Parameters
    ----------
    datasets : path or iterable of paths, optional
        Directories of labelled clips, or CSV manifests. Default: each directory under ``./data``.
    options : Options, optional
        The networks and the device for the context probe. Its preset is ignored.
        Default: ``Options(backbone="i3d-rgb")``.
    store : path, default="ctxviolence.db"
        The feature store, which is created if it does not exist.
    out : path or None, default="results"
        The directory for ``audit.html`` and ``duplicates.csv``. With None, they are not written.
    context : bool, default=True
        Run the context probe. This is the only check that runs networks and needs their weights.
        Without it, the boxes are tested only if the store has tracks of all the clips.
    violent : str or iterable of str, optional
        The names of the violent classes, as in `extract`.
    progress : callable, optional
        Called as ``progress(done, total)`` while the clips are read.

    Returns
    -------
    AuditReport
        The findings for each dataset. An unreadable clip is listed there; it raises no error.

    Raises
    ------
    DatasetError
        If a dataset does not exist, or its labels cannot be found.
    StoreError
        If the store cannot be opened or written.
    WeightsError, DownloadError
        If `context` is true and a network's weights cannot be loaded or downloaded.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> report = cv.audit("data/toy", context=False, out=None)
    >>> [probe.clue for probe in report.audits[0].probes]
    ['metadata', 'still']
    """
    options = options or Options(backbone="i3d-rgb")
    loaded_datasets = load_datasets(datasets, violent)
    recipes = _make_context_recipes(options) if context else {}
    with open_store(store, create=True) as database:
        registered = register_datasets(database, loaded_datasets, ())
        extraction = embed_datasets(database, registered, list(recipes.values()), options, progress)
        entries = [
            (dataset, clip)
            for dataset in registered
            for clip in dataset.clips
            if clip.path not in extraction.failures
        ]
        pairs = _find_duplicate_pairs(entries, database)
        audits = []
        for dataset in registered:
            audits.append(_audit_dataset(dataset, entries, pairs, recipes, database))
            database.write_audit(dataset, audits[-1].to_json())
    if out is not None:
        write_audit_report(Path(out), audits)
    return AuditReport(audits, extraction)


def _make_context_recipes(options: Options) -> dict[ProbeInput, Recipe]:
    """Return the recipes for the video with its people masked out, and for the unmasked video."""
    unmasked, masked = make_recipes(replace(options, preset="paper"), [None, 0.0])
    streams = tuple(replace(stream, view="context") for stream in masked.streams)
    return {"context": replace(masked, streams=streams), "whole": unmasked}


def _find_duplicate_pairs(entries: Sequence[_DatasetClip], store: Store) -> list[tuple[int, int]]:
    """Return the index pairs of the `entries` that are byte-identical or near-duplicates."""
    rows_by_key: dict[str, list[int]] = {}
    for row, key in enumerate(get_content_keys(clip for _, clip in entries)):
        rows_by_key.setdefault(key, []).append(row)
    pairs: list[tuple[int, int]] = []
    for rows in rows_by_key.values():
        is_small = len(rows) <= _MAX_PAIRED_COPIES
        pairs += combinations(rows, 2) if is_small else product(rows[:1], rows[1:])
    fingerprints = [
        info.temporal_fingerprint if (info := store.read_video_info(key)) else b""
        for key in rows_by_key
    ]
    copy_rows = [rows[:_MAX_PAIRED_COPIES] for rows in rows_by_key.values()]
    for first, second in find_near_duplicates(fingerprints):
        pairs += product(copy_rows[first], copy_rows[second])
    return sorted(pairs)


def _audit_dataset(
    dataset: Dataset,
    entries: Sequence[_DatasetClip],
    pairs: Sequence[tuple[int, int]],
    recipes: dict[ProbeInput, Recipe],
    store: Store,
) -> Audit:
    """Audit `dataset`. `entries` and `pairs` cover the readable clips of all the datasets."""
    rows = [row for row, entry in enumerate(entries) if entry[0] is dataset]
    duplicates = []
    for first, second in pairs:
        if entries[first][0] is dataset:
            duplicates.append(_make_duplicate(entries[first], entries[second]))
        elif entries[second][0] is dataset:
            duplicates.append(_make_duplicate(entries[second], entries[first]))
    readable = replace(dataset, clips=tuple(entries[row][1] for row in rows))
    labels = np.array([clip.violent for clip in readable.clips], bool)
    notes = []
    if unreadable_count := len(dataset.clips) - len(rows):
        notes.append(f"{unreadable_count} clips could not be read and were not checked.")
    if not recipes:
        notes.append("The context alone was not tested.")
    box_features, tracker_name = _read_box_features(readable, recipes.get("context"), store)
    if not box_features:
        notes.append("The boxes were not tested, because the store lacks some clips' tracks.")
    elif not recipes:
        notes.append(f"The boxes are the stored tracks of {tracker_name}.")
    try:
        require_both_classes(labels, _FOLD_COUNT, f"{_FOLD_COUNT} folds")
        duplicate_groups = label_components(len(entries), pairs)[rows]
        features = _read_probe_features(readable, recipes, store) | box_features
        ordered = {name: features[name] for name in get_args(ProbeInput) if name in features}
        probes = _run_probes(ordered, labels, duplicate_groups)
    except DatasetError as error:
        probes = []
        notes.append(f"No clue was tested: {error}.")
    return Audit(dataset.name, int(labels.sum()), int((~labels).sum()), duplicates, probes, notes)


def _make_duplicate(first: _DatasetClip, second: _DatasetClip) -> Duplicate:
    dataset, clip = first
    other_dataset, other_clip = second
    is_same_dataset = dataset is other_dataset
    splits = {clip.split, other_clip.split}
    return Duplicate(
        dataset.get_clip_name(clip),
        other_dataset.get_clip_name(other_clip),
        None if is_same_dataset else other_dataset.name,
        exact=clip.content == other_clip.content,
        opposite_labels=clip.violent != other_clip.violent,
        across_splits=is_same_dataset and None not in splits and len(splits) == 2,
    )


def _read_probe_features(
    dataset: Dataset, recipes: dict[ProbeInput, Recipe], store: Store
) -> dict[ProbeInput, FloatArray]:
    infos = [info for clip in dataset.clips if (info := store.read_video_info(clip.content or ""))]
    metadata = [(info.frame_count, info.fps, info.width, info.height) for info in infos]
    thumbnails = [np.frombuffer(info.thumbnail, np.uint8) for info in infos]
    features: dict[ProbeInput, FloatArray] = {
        "metadata": np.array(metadata),
        "still": np.array(thumbnails, np.float32),
    }
    for probe_input, recipe in recipes.items():
        features[probe_input] = read_dataset_embeddings(store, dataset, recipe).vectors
    return features


def _read_box_features(
    dataset: Dataset, context_recipe: Recipe | None, store: Store
) -> tuple[dict[ProbeInput, FloatArray], str]:
    """Return the features of the probes on boxes and their tracker's name, or ({}, "").

    The tracker is that of `context_recipe`, or else a stored one that has tracked every clip.
    """
    stored_recipes = (recipe for name, recipe in store.read_extractions() if name == dataset.name)
    for recipe in [context_recipe] if context_recipe else stored_recipes:
        if recipe.tracking is None or isinstance(recipe.tracking, LegacyTracking):
            continue
        heights = []
        statistics = []
        clip_recipes = store.read_clip_recipes(dataset, recipe)
        for clip, clip_recipe in zip(dataset.clips, clip_recipes, strict=True):
            tracking = clip_recipe.tracking if clip_recipe else None
            tracks = store.read_tracks(clip.content or "", tracking) if tracking else None
            if not (tracks and (info := store.read_video_info(clip.content or ""))):
                break
            heights.append([compute_mean_box_height(tracks)])
            statistics.append(compute_box_statistics(tracks, info.frame_count))
        else:
            name = recipe.tracking.name
            return {"box-height": np.array(heights), "boxes": np.array(statistics)}, name
    return {}, ""


def _make_probe_estimator(probe_input: ProbeInput, feature_count: int) -> Estimator:
    if probe_input in ("metadata", "boxes"):
        return RandomForestClassifier(min_samples_leaf=2, class_weight="balanced", random_state=0)
    return make_logistic_regression(feature_count, balanced=True)


def _run_probes(
    features_by_input: dict[ProbeInput, FloatArray], labels: BoolArray, duplicate_groups: IntArray
) -> list[Probe]:
    """Cross-validate each probe. Duplicates share a fold, or they would inflate the accuracy."""
    folds = make_stratified_folds(labels, duplicate_groups, _FOLD_COUNT, _REPEAT_COUNT, seed=0)
    splits = folds_to_splits(folds)
    jobs = {
        name: FitJob(_make_probe_estimator(name, features.shape[1]), features, labels, splits)
        for name, features in features_by_input.items()
    }
    scores = run_fit_jobs(list(jobs.values()))
    probes = []
    for name, job in jobs.items():
        clip_accuracy = compute_clip_accuracy(restore_clip_order(scores[job], folds), labels)
        estimate = compute_balanced_accuracy(
            clip_accuracy, labels, duplicate_groups, _CONFIDENCE_LEVEL
        )
        probes.append(Probe(name, *estimate))
    return probes
