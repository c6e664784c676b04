"""Fitting a model, and cross-validating it on held-out groups of clips."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from ctxviolence.cameras.heads.base import FittedClassifier, get_head_type
from ctxviolence.cameras.model import HeldOut, Model, truncate_hashes
from ctxviolence.cameras.training.examples import TrainingExample, pack_examples
from ctxviolence.learning.folds import folds_to_splits, make_max_grouped_folds, require_both_classes
from ctxviolence.learning.groups import group_by_keys
from ctxviolence.learning.metrics import compute_run_metrics
from ctxviolence.store.recipe import Recipe
from ctxviolence.support.arrays import BoolArray, FloatArray, IntArray

_FOLD_COUNT = 4
_MIN_FINITE_SCORE = -50.0  # replaces a score of minus infinity where a finite number is needed


@dataclass(frozen=True)
class FoldClassifier:
    """A classifier and its threshold, both fitted without one fold."""

    classifier: FittedClassifier
    threshold: float

    def score_example(self, example: TrainingExample) -> float:
        return self.classifier.score_example(example)

    def predict_alarm(self, example: TrainingExample) -> bool:
        return self.score_example(example) > self.threshold


class FitResult(NamedTuple):
    model: Model
    fold_classifiers: list[FoldClassifier]  # as `cross_validate` returns them


def fit_model(
    examples: Sequence[TrainingExample],
    recipe: Recipe,
    trained_on: Sequence[str],
    max_false_alarm: float | None,
) -> FitResult:
    labels = _get_labels(examples)
    groups = group_by_keys([example.group_keys for example in examples])
    embedded = [example for example in examples if example.embedding is not None]
    require_both_classes(_get_labels(embedded), _FOLD_COUNT, "training")
    require_both_classes(
        labels[_get_usable_mask(examples)], 1, "training, once clips without motion are removed"
    )
    classifier, threshold, scores = _fit_calibrated(examples, groups, recipe, max_false_alarm)
    fold_classifiers = cross_validate(examples, recipe, max_false_alarm)
    metrics = _compute_metrics(examples, fold_classifiers)
    violent_scores = np.maximum(scores[labels], _MIN_FINITE_SCORE)
    percentiles = np.quantile(violent_scores, np.arange(0.005, 1, 0.01))
    held_out = HeldOut(
        violent=int(labels.sum()),
        non_violent=int((~labels).sum()),
        groups=len(np.unique(groups)),
        accuracy=metrics.get("accuracy"),
        roc_auc=metrics.get("roc_auc"),
        false_alarm=metrics.get("false_alarm"),
        miss_alarm=metrics.get("miss_alarm"),
        calm_median=float(np.median(scores[~labels & np.isfinite(scores)])),
        violent_scores=tuple(percentiles.round(3).tolist()) if metrics else (),
    )
    head = classifier.head
    prefilter = None
    if recipe.prefilter_streams:
        prefilter = head.fit_prefilter(examples, _make_splits(examples, groups))
    held_out_predictors = [fold_classifier.predict_alarm for fold_classifier in fold_classifiers]
    model = Model(
        recipe=recipe,
        coefficients=tuple(classifier.coefficients.tolist()),
        intercept=classifier.intercept,
        threshold=threshold,
        max_false_alarm=max_false_alarm,
        held_out=held_out,
        trained_on=tuple(trained_on),
        seen=truncate_hashes(digest for example in examples for digest in example.content_hashes),
        lone_penalty=classifier.lone_penalty,
        head=head,
        packed_examples=pack_examples(examples, groups, head, held_out_predictors),
        prefilter=prefilter,
    )
    return FitResult(model, fold_classifiers)


def cross_validate(
    examples: Sequence[TrainingExample], recipe: Recipe, max_false_alarm: float | None
) -> list[FoldClassifier]:
    """Return, for each example, the classifier that was fitted without its fold.

    The list is empty if the groups cannot be split.
    """
    groups = group_by_keys([example.group_keys for example in examples])
    classifiers: dict[int, FoldClassifier] = {}
    for train, test in _make_splits(examples, groups):
        training_examples = [examples[index] for index in train]
        classifier, threshold, _ = _fit_calibrated(
            training_examples, groups[train], recipe, max_false_alarm
        )
        classifiers |= dict.fromkeys(test.tolist(), FoldClassifier(classifier, threshold))
    return [classifiers[index] for index in sorted(classifiers)]


def _compute_metrics(
    examples: Sequence[TrainingExample], fold_classifiers: Sequence[FoldClassifier]
) -> dict[str, float]:
    if not fold_classifiers:
        return {}
    labels = _get_labels(examples)
    scores = np.array([c.score_example(e) for c, e in zip(fold_classifiers, examples, strict=True)])
    margins = scores - np.array([classifier.threshold for classifier in fold_classifiers])
    metrics = compute_run_metrics(margins[None], labels)
    metrics["roc_auc"] = compute_run_metrics(scores[None], labels)["roc_auc"]
    return {name: float(values[0]) for name, values in metrics.items()}


def select_threshold(scores: FloatArray, labels: BoolArray, max_false_alarm: float) -> float:
    """Return a threshold that at most the fraction `max_false_alarm` of the negatives exceed."""
    negative_scores = np.sort(np.maximum(scores[~labels], _MIN_FINITE_SCORE))
    lower_bound = negative_scores[-1 - int(max_false_alarm * len(negative_scores))]
    higher_scores = scores[scores > lower_bound]
    # The midpoint to the next score leaves a margin for new clips.
    return float((lower_bound + higher_scores.min()) / 2 if len(higher_scores) else lower_bound)


def _fit_calibrated(
    examples: Sequence[TrainingExample],
    groups: IntArray,
    recipe: Recipe,
    max_false_alarm: float | None,
) -> tuple[FittedClassifier, float, FloatArray]:
    """Return a classifier with Platt scaling folded in, its threshold, and held-out scores.

    If the groups cannot be split, the classifier is not scaled, and the scores are not held out.
    """
    labels = _get_labels(examples)
    splits = _make_splits(examples, groups)
    classifier, *fold_classifiers = get_head_type(recipe).fit(examples, splits)
    scores = np.empty(len(labels))
    if not splits:
        scores[:] = [classifier.score_example(example) for example in examples]
    for fold_classifier, (_, test) in zip(fold_classifiers, splits, strict=True):
        scores[test] = [fold_classifier.score_example(examples[index]) for index in test]
    slope, offset = _fit_platt_scaling(scores, labels) if splits else (1.0, 0.0)
    scores = scores * slope + offset
    classifier = classifier.rescale_scores(slope, offset)
    if max_false_alarm is not None:
        return classifier, select_threshold(scores, labels, max_false_alarm), scores
    head = classifier.head
    min_threshold = 0.0 if head.min_threshold is None else head.min_threshold * slope + offset
    threshold = select_threshold(scores, labels, head.default_max_false_alarm)
    return classifier, max(min_threshold, threshold), scores


def _fit_platt_scaling(scores: FloatArray, labels: BoolArray) -> tuple[float, float]:
    """Return the slope and offset that turn scores into log-odds."""
    finite = np.isfinite(scores)
    platt = LogisticRegression(class_weight="balanced").fit(scores[finite, None], labels[finite])
    # A negative slope can only come from noise, and would swap the two classes.
    return max(float(platt.coef_[0, 0]), 0.01), float(platt.intercept_[0])


def _make_splits(
    examples: Sequence[TrainingExample], groups: IntArray
) -> list[tuple[IntArray, IntArray]]:
    """Return each fold's training and test indices, or [] if the groups cannot be split."""
    folds = make_max_grouped_folds(
        _get_labels(examples), groups, _get_usable_mask(examples), _FOLD_COUNT
    )
    return [] if folds is None else folds_to_splits(folds)


def _get_labels(examples: Sequence[TrainingExample]) -> BoolArray:
    return np.array([example.violent for example in examples], bool)


def _get_usable_mask(examples: Sequence[TrainingExample]) -> BoolArray:
    """Mark the examples that can be both trained on and scored."""
    return np.array(
        [e.embedding is not None and len(e.window_embeddings) > 0 for e in examples], bool
    )
