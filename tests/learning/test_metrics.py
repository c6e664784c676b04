import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as reference

from ctxviolence.learning import metrics


@given(st.integers(0, 10**6))
def test_metrics_equal_sklearn_metrics(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(30) < 12
    scores = rng.integers(-3, 4, 30).astype(float)
    (tn, fp), (fn, tp) = reference.confusion_matrix(labels, scores > 0)
    expected = {
        "accuracy": reference.accuracy_score(labels, scores > 0),
        "f1": reference.f1_score(labels, scores > 0),
        "false_alarm": fp / (fp + tn),
        "miss_alarm": fn / (tp + fn),
        "roc_auc": reference.roc_auc_score(labels, scores),
    }
    actual = metrics.compute_run_metrics(scores[None], labels)
    assert {name: values[0] for name, values in actual.items()} == pytest.approx(expected)


@pytest.mark.parametrize("copy_count", [1, 10])
def test_wilson_interval_counts_each_unit_once(copy_count):
    units = np.repeat(np.arange(200), copy_count)
    actual = metrics.compute_wilson_interval((units % 5 > 0).astype(float), units)
    expected = stats.binomtest(160, 200).proportion_ci(method="wilson")
    assert actual == pytest.approx(expected, abs=0.002)


def test_paired_difference_equals_scipy_t_test():
    first, second = np.random.default_rng(0).random((2, 50))
    actual = metrics.compute_paired_difference(first, second)
    expected = stats.ttest_rel(first, second)
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert (actual.low, actual.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert metrics.compute_paired_difference(first, first).p_value == 1


def test_holm_correction_is_monotonic_in_p_value():
    adjusted = metrics.apply_holm_correction(np.array([0.04, 0.01, 0.03]))
    assert adjusted == pytest.approx([0.06, 0.03, 0.06])
