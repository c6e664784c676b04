"""The camera preset from training to a scan, with stub networks that measure motion."""

import csv
import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from ctxviolence import (
    Archive,
    DatasetError,
    ModelError,
    Predictor,
    VideoError,
    calibrate,
    classify,
    evaluate,
    extract,
    load_model,
    measure_reliance,
    scan,
    train,
)
from ctxviolence.backbones import robust
from ctxviolence.backbones.camera import layout, streams
from ctxviolence.backbones.camera.layout import load_prompts
from ctxviolence.cameras.recordings.index import get_smoothed_windows
from ctxviolence.cameras.windows.embedder import WindowEmbedder, get_window_embedder
from ctxviolence.cameras.windows.motion_gate import TOO_DARK, TOO_SLOW
from ctxviolence.pipeline.clip_job import get_shared_embedder
from ctxviolence.runtime import Runtime
from ctxviolence.store.database import open_store
from ctxviolence.store.recordings import StoredWindows
from ctxviolence.video.hashing import compute_content_hash
from ctxviolence.weights.directory import WeightsDirectory
from tests.cameras.conftest import ThreadWorker
from tests.conftest import ROOT, send_response
from tests.footage import encode_video, make_scene, make_texture, write_recording
from tests.scenes import write_tracks
from tests.stores import CAMERA_RECIPE

FIGHT_FRAMES = make_scene("violent", 75)
PROJECTION = np.random.default_rng(0).normal(size=(3, layout.I3D_FEATURE_COUNT))
TEXT_EMBEDDINGS = np.random.default_rng(1).normal(size=(1, len(load_prompts()), 512)) / 500


def load_stub_network(runtime, spec):
    def run_i3d(crops):
        """Shaking makes the difference at a lag of 1 frame as large as that at 4."""
        pixels = crops[:, :, ::4, ::4].astype(float)
        lag_1, lag_4 = (
            np.abs(pixels[:, n:] - pixels[:, :-n]).mean(axis=(1, 2, 3, 4)) for n in (1, 4)
        )
        shaking = np.tanh(8 * (lag_1 / (lag_4 + 0.1) - 0.6))
        return (np.exp(np.column_stack([shaking, np.ones((len(crops), 2))]) @ PROJECTION / 2),)

    def run_xclip(crops):
        return np.tile(PROJECTION[0, :512], (len(crops), 1)), TEXT_EMBEDDINGS

    return run_xclip if "Prompted" in spec.builder else run_i3d


