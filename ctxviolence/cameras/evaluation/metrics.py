"""The metrics of `evaluate`: recall and false alarms at a threshold, and ranking metrics."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score

from ctxviolence.cameras.evaluation.labels import FightInterval, FootageLabels
from ctxviolence.cameras.incidents import NO_ALARM_SCORE, Scored, is_same_incident, merge_windows
from ctxviolence.cameras.recordings.index import (
    Recording,
    RecordingTimeline,
    get_analyzed_windows,
    get_smoothed_windows,
)
from ctxviolence.support.arrays import BoolArray, FloatArray
from ctxviolence.support.intervals import Interval, IntervalSet

_SHORT_FIGHT_SECONDS = 3
_MIN_FINITE_SCORE = -1e6  # replaces `NO_ALARM_SCORE`, since scikit-learn rejects infinities

ConfidenceInterval = tuple[float, float]


@dataclass(frozen=True)
class Figures:
    """A model's metrics on some footage at one threshold. Those that cannot be measured are None.

    Attributes
    ----------
    threshold : float or None
        The probability over which a window alarms. None means each camera's default threshold.
    fights, found : int
        The number of fights, and of those that overlap an incident. Unread ones count as missed.
    found_interval : (float, float) or None
        A 95 % confidence interval for the recall.
    short_fights, short_found : int
        The same for the fights that are known to last under three seconds.
    delay_seconds : float or None
        The median time from a fight's start to the end of its first alarming window.
    calm_hours : float
        The duration of the non-violent footage: that which was judged and is outside the fights.
    false_alarms : int
        The number of incidents that overlap no fight.
    false_alarms_per_hour : float or None
        Per hour of that non-violent footage.
    false_alarm_interval : (float, float) or None
        A 95 % confidence interval for that rate, assuming that false alarms are independent.
    calm_time_flagged : float or None
        The fraction of the non-violent footage inside incidents, which exposes a continuous alarm.
    calm_videos_flagged : float or None
        The fraction of the videos with no fight in which a window alarms.
    """

    threshold: float | None
    fights: int
    found: int
    found_interval: ConfidenceInterval | None
    short_fights: int
    short_found: int
    delay_seconds: float | None
    calm_hours: float
    false_alarms: int
    false_alarms_per_hour: float | None
    false_alarm_interval: ConfidenceInterval | None
    calm_time_flagged: float | None
    calm_videos_flagged: float | None


@dataclass(frozen=True)
class Performance:
    """One model's metrics on one camera, or on all cameras.

    Attributes
    ----------
    model : str
        The model's file name, or "model" and "against" if they were not given as files.
    camera : str or None
        None for all the footage together.
    own : Figures
        At the model's default threshold.
    thresholds : list of Figures
        At a range of fixed thresholds, in ascending order.
    video_auc : float or None
        The ROC AUC of the videos with a fight against those with none, by their highest windows.
    frame_auc, frame_ap : float or None
        The ROC AUC and the average precision of single frames, if the labels are UCF-Crime's.
    videos_seen : int
        How many of the videos the model is known to have been trained or calibrated on.
    """

    model: str
    camera: str | None
    own: Figures
    thresholds: list[Figures]
    video_auc: float | None
    frame_auc: float | None
    frame_ap: float | None
    videos_seen: int


@dataclass
class Evaluation:
    """The result of `evaluate`.

    Attributes
    ----------
    results : list of Performance
        For all footage and then, if there are several cameras, for each. With two models, the
        second follows the first each time.
    warnings : list of str
        Caveats about the metrics, such as footage that a model was trained on.
    failures : dict of Path to str
        The videos and directories that could not be read, with the causes.
    not_footage : dict of Path to str
        The other files under the given directories, with the reason why each was skipped.
    plot : Path or None
        The plot, if one was drawn.
    """

    results: list[Performance] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: dict[Path, str] = field(default_factory=dict)
    not_footage: dict[Path, str] = field(default_factory=dict)
    plot: Path | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return what `evaluate --json` prints."""
        failures = {str(path): cause for path, cause in self.failures.items()}
        results = [_serialize_performance(result) for result in self.results]
        return {"results": results, "warnings": self.warnings, "failures": failures}


