"""`track` and `preview` share a store's tracks with `extract`."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from ctxviolence import OptionError, Options, extract, preview, track, track_datasets
from ctxviolence.pipeline.clip_job import get_shared_embedder
from ctxviolence.pipeline.recipes import make_tracking
from ctxviolence.store.database import ClipResults, open_store
from ctxviolence.store.embeddings import read_embeddings
from ctxviolence.tracking import people
from ctxviolence.tracking.mot import read_mot
from ctxviolence.tracking.tracks import ROW_DTYPE, Tracks
from ctxviolence.video.clip import Clip
from ctxviolence.video.hashing import compute_content_hash
from ctxviolence.video.reader import VideoReader
from tests import footage
from tests.scenes import FRAME_COUNT, HEIGHT, WIDTH, make_custom_options, write_scenes
from tests.stores import dump_database


@pytest.fixture
def options(random_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Options(backbone="i3d-rgb", backup="none", weights=random_weights, device="cpu")


@pytest.fixture
def tracker_calls(monkeypatch):
    """Replace this process's tracker with a stub that has one moving box, and record its calls."""
    calls = []

    def load_tracker(settings, *_):
        def track_frames(frames):
            calls.append(settings)
            indices = [index for index, _ in zip(count(), frames, strict=False)]
            rows = [(i, 1, (0.25 + i / 100, 0.25, 0.75, 0.75), 0.9, False) for i in indices]
            return Tracks(np.array(rows, ROW_DTYPE), WIDTH, HEIGHT)

        return track_frames

    monkeypatch.setattr(people, "PeopleTracker", load_tracker)
    get_shared_embedder.cache_clear()
    yield calls
    get_shared_embedder.cache_clear()


@pytest.fixture
def tracked_scenes(tmp_path, options, tracker_calls):
    """Two clips whose tracks are in the default store."""
    paths = sorted(write_scenes(tmp_path, clips_per_class=1).glob("clips/*/0.mp4"))
    for path in paths:
        track(path, options=options, store="ctxviolence.db")
    tracker_calls.clear()
    return paths


