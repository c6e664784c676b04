"""Calibration with synthetic scores, mostly on footage too short for the requested rate."""

from dataclasses import replace

import numpy as np
import pytest

from ctxviolence import Calibration, Scored, calibrate, load_model
from ctxviolence.cameras.incidents import NO_ALARM_SCORE, merge_windows
from ctxviolence.cameras.training.calibrate import StreamFootage
from ctxviolence.cameras.training.camera_fitting import (
    NegativeFootage,
    calibrate_camera,
    fit_calibration,
    transfer_calibration,
)
from ctxviolence.cli.models import print_model
from ctxviolence.store.recordings import EmbeddedWindow
from tests.conftest import ROOT
from tests.footage import write_recording


def load_frozen_model(format_version):
    model = load_model(ROOT / f"tests/store/frozen/model-{format_version}.json")
    return replace(model, cameras={})


def make_windows(scores):
    return [Scored(start, start + 2, score) for start, score in enumerate(scores)]


def make_footage(seconds, mean_score):
    windows = make_windows(np.random.default_rng(0).normal(size=seconds - 1) + mean_score)
    return NegativeFootage(lambda model: [windows], lambda index, window: None)


def test_false_alarm_rate_generalizes_to_new_footage():
    random = np.random.default_rng(0)
    fitted, held_out = (make_windows(random.normal(3, 1, 5 * 3600)) for _ in range(2))
    calibration, warnings = fit_calibration([fitted], negative_median=-2, false_alarms_per_hour=6)
    assert calibration.supported and not warnings
    assert calibration.shift == pytest.approx(5, abs=0.1)
    assert 15 <= len(merge_windows(held_out, calibration.threshold + calibration.shift)) <= 45


@pytest.mark.parametrize(("format_version", "feature_count"), [(2, 400), (4, 12826)])
@pytest.mark.parametrize("mean_score", [-20, 0, 20])
def test_short_footage_changes_no_score_or_threshold(format_version, feature_count, mean_score):
    model = load_frozen_model(format_version)
    calibration, (warning,) = calibrate_camera(model, "door", make_footage(60, mean_score), 1)
    calibrated_model = replace(model, cameras={"door": calibration})
    embedding = np.arange(feature_count) % 7 / 7
    assert calibrated_model.score(embedding, "door") == model.score(embedding)
    assert calibrated_model.threshold_for("door") == model.threshold
    assert not calibration.supported and "takes 180.0 minutes" in warning


@pytest.mark.parametrize(("seconds", "is_raised"), [(599, False), (600, True)])
def test_threshold_is_raised_only_from_three_expected_alarms(seconds, is_raised):
    model = load_frozen_model(2)
    calibration, _ = calibrate_camera(model, "door", make_footage(seconds, 20), 18)
    assert (calibration.threshold + calibration.shift > model.threshold) == is_raised
    assert calibration.supported == is_raised


@pytest.mark.parametrize(
    ("previous_hours", "previous_shift", "is_retained"),
    [(4, 20, True), (0.1, -20, True), (0.1, 20, False)],
)
def test_short_footage_resets_only_a_threshold_raised_on_short_footage(
    previous_hours, previous_shift, is_retained
):
    previous = Calibration(previous_shift, 1, 1, previous_hours, supported=previous_hours > 3)
    model = replace(load_frozen_model(2), cameras={"door": previous})
    calibration, _ = calibrate_camera(model, "door", make_footage(60, 20), 1)
    neutral = Calibration(0, model.threshold, 1, 1 / 60, supported=False)
    assert calibration == (previous if is_retained else neutral)


def test_neutral_calibration_follows_an_updated_threshold(capsys):
    model = load_frozen_model(2)
    calibration, _ = calibrate_camera(model, "door", make_footage(60, 20), 1)
    assert transfer_calibration(calibration, model, replace(model, threshold=-3)).threshold == -3
    print_model(replace(model, cameras={"door": calibration}))
    assert "Camera door: the model's threshold, since 1.0 minutes" in capsys.readouterr().out


def test_static_footage_gives_no_calibration():
    footage = make_footage(20000, NO_ALARM_SCORE)
    calibration, (warning,) = calibrate_camera(load_frozen_model(2), "door", footage, 1)
    assert calibration is None and "too static" in warning


def test_hash_of_unused_footage_is_not_recorded(scanner, tmp_path):
    video = write_recording(tmp_path / "door/a.mp4", ("calm", 12))
    for rate, expected_count in ((1, 0), (1000, 1)):
        result = calibrate(scanner.model, video, false_alarms_per_hour=rate, store=scanner.store)
        assert len(result.model.seen) == expected_count


def test_default_stream_duration_supports_the_rate(scanner, serve, monkeypatch):
    def read_streams(cameras, recipe, minutes, options):
        starts = range(round(60 * minutes) - 1)
        windows = [EmbeddedWindow(start, start + 2, np.array([start % 7, 0])) for start in starts]
        return {"door": StreamFootage(windows)}

    monkeypatch.setattr("ctxviolence.cameras.training.calibrate.read_streams", read_streams)
    result = calibrate(
        scanner.model, f"door={serve(None)}", false_alarms_per_hour=6, store=scanner.store
    )
    assert (result.model.cameras["door"].hours, result.warnings) == (0.5, [])
