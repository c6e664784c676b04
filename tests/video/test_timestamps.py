"""Video is read at its real frame rate, even if its timestamps or headers are invalid."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import VideoError
from ctxviolence.video.timestamps import StepRepairer
from tests.footage import encode_video, remux_video, set_timestamps
from tests.video.samples import FRAME_COUNT, get_sample_frames, read_pixels, write_sample

INDICES = np.arange(FRAME_COUNT)
TRUE_TIMESTAMPS = INDICES / 25
TIME_BASE = 1 / 90000


def make_timestamps(start_index, stop_index, step):
    steps = np.where((start_index <= INDICES) & (stop_index > INDICES), step, 0.04)
    return np.cumsum(steps) - steps[0]


FAULTS = {
    "stalls": make_timestamps(60, FRAME_COUNT, TIME_BASE),
    "stalls early": make_timestamps(2, FRAME_COUNT, TIME_BASE),
    "stalls at first": make_timestamps(0, 130, TIME_BASE),
    "stalls throughout": make_timestamps(0, FRAME_COUNT, TIME_BASE),
    "stalls and resumes": make_timestamps(40, 90, TIME_BASE),
    "stalls and catches up": np.where(
        INDICES < 90, make_timestamps(40, 90, TIME_BASE), TRUE_TIMESTAMPS
    ),
    "slows": make_timestamps(20, FRAME_COUNT, 0.004),
    "slow throughout": make_timestamps(0, FRAME_COUNT, 0.002),
    "delayed burst": np.where(
        (INDICES >= 40) & (INDICES < 90), 3.56 + (INDICES - 89) * TIME_BASE, TRUE_TIMESTAMPS
    ),
    "one-second resolution": INDICES // 25 + INDICES % 25 * TIME_BASE,
    "periodic bursts": INDICES // 5 / 5 + INDICES % 5 * 0.001,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("source", ["plain.mp4", "b.mp4"])
def test_invalid_timestamps_are_repaired(fault, name, source, tmp_path):
    original = write_sample(source, tmp_path)
    path = remux_video([original], tmp_path / name, set_timestamps(FAULTS[fault]))
    frames, video = read_pixels(path)
    assert list(frames) == pytest.approx(TRUE_TIMESTAMPS, abs=0.02) and not video.unread_intervals
    assert list(frames.values()) == list(read_pixels(original)[0].values())
    expected = [(timestamp, pixels) for timestamp, pixels in frames.items() if timestamp > 4.975]
    assert list(read_pixels(path, 5.01)[0].items()) == expected


@pytest.mark.parametrize("name", ["plain.ts", "b.ts"])
def test_backward_discontinuity_preserves_duration(name, tmp_path):
    path = write_sample(name, tmp_path)
    path.write_bytes(path.read_bytes() * 2)
    assert list(read_pixels(path)[0]) == pytest.approx(np.arange(2 * FRAME_COUNT) / 25)


def test_frame_rate_is_estimated_from_the_index_if_the_codec_has_none(tmp_path):
    original = encode_video(
        tmp_path / "clean.mov", get_sample_frames(), "mjpeg", pixel_format="yuvj420p"
    )
    path = remux_video([original], tmp_path / "a.mov", set_timestamps(FAULTS["stalls at first"]))
    assert list(read_pixels(path)[0]) == pytest.approx(TRUE_TIMESTAMPS, abs=0.02)


@pytest.mark.parametrize("name", ["a.h264", "a.mp4", "a.mkv", "a.avi"])
def test_implausible_frame_rate_requires_fps(name, tmp_path):
    path = encode_video(tmp_path / name, get_sample_frames(), fps=500)
    with pytest.raises(VideoError, match="--fps"):
        read_pixels(path)
    frames, video = read_pixels(path, fps=25)
    assert list(frames) == pytest.approx(TRUE_TIMESTAMPS) and video.assumed_fps


@pytest.mark.parametrize(("name", "rate"), [("plain.h264", 10), ("plain.mp4", 25)])
def test_fps_overrides_the_header_only_for_raw_streams(name, rate, tmp_path):
    frames, _ = read_pixels(write_sample(name, tmp_path), fps=10)
    assert list(frames) == pytest.approx(INDICES / rate)


@pytest.mark.parametrize("name", ["a.h264", "a.mp4", "a.mkv"])
@pytest.mark.parametrize("rate", [1, 100, 120, 240])
def test_plausible_frame_rates_are_preserved(name, rate, tmp_path):
    frames, _ = read_pixels(encode_video(tmp_path / name, get_sample_frames(), fps=rate))
    assert list(frames) == pytest.approx(INDICES / rate, abs=0.001)


@pytest.mark.parametrize("step", [1 / 60, 1 / 120, 1 / 240])
def test_frame_rate_increase_is_preserved(step, tmp_path):
    timestamps = make_timestamps(50, 120, step)
    path = remux_video(
        [write_sample("plain.mp4", tmp_path)], tmp_path / "a.mp4", set_timestamps(timestamps)
    )
    assert list(read_pixels(path)[0]) == pytest.approx(timestamps, abs=0.001)


@given(st.lists(st.integers(-1000, 1000) | st.sampled_from([0, 0.001, 0.04]), max_size=60))
def test_repaired_steps_are_positive(steps):
    repaired = list(StepRepairer(steps, 0.04))
    assert len(repaired) == len(steps) and all(step > 0 for step in repaired)


@given(st.lists(st.floats(0.015, 100), max_size=60))
def test_plausible_steps_are_unchanged(steps):
    assert list(StepRepairer(steps, 0.04)) == steps