def read_masked_half(path):
    frame = next(VideoReader(path).read_frames())
    image = frame.to_rgb(frame.geometry.size)
    return image[26:-26, image.shape[1] // 2 + 2 :].astype(int)


@pytest.mark.parametrize("fps", [10, 25, 30])
def test_track_gives_the_same_boxes_with_or_without_a_store(fps, options, tracker_calls, tmp_path):
    video = footage.encode_video(
        tmp_path / "a.mp4", footage.make_scene("calm", 12, size=(64, 48)), fps=fps
    )
    expected = track(video, options=options)
    assert list(tmp_path.iterdir()) == [video]
    for _ in range(2):
        assert track(video, options=options, store="s.db").rows.tobytes() == expected.rows.tobytes()
    assert len(tracker_calls) == 2 and expected.rows["frame"].tolist() == list(range(12))
    if fps >= 25:
        expected.write_mot("a.txt")
        imported = read_mot(tmp_path / "a.txt").to_tracks(
            Clip(VideoReader(video).read_frames).timeline
        )
        with open_store("s.db") as store:
            stored = store.read_tracks(compute_content_hash(video), make_tracking(options))
        assert imported.pixel_boxes == pytest.approx(stored.pixel_boxes, abs=0.02)


def test_every_command_reuses_the_default_store(tracked_scenes, options, tracker_calls, notices):
    report = extract(
        "clips", sigma=0, options=replace(options, backbone=make_custom_options().backbone)
    )
    assert [(row.boxes_per_frame, row.frames_kept) for row in report.counts] == [(1, 1)] * 2
    expected_dump = dump_database("ctxviolence.db")
    assert len(track(tracked_scenes[0], options=options).rows) == FRAME_COUNT
    assert preview(tracked_scenes[0], sigma=0, options=options).kept == FRAME_COUNT
    # The workers have the real tracker, whose untrained detector would detect no people.
    files = track_datasets("clips", out="exported", options=replace(options, workers=1)).files
    assert [len(read_mot(file).table) for file in files.values()] == [FRAME_COUNT] * 2
    assert not tracker_calls and dump_database("ctxviolence.db") == expected_dump
    assert "Reusing the tracks in ctxviolence.db" in notices.text


@pytest.mark.parametrize("change", [{"min_confidence": 0.5}, {"detector_size": 320}])
def test_changed_tracker_settings_track_again_and_log_it(
    change, tracked_scenes, options, tracker_calls, notices
):
    track(tracked_scenes[0], options=replace(options, **change))
    assert tracker_calls == [replace(make_tracking(options), **change)]
    assert "Tracking again" in notices.text


def test_changed_fps_neither_reads_nor_modifies_the_store(options, tracker_calls, tmp_path):
    footage.write_frames(tmp_path / "frames", [f"{index}.png" for index in range(6)])
    track("frames", options=replace(options, fps=25), store="s.db")
    expected_dump = dump_database("s.db")
    track("frames", options=replace(options, fps=5), store="s.db")
    assert len(tracker_calls) == 2 and dump_database("s.db") == expected_dump


def test_preview_draws_the_variant(tracked_scenes, options):
    video = tracked_scenes[1]  # red people on a blue background
    preview(video, sigma=0, keep="context", options=options)
    masked = read_masked_half("preview.mp4")
    assert masked[180, 240].max() < 20 and masked[20, 20, 2] > 150
    preview(video, sigma=0, pad=1, options=options)
    assert read_masked_half("preview.mp4")[20, 20, 2] > 150
    preview(video, sigma=0, tracks="tracks/fight/0.txt", options=options)
    masked = read_masked_half("preview.mp4")
    assert masked[180, 240, 0] > 150 and masked[180, 140].max() < 20
    with pytest.raises(OptionError, match="one variant"):
        preview(video, fill="black,blur", options=options)


def test_preview_shows_the_background_that_extract_swapped_in(tracked_scenes, options):
    with pytest.raises(OptionError, match="extract --fill swap"):
        preview(tracked_scenes[1], sigma=0, fill="swap", options=options)
    custom_options = replace(options, backbone=make_custom_options().backbone)
    extract("clips", sigma=0, fill="swap", options=custom_options)
    preview(tracked_scenes[1], sigma=0, fill="swap", options=options)
    assert 30 < read_masked_half("preview.mp4")[20, 20, 2] < 90  # the non-violent clip's background


def test_extract_prints_the_mask_statistics(tracked_scenes, options, cli):
    boxes = [(0.1, 0.1, 0.5, 0.9), (0.2, 0.2, 0.4, 0.4), (0.7, 0.1, 0.9, 0.9)]
    rows = [(0, index + 1, box, 1, False) for index, box in enumerate(boxes)]
    rows += [(frame, 1, boxes[0], 1, False) for frame in range(1, FRAME_COUNT)]
    tracks = {make_tracking(options).key: Tracks(np.array(rows, ROW_DTYPE), WIDTH, HEIGHT)}
    with open_store("ctxviolence.db", create=True) as store:
        store.write_results(compute_content_hash(tracked_scenes[1]), ClipResults(tracks=tracks))
    networks = ["--backbone", "i3d-rgb", "--backup", "none", "--weights", options.weights]
    output = cli("extract", "clips", "--sigma", 0.5, "--workers", 1, *networks).stdout
    lines = [" ".join(line.split()) for line in output.splitlines()]
    start = lines.index("dataset sigma class boxes per frame duplicate boxes frames kept")
    assert lines[start + 1 : start + 3] == [
        "clips 0.5 violent 1.5 16.7% 25.0%",
        "clips 0.5 non-violent 1.0 0.0% 0.0%",
    ]
    with open_store("ctxviolence.db") as store:
        assert sorted(read_embeddings(store)[0].kept) == [0, 1]


@pytest.mark.parametrize(
    "change",
    [
        {"min_confidence": 30},
        {"min_confidence": float("nan")},
        {"detector_size": 0},
        {"detector_size": 320.5},
    ],
)
def test_invalid_tracker_options_are_rejected(change):
    with pytest.raises(OptionError, match=next(iter(change))):
        Options(**change)
