"""The building blocks of the evaluation protocols.

A protocol fits nothing itself. It returns an `EvaluationPlan`, so that the fits of all protocols
can be run in parallel and cached together.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, chain, compress

import numpy as np

from ctxviolence.learning.classifiers import ClassifierCandidates
from ctxviolence.learning.fitting import FitJob, TrainTestSplit
from ctxviolence.learning.folds import (
    FoldFactory,
    folds_to_splits,
    make_paired_folds,
    make_stratified_folds,
    require_both_classes,
    restore_clip_order,
)
from ctxviolence.learning.groups import compute_identity_keys, find_shared_clips, group_by_keys
from ctxviolence.learning.reliance import compute_footage_keys
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.results import ProtocolName, Result
from ctxviolence.support.arrays import Array, BoolArray, FloatArray, IntArray

ScoresByJob = Mapping[FitJob, FloatArray]
ClassifiersByName = Mapping[str, ClassifierCandidates]
Planner = tuple[str, Callable[[], "EvaluationPlan | None"]]  # see `protocols.iter_planners`

_FITS_PER_JOB = 20


@dataclass(frozen=True)
class EvaluationPlan:
    """The fit jobs of a protocol, and a function that converts their scores to results."""

    jobs: list[FitJob]
    collect_results: Callable[[ScoresByJob], list[Result]]

    def map_results(self, transform: Callable[[Result], Result]) -> EvaluationPlan:
        """Return a plan with the same jobs that applies `transform` to each result."""
        return EvaluationPlan(
            self.jobs, lambda scores: list(map(transform, self.collect_results(scores)))
        )


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """One dataset's embeddings, with the classifiers' input features."""

    embeddings: Embeddings
    features: FloatArray
    groups: IntArray  # the group id of each row

    @property
    def dataset_name(self) -> str:
        return self.embeddings.dataset.name

    @property
    def labels(self) -> BoolArray:
        return self.embeddings.labels

    @cached_property
    def non_empty_rows(self) -> IntArray:
        """The rows of the clips that have at least one frame after masking."""
        return np.flatnonzero(self.embeddings.has_frames)

    @cached_property
    def identity_keys(self) -> Array:
        """A key for each row, equal for copies, overlapping segments and background-swap pairs."""
        if self.embeddings.donors:
            return group_by_keys(self.footage_keys.tolist())
        return np.array(compute_identity_keys(self.embeddings.clips))

    @cached_property
    def footage_keys(self) -> Array:
        """The identity keys of each row's foreground and background source, shape (rows, 2)."""
        return compute_footage_keys(self.embeddings)

    @property
    def fold_factory(self) -> FoldFactory:
        """The function that assigns `identity_keys` to folds."""
        return make_paired_folds if self.embeddings.donors else make_stratified_folds

    def drop_leaking_rows(self, train: IntArray, test: IntArray) -> TrainTestSplit:
        """Drop the `train` rows that share footage with a `test` row through a background swap."""
        if not self.embeddings.donors:
            return train, test
        return train[~find_shared_footage(self.footage_keys[train], self.footage_keys[test])], test


def find_shared_footage(footage_keys: Array, other_keys: Array) -> BoolArray:
    """Return the mask of the rows of `footage_keys` that contain any key in `other_keys`."""
    keys = set(other_keys.ravel().tolist())
    return np.array([not keys.isdisjoint(row) for row in footage_keys.tolist()], bool)


def make_result_template(
    protocol: ProtocolName,
    train_name: str,
    target: FeatureSet,
    rows: IntArray,
    units: Array,
    folds: IntArray | None = None,
) -> Result:
    """Return a `Result` for `rows` of `target` whose classifier and scores are yet to be set."""
    return Result(protocol, "", train_name, target.embeddings, rows, np.zeros(0), units, folds)


def plan_cross_validation(
    feature_set: FeatureSet,
    classifiers: ClassifiersByName,
    folds: IntArray,
    protocol: ProtocolName,
    units: Array,
) -> EvaluationPlan:
    """Plan one out-of-fold score per repeat for every non-empty clip.

    `folds` has the shape (repeats, non-empty rows). `units` is as in `Result`, but for all rows.
    """
    rows = feature_set.non_empty_rows
    splits = [
        feature_set.drop_leaking_rows(rows[train], rows[test])
        for train, test in folds_to_splits(folds)
    ]
    name = feature_set.dataset_name
    template = make_result_template(protocol, name, feature_set, rows, units[rows], folds)
    return plan_folds(feature_set.features, feature_set.labels, splits, classifiers, template)


