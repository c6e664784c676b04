"""The evaluation protocols, which split clips into training and test sets.

To add one, add its name to `results.ProtocolName`, write a function here that returns its
`EvaluationPlan`, and yield that function from `iter_planners`. A row in `REPORT_SECTIONS` gives it
a table in the report.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ctxviolence.learning.adaptation import ShiftAdaptedClassifier
from ctxviolence.learning.classifiers import ClassifierCandidates
from ctxviolence.learning.fitting import FitJob, TrainTestSplit
from ctxviolence.learning.folds import (
    folds_to_splits,
    make_grouped_folds,
    make_paired_folds,
    make_validation_masks,
    require_both_classes,
)
from ctxviolence.learning.groups import group_by_keys
from ctxviolence.learning.reliance import select_direct_rows
from ctxviolence.study.plans import (
    ClassifiersByName,
    EvaluationPlan,
    FeatureSet,
    Planner,
    ScoresByJob,
    add_empty_clips,
    find_shared_footage,
    include_empty_clips,
    make_result_template,
    plan_cross_validation,
    plan_folds,
    plan_single_split,
    stack_feature_sets,
)
from ctxviolence.study.results import ProtocolName, Result, StudySettings, select_clips
from ctxviolence.support.arrays import BoolArray, FloatArray, IntArray

# The classifier name of the `bus` result that selects among all classifiers on the validation set.
VALIDATION_SELECTED = "chosen-on-validation"
_MAX_GROUPED_REPEATS = 10
_BUS_RUN_COUNT = 5

# The title and description of each protocol's table of metrics. The other protocols have dedicated
# sections, in `report/within_dataset.py`, `report/cross_dataset.py` and `report/context.py`.
REPORT_SECTIONS: dict[ProtocolName, tuple[str, str]] = {
    "leave-one-out": (
        "Leave one dataset out",
        "Trained on all of the other datasets. An empty clip is predicted non-violent.",
    ),
    "official": (
        "Official splits",
        "The published splits, on the available clips. An empty clip is predicted non-violent.",
    ),
}


def iter_planners(
    feature_sets: Sequence[FeatureSet], classifiers: ClassifiersByName, settings: StudySettings
) -> Iterator[Planner]:
    """Yield a title and a function that returns the plan, for every evaluation of `feature_sets`.

    The function returns None if its protocol does not apply. If it raises `DatasetError`, the
    evaluation is skipped, and the report gives the cause under that title.
    """
    transfers: list[tuple[ProtocolName, list[FeatureSet], FeatureSet]] = []
    for target in feature_sets:
        name = target.dataset_name
        yield f"cross-validation on {name}", partial(_plan_cv, target, classifiers, settings)
        yield f"grouped folds on {name}", partial(_plan_grouped, target, classifiers, settings)
        yield f"official split of {name}", partial(_plan_official, target, classifiers)
        sources = [source for source in feature_sets if source is not target]
        for source in sources:
            title = f"Bus protocol from {source.dataset_name} to {name}"
            yield title, partial(_plan_bus, source, target, classifiers, settings.seed)
            transfers.append(("cross", [source], target))
        if len(sources) > 1:
            transfers.append(("leave-one-out", sources, target))
    for protocol, sources, target in transfers:
        title = f"{protocol} test from {_join_dataset_names(sources)} to {target.dataset_name}"
        arguments = (sources, target, classifiers, protocol)
        yield title, partial(_plan_transfer, *arguments)
        if settings.adapt:
            yield f"adapted {title}", partial(_plan_adapted_transfer, *arguments)


def iter_swap_planners(
    swapped_sets: Sequence[FeatureSet],
    unmasked_sets: Sequence[FeatureSet],
    classifiers: ClassifiersByName,
    settings: StudySettings,
) -> Iterator[Planner]:
    """Like `iter_planners`, for protocols that combine unmasked and background-swapped clips."""
    for swapped in swapped_sets:
        name = swapped.dataset_name
        for unmasked in (item for item in unmasked_sets if item.dataset_name == name):
            arguments = (unmasked, swapped, classifiers)
            yield f"direct test on {name}", partial(_plan_direct, *arguments, settings)
            title = f"grouped folds with swaps on {name}"
            yield title, partial(_plan_grouped_swapped, *arguments, settings)
            for target in (item for item in unmasked_sets if item is not unmasked):
                title = f"test with swaps from {name} to {target.dataset_name}"
                yield title, partial(_plan_cross_swapped, *arguments, target)


def _plan_cv(
    feature_set: FeatureSet, classifiers: ClassifiersByName, settings: StudySettings
) -> EvaluationPlan:
    """Plan the paper's repeated cross-validation: `cv` drops empty clips, `cv-all` counts them."""
    rows = feature_set.non_empty_rows
    keys = feature_set.identity_keys
    folds = feature_set.fold_factory(
        feature_set.labels[rows], keys[rows], settings.folds, settings.repeats, settings.seed
    )
    plan = plan_cross_validation(feature_set, classifiers, folds, "cv", keys)
    all_rows = np.arange(len(feature_set.labels))

    def collect_results(scores: ScoresByJob) -> list[Result]:
        results = plan.collect_results(scores)
        return results + [add_empty_clips(result, "cv-all", keys, all_rows) for result in results]

    return EvaluationPlan(plan.jobs, collect_results)


