"""Smoothing window scores and merging them into incidents, for recordings and live streams."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ctxviolence.support.intervals import TIME_TOLERANCE_SECONDS, Interval

NO_ALARM_SCORE = -math.inf  # for a window with no motion, or no frame left after masking
MERGE_GAP_SECONDS = 2.0  # a gap between alarms of at most this length does not end an incident
MIN_GAP_SECONDS = 0.5  # a shorter interval without windows is not reported
# A shot's last window may almost coincide with the previous one, which then cannot confirm it.
_MIN_OFFSET_SECONDS = 0.9
_HISTORY_LENGTH = 3


class Scored(NamedTuple):
    """A window, which is up to two seconds of footage, and the model's score for it.

    Attributes
    ----------
    start, stop : float
        Seconds from the start of the video.
    score : float
        The log-odds of violence. It is minus infinity if the window was skipped because it had
        no motion, or masking left no frame.
    """

    start: float
    stop: float
    score: float


class Span(NamedTuple):
    """An interval of one video, made of one or more windows.

    Attributes
    ----------
    start, stop : float
        Seconds from the start of the video.
    peak : Scored
        Its highest-scoring window.
    peak_seconds : float
        The midpoint of that window.
    """

    start: float
    stop: float
    peak: Scored

    @property
    def peak_seconds(self) -> float:
        return (self.peak.start + self.peak.stop) / 2


class ScoreSmoother:
    """Caps each score at that of the window a second earlier, lowering it by at most `max_penalty`.

    Fights span several windows, and most false alarms do not. The first window of a shot overlaps
    no earlier one, and keeps its score.
    """

    def __init__(self, max_penalty: float) -> None:
        self._max_penalty = max_penalty
        self._history: deque[Scored] = deque(maxlen=_HISTORY_LENGTH)  # raw scores, latest first

    def add_window(self, window: Scored) -> Scored:
        """Return the next window with its smoothed score."""
        start, stop, score = window
        for earlier in self._history:
            if earlier.start + _MIN_OFFSET_SECONDS <= start < earlier.stop:
                score = min(score, max(earlier.score, score - self._max_penalty))
                break
        self._history.appendleft(window)
        return Scored(start, stop, score)

    def skip_window(self, start: float, stop: float) -> None:
        """Carry the last known score forward over a window that was not scored."""
        score = self._history[0].score if self._history else NO_ALARM_SCORE
        self._history.appendleft(Scored(start, stop, score))


class DetectorUpdate(NamedTuple):
    """The result of adding one window to an `IncidentDetector`."""

    window: Scored  # with its smoothed score
    is_alarm: bool
    ended_span: Span | None  # the earlier incident, if this window starts too late to continue it


class IncidentDetector:
    """Turns one camera's windows, in order, into incidents. `open_span` is the unfinished one."""

    def __init__(self, threshold: float, max_penalty: float = 0.0) -> None:
        self.open_span: Span | None = None
        self._threshold = threshold
        self._smoother = ScoreSmoother(max_penalty)
        self._last_stop = -math.inf
        self._skipped_seconds = 0.0  # since the last alarm

    def add_window(self, window: Scored) -> DetectorUpdate:
        """Add a window with its raw score, which is `NO_ALARM_SCORE` if the gate rejected it."""
        ended_span = self.close_before(window.start)
        window = self._smoother.add_window(window)
        self._last_stop = window.stop
        is_alarm = window.score > self._threshold
        if is_alarm:
            start, stop, peak = self.open_span or Span(window.start, window.stop, window)
            peak = window if window.score > peak.score else peak
            self.open_span = Span(start, max(stop, window.stop), peak)
            self._skipped_seconds = 0.0
        return DetectorUpdate(window, is_alarm, ended_span)

    def skip_window(self, start: float, stop: float) -> Span | None:
        """Add a window that overload left unscored. Its time does not count towards a gap.

        Return the incident that had ended before `start`, if any.
        """
        ended_span = self.close_before(start)
        self._smoother.skip_window(start, stop)
        self._skipped_seconds += max(0.0, stop - max(start, self._last_stop))
        self._last_stop = stop
        return ended_span

    def close_before(self, start: float) -> Span | None:
        """Close and return the open incident, unless a window at `start` could continue it."""
        span = self.open_span
        if span is None or is_same_incident(start - span.stop - self._skipped_seconds):
            return None
        self.open_span = None
        return span


def smooth_scores(windows: Iterable[Scored], max_penalty: float) -> list[Scored]:
    """Apply a `ScoreSmoother` to windows that are in order."""
    return list(map(ScoreSmoother(max_penalty).add_window, windows))


def is_same_incident(gap_seconds: float) -> bool:
    """Return True if an alarm `gap_seconds` after the previous one continues its incident."""
    return gap_seconds <= MERGE_GAP_SECONDS + TIME_TOLERANCE_SECONDS


def merge_windows(windows: Iterable[Scored], threshold: float) -> list[Span]:
    """Run an `IncidentDetector` over windows that are in order and already smoothed."""
    detector = IncidentDetector(threshold)
    # Without smoothing, only the alarms affect the result.
    alarms = (window for window in windows if window.score > threshold)
    spans = [detector.add_window(window).ended_span for window in alarms]
    return [span for span in (*spans, detector.open_span) if span]


def find_near_misses(windows: Sequence[Scored], threshold: float, max_count: int) -> list[Span]:
    """Return the top windows under `threshold` that overlap no incident, nor each other."""
    occupied = merge_windows(windows, threshold)
    near_misses: list[Span] = []
    for window in sorted(windows, key=lambda window: -window.score):
        if len(near_misses) == max_count or window.score == NO_ALARM_SCORE:
            break
        if window.score <= threshold and all(
            window.start >= span.stop or window.stop <= span.start for span in occupied
        ):
            near_misses.append(Span(window.start, window.stop, window))
            occupied.append(near_misses[-1])
    return near_misses


def find_gaps(windows: Iterable[Scored], duration_seconds: float) -> list[Interval]:
    """Return the intervals of a recording of `duration_seconds` that no window covers."""
    gaps = []
    covered_until = 0.0
    for start, stop, _ in (*windows, Scored(duration_seconds, duration_seconds, 0)):
        if start - covered_until > MIN_GAP_SECONDS:
            gaps.append((covered_until, start))
        covered_until = max(covered_until, stop)
    return gaps