@pytest.fixture(scope="module", autouse=True)
def stub_runtime():
    def start_workers(*_):
        return nullcontext([ThreadWorker(WeightsDirectory.from_option())])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "load_network", load_stub_network)
        patch.setattr(Runtime, "prefers_layers", lambda _: False)
        patch.setattr("ctxviolence.cameras.model.Model.check_weights", lambda *_: None)
        patch.setattr("ctxviolence.pipeline.workers.start_workers", start_workers)
        for name in ("cameras.training.train.make_recipes", "pipeline.extract.make_study_recipes"):
            patch.setattr(f"ctxviolence.{name}", lambda *_: [CAMERA_RECIPE])
        patch.setattr("ctxviolence.backbones.camera.streams._XCLIP_SIDE", 32)
        patch.setattr(streams, "INPUT_SIDE", robust.INPUT_SIDE // 2)  # to save time
        yield
    get_shared_embedder.cache_clear()
    get_window_embedder.cache_clear()


@pytest.fixture(scope="module")
def training_store(tmp_path_factory):
    return tmp_path_factory.mktemp("camera") / "s.db"


@pytest.fixture(scope="module")
def model(toy_dataset, training_store, stub_runtime):
    return train(toy_dataset, store=training_store).model


def make_distant_scene(*parts):
    frames = np.concatenate([make_scene(kind, 25 * seconds) for kind, seconds in parts])
    canvas = np.repeat(make_texture(5, 270, 480, 60)[None], len(frames), axis=0)
    canvas[:, 160:256, 340:468] = frames
    return canvas


def test_model_has_metrics_and_round_trips_through_its_file(model, tmp_path):
    assert (model.held_out.roc_auc, model.held_out.miss_alarm) == (1, 0)
    assert model.head.slow_i3d != model.head.i3d and model.lone_penalty > 0
    model.save(tmp_path / "model")
    assert load_model(tmp_path / "model") == model


def test_dark_clip_is_excluded_with_a_warning(
    model, toy_dataset, training_store, notices, tmp_path
):
    dataset = shutil.copytree(toy_dataset, tmp_path / "toy")
    encode_video(dataset / "violent/dark.mp4", make_scene("violent", 50) // 60)
    assert train(dataset, store=training_store).model.held_out == model.held_out
    assert f"dark.mp4 ({TOO_DARK})" in notices.text


def test_reliance_excludes_training_clips_and_does_not_score_unjudged_ones(
    model, toy_dataset, tmp_path
):
    directory = tmp_path / "clips"
    encode_video(directory / "violent/new.mp4", make_scene("violent", 50, seed=101))
    encode_video(directory / "calm/new.mp4", make_scene("calm", 50, seed=102))
    encode_video(directory / "calm/dark.mp4", make_scene("calm", 50, seed=103) // 60)
    encode_video(directory / "calm/slow.mp4", make_scene("calm", 3, seed=104, fps=1), fps=1)
    shutil.copy(toy_dataset / "violent/2.mp4", directory / "violent/trained.mp4")
    tracks = tmp_path / "tracks"
    for path in directory.glob("*/*.mp4"):
        write_tracks(tracks / path.relative_to(directory).with_suffix(".txt"), range(3))
    report = measure_reliance(
        model, directory, keep="people", tracks=tracks, store=tmp_path / "s.db", out=None
    )
    unmasked = report.accuracies[0]
    assert report.training_clip_counts == {"clips": 1} and not report.failures
    assert (unmasked.clip_count, unmasked.accuracy, unmasked.not_judged_count) == (2, 1, 2)


def test_incident_evidence_locates_the_fight(model, tmp_path):
    video = encode_video(
        tmp_path / "door/a.mp4", make_distant_scene(("calm", 4), ("violent", 4), ("idle", 3))
    )
    (incident,) = scan(model, video, out=tmp_path / "out", store=tmp_path / "s.db")
    assert 3 <= incident.start_seconds <= 5 and 7 <= incident.end_seconds <= 9
    left, top, right, bottom = incident.evidence.region
    assert 0.6 < left < 0.8 < 0.9 < right and 0.45 < top < 0.7 < 0.85 < bottom
    (archived,) = Archive(tmp_path / "out").incidents()
    assert archived.evidence == incident.evidence == Predictor(model).predict(video).evidence
    (row,) = csv.DictReader((tmp_path / "out/incidents.csv").read_text("utf-8-sig").splitlines())
    assert row["actions"].split("; ") == list(incident.evidence.actions)
    snapshot = Image.open(archived.clips[0].with_suffix(".jpg"))
    red, green, _ = snapshot.getpixel(
        (left * snapshot.width + 1, (top + bottom) / 2 * snapshot.height)
    )
    assert red > 180 > 110 > green


@pytest.mark.parametrize(("divisor", "fps", "cause"), [(60, 25, TOO_DARK), (1, 1, TOO_SLOW)])
def test_dark_or_slow_footage_is_not_classified_as_non_violent(
    divisor, fps, cause, model, tmp_path
):
    frames = make_scene("violent", 4 * fps, fps=fps) // divisor
    video = encode_video(tmp_path / "calm/a.mp4", frames, fps=fps)
    store = tmp_path / "s.db"
    for source in (video, frames):
        with pytest.raises(VideoError, match=cause):
            Predictor(model).predict(source, fps=fps)
    for _ in range(2):  # the second time from the store
        result = scan(model, video, store=store, scores=tmp_path / "scores.csv")
        assert result.recordings[0].unread == [(0, 4, cause)] and not list(result)
        (line,) = (tmp_path / "scores.csv").read_text().splitlines()[1:]
        assert line.endswith(f"not judged: {cause}")
    figures = evaluate(model, video.parent, store=store).results[0].own
    assert (figures.calm_hours, figures.calm_videos_flagged) == (0, None)


def list_fully_embedded_starts(video, store):
    """Return the starts of the stored windows that have a full embedding."""
    with open_store(store) as database:
        windows = StoredWindows(database, compute_content_hash(video), CAMERA_RECIPE).read_all()
        return [w.start for w in windows if not layout.is_prefilter_only(w.embedding)]


def test_prefiltered_windows_are_fully_embedded_only_on_demand(model, tmp_path, monkeypatch):
    parts = ("calm", 7), ("violent", 3), ("calm", 7.3)
    video = write_recording(tmp_path / "a.mp4", *parts)
    store = tmp_path / "s.db"
    expected = Predictor(model).predict(video).windows
    default_scan = scan(model, video, store=store, out=tmp_path / "out")
    prefiltered_starts = {window.start for window in expected} - set(
        list_fully_embedded_starts(video, store)
    )
    assert len(prefiltered_starts) >= 4 and not prefiltered_starts & {7, 8}
    with monkeypatch.context() as patch:
        patch.setattr("ctxviolence.pipeline.workers.start_workers", None)  # every window is stored
        assert len(list(scan(model, video, store=store, threshold=0.7))) == 1
    embed = WindowEmbedder.embed
    embedded_starts = []
    monkeypatch.setattr(
        WindowEmbedder, "embed", lambda *a: embedded_starts.append(a[1]) or embed(*a)
    )
    thorough_scan = scan(model, video, store=store, thorough=True)
    assert sorted(embedded_starts) == sorted(prefiltered_starts)
    assert get_smoothed_windows(thorough_scan.recordings[0]) == expected
    expected_intervals = [span[:2] for _, span in thorough_scan.iter_alarms()]
    assert [span[:2] for _, span in default_scan.iter_alarms()] == expected_intervals != []


def test_thorough_scan_decodes_windows_previously_skipped_as_idle(model, tmp_path, monkeypatch):
    frames = np.concatenate(
        [np.repeat(FIGHT_FRAMES[:1], 250, axis=0), FIGHT_FRAMES, FIGHT_FRAMES[[-1] * 250]]
    )
    video = encode_video(tmp_path / "a.mp4", frames, options={"g": "25"})
    store = tmp_path / "s.db"
    with monkeypatch.context() as patch:
        patch.setattr(
            "ctxviolence.cameras.windows.sampler._diff_rows", lambda *_: np.zeros(9, bool)
        )
        patch.setattr("ctxviolence.cameras.windows.sampler._has_small_packets", lambda *_: True)
        assert list(scan(model, video, store=store)) == []
    assert len(list(scan(model, video, store=store, thorough=True))) == 1
    monkeypatch.setattr(
        "ctxviolence.pipeline.workers.start_workers", None
    )  # every window is stored
    assert len(list(scan(model, video, store=store, thorough=True))) == 1


def test_evaluate_reuses_embeddings_beside_idle_windows(model, tmp_path, monkeypatch):
    frames = np.concatenate([FIGHT_FRAMES, FIGHT_FRAMES[[-1] * 400]])
    video = encode_video(tmp_path / "violent/a.mp4", frames, options={"g": "25"})
    store = tmp_path / "s.db"

    def read_stored_windows():
        with open_store(store) as database:
            return list(
                StoredWindows(database, compute_content_hash(video), CAMERA_RECIPE).read_all()
            )

    scan(model, video, store=store, threshold=1e-9)
    windows_before = read_stored_windows()
    assert any(window.is_idle for window in windows_before)
    assert windows_before[0].embedding is not None
    embed = WindowEmbedder.embed
    embedded_clips = []
    monkeypatch.setattr(
        WindowEmbedder, "embed", lambda *a: embedded_clips.append(a[3]) or embed(*a)
    )
    assert evaluate(model, video, store=store).results[0].own.found == 1
    assert not any(embedded_clips)
    assert [(w.start, w.embedding is None, w.is_idle) for w in read_stored_windows()] == [
        (w.start, w.embedding is None, False) for w in windows_before
    ]


def test_evaluate_applies_the_prefilter_as_scan_does(model, tmp_path):
    video = encode_video(tmp_path / "violent/a.mp4", FIGHT_FRAMES)
    store = tmp_path / "s.db"
    prefilter = replace(model.prefilter, i3d=(0,) * layout.I3D_FEATURE_COUNT + (-99,))
    model = replace(model, prefilter=replace(prefilter, xclip=(0,) * 512 + (-99,)))
    assert list(scan(model, video, store=store)) == []
    assert evaluate(model, video, store=store).results[0].own.found == 0
    assert evaluate(model, video, store=store, thorough=True).results[0].own.found == 1


def test_low_threshold_completes_boundary_windows(model, tmp_path):
    frames = make_scene("calm", 150)
    store = tmp_path / "s.db"
    videos = [
        encode_video(tmp_path / f"door/{n}.mp4", frames[75 * n : 75 * n + 75]) for n in (0, 1)
    ]
    scan(model, videos, store=store, threshold=1 - 1e-9)
    assert list_fully_embedded_starts(videos[0], store) == []
    resumed = scan(model, videos, store=store, threshold=1e-9).recordings[0]
    fresh = scan(model, videos, store=tmp_path / "new.db", thorough=True).recordings[0]
    assert (resumed.windows, resumed.joining) == (fresh.windows, fresh.joining) and resumed.joining


def test_file_is_restarted_if_a_stored_window_cannot_be_reread(model, tmp_path, monkeypatch):
    video = write_recording(tmp_path / "a.mp4", ("calm", 4))
    store = tmp_path / "s.db"
    scan(model, video, store=store, threshold=1 - 1e-9)
    monkeypatch.setattr("ctxviolence.cameras.windows.sampler.reread_windows", lambda *_: [])
    scan(model, video, store=store, thorough=True)
    assert list_fully_embedded_starts(video, store) == [0, 1, 2]


def test_classify_accepts_the_camera_preset(toy_dataset, tmp_path):
    extract(toy_dataset, store=tmp_path / "s.db")
    study = classify(store=tmp_path / "s.db", out=None, repeats=1, classifiers="logreg")
    assert study.results[0].mean() == 1


def test_calibration_adapts_the_head_keeps_recall_and_survives_an_update(
    model, tmp_path, monkeypatch
):
    # With no minimum duration, a few seconds of footage can set a threshold.
    monkeypatch.setattr("ctxviolence.cameras.training.camera_fitting.MIN_EXPECTED_ALARMS", 0)
    store = tmp_path / "s.db"
    out = tmp_path / "out"
    negatives = write_recording(tmp_path / "door/a.mp4", ("calm", 14))
    old_model = calibrate(model, f"door={negatives}", store=store).model
    assert old_model.calibration("door").head not in (None, model.head)
    for day in range(4):
        fight = make_scene("violent", 75, seed=day)
        encode_video(
            tmp_path / f"later/{day}.mp4", np.concatenate([make_scene("calm", 75, seed=day), fight])
        )
    cameras = [f"door={tmp_path}/later/0.mp4", *(f"{n}={tmp_path}/later/{n}.mp4" for n in "123")]
    assert len(list(scan(old_model, cameras, out=out, store=store))) == 4
    archive = Archive(out)
    for incident in archive.incidents():
        archive.decide(incident.id, "confirmed")
    for video in (tmp_path / "later").iterdir():
        video.unlink()
    result = train(out, update=old_model, store=store)
    assert (result.comparison.confirmed, result.comparison.new_found) == (4, 4)
    new_model = result.model
    assert new_model.held_out.non_violent == 8 < new_model.held_out.violent
    assert new_model.trained_on[-1] == "out"
    mixed = write_recording(tmp_path / "b.mp4", ("calm", 5), ("violent", 3))
    (incident,) = scan(new_model, f"door={mixed}", store=store)
    assert incident.calibrated and incident.start_seconds >= 3
    second_update = train(out, update=new_model, store=store)
    assert second_update.model.held_out.violent == new_model.held_out.violent
    assert (second_update.comparison.confirmed, second_update.comparison.violent) == (0, 8 + 4)
    assert not second_update.comparison.is_worse


def test_model_without_examples_cannot_be_updated(tmp_path):
    with pytest.raises(ModelError, match="Train a new one"):
        train(tmp_path, update=ROOT / "tests/store/frozen/model-2.json")


def test_live_calibration_reconnects_and_isolates_a_failing_camera(model, serve, tmp_path):
    content = write_recording(tmp_path / "a.ts", ("calm", 3)).read_bytes()
    working_url = serve(lambda handler: send_response(handler, content))
    missing_url = serve(lambda handler: send_response(handler, status=404))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ctxviolence.cameras.live._INITIAL_BACKOFF_SECONDS", 0.01)
        patch.setattr("ctxviolence.cameras.live.pace_frames", lambda frames, stop_event: frames)
        first, second = (
            calibrate(model, sources, minutes=0.3, store=tmp_path / "s.db")
            for sources in ([f"yard={missing_url}", working_url], [working_url])
        )
        with pytest.raises(DatasetError, match=r"yard: .*404"):
            calibrate(model, f"yard={missing_url}", store=tmp_path / "s.db")
    assert first.cameras == second.cameras and first.cameras[0].startswith("stream-")
    assert [path.name for path in first.failures] == ["yard"]
    assert first.model.calibration(first.cameras[0]).hours == pytest.approx(0.3 / 60, rel=0.1)
