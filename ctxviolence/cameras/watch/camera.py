"""One watched camera's stream, coverage and incidents, and the cameras' shared inference queue."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from ctxviolence.cameras.archive.database import CoverageInterval, CoverageState
from ctxviolence.cameras.archive.scores import SKIPPED_SCORE, UNJUDGED_SCORE, LiveChunk, ScoreScale
from ctxviolence.cameras.incidents import MIN_GAP_SECONDS, NO_ALARM_SCORE, Scored
from ctxviolence.cameras.live import CameraReader
from ctxviolence.cameras.model import Model, make_early_exit
from ctxviolence.cameras.site import Camera, Site
from ctxviolence.cameras.watch.events import CameraState, Event, WarningKind
from ctxviolence.cameras.watch.health import (
    BlindnessDetector,
    ConnectionMonitor,
    CoverageRecorder,
    UnscoredMonitor,
)
from ctxviolence.cameras.watch.incident_saver import LiveIncidentSaver
from ctxviolence.cameras.watch.incident_tracker import (
    CLIP_LEAD_SECONDS,
    IncidentTracker,
    LiveWindow,
)
from ctxviolence.cameras.watch.score_recorder import ScoreRecorder
from ctxviolence.cameras.windows.embedder import WindowEmbedder
from ctxviolence.cameras.windows.sampler import STRIDE_FRAME_COUNT, Window
from ctxviolence.store.recipe import Recipe
from ctxviolence.store.recordings import EmbeddedWindow
from ctxviolence.video.clip import FPS, Clip
from ctxviolence.video.frames import DecodedFrame

_REPORT_INTERVAL_SECONDS = 10
_STRIDE_SECONDS = STRIDE_FRAME_COUNT / FPS
_MAX_BACKLOG_SECONDS = 10
_BACKLOG_CAUSE = f"scoring is over {_MAX_BACKLOG_SECONDS} s behind the stream"
_DECODING_CAUSE = "decoding fell behind, so it skipped to the present"
_MISSING_FRAMES: tuple[CoverageState, str] = ("unscored", "frames are missing from the stream")


@dataclass
class _PendingSegment:
    """A window, or a gap between two windows, that the tracker has yet to receive."""

    start: float
    stop: float
    end_time: datetime
    state: CoverageState | None  # None until inference returns the window
    cause: str = ""
    live_window: LiveWindow | None = None
    embedded: EmbeddedWindow | None = None
    is_gap: bool = False


class WatchedCamera:
    def __init__(
        self,
        camera: Camera,
        site: Site,
        model: Model,
        saver: LiveIncidentSaver,
        report: Callable[[Event], None],
        closing: threading.Event,
    ) -> None:
        self.name = camera.name
        self.health = ConnectionMonitor(self.report_state)
        self.window_counts: Counter[str] = Counter()  # by result
        self.is_trial = camera.trial
        self.score_threshold = camera.get_score_threshold(model)
        self.early_exit = make_early_exit(model, camera.name, self.score_threshold)
        # For the status page. Each is paired with the Unix time at which its window ended.
        self.latest_frame: tuple[DecodedFrame, float] | None = None
        self.latest_score: tuple[float, float] | None = None
        self._camera = camera
        self._site = site
        self._model = model
        self._saver = saver
        self._report = report
        self._reader = CameraReader(
            camera,
            closing,
            lead_seconds=site.lead_seconds,
            on_frame=self.health.record_frame,
            on_offline=self._handle_offline,
            on_skipped=lambda cause: self._report_warning("unjudged", cause),
            on_lag=self._handle_decoding_lag,
        )
        self._tracker = IncidentTracker(camera, site, model)
        self._coverage = CoverageRecorder(camera.name, datetime.now(UTC))
        self._scores = ScoreRecorder(
            camera.name, ScoreScale.from_model(model, self.score_threshold)
        )
        self._unscored_monitor = UnscoredMonitor()
        self._lock = threading.Lock()
        # In stream order, since a cheap window may be scored before a costly earlier one.
        self._segments: deque[_PendingSegment] = deque()
        self._last_window_stop = -math.inf
        # The coverage state and cause of a gap before the next window.
        self._next_gap: tuple[CoverageState, str] = ("offline", "connecting")
        self._last_report_times: dict[WarningKind, float] = {}

    def read_stream(self, submit: Callable[[WatchedCamera, LiveWindow], None]) -> None:
        """Submit the windows that need scoring, until the watch closes."""
        blindness_detector = BlindnessDetector()
        for window in self._reader.read_windows():
            # A connection's last window is yielded only once the connection has timed out.
            frame_age = time.monotonic() - (self.health.last_frame_time or time.monotonic())
            end_time = datetime.now(UTC) - timedelta(seconds=frame_age)
            self.latest_frame = window.frames[-1].decoded, end_time.timestamp()
            has_motion, unjudged_cause = window.apply_gate(self._model.recipe)
            blind_cause = blindness_detector.add_window(window, has_motion=has_motion)
            self.health.set_blind(blind_cause)
            segment = _PendingSegment(window.start, window.stop, end_time, "unscored")
            live_window = None
            if not self.is_active():
                self.window_counts["inactive"] += 1
                segment.cause = "outside the active hours"
                unjudged_cause = None
            elif has_motion:
                segment.state = None
                segment.live_window = live_window = LiveWindow(
                    window, self._reader.packet_buffer, end_time
                )
            else:
                self.window_counts["unjudged" if unjudged_cause else "still"] += 1
                segment.cause = blind_cause or unjudged_cause or ""
                segment.state = "unscored" if segment.cause else "static"
                if unjudged_cause and self.health.state != "blind":
                    self._report_warning("unjudged", unjudged_cause)
            with self._lock:
                self._queue_gap_before(window, end_time)
                self._segments.append(segment)
                if not live_window:
                    self._unscored_monitor.add_windows(unjudged_cause)
                self._track_segments()
            if live_window:
                submit(self, live_window)

    def is_active(self) -> bool:
        return self._camera.is_active(datetime.now(self._site.zone))

    def get_state(self) -> tuple[CameraState | None, str | None]:
        """Return the current state and its cause, without debouncing."""
        if self.health.state != "online":
            return self.health.state, self.health.cause
        cause = self._unscored_monitor.cause
        if len(self._segments) * _STRIDE_SECONDS > _MAX_BACKLOG_SECONDS:
            cause = cause or _BACKLOG_CAUSE
        return "unscored" if cause else "online", cause

    def add_embedding(self, live_window: LiveWindow, embedded: EmbeddedWindow) -> None:
        self._complete_window(live_window, embedded, "")

    def skip_window(self, live_window: LiveWindow, cause: str) -> None:
        self._complete_window(live_window, None, cause)
        self._report_overload(cause)

    def poll_timers(self) -> None:
        """Run the time-based transitions, which no window triggers while the stream is down."""
        self.health.check_stall()
        with self._lock:
            if not self._segments:
                if self._next_gap[0] == "offline":
                    self._saver.save_update(self._tracker.end_incident())
                if self.health.state == "offline":
                    self._coverage.extend_to(datetime.now(UTC), "offline", self.health.cause or "")
            self._saver.save_update(self._tracker.poll_cooldown())

    def close(self) -> None:
        """Save the current incident, and send any alert that is waiting for the cooldown."""
        with self._lock:
            for segment in self._segments:
                if segment.state is None:
                    segment.state = "skipped"
                    segment.cause = "watch was stopped"
            self._track_segments()
            self._saver.save_update(self._tracker.close())

    def pop_coverage(self) -> list[CoverageInterval]:
        with self._lock:
            return self._coverage.pop_changes()

    def pop_scores(self) -> list[LiveChunk]:
        with self._lock:
            return self._scores.pop_changes()

    def report_state(self, state: CameraState, cause: str | None) -> None:
        calibrated = self._model.calibration(self.name) is not None if state == "online" else None
        self._report(Event(state, self.name, calibrated=calibrated, detail=cause))

    def _queue_gap_before(self, window: Window, end_time: datetime) -> None:
        state, cause = self._next_gap
        gap_seconds = window.start - self._last_window_stop
        if gap_seconds > MIN_GAP_SECONDS:
            # The gap represents the missing windows, which would overlap their neighbours.
            bounds = self._last_window_stop - _STRIDE_SECONDS, window.start + _STRIDE_SECONDS
            gap_end_time = end_time - timedelta(seconds=window.stop - window.start)
            self._segments.append(_PendingSegment(*bounds, gap_end_time, state, cause, is_gap=True))
            if state != "offline":
                self._unscored_monitor.add_windows(cause, round(gap_seconds / _STRIDE_SECONDS))
        self._last_window_stop = window.stop
        self._next_gap = _MISSING_FRAMES

    def _complete_window(
        self, live_window: LiveWindow, embedded: EmbeddedWindow | None, cause: str
    ) -> None:
        with self._lock:
            for segment in self._segments:  # after `close` there is none
                if segment.live_window is live_window:
                    segment.state = "scored" if embedded else "skipped"
                    segment.cause = cause
                    segment.embedded = embedded
                    segment.live_window = (
                        live_window if embedded else None
                    )  # releases the decoded frames
                    self._unscored_monitor.add_windows(cause or None)
            self._track_segments()

    def _track_segments(self) -> None:
        """Pass the leading completed segments to the tracker. The caller holds `_lock`."""
        while self._segments and (state := self._segments[0].state):
            segment = self._segments.popleft()
            self._coverage.extend_to(segment.end_time, state, segment.cause)
            if segment.live_window and segment.embedded:
                self.window_counts["scored"] += 1
                outcome = self._tracker.add_window(segment.live_window, segment.embedded)
                self._saver.save_update(outcome, segment.live_window.window)
                self._record_score(segment, self._tracker.latest_score)
            elif state == "skipped":
                self._saver.save_update(self._tracker.skip_window(segment.start, segment.stop))
                self._record_score(segment, SKIPPED_SCORE)
            elif not segment.is_gap:
                self._saver.save_update(self._tracker.add_gated_window(segment.start, segment.stop))
                self._record_score(segment, NO_ALARM_SCORE if state == "static" else UNJUDGED_SCORE)
        oldest_start = self._segments[0].start if self._segments else math.inf
        self._reader.packet_buffer.unscored_start_seconds = oldest_start - CLIP_LEAD_SECONDS

    def _record_score(self, segment: _PendingSegment, score: float) -> None:
        end_epoch = segment.end_time.timestamp()
        self._scores.add_window(Scored(segment.start, segment.stop, score), end_epoch)
        if segment.state in ("scored", "static"):
            self.latest_score = score, end_epoch

    def _handle_offline(self, cause: str) -> None:
        self._next_gap = ("offline", cause)
        self.health.set_offline(cause)

    def _handle_decoding_lag(self) -> None:
        if self._next_gap[0] != "offline":
            self._next_gap = ("skipped", _DECODING_CAUSE)
        self._report_overload(_DECODING_CAUSE)

    def _report_overload(self, cause: str) -> None:
        self.window_counts["skipped"] += 1
        self._report_warning(
            "overloaded", f"{cause} ({self.window_counts['skipped']} times so far)"
        )

    def _report_warning(self, kind: WarningKind, detail: str) -> None:
        if (
            time.monotonic() - self._last_report_times.get(kind, -math.inf)
            > _REPORT_INTERVAL_SECONDS
        ):
            self._last_report_times[kind] = time.monotonic()
            self._report(Event(kind, self.name, detail=detail))


_MAX_QUEUE_LENGTH = 2  # per camera; absorbs a burst in which every thread runs full inference


class InferenceQueue:
    """Embeds the cameras' windows in round-robin order, and skips the oldest under overload."""

    def __init__(self, embedder: WindowEmbedder, recipe: Recipe) -> None:
        self.ready = threading.Event()  # set once a network has been loaded
        self.thread_count = embedder.thread_count
        self._embedder = embedder
        self._recipe = recipe
        self._queues: dict[
            WatchedCamera, list[tuple[LiveWindow, Clip]]
        ] = {}  # in round-robin order
        self._condition = threading.Condition()
        self._is_closing = False

    def submit_window(self, camera: WatchedCamera, live_window: LiveWindow) -> None:
        clip = live_window.window.to_clip(self._recipe)
        with self._condition:
            queue = self._queues.setdefault(camera, [])
            skipped = queue.pop(0)[0] if len(queue) == _MAX_QUEUE_LENGTH else None
            queue.append((live_window, clip))
            self._condition.notify()
        if skipped:
            camera.skip_window(skipped, "this machine is overloaded, so windows are skipped")

    def run(self) -> None:
        """Score windows until `close` is called. Several threads may run this."""
        self._embedder.load()
        self.ready.set()
        self._embedder.warm_up()  # while the cameras buffer their first windows
        while self._process_next_window():
            pass

    def close(self) -> None:
        self.ready.set()
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()

    def _process_next_window(self) -> bool:
        with self._condition:
            self._condition.wait_for(lambda: self._queues or self._is_closing)
            if self._is_closing:
                return False
            camera = next(iter(self._queues))
            (live_window, clip), *remaining = self._queues.pop(camera)
            if remaining:
                self._queues[camera] = remaining
        start = live_window.window.start
        stop = live_window.window.stop
        camera.add_embedding(
            live_window, self._embedder.embed(start, stop, clip, camera.early_exit)
        )
        return True
