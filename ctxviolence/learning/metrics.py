"""The Bus Violence paper's five metrics, confidence intervals and paired tests.

A score above zero is a positive prediction (an alarm). Scores have the shape (runs, clips): all
runs score the same clips.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from ctxviolence.support.arrays import Array, BoolArray, FloatArray

METRICS = ("accuracy", "f1", "false_alarm", "miss_alarm", "roc_auc")


def compute_run_metrics(scores: FloatArray, labels: BoolArray) -> dict[str, FloatArray]:
    """Return each of `METRICS` for each run. A metric that needs an absent class is NaN."""
    predictions = scores > 0
    true_positives = predictions[:, labels].sum(axis=1)
    false_positives = predictions[:, ~labels].sum(axis=1)
    positive_count = labels.sum()
    negative_count = (~labels).sum()
    rank_sums = stats.rankdata(scores, axis=1)[:, labels].sum(axis=1)
    mann_whitney_u = rank_sums - positive_count * (positive_count + 1) / 2
    with np.errstate(invalid="ignore", divide="ignore"):
        return {
            "accuracy": (predictions == labels).mean(axis=1),
            "f1": 2 * true_positives / (true_positives + false_positives + positive_count),
            "false_alarm": false_positives / negative_count,
            "miss_alarm": (positive_count - true_positives) / positive_count,
            "roc_auc": mann_whitney_u / (positive_count * negative_count),
        }


def compute_clip_accuracy(scores: FloatArray, labels: BoolArray) -> FloatArray:
    """Return the fraction of runs that classified each clip correctly."""
    clip_accuracy: FloatArray = ((scores > 0) == labels).mean(axis=0)
    return clip_accuracy


def compute_wilson_interval(
    clip_accuracy: FloatArray,
    units: Array,
    confidence_level: float = 0.95,
    *,
    design_effect: float = 1.0,
) -> tuple[float, float]:
    """Return a cluster-robust Wilson interval for the mean of `clip_accuracy`.

    A clip counts once, however many runs scored it. Clips with equal `units` (a group, or copies)
    form a cluster: the more their errors correlate, the wider the interval. If the values are
    weighted, `design_effect` is Kish's, and divides the upper limit of the effective sample size.
    """
    mean = float(clip_accuracy.mean())
    clip_count = len(clip_accuracy)
    residuals = np.bincount(np.unique(units, return_inverse=True)[1], clip_accuracy - mean)
    unit_count = len(residuals)
    if unit_count < 2:
        return 0.0, 1.0
    variance = float(residuals @ residuals) * unit_count / (unit_count - 1) / clip_count**2
    sample_size = unit_count / design_effect
    if variance > 1e-12:
        sample_size = min(clip_count / design_effect, mean * (1 - mean) / variance)
    ratio = float(stats.t.ppf((1 + confidence_level) / 2, unit_count - 1)) ** 2 / sample_size
    margin = float(np.sqrt(ratio * mean * (1 - mean) + ratio**2 / 4))
    centre = mean + ratio / 2
    return max(0.0, (centre - margin) / (1 + ratio)), min(1.0, (centre + margin) / (1 + ratio))


def compute_balanced_accuracy(
    clip_accuracy: FloatArray, labels: BoolArray, units: Array, confidence_level: float
) -> tuple[float, float, float]:
    """Return the mean of the two classes' recalls, and its interval by Newcombe's method."""
    recalls = np.array([clip_accuracy[mask].mean() for mask in (labels, ~labels)])
    bounds = [
        compute_wilson_interval(clip_accuracy[mask], units[mask], confidence_level)
        for mask in (labels, ~labels)
    ]
    lower_margin, upper_margin = np.hypot(*(np.array(bounds) - recalls[:, None])) / 2
    mean = recalls.mean()
    return float(mean), float(mean - lower_margin), float(mean + upper_margin)


@dataclass(frozen=True)
class AccuracyDifference:
    """A difference in accuracy, with its 95 % confidence interval and two-sided p-value."""

    mean: float
    low: float
    high: float
    p_value: float


def compute_paired_difference(first: FloatArray, second: FloatArray) -> AccuracyDifference:
    """Return `first - second` by a paired t-test. Both are per-clip accuracy on the same clips."""
    differences = first - second
    mean = float(differences.mean())
    standard_error = float(differences.std(ddof=1) / np.sqrt(len(differences)))
    if standard_error < 1e-12:  # the t-test is undefined at zero variance, so use the sign test
        p_value = min(1.0, 2 * 0.5 ** len(differences)) if mean else 1.0
        return AccuracyDifference(mean, mean, mean, p_value)
    distribution = stats.t(len(differences) - 1)
    margin = float(distribution.ppf(0.975)) * standard_error
    p_value = float(2 * distribution.sf(abs(mean) / standard_error))
    return AccuracyDifference(mean, mean - margin, mean + margin, p_value)


def apply_holm_correction(p_values: FloatArray) -> FloatArray:
    """Adjust `p_values` for multiple comparisons by Holm's method."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
