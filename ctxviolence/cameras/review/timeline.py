"""The chart of a range of one camera's day: its peak scores, coverage and incidents."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctxviolence.cameras.archive.scores import StoredChunk, decode_chunks, read_live_chunks
from ctxviolence.cameras.model import to_probability
from ctxviolence.cameras.review.coverage import (
    TimelineGap,
    clip_gaps,
    compute_day_coverage,
    merge_gaps,
)
from ctxviolence.cameras.review.days import CameraCalendar
from ctxviolence.cameras.review.footage import NO_DAY, TimelineEntry, expand_peaks
from ctxviolence.cameras.review.incidents import IncidentMarker, find_markers
from ctxviolence.support.intervals import Interval, IntervalSet

BAR_COUNT = 1000
_MIN_RANGE_SECONDS = 0.1
_MAX_AUTO_ZOOM_SECONDS = 3 * 3600  # less footage is hard to see at the scale of a whole day


@dataclass(frozen=True)
class TimelineView:
    bounds: Interval  # of the whole day
    elapsed_stop: float  # later positions are in the future
    first_position: float | None  # of the day's recordings, if it has any
    offsets: list[tuple[float, float]]  # (position, UTC offset in seconds from there on)
    start: float  # this and the fields below describe the visible range
    stop: float
    peaks: list[int]  # each bar's highest probability, in percent
    threshold: float | None
    judged: list[Interval]  # these and the gaps are merged where they are under a bar apart
    gaps: list[TimelineGap]
    markers: list[IncidentMarker]


def build_timeline(
    calendar: CameraCalendar, day: str, start: float | None, stop: float | None
) -> TimelineView:
    """Without `start` and `stop`, show the whole day or, if there is little footage, only that."""
    coverage = compute_day_coverage(calendar, day)
    bounds = coverage.bounds
    recordings = coverage.recordings
    is_short = coverage.extent[1] - coverage.extent[0] < _MAX_AUTO_ZOOM_SECONDS
    default_range = coverage.extent if is_short else bounds
    start = max(bounds[0], min(default_range[0] if start is None else start, bounds[1] - 1))
    stop = max(
        min(bounds[1], default_range[1] if stop is None else stop), start + _MIN_RANGE_SECONDS
    )
    visible_entries = [entry for entry in recordings if entry.stop > start and entry.start < stop]
    bar_seconds = (stop - start) / BAR_COUNT
    judged = coverage.judged.find_overlapping(start, stop)
    chunks = read_live_chunks(calendar.archive, calendar.camera, start, stop)
    thresholds = [(entry.start, entry.threshold) for entry in visible_entries[-1:]]
    thresholds += [(chunk.start, to_probability(chunk.threshold)) for chunk in chunks[-1:]]
    return TimelineView(
        bounds=bounds,
        elapsed_stop=coverage.elapsed_stop,
        first_position=max(bounds[0], recordings[0].start) if recordings else None,
        offsets=[(0, 0)] if day == NO_DAY else calendar.list_utc_offsets(bounds, recordings),
        start=start,
        stop=stop,
        peaks=_compute_bar_peaks(visible_entries, chunks, start, stop),
        threshold=max(thresholds)[1] if thresholds else None,
        judged=IntervalSet(judged, lambda gap: gap <= bar_seconds).intervals,
        gaps=merge_gaps(clip_gaps(coverage.gaps, start, stop), bar_seconds),
        markers=find_markers(calendar.archive, {r.id: r.start for r in visible_entries}),
    )


def _compute_bar_peaks(
    recordings: Sequence[TimelineEntry], chunks: Sequence[StoredChunk], start: float, stop: float
) -> list[int]:
    """Give each bar the highest of the stored scores that overlap it, so that none is lost."""
    *bin_bounds, peaks = expand_peaks([(r.start - start, r.seconds, r.peaks) for r in recordings])
    windows = decode_chunks(chunks)
    origins = np.array([chunk.start - start for chunk in chunks])[windows.chunk_indices]
    live_peaks = np.nan_to_num(np.round(50 + 50 * np.tanh(windows.scores / 2)))
    values = np.concatenate([peaks, live_peaks]).astype(np.uint8)
    bounds = np.hstack([bin_bounds, [origins + windows.starts, origins + windows.stops]])
    edges = bounds * BAR_COUNT / (stop - start)
    first = np.floor(edges[0]).clip(0, BAR_COUNT)
    last = np.ceil(edges[1]).clip(0, BAR_COUNT)
    spans = (last - first).astype(int)
    bar_offsets = np.arange(spans.sum()) - np.repeat(np.cumsum(spans) - spans, spans)
    bars = np.zeros(BAR_COUNT, np.uint8)
    np.maximum.at(bars, np.repeat(first.astype(int), spans) + bar_offsets, np.repeat(values, spans))
    return bars.tolist()