def _plan_grouped(
    feature_set: FeatureSet, classifiers: ClassifiersByName, settings: StudySettings
) -> EvaluationPlan:
    """Plan a cross-validation that keeps related clips in the same fold."""
    folds = _make_folds_by_group(feature_set, settings)
    return plan_cross_validation(feature_set, classifiers, folds, "grouped", feature_set.groups)


def _make_folds_by_group(feature_set: FeatureSet, settings: StudySettings) -> IntArray:
    labels = feature_set.labels[feature_set.non_empty_rows]
    groups = feature_set.groups[feature_set.non_empty_rows]
    repeat_count = min(settings.repeats, _MAX_GROUPED_REPEATS)
    return make_grouped_folds(labels, groups, settings.folds, repeat_count, settings.seed)


def _plan_official(
    feature_set: FeatureSet, classifiers: ClassifiersByName
) -> EvaluationPlan | None:
    """Plan the dataset's published folds, or its `train` and `test` (else `val`) splits, if any."""
    split_names = np.array([clip.split or "" for clip in feature_set.embeddings.clips])
    rows = feature_set.non_empty_rows
    labels = feature_set.labels
    keys = feature_set.identity_keys
    if len(set(split_names)) > 1 and all(name.isdecimal() for name in split_names):
        folds = split_names[rows].astype(int)
        for fold in np.unique(folds):
            require_both_classes(labels[rows][folds != fold], 1, "its official folds")
        plan = plan_cross_validation(feature_set, classifiers, folds[None], "official", keys)
        return include_empty_clips(plan, feature_set)
    is_test = split_names == ("test" if "test" in split_names else "val")
    if "train" not in split_names or not is_test.any():
        return None
    is_train = (split_names == "train") & ~np.isin(keys, keys[is_test])
    train = rows[is_train[rows]]
    test = rows[is_test[rows]]
    name = feature_set.dataset_name
    template = make_result_template("official", name, feature_set, test, keys[test])
    plan = plan_single_split(feature_set.features, labels, (train, test), classifiers, template)
    return include_empty_clips(plan, feature_set, np.flatnonzero(is_test))


def _plan_bus(
    source: FeatureSet, target: FeatureSet, classifiers: ClassifiersByName, seed: int
) -> EvaluationPlan:
    """Plan the Bus Violence paper's protocol: five random training/validation splits of `source`.

    For each split, the candidate with the highest validation accuracy is tested on `target`.
    """
    features, labels, train, test = stack_feature_sets([source], target)
    keys = source.identity_keys[source.non_empty_rows][train]
    masks = make_validation_masks(labels[train], keys, _BUS_RUN_COUNT, seed, source.fold_factory)
    # Each fit scores the test rows, followed by its validation rows.
    splits = [(train[~mask], np.concatenate([test, train[mask]])) for mask in masks]
    split_ends = np.cumsum([len(scored_rows) for _, scored_rows in splits])
    jobs = {
        name: [
            FitJob(estimator, features, labels, splits)
            for estimator in (classifier.estimator, *classifier.alternatives)
        ]
        for name, classifier in classifiers.items()
    }
    all_jobs = [job for candidates in jobs.values() for job in candidates]
    if len(jobs) > 1:
        jobs[VALIDATION_SELECTED] = all_jobs
    rows = target.non_empty_rows
    units = target.identity_keys[rows]
    template = make_result_template("bus", source.dataset_name, target, rows, units)

    def select_test_scores(candidate_scores: list[FloatArray], run: int) -> FloatArray:
        """Return the test scores of the candidate with the best validation accuracy in `run`."""
        scored_rows = splits[run][1]
        end = split_ends[run]
        run_scores = np.stack([scores[end - len(scored_rows) : end] for scores in candidate_scores])
        accuracies = ((run_scores > 0) == labels[scored_rows])[:, len(test) :].mean(axis=1)
        return run_scores[int(np.argmax(accuracies)), : len(test)]

    def make_result(name: str, scores: ScoresByJob) -> Result:
        candidate_scores = [scores[job] for job in jobs[name]]
        test_scores = [select_test_scores(candidate_scores, run) for run in range(_BUS_RUN_COUNT)]
        return replace(template, classifier=name, scores=np.stack(test_scores))

    plan = EvaluationPlan(all_jobs, lambda scores: [make_result(name, scores) for name in jobs])
    return include_empty_clips(plan, target)


