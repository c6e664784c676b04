"""Updating a model: merging its retained examples with new ones, and comparing both versions."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scipy.stats import binomtest

from ctxviolence.cameras.model import Model, truncate_hashes
from ctxviolence.cameras.training.examples import TrainingExample, unpack_held_out_alarms
from ctxviolence.cameras.training.fitting import FoldClassifier, cross_validate

_MAX_ERROR_RATE_INCREASE = 0.05
_SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Comparison:
    """The errors of a model and of its update on the same held-out examples.

    An example is a clip or an incident. Both models use their general thresholds.

    Attributes
    ----------
    confirmed, rejected : int
        The numbers of incidents with each decision that the old model was not trained on.
    old_found, new_found : int
        On how many of those confirmed incidents each model raises an alarm.
    old_false_alarms, new_false_alarms : int
        On how many of those rejected incidents each model raises an alarm.
    violent, non_violent : int
        The numbers of all compared examples of each class, including those incidents.
    old_false_negatives, new_false_negatives : int
        How many of the violent examples each model misses.
    old_false_positives, new_false_positives : int
        On how many of the non-violent examples each model raises an alarm.
    is_worse : bool
        Whether the update raises the error rate of either class by more than 5 percentage points,
        or significantly (one-sided sign test, p < 0.05).
    """

    confirmed: int
    rejected: int
    old_found: int
    new_found: int
    old_false_alarms: int
    new_false_alarms: int
    violent: int
    non_violent: int
    old_false_negatives: int
    new_false_negatives: int
    old_false_positives: int
    new_false_positives: int
    is_worse: bool


class PairedPrediction(NamedTuple):
    violent: bool
    old_alarm: bool
    new_alarm: bool
    is_new_decision: bool = False


def merge_examples(
    retained: Sequence[TrainingExample],
    added: Sequence[TrainingExample],
    undecided_ids: Collection[str],
) -> list[TrainingExample]:
    """Return `retained` and `added`, except retained ones that are replaced or undecided."""
    replaced_sources = {*map(_get_source, added), *undecided_ids}
    return [*(e for e in retained if _get_source(e) not in replaced_sources), *added]


def compare_models(
    old_model: Model,
    retained: Sequence[TrainingExample],
    examples: Sequence[TrainingExample],
    fold_classifiers: Sequence[FoldClassifier],
) -> Comparison | None:
    """Compare `old_model` with its update, or return None if no example can be held out.

    `retained` are the examples that `old_model` stores, and `examples` is what `merge_examples`
    made of them. `fold_classifiers[i]` is the update, fitted without the group of `examples[i]`.
    """
    if not fold_classifiers:
        return None
    predictions: dict[Hashable, PairedPrediction] = {}
    pairs = _predict_pairs(old_model, retained, examples, fold_classifiers)
    for index, (incident_id, prediction) in enumerate(pairs):
        # An incident has one example per window, and raises an alarm if any of them does.
        previous = predictions.get(incident_id, prediction)
        predictions[incident_id or index] = prediction._replace(
            old_alarm=previous.old_alarm or prediction.old_alarm,
            new_alarm=previous.new_alarm or prediction.new_alarm,
        )
    return summarize_predictions(predictions.values()) if predictions else None


def summarize_predictions(predictions: Collection[PairedPrediction]) -> Comparison:
    positives = [prediction for prediction in predictions if prediction.violent]
    negatives = [prediction for prediction in predictions if not prediction.violent]
    confirmed = [prediction for prediction in positives if prediction.is_new_decision]
    rejected = [prediction for prediction in negatives if prediction.is_new_decision]
    return Comparison(
        confirmed=len(confirmed),
        rejected=len(rejected),
        old_found=sum(p.old_alarm for p in confirmed),
        new_found=sum(p.new_alarm for p in confirmed),
        old_false_alarms=sum(p.old_alarm for p in rejected),
        new_false_alarms=sum(p.new_alarm for p in rejected),
        violent=len(positives),
        non_violent=len(negatives),
        old_false_negatives=sum(not p.old_alarm for p in positives),
        new_false_negatives=sum(not p.new_alarm for p in positives),
        old_false_positives=sum(p.old_alarm for p in negatives),
        new_false_positives=sum(p.new_alarm for p in negatives),
        is_worse=_has_regression(positives) or _has_regression(negatives),
    )


def _has_regression(predictions: Sequence[PairedPrediction]) -> bool:
    """Return True if the update's error rate on `predictions` is clearly higher."""
    introduced_count = sum(p.old_alarm == p.violent != p.new_alarm for p in predictions)
    fixed_count = sum(p.new_alarm == p.violent != p.old_alarm for p in predictions)
    if introduced_count <= fixed_count:
        return False
    if introduced_count - fixed_count > _MAX_ERROR_RATE_INCREASE * len(predictions):
        return True
    sign_test = binomtest(introduced_count, introduced_count + fixed_count, alternative="greater")
    return bool(sign_test.pvalue < _SIGNIFICANCE_LEVEL)


def _predict_pairs(
    old_model: Model,
    retained: Sequence[TrainingExample],
    examples: Sequence[TrainingExample],
    fold_classifiers: Sequence[FoldClassifier],
) -> Iterator[tuple[str, PairedPrediction]]:
    """Yield each example's incident id, with both models' predictions on identical embeddings."""
    indices_by_source = defaultdict(list)
    for index, example in enumerate(examples):
        indices_by_source[_get_source(example)].append(index)
    old_alarms = _get_held_out_alarms(old_model, retained)
    for example, old_alarm in zip(retained, old_alarms, strict=False):
        if indices := indices_by_source.get(_get_source(example)):
            # The label may have changed, and one file may hold segments of both classes.
            index = next((i for i in indices if examples[i].violent == example.violent), indices[0])
            new_alarm = fold_classifiers[index].predict_alarm(example)
            prediction = PairedPrediction(examples[index].violent, old_alarm, new_alarm)
            yield example.incident_id, prediction
    retained_sources = set(map(_get_source, retained))
    training_hashes = set(old_model.seen)
    for example, classifier in zip(examples, fold_classifiers, strict=True):
        # A model retains only some of a large dataset, but was trained on all of it.
        hashes = truncate_hashes(example.content_hashes)
        is_training_clip = not example.incident_id and not training_hashes.isdisjoint(hashes)
        if not is_training_clip and _get_source(example) not in retained_sources:
            old_score = example.compute_peak_score(old_model.score, old_model.lone_penalty)
            old_alarm = old_score > old_model.threshold
            new_alarm = classifier.predict_alarm(example)
            prediction = PairedPrediction(
                example.violent, old_alarm, new_alarm, is_new_decision=bool(example.incident_id)
            )
            yield example.incident_id, prediction


def _get_held_out_alarms(model: Model, retained: Sequence[TrainingExample]) -> list[bool]:
    """Return the held-out prediction on each of `retained`, or [] if none can be held out."""
    if alarms := unpack_held_out_alarms(model.packed_examples):
        return alarms
    # Formats before 5 do not store them.
    classifiers = cross_validate(retained, model.recipe, model.max_false_alarm)
    return [c.predict_alarm(example) for c, example in zip(classifiers, retained, strict=False)]


def _get_source(example: TrainingExample) -> Hashable:
    """Return the key by which a later example replaces this one: its incident, or else its file."""
    return example.incident_id or truncate_hashes(example.content_hashes) or id(example)