def _serialize_performance(performance: Performance) -> dict[str, Any]:
    """The keys are string literals, so that no rename changes the output."""
    return {
        "model": performance.model,
        "camera": performance.camera,
        "own": _serialize_figures(performance.own),
        "thresholds": [_serialize_figures(figures) for figures in performance.thresholds],
        "video_auc": performance.video_auc,
        "frame_auc": performance.frame_auc,
        "frame_ap": performance.frame_ap,
        "videos_seen": performance.videos_seen,
    }


def _serialize_figures(figures: Figures) -> dict[str, Any]:
    return {
        "threshold": figures.threshold,
        "fights": figures.fights,
        "found": figures.found,
        "found_interval": figures.found_interval,
        "short_fights": figures.short_fights,
        "short_found": figures.short_found,
        "delay_seconds": figures.delay_seconds,
        "calm_hours": figures.calm_hours,
        "false_alarms": figures.false_alarms,
        "false_alarms_per_hour": figures.false_alarms_per_hour,
        "false_alarm_interval": figures.false_alarm_interval,
        "calm_time_flagged": figures.calm_time_flagged,
        "calm_videos_flagged": figures.calm_videos_flagged,
    }


class LabelledTimeline:
    """A timeline with its fights. A fight that extends across a file boundary counts once."""

    def __init__(self, timeline: RecordingTimeline, labels: FootageLabels) -> None:
        self.camera = timeline.recordings[0].camera
        self.windows = timeline.windows
        self.has_start_times = True  # whether the fights' start times are known
        self._unread: list[Interval] = []
        self._negative_peaks: list[float] = []  # the top score of each video with no fight
        fights: list[Interval] = []
        for recording, offset in zip(timeline.recordings, timeline.offsets, strict=True):
            intervals = labels.fights[recording.path]
            self._unread += [(offset + start, offset + stop) for start, stop, _ in recording.unread]
            self.has_start_times &= FightInterval() not in intervals
            fights += [(offset + start, offset + (stop or math.inf)) for start, stop in intervals]
        self.fights = IntervalSet(fights, is_same_incident)
        for recording, offset in zip(timeline.recordings, timeline.offsets, strict=True):
            if not labels.fights[recording.path] and (windows := get_analyzed_windows(recording)):
                negative_scores = (
                    score
                    for start, stop, score in windows
                    if not self.fights.find_overlapping(offset + start, offset + stop)
                )
                self._negative_peaks.append(max(negative_scores, default=NO_ALARM_SCORE))

    @cached_property
    def negative_seconds(self) -> float:
        covered = IntervalSet((window[:2] for window in self.windows), _is_touching)
        excluded = IntervalSet([*self.fights.intervals, *self._unread], _is_touching)
        return sum(excluded.compute_uncovered_seconds(*interval) for interval in covered.intervals)

    def flag_negative_videos(self, threshold: float) -> list[bool]:
        return [peak > threshold for peak in self._negative_peaks]

    def find_first_alarm(self, fight: Interval, threshold: float) -> Scored | None:
        first = bisect_right(self.windows, fight[0], key=lambda window: window.stop)
        last = bisect_left(self.windows, fight[1], key=lambda window: window.start)
        return next((w for w in self.windows[first:last] if w.score > threshold), None)


