"""End-to-end tests of `train`, `predict`, `scan` and `calibrate` with the robust preset."""

import csv
import json
import os
import shutil
from dataclasses import replace

import av
import numpy as np
import pytest

from ctxviolence import (
    ModelError,
    Options,
    Predictor,
    calibrate,
    export,
    load_model,
    preview,
    scan,
    train,
)
from ctxviolence.cameras.model import to_probability
from ctxviolence.cameras.training import train as training
from tests.footage import encode_video, make_scene, write_recording


@pytest.fixture
def run_scan(toy_model, robust, tmp_path):
    return lambda videos, **overrides: scan(
        overrides.pop("model", toy_model),
        videos,
        options=robust,
        store=tmp_path / "s.db",
        **overrides,
    )


def test_prediction_matches_the_score_of_the_training_embedding(
    toy_model, toy_dataset, robust, tmp_path
):
    export(tmp_path / "e.npz", store=toy_model.with_name("store.db"))
    arrays = np.load(tmp_path / "e.npz")
    predictor = Predictor(toy_model, options=robust)
    assert predictor.model.held_out.roc_auc == 1
    for path, label, embedding in zip(
        arrays["path"], arrays["label"], arrays["embedding"], strict=True
    ):
        prediction = predictor.predict(path)
        assert prediction.violent == label
        if len(prediction.windows) == 1:
            assert prediction.probability == pytest.approx(
                to_probability(predictor.model.score(embedding)), abs=1e-5
            )
    assert predictor.predict(make_scene("violent", 12, 5), fps=25).violent


def test_predict_detects_a_short_fight_and_reports_damaged_files(
    toy_model, random_weights, cli, tmp_path
):
    write_recording(tmp_path / "long.mp4", ("calm", 6), ("violent", 2), ("calm", 2))
    truncated = write_recording(tmp_path / "cut.mkv", ("calm", 4))
    os.truncate(truncated, truncated.stat().st_size // 2)
    (tmp_path / "junk.mp4").write_text("junk")
    names = ["long.mp4", "cut.mkv", "junk.mp4", "missing.mp4"]
    result = cli("predict", toy_model, *names, "--json", "--weights", random_weights, status=1)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["path"] for line in lines] == names
    assert lines[0]["violent"] is True and lines[0]["peak_seconds"] == 7
    assert all(set(line) == {"path", "error"} for line in lines[1:])


def test_model_with_other_weights_damage_or_newer_format_is_rejected(
    toy_model, random_weights, tmp_path, cli
):
    shutil.copy(random_weights / "flow_imagenet.pt", tmp_path / "rgb_imagenet.pt")
    with pytest.raises(ModelError, match="trained with"):
        Predictor(toy_model, options=Options(weights=tmp_path))
    text = toy_model.read_text()
    expected_errors = {
        text[:900]: "damaged",
        text.replace('"intercept": ', '"intercept": 1e3, "x": '): "damaged",
        "[]": "damaged",
        text.replace('"format": ', '"format": 9'): "upgrade",
    }
    for content, expected_error in expected_errors.items():
        (tmp_path / "model").write_text(content)
        with pytest.raises(ModelError, match=expected_error):
            load_model(tmp_path / "model")
    assert "--starter" in cli("predict", "absent", "a.mp4", status=1).stderr
    assert "held-out recall 100.0%" in cli("info", toy_model).stdout


def test_starter_dataset_is_fetched(toy_model, toy_dataset, robust, tmp_path, monkeypatch):
    monkeypatch.setattr(
        training, "fetch_dataset", lambda name, to: {"surveillance-fight": toy_dataset}[name]
    )
    store = shutil.copy(toy_model.with_name("store.db"), tmp_path)
    assert train(starter=True, options=robust, store=store).model == load_model(toy_model)


def test_scan_merges_across_files_and_rescan_uses_the_store(run_scan, tmp_path, monkeypatch):
    door = tmp_path / "day/door"
    yard = tmp_path / "day/yard"
    write_recording(
        door / "20270102_120000.mp4", ("idle", 4), ("violent", 3), ("calm", 6), ("violent", 2)
    )
    write_recording(door / "20270102_120015.mp4", ("violent", 2), ("idle", 6), ("violent", 2))
    write_recording(door / "20270102_130000.mp4", ("violent", 2))
    encode_video(
        yard / "gap.mkv",
        make_scene("calm", 100),
        timestamps=np.arange(100) / 25 + 30 * (np.arange(100) >= 50),
    )
    (yard / "junk.mp4").write_text("junk")
    result = run_scan(tmp_path / "day", out=tmp_path / "out", timezone="+01:00")
    rows = list(csv.DictReader((tmp_path / "out/incidents.csv").read_text().splitlines()))
    times = [(float(row["start_seconds"]), float(row["end_seconds"])) for row in rows]
    assert np.abs(np.array(times) - [(4, 7), (13, 17), (8, 10), (0, 2)]).max() <= 1
    assert rows[3]["clock_time"] == "2027-01-02 13:00:00+01:00"
    assert rows[1]["end_video"].endswith("120015.mp4")
    assert result.gaps == [(yard / "gap.mkv", 2, 32)]
    assert list(result.failures) == [yard / "junk.mp4"]
    assert result.uncalibrated == ["door", "yard"]
    assert result.recordings[0].windows[0].score == -np.inf
    with av.open(tmp_path / "out" / rows[0]["clip"]) as clip:
        assert clip.streams.video[0].cctx.name == "h264" and 4 < clip.duration / 1e6 < 8
    monkeypatch.setattr("ctxviolence.pipeline.workers.run_jobs", None)
    assert list(run_scan(door, threshold=0.999999, out=tmp_path / "out")) == []
    assert (tmp_path / "out" / rows[0]["clip"]).exists()


def test_calibration_applies_only_to_its_camera(toy_model, robust, run_scan, tmp_path):
    write_recording(tmp_path / "calm/Busy/a.mp4", ("violent", 12))  # normal for this camera
    write_recording(tmp_path / "calm/dark/a.mp4", ("idle", 12))
    result = calibrate(
        toy_model,
        tmp_path / "calm",
        false_alarms_per_hour=1000,
        options=robust,
        store=tmp_path / "s.db",
    )
    (warning,) = result.warnings
    assert result.cameras == ["busy"] and warning.startswith("dark") and "too static" in warning
    result.model.save(tmp_path / "model")
    assert load_model(tmp_path / "model") == result.model
    video = tmp_path / "calm/Busy/a.mp4"
    calibrated_median, uncalibrated_median = (
        np.median([w.score for w in run_scan(source, model=result.model).recordings[0].windows])
        for source in (video, f"other={video}")
    )
    assert calibrated_median == pytest.approx(result.model.held_out.calm_median)
    assert calibrated_median < result.model.threshold < uncalibrated_median


def test_preview_draws_the_score(toy_model, toy_dataset, robust, tmp_path):
    options = replace(robust, backup="none")
    assert preview(
        toy_dataset / "violent/2.mp4", tmp_path / "p.mp4", model=toy_model, options=options
    ).prediction.violent
    with av.open(tmp_path / "p.mp4") as file:
        red, green, _ = next(file.decode()).to_ndarray(format="rgb24")[13, 310]
    assert red > 200 > 120 > green
