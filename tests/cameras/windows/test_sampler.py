"""Cutting windows, the motion gate, and skipping idle segments."""

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence.cameras.incidents import Scored, find_gaps
from ctxviolence.cameras.windows.sampler import (
    cut_recording_windows,
    cut_windows,
    cut_windows_skipping_idle,
)
from ctxviolence.video.frames import DecodedFrame, Geometry, wrap_rgb_frames
from ctxviolence.video.keyframes import KeyframeReader
from ctxviolence.video.reader import VideoReader
from tests.footage import encode_video, make_scene, make_texture
from tests.stores import CAMERA_RECIPE

BLACK_FRAME = av.VideoFrame.from_ndarray(np.zeros((8, 8, 3), np.uint8))
DURATION_SECONDS = 44
CAMERA_OPTIONS = {"crf": "20", "g": "50", "bf": "0", "sc_threshold": "0"}
OPTIONS_BY_FILE_NAME = {
    "a.mp4": CAMERA_OPTIONS,
    "a.ts": {"crf": "20", "x264-params": "keyint=25:scenecut=0:bframes=3:open-gop=1"},
    "a.mkv": {"crf": "20", "x264-params": "keyint=150:scenecut=0"},
    "refresh.mkv": {"crf": "20", "x264-params": "keyint=25:intra-refresh=1"},
}


@given(st.lists(st.integers(1, 130), min_size=1, max_size=3))
def test_windows_cover_all_frames_and_gaps_cover_the_rest(frame_counts):
    timestamps = np.concatenate([20 * i + np.arange(n) / 25 for i, n in enumerate(frame_counts)])
    geometry = Geometry.from_frame(BLACK_FRAME)
    frames = (DecodedFrame(BLACK_FRAME, geometry, i, t, 0.04) for i, t in enumerate(timestamps))
    windows = list(cut_windows(frames))
    covered_indices = {frame.decoded.index for window in windows for frame in window.frames}
    assert covered_indices == set(range(len(timestamps)))
    gaps = find_gaps([Scored(w.start, w.stop, 0) for w in windows], 20 * len(frame_counts))
    assert np.allclose(gaps, [(20 * i + n / 25, 20 * i + 20) for i, n in enumerate(frame_counts)])


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
def test_windows_split_at_a_shot_boundary_but_not_within_a_fight(pixel_format, tmp_path):
    frames = np.concatenate([make_scene("violent", 60), 255 - make_scene("calm", 30)[:, ::-1] // 4])
    path = encode_video(tmp_path / "a.mp4", frames, pixel_format=pixel_format)
    windows = cut_windows(VideoReader(path).read_frames())
    assert [(window.start, window.stop) for window in windows] == [(0, 2), (0.4, 2.4), (2.4, 3.6)]


@pytest.mark.parametrize("fps", [1, 5, 25])
def test_gate_passes_a_small_dim_fight_but_not_noise_or_a_clock(fps):
    frames = np.random.default_rng(0).normal(40, 3, (2 * fps, 360, 640, 3)).astype(np.uint8)
    frames[fps:, 10:30, 10:30] = 255 if fps > 1 else 40
    assert not next(cut_windows(wrap_rgb_frames(frames, fps))).has_motion()
    frames[:, 200:248, 300:364] = make_scene("violent", 2 * fps, size=(64, 48)) // 3
    assert next(cut_windows(wrap_rgb_frames(frames, fps))).has_motion()


def make_static_frames(motion_start, motion_stop, has_clock=False):
    """Return a static scene, with motion in one corner between two frame indices."""
    frames = np.repeat(make_texture(1, 136, 176)[None], 25 * DURATION_SECONDS, axis=0)
    for index in range(motion_start, motion_stop):
        frames[index, 80:100, 20:40] = make_texture(index, 20, 20, 5)
    for index, frame in enumerate(frames if has_clock else ()):
        cv2.putText(frame, f"{index // 25:02}", (130, 12), 0, 0.3, (255, 255, 255))
    return frames


def check_idle_skipping(path, start=None):
    """Assert that idle skipping matches a full decode, and return the count of skipped windows."""
    skipping_reader = VideoReader(path)
    full_reader = VideoReader(path)
    keyframes = KeyframeReader(path, thread_count=2)
    windows = list(cut_windows_skipping_idle(skipping_reader, keyframes, start, CAMERA_RECIPE, ()))
    expected_windows = list(cut_recording_windows(full_reader.read_frames(start or 0), start))
    for actual, expected in zip(windows, expected_windows, strict=True):
        assert (actual.start, actual.stop) == (expected.start, expected.stop)
        assert actual.apply_gate(CAMERA_RECIPE) == expected.apply_gate(CAMERA_RECIPE)
        if actual.apply_gate(CAMERA_RECIPE).should_embed:
            expected_indices = [frame.decoded.index for frame in expected.frames]
            assert [frame.decoded.index for frame in actual.frames] == expected_indices
            assert np.array_equal(actual.frames[0].fine_gray, expected.frames[0].fine_gray)
    assert any(window.apply_gate(CAMERA_RECIPE).should_embed for window in expected_windows)
    assert skipping_reader.unread_intervals == full_reader.unread_intervals
    return sum(window.is_idle for window in windows)


@pytest.mark.parametrize("file_name", OPTIONS_BY_FILE_NAME)
def test_motion_between_two_keyframes_is_not_skipped(file_name, tmp_path):
    frames = make_static_frames(602, 624)
    path = encode_video(tmp_path / file_name, frames, options=OPTIONS_BY_FILE_NAME[file_name])
    assert check_idle_skipping(path) >= {"a.mp4": 20, "a.ts": 20}.get(file_name, 0)


def test_burnt_in_clock_does_not_prevent_skipping_after_resume(tmp_path):
    frames = make_static_frames(900, 980, has_clock=True)
    path = encode_video(tmp_path / "a.mp4", frames, options=CAMERA_OPTIONS)
    assert check_idle_skipping(path, start=3) >= 15


def test_lost_packets_in_an_idle_segment_are_reported(tmp_path):
    path = encode_video(tmp_path / "a.ts", make_static_frames(1000, 1050), options=CAMERA_OPTIONS)
    data = path.read_bytes()
    offset = len(data) // 188 // 3 * 188
    path.write_bytes(data[:offset] + data[offset + 188 * 40 :])
    assert check_idle_skipping(path) >= 10
    assert list((video := VideoReader(path)).read_frames()) and video.unread_intervals