def compute_figures(
    timelines: Sequence[LabelledTimeline],
    threshold: float | None,
    get_threshold: Callable[[str], float],
) -> Figures:
    """`get_threshold` returns a camera's threshold in log-odds. `threshold` labels the result."""
    hits: list[bool] = []  # whether each fight was detected
    short_hits: list[bool] = []
    delays: list[float] = []
    negative_video_flags: list[bool] = []
    false_alarm_count = 0
    flagged_seconds = 0.0
    for timeline in timelines:
        score_threshold = get_threshold(timeline.camera)
        for start, stop in timeline.fights.intervals:
            alarm = timeline.find_first_alarm((start, stop), score_threshold)
            hits.append(alarm is not None)
            if stop - start < _SHORT_FIGHT_SECONDS:
                short_hits.append(alarm is not None)
            if alarm and timeline.has_start_times:
                delays.append(alarm.stop - start)
        for start, stop, _ in merge_windows(timeline.windows, score_threshold):
            false_alarm_count += not timeline.fights.find_overlapping(start, stop)
            flagged_seconds += timeline.fights.compute_uncovered_seconds(start, stop)
        negative_video_flags += timeline.flag_negative_videos(score_threshold)
    hours = sum(timeline.negative_seconds for timeline in timelines) / 3600
    return Figures(
        threshold=threshold,
        fights=len(hits),
        found=sum(hits),
        found_interval=_compute_wilson_interval(sum(hits), len(hits)) if hits else None,
        short_fights=len(short_hits),
        short_found=sum(short_hits),
        delay_seconds=median(delays) if delays else None,
        calm_hours=hours,
        false_alarms=false_alarm_count,
        false_alarms_per_hour=false_alarm_count / hours if hours else None,
        false_alarm_interval=_compute_poisson_interval(false_alarm_count, hours) if hours else None,
        calm_time_flagged=min(1.0, flagged_seconds / 3600 / hours) if hours else None,
        calm_videos_flagged=float(np.mean(negative_video_flags)) if negative_video_flags else None,
    )


def _is_touching(gap_seconds: float) -> bool:
    return gap_seconds <= 0


def _compute_wilson_interval(hit_count: int, total_count: int) -> ConfidenceInterval:
    low, high = stats.binomtest(hit_count, total_count).proportion_ci(method="wilson")
    return float(low), float(high)


def _compute_poisson_interval(event_count: int, hours: float) -> ConfidenceInterval:
    """Return the exact 95 % confidence interval for a Poisson rate."""
    low = stats.gamma.ppf(0.025, event_count) if event_count else 0.0
    return float(low / hours), float(stats.gamma.ppf(0.975, event_count + 1) / hours)


def compute_video_auc(recordings: Sequence[Recording], labels: FootageLabels) -> float | None:
    """Return the ROC AUC of the videos, each scored by its highest window."""
    scored = [recording for recording in recordings if recording.windows]
    scores = [max(_MIN_FINITE_SCORE, *(w.score for w in get_smoothed_windows(r))) for r in scored]
    targets = [bool(labels.fights[recording.path]) for recording in scored]
    return _apply_metric(roc_auc_score, np.array(targets), np.array(scores))


def compute_frame_metrics(
    recordings: Sequence[Recording], labels: FootageLabels
) -> tuple[float | None, float | None]:
    """Return the ROC AUC and average precision of all scored frames, if frames are labelled."""
    frames = [
        _score_frames(recording, labels.fights[recording.path], labels.frame_rates[recording.path])
        for recording in recordings
        if recording.path in labels.frame_rates
    ]
    if not frames:
        return None, None
    targets, scores = map(np.concatenate, zip(*frames, strict=True))
    roc_auc = _apply_metric(roc_auc_score, targets, scores)
    return roc_auc, _apply_metric(average_precision_score, targets, scores)


def _score_frames(
    recording: Recording, fights: list[FightInterval], fps: float
) -> tuple[BoolArray, FloatArray]:
    """Return the label of each frame that a window contains, and the top score of those windows."""
    scores = np.full(round(recording.seconds * fps), np.nan)
    targets = np.zeros(len(scores), bool)
    for start, stop, score in get_smoothed_windows(recording):
        frame_scores = scores[round(start * fps) : round(stop * fps)]
        np.fmax(frame_scores, max(score, _MIN_FINITE_SCORE), out=frame_scores)
    for start, end in fights:
        targets[round(start * fps) : round((end or recording.seconds) * fps)] = True
    is_scored = ~np.isnan(scores)
    return targets[is_scored], scores[is_scored]


def _apply_metric(
    metric: Callable[..., float], targets: BoolArray, scores: FloatArray
) -> float | None:
    """Return None unless `targets` has both classes."""
    return float(metric(targets, scores)) if 0 < targets.sum() < len(targets) else None
