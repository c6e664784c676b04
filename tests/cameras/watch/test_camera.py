"""A watched camera's incidents, alerts and coverage, from synthetic windows and scores."""

import threading
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ctxviolence import Camera, Site, load_model
from ctxviolence.cameras.incidents import NO_ALARM_SCORE, Scored, merge_windows
from ctxviolence.cameras.recordings.index import Recording, RecordingTimeline
from ctxviolence.cameras.watch.camera import WatchedCamera
from ctxviolence.cameras.watch.health import CoverageRecorder
from ctxviolence.cameras.windows.motion_gate import TOO_DARK, TOO_SLOW, GateResult
from ctxviolence.cameras.windows.sampler import WindowFrame
from ctxviolence.store.recordings import EmbeddedWindow
from ctxviolence.video.frames import wrap_rgb_frames
from ctxviolence.video.packet_buffer import BufferedPacket, PacketRingBuffer
from tests.conftest import ROOT
from tests.footage import make_scene

# The score of a window is the first element of its embedding.
MODEL = replace(
    load_model(ROOT / "tests/store/frozen/model-1.json"),
    coefficients=(1, 0),
    intercept=0,
    threshold=0,
    cameras={},
    lone_penalty=1,
)
WINDOW_FRAME = WindowFrame(next(iter(wrap_rgb_frames(make_scene("idle", 1), 25))))
STILL = NO_ALARM_SCORE
SKIPPED = "skipped"


class FakeWindow:
    """`result` is a score, `STILL`, `SKIPPED`, or the cause for which it cannot be judged."""

    frames = (WINDOW_FRAME,)

    def __init__(self, start, stop, result):
        self.start = start
        self.stop = stop
        self.result = result

    def apply_gate(self, recipe):
        if self.result in (TOO_DARK, TOO_SLOW):
            return GateResult(False, self.result)
        return GateResult(self.result != STILL)

    def make_thumbnail(self, index):
        return b""


class Harness:
    def __init__(self, cooldown_seconds=0):
        self.updates = []
        self.submitted = []
        site = Site(Path(), Path("unused"), cooldown_seconds=cooldown_seconds)
        saver = SimpleNamespace(save_update=lambda update, window=None: self.updates.append(update))
        door = Camera("door", "rtsp://127.0.0.1/unused")
        self.camera = WatchedCamera(door, site, MODEL, saver, lambda _: None, threading.Event())
        self.reconnect()
        self.camera.health.record_frame()

    def reconnect(self):
        self.packet_buffer = self.camera._reader.packet_buffer = PacketRingBuffer()
        self.packet_buffer.get_oldest_timestamp = lambda: 0

    def read(self, windows, *, score=True):
        self.camera._reader.read_windows = lambda: windows
        self.camera.read_stream(
            lambda _, live_window: (
                self.score(live_window) if score else self.submitted.append(live_window)
            )
        )
        return self

    def score(self, live_window):
        window = live_window.window
        if window.result == SKIPPED:
            self.camera.skip_window(live_window, "overloaded")
        else:
            embedding = np.array([window.result, 0.0])
            self.camera.add_embedding(
                live_window, EmbeddedWindow(window.start, window.stop, embedding)
            )

    def get_alerts(self):
        return [update.alert for update in self.updates if update.alert]

    def close(self):
        """Return each incident's start, stop and score."""
        self.camera.close()
        incidents = (update.ended for update in self.updates if update.ended)
        return [(incident.start, incident.stop, incident.score) for incident in incidents]


def make_windows(results, first_start=0):
    return [
        FakeWindow(start, start + 2, result) for start, result in enumerate(results, first_start)
    ]


@st.composite
def draw_footage(draw):
    """Shots that are separated by cuts or gaps, and may be short or end in an irregular window."""
    bounds = []
    origin = 0.0
    for seconds in draw(st.lists(st.sampled_from([0.5, 1.5, 2, 3.25, 6, 9.5]), max_size=5)):
        starts = sorted({*range(int(seconds) - 1), max(0, seconds - 2)})
        bounds += [(origin + start, origin + min(start + 2, seconds)) for start in starts]
        origin += seconds + draw(st.sampled_from([0, 1.5, 3]))
    scores = st.sampled_from([STILL, -2, -0.5, 0.5, 3])
    return [FakeWindow(start, stop, draw(scores)) for start, stop in bounds]


@settings(deadline=None, max_examples=60)
@given(draw_footage(), st.randoms(use_true_random=False))
@example(make_windows([0.5]), None)
@example(make_windows([STILL, STILL, 0.5]), None)
@example([FakeWindow(0, 2, -2), FakeWindow(2, 3.5, 0.5)], None)
def test_watch_and_scan_find_the_same_incidents_in_any_scoring_order(windows, random):
    scored = [Scored(window.start, window.stop, window.result) for window in windows]
    recording = Recording(Path("a.mp4"), "door", windows=scored, lone_penalty=1)
    spans = merge_windows(RecordingTimeline([recording]).windows, 0)
    harness = Harness().read(windows, score=False)
    if random:
        random.shuffle(harness.submitted)
    for live_window in harness.submitted:
        harness.score(live_window)
    assert harness.close() == [(span.start, span.stop, span.peak.score) for span in spans]
    assert len(harness.get_alerts()) == len(spans)


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([0.5], [(0, 2, 0.5)]),
        ([STILL, STILL, 0.5], []),
        ([3, *[SKIPPED] * 8, 3], [(0, 11, 3)]),
        ([3, *[-2] * 8, 3], [(0, 2, 3), (9, 11, 2)]),
        ([3, *[-2, SKIPPED] * 4, 3], [(0, 2, 3), (9, 11, 2)]),
        ([-2, SKIPPED, 0.5], []),
        ([SKIPPED, 0.5], []),
        ([-2, 0.5, SKIPPED, SKIPPED, 0.5], [(4, 6, 0.5)]),
    ],
)
def test_skipped_windows_neither_end_an_incident_nor_disable_smoothing(results, expected):
    assert Harness().read(make_windows(results)).close() == expected


