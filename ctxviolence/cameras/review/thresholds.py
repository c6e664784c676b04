"""Replaying a camera's last week of stored scores through `IncidentDetector`, at any threshold."""

import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.scores import (
    RECENT_SCORE_SECONDS,
    UNJUDGED_SCORE,
    StoredChunk,
    decode_chunks,
    read_live_chunks,
)
from ctxviolence.cameras.incidents import NO_ALARM_SCORE, IncidentDetector, Scored, Span
from ctxviolence.cameras.model import to_log_odds, to_probability
from ctxviolence.cameras.recordings.index import CLOCK_TOLERANCE_SECONDS, is_contiguous_in_time
from ctxviolence.cameras.review.days import CameraCalendar
from ctxviolence.cameras.review.errors import NotFoundError
from ctxviolence.cameras.review.footage import CAMERA_CONDITION, expand_peaks
from ctxviolence.cameras.review.incidents import (
    IncidentMarker,
    IncidentStatus,
    find_camera_markers,
)
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.errors import OptionError
from ctxviolence.support.intervals import TIME_TOLERANCE_SECONDS, Interval, IntervalSet

_DAY_SECONDS = 86400
_MAX_ALARM_HOURS = 10  # of windows, which start a second apart
_MAX_ROW_COUNT = 200
_MATCH_TOLERANCE_SECONDS = 2  # a live chunk's times may be this far from its incidents'
_BREAK_SECONDS = 10**6  # between the starts of chunks that do not continue one another
_SCANNED_CONDITION = (
    f"{CAMERA_CONDITION} AND id NOT IN live_footage AND seconds > 0 AND length(peaks)"
)


@dataclass(frozen=True)
class IncidentRow:
    start: float
    stop: float
    time: datetime  # `start`, by the camera's clock
    probability: float | None
    status: IncidentStatus | None  # of the archive's incident at that time, if there is one
    id: str | None
    is_approximate: bool = False


@dataclass(frozen=True)
class ThresholdPreview:
    """Thresholds and limits are probabilities. The rows are the latest `_MAX_ROW_COUNT`."""

    threshold: float
    current_threshold: float  # the one in force for the latest scores
    has_threshold_changed: bool
    estimate_limit: float | None
    period: tuple[datetime, datetime]
    judged_seconds: float
    coarse_seconds: float  # of recordings that have only `Footage.peaks`
    incident_count: int
    new_count: int  # of those that the archive does not list
    incidents: list[IncidentRow]
    lost_count: int  # of the archive's incidents, those with no alarm at this threshold
    lost_confirmed_count: int
    lost: list[IncidentRow]  # the confirmed ones first


class _Series(NamedTuple):
    """Windows in the detector's order and time. Adding `shifts` to a time gives a Unix time."""

    starts: FloatArray
    stops: FloatArray
    scores: FloatArray
    shifts: FloatArray
    is_coarse: bool = False


class _CoarseRecording(NamedTuple):
    """A recording that was scanned before window scores were stored. `unread` is JSON."""

    start: float
    seconds: float
    peaks: bytes
    threshold: float  # in log-odds
    unread: str


class _Alarm(NamedTuple):
    start: float
    stop: float
    score: float
    is_coarse: bool


def preview_threshold(calendar: CameraCalendar, threshold: float | None) -> ThresholdPreview:
    """`threshold` is a probability, or None for the current one."""
    archive = calendar.archive
    camera = calendar.camera
    stop = _find_last_scored_time(archive, camera)
    start = stop - RECENT_SCORE_SECONDS
    live_chunks = read_live_chunks(archive, camera, start, stop)
    scan_chunks, coarse_recordings = _read_scanned_chunks(archive, camera, start, stop)
    chunks = [*live_chunks, *scan_chunks]
    threshold_history = [(chunk.start, chunk.threshold) for chunk in chunks]
    threshold_history += [(recording.start, recording.threshold) for recording in coarse_recordings]
    _, current_score = max(threshold_history)
    score = current_score if threshold is None else to_log_odds(threshold)
    live = _make_series(live_chunks)
    scanned = _drop_contained_windows(_make_series(scan_chunks))
    coarse = _make_coarse_series(coarse_recordings)
    alarms = _merge_sources(
        list(_detect_alarms(live, score)),
        [*_detect_alarms(scanned, score), *_detect_alarms(coarse, score)],
    )
    alarms = [alarm for alarm in alarms if alarm.stop > start]
    judged = _to_set(i for series in (live, scanned, coarse) for i in _list_judged(series, start))
    markers = find_camera_markers(archive, camera, start, stop)
    alarm_intervals = _to_set((alarm[:2] for alarm in alarms), _MATCH_TOLERANCE_SECONDS)
    marker_intervals = _to_set((marker[:2] for marker in markers), _MATCH_TOLERANCE_SECONDS)
    lost = [
        marker
        for marker in reversed(markers)
        if judged.find_overlapping(*marker[:2])
        and not alarm_intervals.find_overlapping(*marker[:2])
    ]
    lost.sort(key=lambda marker: marker.status != "confirmed")
    limits = [chunk.estimate_limit for chunk in chunks if chunk.estimate_limit is not None]
    estimate_limit = max(limits, default=-math.inf)
    return ThresholdPreview(
        threshold=threshold or to_probability(score),
        current_threshold=to_probability(current_score),
        has_threshold_changed=any(
            abs(other - current_score) > 1e-6 for _, other in threshold_history
        ),
        estimate_limit=to_probability(estimate_limit) if limits else None,
        period=(calendar.to_local_time(start), calendar.to_local_time(stop)),
        judged_seconds=sum(last - first for first, last in judged.intervals),
        coarse_seconds=sum(last - first for first, last in _list_judged(coarse, start)),
        incident_count=len(alarms),
        new_count=sum(not marker_intervals.find_overlapping(*alarm[:2]) for alarm in alarms),
        incidents=list(
            _make_rows(calendar, alarms[::-1][:_MAX_ROW_COUNT], markers, estimate_limit)
        ),
        lost_count=len(lost),
        lost_confirmed_count=sum(marker.status == "confirmed" for marker in lost),
        lost=[
            IncidentRow(m.start, m.stop, calendar.to_local_time(m.start), None, m.status, m.id)
            for m in lost[:_MAX_ROW_COUNT]
        ],
    )


