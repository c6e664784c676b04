"""The direct test's clips, and the context reliance score with its confidence interval.

The direct test is a 2 × 2 design: the label of the people against the label of the background.
With `same` and `other` the balanced accuracy on backgrounds of the same and of the other class,
the background's main effect on the alarm rate is ``same - other``, and the people's is
``same + other - 1``. The score is the background's fraction of their sum, ``2 * same - 1``.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ctxviolence.learning.groups import compute_identity_keys
from ctxviolence.learning.metrics import compute_wilson_interval
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.support.arrays import Array, BoolArray, FloatArray

DirectProtocol = Literal["direct", "direct-control"]

RELIANCE_COLUMNS = ("reliance", "reliance_low", "reliance_high", "reliance_n", "reliance_note")
_CHANCE_ACCURACY = 0.5
_MIN_PAIRS_PER_CELL = 2


@dataclass(frozen=True)
class ContextReliance:
    """How much of a model's accuracy comes from the background rather than from the people.

    Attributes
    ----------
    score : float or None
        0 if the model ignores the background, and 1 if it uses nothing else. It is not clipped to
        that range. None if the clips cannot tell.
    interval : tuple of (float, float), or None
        Its 95 % confidence interval, in which the two clips of a swap are not independent.
    clip_count : int
        The number of swapped clips that it is computed from.
    note : str
        The reason why `score` is None, and otherwise empty.
    """

    score: float | None
    interval: tuple[float, float] | None
    clip_count: int
    note: str = ""

    def __str__(self) -> str:
        if self.score is None or self.interval is None:
            return f"cannot tell (n = {self.clip_count})"
        low, high = self.interval
        text = f"{self.score:z.2f} ({low:z.2f} to {high:z.2f}, n = {self.clip_count})"
        return text.replace("-", "−")


class ClipOutcomes(NamedTuple):
    """The outcomes on the clips of one `DirectProtocol`."""

    clip_accuracy: FloatArray  # the fraction of predictions that equal the people's label
    labels: BoolArray  # the people's
    units: Array  # equal for the clips of a swap, and for copies


class _Estimate(NamedTuple):
    value: float
    low: float
    high: float


def compute_footage_keys(embeddings: Embeddings) -> Array:
    """Return the identity keys of each row's foreground and background source, shape (rows, 2)."""
    clips = embeddings.dataset.clips
    keys = compute_identity_keys(clips)
    key_by_hash = {clip.content: key for clip, key in zip(clips, keys, strict=True)}
    foreground_keys = [keys[index] for index in embeddings.rows]
    background_keys = [key_by_hash.get(source, source) for source in embeddings.donors]
    return np.column_stack([foreground_keys, background_keys or foreground_keys])


def select_direct_rows(swapped: Embeddings) -> dict[DirectProtocol, BoolArray]:
    """Return the masks of the rows whose background has the other label, and the same label.

    A background that is mostly inpainted is evidence of neither class, and is in neither mask.
    """
    background_labels = np.array(swapped.background_labels, object)  # None where it is unknown
    is_usable = ~swapped.is_mostly_inpainted
    return {
        "direct": is_usable & (background_labels == ~swapped.labels),
        "direct-control": is_usable & (background_labels == swapped.labels),
    }


def compute_context_reliance(
    other_class: ClipOutcomes | None, same_class: ClipOutcomes | None
) -> ContextReliance:
    """Return the score from the outcomes of `direct` and `direct-control` (None: no clips).

    A pair of clips is in only one of the two, so their estimates are independent.
    """
    clip_count = sum(len(item.labels) for item in (other_class, same_class) if item)
    if not (other_class and same_class and all(map(_has_enough_pairs, (other_class, same_class)))):
        note = f"a combination of labels has fewer than {_MIN_PAIRS_PER_CELL} pairs of clips"
        return ContextReliance(None, None, clip_count, note)
    other = _estimate_gain(other_class)
    same = _estimate_gain(same_class)
    if same.low <= 0:  # the interval of a ratio is unbounded if its denominator may be 0
        note = "the accuracy on backgrounds of the same class is not clearly above chance"
        return ContextReliance(None, None, clip_count, note)
    ratio = _divide_estimates(other, same)
    interval = ((1 - ratio.high) / 2, (1 - ratio.low) / 2)
    return ContextReliance((1 - ratio.value) / 2, interval, clip_count)


def get_reliance_cells(reliance: ContextReliance) -> list[object]:
    """Return the CSV cells of `RELIANCE_COLUMNS`."""
    values = (reliance.score, *(reliance.interval or (None, None)))
    cells = ["" if value is None else round(value, 6) for value in values]
    return [*cells, reliance.clip_count, reliance.note]


def _has_enough_pairs(outcomes: ClipOutcomes) -> bool:
    masks = (outcomes.labels, ~outcomes.labels)
    return all(len(np.unique(outcomes.units[mask])) >= _MIN_PAIRS_PER_CELL for mask in masks)


def _estimate_gain(outcomes: ClipOutcomes) -> _Estimate:
    """Return the balanced accuracy minus chance, with an interval that is clustered by unit.

    A unit may have clips of both classes, so the two recalls are not independent.
    """
    clip_accuracy, labels, units = outcomes
    classes = labels.astype(int)
    class_counts = np.bincount(classes)
    recalls = np.bincount(classes, clip_accuracy) / class_counts
    weights = (len(labels) / (2 * class_counts))[classes]
    # The linearization of the balanced accuracy: these values have its mean and its variance.
    values = recalls.mean() + weights * (clip_accuracy - recalls[classes])
    bounds = compute_wilson_interval(values, units, design_effect=float(np.mean(weights**2)))
    return _Estimate(*(float(value) - _CHANCE_ACCURACY for value in (recalls.mean(), *bounds)))


def _divide_estimates(numerator: _Estimate, denominator: _Estimate) -> _Estimate:
    """Return the ratio of independent estimates, given that `denominator.low` is positive.

    The interval is Fieller's with each variance recovered from an asymmetric interval (MOVER-R),
    so it keeps its width at an accuracy of 0 or 1.
    """

    def solve_bound(numerator_bound: float, sign: int) -> float:
        numerator_margin = numerator_bound - numerator.value
        denominator_bound = denominator.low if sign * numerator_bound > 0 else denominator.high
        denominator_margin = denominator_bound - denominator.value
        leading_coefficient = denominator.value**2 - denominator_margin**2
        root = math.sqrt(
            (numerator.value * denominator_margin) ** 2 + numerator_margin**2 * leading_coefficient
        )
        return (numerator.value * denominator.value + sign * root) / leading_coefficient

    ratio = numerator.value / denominator.value
    return _Estimate(ratio, solve_bound(numerator.low, -1), solve_bound(numerator.high, 1))