def _plan_transfer(
    sources: Sequence[FeatureSet],
    target: FeatureSet,
    classifiers: ClassifiersByName,
    protocol: ProtocolName,
) -> EvaluationPlan:
    """Plan to train on all `sources` and test on `target`. Only `cross` drops empty clips."""
    features, labels, train, test = stack_feature_sets(sources, target)
    rows = target.non_empty_rows
    name = _join_dataset_names(sources)
    template = make_result_template(protocol, name, target, rows, target.identity_keys[rows])
    plan = plan_single_split(features, labels, (train, test), classifiers, template)
    return plan if protocol == "cross" else include_empty_clips(plan, target)


def _plan_adapted_transfer(
    sources: Sequence[FeatureSet],
    target: FeatureSet,
    classifiers: ClassifiersByName,
    protocol: ProtocolName,
) -> EvaluationPlan:
    """Like `_plan_transfer`, with each decision threshold adapted to the unlabelled `target`."""
    adapted_classifiers = {
        name: ClassifierCandidates(ShiftAdaptedClassifier(classifier.estimator))
        for name, classifier in classifiers.items()
    }
    plan = _plan_transfer(sources, target, adapted_classifiers, protocol)
    job = plan.jobs[0]
    require_both_classes(job.labels[job.splits[0][0]], 2, "adaptation")
    return plan.map_results(lambda result: replace(result, adapted=True))


def _join_dataset_names(feature_sets: Sequence[FeatureSet]) -> str:
    return "+".join(feature_set.dataset_name for feature_set in feature_sets)


def _plan_direct(
    unmasked: FeatureSet,
    swapped: FeatureSet,
    classifiers: ClassifiersByName,
    settings: StudySettings,
) -> EvaluationPlan:
    """Plan to train on unmasked clips, and test on people composited on another clip's background.

    Both clips of a pair are held out together. The label is the foreground's, so where the two
    labels differ (`direct`), accuracy is the fraction of predictions that follow the people.
    """
    rows = swapped.non_empty_rows
    features, labels = _stack_swapped_copies(unmasked, swapped)
    units = group_by_keys([*unmasked.footage_keys, *swapped.footage_keys[rows]])
    folds = make_paired_folds(labels, units, settings.folds, settings.repeats, settings.seed)
    is_swapped = np.arange(len(labels)) >= len(unmasked.labels)
    splits = [
        (train[~is_swapped[train]], test[is_swapped[test]])
        for train, test in folds_to_splits(folds)
    ]
    template = make_result_template(
        "direct", unmasked.dataset_name, swapped, rows, units[is_swapped], folds[:, is_swapped]
    )
    plan = plan_folds(features, labels, splits, classifiers, template)
    masks = select_direct_rows(swapped.embeddings)

    def collect_results(scores: ScoresByJob) -> list[Result]:
        return [
            replace(select_clips(result, mask[rows]), protocol=protocol)
            for protocol, mask in masks.items()
            for result in plan.collect_results(scores)
            if mask[rows].any()
        ]

    return EvaluationPlan(plan.jobs, collect_results)


def _plan_grouped_swapped(
    unmasked: FeatureSet,
    swapped: FeatureSet,
    classifiers: ClassifiersByName,
    settings: StudySettings,
) -> EvaluationPlan:
    """Plan the `grouped` protocol, augmented with the training clips' swapped copies."""
    folds = _make_folds_by_group(unmasked, settings)
    swapped_keys = swapped.footage_keys[swapped.non_empty_rows]

    def add_swapped_copies(train: IntArray, test: IntArray) -> TrainTestSplit:
        copy_rows = np.flatnonzero(~find_shared_footage(swapped_keys, unmasked.footage_keys[test]))
        return np.concatenate([train, len(unmasked.labels) + copy_rows]), test

    features, labels = _stack_swapped_copies(unmasked, swapped)
    splits = [add_swapped_copies(*split) for split in folds_to_splits(folds)]
    rows = unmasked.non_empty_rows
    template = make_result_template(
        "grouped-swapped", unmasked.dataset_name, unmasked, rows, unmasked.groups, folds
    )
    template = replace(template, added=swapped.embeddings)
    return plan_folds(features, labels, splits, classifiers, template)


def _plan_cross_swapped(
    unmasked: FeatureSet, swapped: FeatureSet, classifiers: ClassifiersByName, target: FeatureSet
) -> EvaluationPlan:
    """Plan the `cross` protocol, augmented with the source's swapped copies."""
    plan = _plan_transfer([unmasked, swapped], target, classifiers, "cross-swapped")
    return plan.map_results(
        lambda result: replace(result, train=unmasked.dataset_name, added=swapped.embeddings)
    )


def _stack_swapped_copies(
    unmasked: FeatureSet, swapped: FeatureSet
) -> tuple[FloatArray, BoolArray]:
    """Return the features and labels of `unmasked`, followed by the non-empty rows of `swapped`."""
    features = np.concatenate([unmasked.features, swapped.features[swapped.non_empty_rows]])
    return features, np.concatenate([unmasked.labels, swapped.labels[swapped.non_empty_rows]])
