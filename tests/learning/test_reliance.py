"""The context reliance score, on simulated models whose reliance is known."""

import numpy as np
import pytest

from ctxviolence.learning.reliance import ClipOutcomes, compute_context_reliance


def simulate_reliance(
    rng, reliance, clip_count=200, accuracy=0.9, violent_fraction=0.5, bias=0.0, paired_noise=False
):
    """Score a model that reads the background with probability `reliance`, else the people.

    It errs with probability `1 - accuracy`, and raises an alarm regardless with probability `bias`.
    With `paired_noise`, the two clips of a swap share these random draws.
    """
    labels = rng.random(clip_count) < violent_fraction
    indices = np.arange(clip_count)
    background_labels = labels[indices ^ 1]
    units = indices // 2
    draws = rng.random((3, clip_count))[:, units if paired_noise else indices]
    predictions = np.where(draws[0] < reliance, background_labels, labels) ^ (draws[1] > accuracy)
    is_correct = (predictions | (draws[2] < bias)) == labels
    masks = (labels != background_labels, labels == background_labels)
    return compute_context_reliance(
        *(ClipOutcomes(is_correct[mask].astype(float), labels[mask], units[mask]) for mask in masks)
    )


@pytest.mark.parametrize("reliance", [0, 0.3, 1])
@pytest.mark.parametrize(
    "settings", [{"accuracy": 1}, {"accuracy": 0.75}, {"bias": 0.4, "violent_fraction": 0.2}]
)
def test_score_equals_reliance_despite_errors_bias_and_imbalance(reliance, settings):
    result = simulate_reliance(np.random.default_rng(0), reliance, 200_000, **settings)
    assert result.score == pytest.approx(reliance, abs=0.015)


@pytest.mark.parametrize(
    ("reliance", "settings"),
    [
        (0, {}),
        (1, {"accuracy": 0.8, "paired_noise": True}),
        (0.3, {"paired_noise": True}),
        (0.05, {"accuracy": 0.99, "clip_count": 60}),
        (0.3, {"bias": 0.3, "violent_fraction": 0.25}),
    ],
)
def test_interval_has_nominal_coverage(reliance, settings):
    rng = np.random.default_rng(0)
    results = [simulate_reliance(rng, reliance, **settings) for _ in range(400)]
    lows, highs = np.array([result.interval for result in results if result.interval]).T
    assert len(lows) > 300
    assert np.mean((lows <= reliance) & (reliance <= highs)) >= 0.93
    assert np.median(highs - lows) < 1  # an interval that spans 0 to 1 is uninformative


def test_model_at_chance_rarely_gets_a_score():
    rng = np.random.default_rng(0)
    results = [simulate_reliance(rng, 0.5, accuracy=0.5) for _ in range(400)]
    assert np.mean([result.score is not None for result in results]) < 0.045
    assert any("not clearly above chance" in result.note for result in results)


def test_interval_is_wider_if_the_clips_of_a_swap_share_their_errors():
    def compute_width(paired_noise):
        rng = np.random.default_rng(0)
        low, high = simulate_reliance(rng, 0.3, 4000, paired_noise=paired_noise).interval
        return high - low

    assert compute_width(True) / compute_width(False) == pytest.approx(np.sqrt(2), rel=0.1)


def test_perfect_model_has_an_interval_of_nonzero_width():
    result = simulate_reliance(np.random.default_rng(0), 0, accuracy=1)
    low, high = result.interval
    assert result.score == 0 and -0.15 < low < -0.02 and 0.02 < high < 0.15


def test_missing_label_combination_gives_no_score():
    outcomes = ClipOutcomes(np.ones(20), np.arange(20) < 10, np.arange(20) // 2)
    for same_class in (None, outcomes._replace(labels=np.arange(20) < 2)):
        result = compute_context_reliance(outcomes, same_class)
        assert result.score is None and "fewer than 2 pairs" in result.note
        assert str(result).startswith("cannot tell (n = ")