def _find_last_scored_time(archive: ArchiveDatabase, camera: str) -> float:
    """Return the end of the latest scores. A wrong clock's future times are ignored."""
    max_start = time.time() + _DAY_SECONDS
    query = (
        f"SELECT epoch + seconds FROM footage WHERE {_SCANNED_CONDITION} AND epoch < ? "
        "ORDER BY epoch DESC LIMIT 1"
    )
    end_times = [end_time for (end_time,) in archive.execute(query, camera, max_start)]
    query = f"SELECT max(start) FROM live_scores WHERE {CAMERA_CONDITION} AND start < ?"
    if last_start := archive.execute(query, camera, max_start)[0][0]:
        series = _make_series(read_live_chunks(archive, camera, last_start, last_start))
        end_times.append(float(np.max(series.stops + series.shifts)))
    if not end_times:
        raise NotFoundError("This camera has no stored scores with a clock time")
    return float(max(end_times))


def _read_scanned_chunks(
    archive: ArchiveDatabase, camera: str, start: float, stop: float
) -> tuple[list[StoredChunk], list[_CoarseRecording]]:
    """Return the recordings' scores and, for those that have none, their peaks."""
    query = (
        "SELECT epoch, seconds, s.threshold, estimate_limit, windows, "
        "footage.threshold, peaks, unread "
        "FROM footage LEFT JOIN footage_scores AS s ON s.footage = id "
        f"WHERE {_SCANNED_CONDITION} AND epoch BETWEEN ? AND ? AND epoch + seconds > ? "
        "ORDER BY epoch, id"
    )
    rows = archive.execute(query, camera, start - _DAY_SECONDS, stop, start)
    chunks = []
    coarse_recordings = []
    previous_epoch = -math.inf
    previous_seconds = 0.0
    for epoch, seconds, threshold, estimate_limit, data, probability, peaks, unread in rows:
        if data is None:
            score = to_log_odds(min(max(probability, 1e-9), 1 - 1e-9))
            coarse_recordings.append(_CoarseRecording(epoch, seconds, peaks, score, unread))
            continue
        is_contiguous = is_contiguous_in_time(previous_seconds, epoch - previous_epoch)
        offset_seconds = previous_seconds if is_contiguous else None
        chunks.append(StoredChunk(epoch, offset_seconds, threshold, estimate_limit, data))
        previous_epoch = epoch
        previous_seconds = seconds
    return chunks, coarse_recordings


def _make_series(chunks: Sequence[StoredChunk]) -> _Series:
    windows = decode_chunks(chunks)
    offsets = [_BREAK_SECONDS if c.offset_seconds is None else c.offset_seconds for c in chunks]
    origins = np.cumsum(offsets, dtype=float)
    shifts = np.array([chunk.start for chunk in chunks]) - origins
    window_origins = origins[windows.chunk_indices]
    return _Series(
        window_origins + windows.starts,
        window_origins + windows.stops,
        windows.scores,
        shifts[windows.chunk_indices],
    )


def _drop_contained_windows(series: _Series) -> _Series:
    """Omit short windows at a file boundary, as `RecordingTimeline.windows` does."""
    previous_stops = np.maximum.accumulate(np.concatenate([[-math.inf], series.stops]))[:-1]
    is_kept = series.stops > previous_stops + TIME_TOLERANCE_SECONDS
    starts, stops, scores, shifts = (array[is_kept] for array in series[:4])
    return _Series(starts, stops, scores, shifts)


