from itertools import pairwise

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence.cameras.watch.health import (
    BLACK,
    COVERED,
    FROZEN,
    BlindnessDetector,
    ConnectionMonitor,
    StateDebouncer,
    find_blank_cause,
)
from ctxviolence.cameras.windows.sampler import cut_windows
from ctxviolence.video.frames import mask_polygons, wrap_rgb_frames
from ctxviolence.video.reader import VideoReader
from tests.footage import encode_video, make_scene

STILL = make_scene("idle", 1, size=(320, 240))[0]
LARGE_AREA = (((0, 0), (1, 0), (1, 0.9), (0.45, 0.9), (0.45, 0.3), (0, 0.3)),)


def add_noise(frame, seed=0):
    noise = np.random.default_rng(seed).normal(0, 3, frame.shape)
    return np.clip(frame + noise, 0, 255).astype(np.uint8)


def draw_clock(frame):
    return cv2.putText(frame.copy(), "21:14:07", (4, 18), 0, 0.5, (255, 255, 255))


@pytest.mark.parametrize(
    ("frame", "areas", "cause"),
    [
        (STILL, (), None),
        (STILL, LARGE_AREA, None),
        (STILL // 6, (), None),
        (draw_clock(add_noise(STILL * 0 + 8)), (), BLACK),
        (add_noise(STILL * 0 + 150), LARGE_AREA, COVERED),
        (draw_clock(add_noise(cv2.GaussianBlur(STILL, (0, 0), 40))), (), COVERED),
    ],
)
def test_blank_frames_are_classified(frame, areas, cause):
    assert find_blank_cause(next(mask_polygons(wrap_rgb_frames([frame], 25), areas))) == cause


@pytest.mark.parametrize(("is_live", "cause"), [(True, None), (False, FROZEN)])
def test_static_scene_with_noise_is_not_frozen(is_live, cause, tmp_path):
    small = cv2.resize(STILL, (160, 240))
    frames = [add_noise(small, n * is_live) for n in range(110)]
    video = encode_video(tmp_path / "a.mkv", frames, fps=2, options={"crf": "26", "g": "8"})
    blindness = BlindnessDetector()
    causes = [
        blindness.add_window(w, has_motion=False)
        for w in cut_windows(VideoReader(video).read_frames())
    ]
    assert set(causes[:28]) == {None} and causes[45] == cause


def test_stall_is_detected_without_reader_thread():
    states = []
    health = ConnectionMonitor(lambda state, cause: states.append(state))
    health.record_frame()
    health.last_frame_time -= 5.1
    health.check_stall()
    health.set_blind(BLACK)
    health.record_frame()
    assert states == ["online", "offline", "blind"]


def list_announcements(periods, initial_state="online"):
    debouncer = StateDebouncer(initial_state, 30)
    states = [state for state, seconds in periods for _ in range(seconds)]
    return [(now, state) for now, state in enumerate(states) if debouncer.update_state(state, now)]


def test_short_outages_are_debounced():
    assert list_announcements([("online", 40), ("offline", 20)] * 5) == []
    assert list_announcements([("offline", 40), ("online", 40)]) == [
        (30, "offline"),
        (70, "online"),
    ]
    assert list_announcements([("offline", 20), ("online", 5)] * 20) == [(35, "offline")]
    assert list_announcements([("online", 40)], initial_state="blind") == [(30, "online")]


@given(st.lists(st.tuples(st.sampled_from(["online", "offline", "blind"]), st.integers(1, 50))))
def test_announcements_do_not_flap_and_end_on_final_state(periods):
    announcements = list_announcements([("offline", 31), *periods, ("blind", 31)])
    assert announcements[-1][1] == "blind"
    assert all(b[0] - a[0] >= 30 and a[1] != b[1] for a, b in pairwise(announcements))
