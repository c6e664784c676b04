"""A live camera's health: its connection, blindness and coverage, and the debouncing of states."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from datetime import datetime

import cv2
import numpy as np

from ctxviolence.cameras.archive.database import CoverageInterval, CoverageState
from ctxviolence.cameras.live import STALLED_CAUSE
from ctxviolence.cameras.watch.events import CameraState
from ctxviolence.cameras.windows.motion_gate import MIN_CONTRAST
from ctxviolence.cameras.windows.sampler import Window
from ctxviolence.support.arrays import FloatArray
from ctxviolence.video.frames import DecodedFrame, rasterize_polygons
from ctxviolence.video.live import READ_TIMEOUT_SECONDS


class ConnectionMonitor:
    """`on_change` is called with each new state and its cause. Any thread may call the methods."""

    def __init__(self, on_change: Callable[[CameraState, str | None], None]) -> None:
        self.state: CameraState | None = None  # None until the first connection is made or fails
        self.cause: str | None = None
        self.last_frame_time: float | None = None  # by `time.monotonic`
        self._blind_cause: str | None = None
        self._on_change = on_change
        self._lock = threading.RLock()

    def record_frame(self) -> None:
        with self._lock:
            self.last_frame_time = time.monotonic()
            self._set_state("blind" if self._blind_cause else "online", self._blind_cause)

    def set_blind(self, cause: str | None) -> None:
        """Takes effect at the next frame, because a stream's last window arrives after its end."""
        self._blind_cause = cause

    def set_offline(self, cause: str) -> None:
        with self._lock:
            self._set_state("offline", cause)

    def check_stall(self) -> None:
        """Detect a stall independently of the reader thread, which may block while closing."""
        with self._lock:
            is_stalled = (
                self.last_frame_time
                and time.monotonic() - self.last_frame_time > READ_TIMEOUT_SECONDS
            )
            if is_stalled and self.state != "offline":
                self._set_state("offline", STALLED_CAUSE)

    def _set_state(self, state: CameraState, cause: str | None) -> None:
        has_changed = state != self.state
        self.state = state
        self.cause = cause
        if has_changed:
            self._on_change(state, cause)


class StateDebouncer[StateName: str]:
    """Delays state changes by `delay_seconds`. Short outages accumulate until a stable recovery."""

    def __init__(
        self, announced_state: StateName, delay_seconds: float, healthy_state: str = "online"
    ) -> None:
        self.announced_state = announced_state
        self._delay_seconds = delay_seconds
        self._healthy_state = healthy_state
        self._state: StateName | None = None
        self._state_start_time = 0.0
        self._last_update_time = 0.0
        self._unhealthy_seconds = 0.0

    def update_state(self, state: StateName, now: float) -> bool:
        """Record `state` at the time `now`, and return True if it should be announced."""
        if self._state not in (None, self._healthy_state):
            self._unhealthy_seconds += now - self._last_update_time
        if state != self._state:
            self._state = state
            self._state_start_time = now
        self._last_update_time = now
        is_stable = now - self._state_start_time >= self._delay_seconds
        if is_stable and state == self._healthy_state:
            self._unhealthy_seconds = 0
        was_healthy = self.announced_state == self._healthy_state
        is_flapping = was_healthy and self._unhealthy_seconds >= self._delay_seconds
        if state == self.announced_state or not (is_stable or is_flapping):
            return False
        self.announced_state = state
        return True


BLACK = "the picture is black"
COVERED = "the picture has no detail, as if the lens were covered"
FROZEN = "the picture is frozen"

_BLANK_SECONDS = 10
_FROZEN_SECONDS = 30
_ANALYSIS_SHORT_SIDE = 90
_CAPTION_HEIGHT_DIVISOR = 8  # on-screen captions lie in the top and bottom eighth
_CONTRAST_QUANTILES = (0.005, 0.995)
_DARK_LEVEL = 40
_MIN_EDGE_CONTRAST_FRACTION = 0.02  # between an edge and its surroundings
_MIN_EDGE_LEVELS = 0.6  # in the source's grey levels; smaller differences may be noise
_MIN_EDGE_PIXEL_FRACTION = 0.005
_BAND_COUNT = 12
_MIN_NOISE_LEVELS = 0.05  # mean absolute difference, in the source's grey levels
_FRAME_HISTORY_LENGTH = 16  # a frozen image decodes differently at each offset from a key frame