def _make_coarse_series(recordings: Sequence[_CoarseRecording]) -> _Series:
    """Treat each bin of the peaks as a window."""
    bins = expand_peaks([recording[:3] for recording in recordings])
    starts, stops, peaks = (array[np.argsort(bins[0], kind="stable")] for array in bins)
    with np.errstate(divide="ignore"):
        scores = np.log(peaks / (100 - peaks.clip(0, 100)))
    for recording in recordings:
        for start, stop, _ in json.loads(recording.unread):
            bounds = np.searchsorted(starts, [recording.start + start, recording.start + stop])
            unread_scores = scores[slice(*bounds)]  # a view
            unread_scores[unread_scores == NO_ALARM_SCORE] = UNJUDGED_SCORE
    return _Series(starts, stops, scores, np.zeros(len(starts)), is_coarse=True)


def _detect_alarms(series: _Series, threshold: float) -> Iterator[_Alarm]:
    alarm_indices = np.flatnonzero(series.scores > threshold)
    if len(alarm_indices) > _MAX_ALARM_HOURS * 3600:
        raise OptionError(
            f"At this threshold, over {_MAX_ALARM_HOURS} hours of the week would be alarms. "
            "Choose a higher one"
        )
    index = 0
    for first_index in alarm_indices.tolist():
        if first_index >= index:
            span, index = _replay_incident(series, first_index, threshold)
            shift = float(series.shifts[first_index])
            yield _Alarm(span.start + shift, span.stop + shift, span.peak.score, series.is_coarse)


def _replay_incident(series: _Series, first_index: int, threshold: float) -> tuple[Span, int]:
    """Return the incident that the alarm at `first_index` opens, and the first index after it."""
    detector = IncidentDetector(threshold)  # the stored scores are already smoothed
    for index in range(first_index, len(series.scores)):
        window = Scored(
            series.starts.item(index), series.stops.item(index), series.scores.item(index)
        )
        if span := detector.close_before(window.start):
            return span, index
        if math.isnan(window.score):
            detector.skip_window(window.start, window.stop)
        else:
            detector.add_window(window)
    assert detector.open_span
    return detector.open_span, len(series.scores)


def _merge_sources(live: list[_Alarm], scanned: list[_Alarm]) -> list[_Alarm]:
    """List once what both `watch` and `scan` detect, as `IncidentWriter.add_alarm` does."""
    covered = _to_set((alarm[:2] for alarm in live), CLOCK_TOLERANCE_SECONDS)
    scanned = [
        alarm
        for alarm in scanned
        if covered.compute_uncovered_seconds(*alarm[:2]) > TIME_TOLERANCE_SECONDS
    ]
    replacing = _to_set(alarm[:2] for alarm in scanned)
    return sorted([*scanned, *(a for a in live if not replacing.find_overlapping(*a[:2]))])


def _list_judged(series: _Series, since: float) -> list[Interval]:
    """Return the Unix times, from `since` on, of each run of judged windows."""
    is_judged = ~np.isnan(series.scores) & (series.scores != UNJUDGED_SCORE)
    is_judged &= series.stops + series.shifts > since
    starts = (series.starts + series.shifts)[is_judged].clip(min=since)
    stops = (series.stops + series.shifts)[is_judged]
    if not len(starts):
        return []
    breaks = np.flatnonzero(starts[1:] > stops[:-1] + TIME_TOLERANCE_SECONDS)
    run_starts = starts[np.append(0, breaks + 1)]
    return list(zip(run_starts.tolist(), stops[np.append(breaks, -1)].tolist(), strict=True))


def _make_rows(
    calendar: CameraCalendar,
    alarms: Sequence[_Alarm],
    markers: Sequence[IncidentMarker],
    estimate_limit: float,
) -> Iterator[IncidentRow]:
    bounds = np.array([marker[:2] for marker in markers]).reshape(-1, 2)
    for start, stop, score, is_coarse in alarms:
        overlaps = np.minimum(bounds[:, 1], stop) - np.maximum(bounds[:, 0], start)
        has_match = overlaps.max(initial=-math.inf) > -_MATCH_TOLERANCE_SECONDS
        marker = markers[overlaps.argmax()] if has_match else None
        yield IncidentRow(
            start,
            stop,
            calendar.to_local_time(start),
            to_probability(score),
            marker.status if marker else None,
            marker.id if marker else None,
            is_approximate=is_coarse or score <= estimate_limit,
        )


def _to_set(intervals: Iterable[Interval], margin_seconds: float = 0) -> IntervalSet:
    widened = ((start - margin_seconds, stop + margin_seconds) for start, stop in intervals)
    return IntervalSet(widened, lambda gap: gap <= 0)