def plan_folds(
    features: FloatArray,
    labels: BoolArray,
    splits: list[TrainTestSplit],
    classifiers: ClassifiersByName,
    template: Result,
) -> EvaluationPlan:
    """Plan the fits for `splits`, whose test sets are the folds of `template` in order."""
    for train, _ in splits:
        require_both_classes(labels[train], 1, "training, once related clips are held out")
    batches = list(batched(splits, _FITS_PER_JOB, strict=False))
    jobs = {
        name: [FitJob(classifier.estimator, features, labels, batch) for batch in batches]
        for name, classifier in classifiers.items()
    }

    def make_result(name: str, scores: ScoresByJob) -> Result:
        assert template.folds is not None
        fold_scores = np.concatenate([scores[job] for job in jobs[name]])
        clip_scores = restore_clip_order(fold_scores, template.folds)
        return replace(template, classifier=name, scores=clip_scores)

    return EvaluationPlan(
        list(chain(*jobs.values())), lambda scores: [make_result(name, scores) for name in jobs]
    )


def plan_single_split(
    features: FloatArray,
    labels: BoolArray,
    split: TrainTestSplit,
    classifiers: ClassifiersByName,
    template: Result,
) -> EvaluationPlan:
    """Plan one fit per classifier. The test rows of `split` are the clips of `template`."""
    require_both_classes(labels[split[0]], 1, "training, once copies of test clips are removed")
    jobs = {
        name: FitJob(classifier.estimator, features, labels, [split])
        for name, classifier in classifiers.items()
    }

    def collect_results(scores: ScoresByJob) -> list[Result]:
        return [
            replace(template, classifier=name, scores=scores[jobs[name]][None]) for name in jobs
        ]

    return EvaluationPlan(list(jobs.values()), collect_results)


def add_empty_clips(result: Result, protocol: ProtocolName, units: Array, rows: IntArray) -> Result:
    """Extend `result` to `rows`. The added rows are empty clips, which are predicted negative."""
    is_scored = np.isin(rows, result.rows)

    def pad_columns(values: Array, fill_value: float) -> Array:
        padded = np.full((len(values), len(rows)), fill_value, values.dtype)
        padded[:, is_scored] = values
        return padded

    folds = None if result.folds is None else pad_columns(result.folds, -1)
    scores = pad_columns(result.scores, -np.inf)
    return replace(
        result, protocol=protocol, rows=rows, scores=scores, units=units[rows], folds=folds
    )


def include_empty_clips(
    plan: EvaluationPlan, target: FeatureSet, rows: IntArray | None = None
) -> EvaluationPlan:
    """Extend the results of `plan` to `rows` of `target` (default: all), including empty clips."""
    test_rows = np.arange(len(target.labels)) if rows is None else rows
    return plan.map_results(
        lambda result: add_empty_clips(result, result.protocol, target.identity_keys, test_rows)
    )


def stack_feature_sets(
    sources: Sequence[FeatureSet], target: FeatureSet
) -> tuple[FloatArray, BoolArray, IntArray, IntArray]:
    """Return the stacked features and labels, the training rows and the test rows.

    Rows of `sources` whose foreground or background is a clip of `target` are not trained on.
    """
    feature_sets = [*sources, target]
    features = np.concatenate([item.features[item.non_empty_rows] for item in feature_sets])
    labels = np.concatenate([item.labels[item.non_empty_rows] for item in feature_sets])
    clips = [source.embeddings.clips[row] for source in sources for row in source.non_empty_rows]
    is_shared = find_shared_clips(clips, target.embeddings.clips)
    if any(source.embeddings.donors for source in sources):
        is_shared |= np.concatenate(
            [_find_target_backgrounds(source, target)[source.non_empty_rows] for source in sources]
        )
    return features, labels, np.flatnonzero(~is_shared), np.arange(len(clips), len(labels))


def _find_target_backgrounds(source: FeatureSet, target: FeatureSet) -> BoolArray:
    """Return the mask of the rows of `source` whose background source is a clip of `target`."""
    clips = source.embeddings.dataset.clips
    shared_clips = compress(clips, find_shared_clips(clips, target.embeddings.clips))
    target_hashes = {clip.content for clip in (*shared_clips, *target.embeddings.clips)}
    background_hashes = source.embeddings.donors or [""] * len(source.labels)
    return np.array([content_hash in target_hashes for content_hash in background_hashes], bool)