def test_reconnecting_after_decoding_lag_sends_no_second_alert():
    harness = Harness().read(make_windows([3, 3]))
    harness.camera._handle_decoding_lag()
    harness.reconnect()
    harness.read(make_windows([3, 3], first_start=9))
    assert harness.camera.get_state()[0] == "unscored"
    assert harness.close() == [(0, 3, 3), (9, 12, 3)]
    assert len(harness.get_alerts()) == 1


def test_packets_are_held_until_their_window_is_scored():
    harness = Harness().read(make_windows([-2, *[STILL] * 30], first_start=10), score=False)
    for second in range(45):
        harness.packet_buffer.add_packet(
            BufferedPacket(b"", SimpleNamespace(timestamp=second), True)
        )
    assert PacketRingBuffer.get_oldest_timestamp(harness.packet_buffer) == 5
    assert harness.camera.get_state() == ("unscored", "scoring is over 10 s behind the stream")
    harness.score(harness.submitted[0])
    harness.packet_buffer.add_packet(BufferedPacket(b"", SimpleNamespace(timestamp=45), True))
    assert PacketRingBuffer.get_oldest_timestamp(harness.packet_buffer) == 25


def test_incidents_in_the_cooldown_are_announced_when_it_ends():
    results = [3, *[STILL] * 6, 3, *[STILL] * 6, 5, *[STILL] * 15]
    harness = Harness(cooldown_seconds=30).read(make_windows(results))
    assert len(harness.get_alerts()) == 1
    harness.read(make_windows([STILL], first_start=30))
    _, second, third = (update.ended for update in harness.updates if update.ended)
    _, alert = harness.get_alerts()
    assert (alert.incident.id, alert.other_ids) == (third.id, (second.id,))
    assert alert.is_deferred and alert.has_ended


def test_cooldown_ends_while_the_camera_is_offline():
    harness = Harness(cooldown_seconds=30).read(make_windows([3, *[STILL] * 6, 3]))
    harness.camera._handle_offline("no answer")
    harness.camera.poll_timers()
    assert len(harness.get_alerts()) == 1
    harness.camera._tracker._clock_offset += 30
    harness.camera.poll_timers()
    assert [alert.incident.start for alert in harness.get_alerts()] == [0, 7]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ([TOO_SLOW], ("unscored", TOO_SLOW)),
        ([TOO_DARK], ("unscored", TOO_DARK)),
        ([-2, -2, SKIPPED], ("unscored", "overloaded")),
        ([*[-2] * 11, SKIPPED], ("online", None)),
        ([STILL, -2], ("online", None)),
    ],
)
def test_state_is_steady_while_windows_are_unscored(pattern, expected):
    harness = Harness()
    states = []
    for window in make_windows((pattern * 24)[:24]):
        states.append(harness.read([window]).camera.get_state())
    assert set(states[10:]) == {expected}


def test_coverage_has_an_interval_for_each_run_of_windows(monkeypatch):
    harness = Harness()
    results = [-2, -2, STILL, SKIPPED, TOO_DARK, TOO_DARK]
    harness.camera.health.last_frame_time = None
    start_time = datetime.now(UTC).timestamp()
    clock = SimpleNamespace(seconds=0)
    fake_datetime = SimpleNamespace(
        now=lambda zone: datetime.fromtimestamp(start_time + clock.seconds, zone)
    )
    monkeypatch.setattr("ctxviolence.cameras.watch.camera.datetime", fake_datetime)
    for window in make_windows(results, first_start=3):
        clock.seconds = window.stop
        harness.read([window])
    harness.camera._handle_offline("no answer")
    clock.seconds += 60
    harness.camera.poll_timers()
    intervals = harness.camera.pop_coverage()
    assert [(i.state, i.cause, round(i.stop.timestamp() - start_time)) for i in intervals] == [
        ("offline", "connecting", 3),
        ("scored", "", 6),
        ("static", "", 7),
        ("skipped", "overloaded", 8),
        ("unscored", TOO_DARK, 10),
        ("offline", "no answer", 70),
    ]
    assert all(earlier.stop == later.start for earlier, later in pairwise(intervals))


def test_coverage_extends_an_interval_that_was_already_written():
    times = [datetime.fromtimestamp(seconds, UTC) for seconds in range(3)]
    recorder = CoverageRecorder("door", times[0])
    for stop_time in times[1:]:
        recorder.extend_to(stop_time, "static", "")
        assert recorder.pop_changes() == [("door", times[0], stop_time, "static", "")]
    assert recorder.pop_changes() == []