def find_blank_cause(frame: DecodedFrame) -> str | None:
    """Return `BLACK` or `COVERED` if `frame` is blank outside its ignored areas and captions."""
    grey = frame.remove_mask().to_gray(frame.geometry.compute_scaled_size(_ANALYSIS_SHORT_SIDE))
    is_monitored = ~rasterize_polygons(frame.geometry.ignored_polygons, *grey.shape[::-1])
    central_rows = slice(
        len(grey) // _CAPTION_HEIGHT_DIVISOR, -(len(grey) // _CAPTION_HEIGHT_DIVISOR)
    )
    if is_monitored[central_rows].any():
        grey = grey[central_rows]
        is_monitored = is_monitored[central_rows]
    denoised = cv2.GaussianBlur(grey, (0, 0), 1)  # removes sensor noise
    min_level, max_level = np.quantile(denoised[is_monitored], _CONTRAST_QUANTILES)
    contrast = max_level - min_level
    edge_threshold = max(
        _MIN_EDGE_CONTRAST_FRACTION * contrast, _MIN_EDGE_LEVELS * frame.quantization_step
    )
    edges = np.abs(denoised - cv2.GaussianBlur(grey, (0, 0), 2)) > edge_threshold
    if (
        contrast >= MIN_CONTRAST * frame.quantization_step
        and edges[is_monitored].mean() >= _MIN_EDGE_PIXEL_FRACTION
    ):
        return None
    return BLACK if max_level < _DARK_LEVEL else COVERED


class BlindnessDetector:
    """Detects blank images, and frozen ones: a live sensor's noise makes every key frame unique."""

    def __init__(self) -> None:
        self._frame_history: deque[FloatArray] = deque(maxlen=_FRAME_HISTORY_LENGTH)
        self._last_clear_seconds: float | None = None
        self._last_change_seconds: float | None = None

    def add_window(self, window: Window, *, has_motion: bool) -> str | None:
        """Process the camera's next window, and return the cause if the camera is blind."""
        frame = window.frames[-1].decoded
        blank_cause = find_blank_cause(frame)
        if self._last_clear_seconds is None or not blank_cause:
            self._last_clear_seconds = window.stop
        if self._is_new_frame(frame) or has_motion or self._last_change_seconds is None:
            self._last_change_seconds = window.stop
        if window.stop - self._last_clear_seconds >= _BLANK_SECONDS:
            return blank_cause
        return FROZEN if window.stop - self._last_change_seconds >= _FROZEN_SECONDS else None

    def _is_new_frame(self, frame: DecodedFrame) -> bool:
        grey = frame.to_gray(frame.geometry.compute_scaled_size(_ANALYSIS_SHORT_SIDE))
        pixels = grey[~rasterize_polygons(frame.geometry.ignored_polygons, *grey.shape[::-1])]
        is_new = all(
            previous.shape != pixels.shape
            or _compute_median_band_difference(previous, pixels)
            > _MIN_NOISE_LEVELS * frame.quantization_step
            for previous in self._frame_history
        )
        if is_new:
            self._frame_history.append(pixels)
        return is_new


def _compute_median_band_difference(first: FloatArray, second: FloatArray) -> float:
    """The median over horizontal bands ignores an on-screen clock over a frozen image."""
    bands = np.array_split(np.abs(first - second), _BAND_COUNT)
    return float(np.median([band.mean() for band in bands]))


_RECENT_WINDOW_COUNT = 10
_MIN_UNSCORED_COUNT = 2  # windows overlap, so a single unscored one leaves no footage unscored


class CoverageRecorder:
    """Run-length encodes one camera's coverage from `start_time` on."""

    def __init__(self, camera: str, start_time: datetime) -> None:
        self._last_interval = CoverageInterval(camera, start_time, start_time, "offline", "")
        self._changed_intervals: dict[datetime, CoverageInterval] = {}  # by start

    def extend_to(self, stop_time: datetime, state: CoverageState, cause: str) -> None:
        """Assign `state` to the time between the last interval's end and `stop_time`."""
        last = self._last_interval
        if stop_time > last.stop:
            start_time = last.start if (state, cause) == (last.state, last.cause) else last.stop
            self._last_interval = CoverageInterval(last.camera, start_time, stop_time, state, cause)
            self._changed_intervals[start_time] = self._last_interval

    def pop_changes(self) -> list[CoverageInterval]:
        """Return the intervals that were added or extended since the last call."""
        changed = self._changed_intervals
        self._changed_intervals = {}
        return list(changed.values())


class UnscoredMonitor:
    """Tracks which of a camera's most recent windows needed scoring and were not scored."""

    def __init__(self) -> None:
        self.cause: str | None = None  # the most frequent one, while too many are unscored
        self._causes: deque[str | None] = deque(maxlen=_RECENT_WINDOW_COUNT)

    def add_windows(self, cause: str | None, count: int = 1) -> None:
        """`cause` is None for windows that were scored or needed no scoring."""
        self._causes.extend([cause] * min(count, _RECENT_WINDOW_COUNT))
        counts = Counter(filter(None, self._causes))
        self.cause = counts.most_common(1)[0][0] if counts.total() >= _MIN_UNSCORED_COUNT else None
