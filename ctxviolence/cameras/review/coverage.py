"""Which parts of a camera's day were judged, by `scan` or by `watch`, and why the rest was not."""

import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal, NamedTuple

from ctxviolence.cameras.review.days import CameraCalendar
from ctxviolence.cameras.review.errors import NotFoundError
from ctxviolence.cameras.review.footage import (
    MAX_JOIN_SECONDS,
    NO_DAY,
    LiveInterval,
    TimelineEntry,
    find_live_intervals,
    find_timeline_entries,
)
from ctxviolence.support.intervals import TIME_TOLERANCE_SECONDS, Interval, IntervalSet

MISSING_CAUSE = "nothing was scanned or watched"
_MAX_LIVE_DELAY_SECONDS = 30  # `watch` writes its coverage every 10 s, after scoring


class TimelineGap(NamedTuple):
    start: float
    stop: float
    kind: Literal["missing", "not judged"]
    cause: str


@dataclass(frozen=True)
class DayCoverage:
    bounds: Interval
    elapsed_stop: float  # the end of the day or, on the current day, the present
    recordings: list[TimelineEntry]
    extent: Interval  # from the first recording or live interval to the last
    judged: IntervalSet
    gaps: list[TimelineGap]


def compute_day_coverage(calendar: CameraCalendar, day: str) -> DayCoverage:
    """Time that either `scan` or `watch` judged is no gap, whatever the other reports."""
    archive = calendar.archive
    start, stop = (
        (0.0, math.inf) if day == NO_DAY else calendar.get_day_bounds(date.fromisoformat(day))
    )
    recordings = find_timeline_entries(archive, calendar.camera, day, start, stop - 1e-3)
    live = [] if day == NO_DAY else find_live_intervals(archive, calendar.camera, start, stop)
    present = [(r.start, r.stop) for r in recordings] + [(i.start, i.stop) for i in live]
    if not present:
        raise NotFoundError("This camera has no footage on that day")
    extent = max(start, min(present)[0]), min(stop, max(end for _, end in present))
    stop = extent[1] if day == NO_DAY else stop
    elapsed_stop = stop
    if start <= (now := time.time()) < stop:
        elapsed_stop = extent[1] if now - extent[1] < _MAX_LIVE_DELAY_SECONDS else now
    gaps = clip_gaps(_iter_gaps(recordings, live, start, elapsed_stop), start, elapsed_stop)
    gaps = merge_gaps(gaps, TIME_TOLERANCE_SECONDS)
    excluded = _to_set([(-math.inf, start), (stop, math.inf), *(gap[:2] for gap in gaps)])
    judged = (
        part
        for union in _to_set(present).intervals
        for part in _subtract_intervals(union, excluded)
    )
    return DayCoverage((start, stop), elapsed_stop, recordings, extent, _to_set(judged), gaps)


def clip_gaps(gaps: Iterable[TimelineGap], start: float, stop: float) -> list[TimelineGap]:
    return [
        gap._replace(start=max(gap.start, start), stop=min(gap.stop, stop))
        for gap in gaps
        if gap.stop > start and gap.start < stop
    ]


def merge_gaps(gaps: Iterable[TimelineGap], max_distance_seconds: float) -> list[TimelineGap]:
    """Merge gaps of one cause that are at most `max_distance_seconds` apart."""
    by_cause: dict[str, list[TimelineGap]] = {}
    for gap in sorted(gaps):
        group = by_cause.setdefault(gap.cause, [])
        if group and gap.start - group[-1].stop <= max_distance_seconds:
            group[-1] = group[-1]._replace(stop=max(group[-1].stop, gap.stop))
        else:
            group.append(gap)
    return sorted(gap for group in by_cause.values() for gap in group)


def _iter_gaps(
    recordings: Sequence[TimelineEntry], live: Sequence[LiveInterval], start: float, stop: float
) -> Iterator[TimelineGap]:
    watched = _to_set((i.start, i.stop) for i in live)
    judged_live = _to_set((i.start, i.stop) for i in live if i.is_judged)
    for gap in _iter_recording_gaps(recordings, start, stop):
        is_missing = gap.kind == "missing"
        for first, last in _subtract_intervals(gap[:2], watched if is_missing else judged_live):
            if not is_missing or last - first > MAX_JOIN_SECONDS:
                yield gap._replace(start=first, stop=last)
    unjudged_live = [interval for interval in live if not interval.is_judged]
    if not unjudged_live:
        return
    # A live incident's clip also contains the time that `watch` skipped.
    scanned = _to_set(
        part
        for recording in recordings
        if not recording.is_live
        for part in _subtract_intervals(
            (recording.start, recording.stop), _to_set(g[:2] for g in _iter_unread(recording))
        )
    )
    scanned = IntervalSet(scanned.intervals, lambda gap: gap <= MAX_JOIN_SECONDS)
    for interval in unjudged_live:
        for first, last in _subtract_intervals((interval.start, interval.stop), scanned):
            yield TimelineGap(first, last, "not judged", interval.format_cause())


def _iter_recording_gaps(
    recordings: Sequence[TimelineEntry], start: float, stop: float
) -> Iterator[TimelineGap]:
    covered_until = start
    cause = None
    for recording in recordings:
        yield from _iter_gap_after(covered_until, recording.start, cause)
        yield from _iter_unread(recording)
        if recording.stop > covered_until:
            covered_until = recording.stop
            cause = _get_unfinished_cause(recording)
    yield from _iter_gap_after(covered_until, stop, cause)


def _iter_unread(recording: TimelineEntry) -> Iterator[TimelineGap]:
    for start, stop, cause in json.loads(recording.unread):
        yield TimelineGap(recording.start + start, recording.start + stop, "not judged", cause)
    if recording.error and not any(recording.peaks):
        yield TimelineGap(recording.start, recording.stop, "not judged", recording.error)


def _get_unfinished_cause(recording: TimelineEntry) -> str | None:
    return None if recording.is_finished else recording.error or "its scan has not finished"


def _iter_gap_after(
    start: float, stop: float, unfinished_cause: str | None
) -> Iterator[TimelineGap]:
    """A file that was not read to its end may last until the next one."""
    if unfinished_cause:
        yield TimelineGap(start - 0.5, max(start, stop), "not judged", unfinished_cause)
    elif stop - start > MAX_JOIN_SECONDS:
        yield TimelineGap(start, stop, "missing", MISSING_CAUSE)


def _to_set(intervals: Iterable[Interval]) -> IntervalSet:
    return IntervalSet(intervals, lambda gap: gap <= TIME_TOLERANCE_SECONDS)


def _subtract_intervals(interval: Interval, others: IntervalSet) -> Iterator[Interval]:
    start, stop = interval
    for other_start, other_stop in [*others.find_overlapping(start, stop), (stop, stop)]:
        if other_start - start > TIME_TOLERANCE_SECONDS:
            yield start, other_start
        start = other_stop
