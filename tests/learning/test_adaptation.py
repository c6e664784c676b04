import numpy as np
import pytest

from ctxviolence.learning.adaptation import estimate_score_shift


@pytest.mark.parametrize("prevalence", [0, 0.05, 0.5])
@pytest.mark.parametrize("shift", [-8, 0, 8])
def test_score_shift_is_recovered_at_any_prevalence_up_to_half(prevalence, shift):
    rng = np.random.default_rng(0)
    negative_scores = rng.normal(-1, 1, 2000)
    positive_scores = rng.normal(1, 1, 2000)
    camera_scores = rng.normal(np.where(rng.random(2000) < prevalence, 1, -1)) + shift
    estimate = estimate_score_shift(negative_scores, positive_scores, camera_scores)
    assert estimate == pytest.approx(shift, abs=1.1 if shift else 0.15)
