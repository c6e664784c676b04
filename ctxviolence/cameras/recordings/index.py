"""A camera's recordings with their window scores, linked into continuous timelines."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctxviolence.cameras.incidents import (
    MERGE_GAP_SECONDS,
    NO_ALARM_SCORE,
    Scored,
    Span,
    find_gaps,
    smooth_scores,
)
from ctxviolence.cameras.model import Model
from ctxviolence.store.recordings import EmbeddedWindow, RecordingInfo
from ctxviolence.support.intervals import TIME_TOLERANCE_SECONDS
from ctxviolence.video.formats import MediaFragment
from ctxviolence.video.frames import Polygons
from ctxviolence.video.hashing import HashedVideo
from ctxviolence.video.reader import VideoReader
from ctxviolence.video.unread import Unread, merge_unread

CLOCK_TOLERANCE_SECONDS = 5  # file names have whole seconds, and recorders split at keyframes
MAX_FOLLOWING_FILES = 3  # that one window may extend into
_MAX_THUMBNAIL_DIFFERENCE = 10  # in gray levels; a smaller mean difference means the same scene
_WINDOW_SECONDS = 2
_EDGE_SECONDS = 2 * MERGE_GAP_SECONDS  # a gap between alarms, plus the length of a window


@dataclass(eq=False)
class Recording:
    """One video of a scan, with the scores of its windows.

    Attributes
    ----------
    path : Path
        The file, or the directory of frames.
    camera : str
        The name of the camera that recorded it.
    began : datetime or None
        Its start time, with the UTC offset, if its path or metadata has one.
    info : RecordingInfo or None
        None until it has been read to its end.
    error : str or None
        The cause of the failure, if it could not be read.
    windows : list of Scored
        The windows so far, in order, each with its unsmoothed score.
    joining : list of Scored
        The windows that start in this file and end in the camera's next ones.
    previous, next : Recording or None
        The camera's files before and after it.
    ignore : tuple of polygons
        The areas that are blacked out before it is scored.
    content : str or None
        The SHA-256 of its content, or None if it cannot be opened.
    finished : bool
        Whether it has been read to its end, or found unreadable.
    seconds : float
        Its duration or, until that is known, the duration that has been scored.
    unread : list of Unread
        The intervals that were not judged, with the causes.
    share_read : float
        An estimate of the fraction that has been read, from 0 to 1.
    """

    path: Path
    camera: str
    began: datetime | None = None
    info: RecordingInfo | None = None
    error: str | None = None
    windows: list[Scored] = field(default_factory=list)
    joining: list[Scored] = field(default_factory=list)
    previous: Recording | None = field(default=None, repr=False)
    next: Recording | None = field(default=None, repr=False)
    hashed_video: HashedVideo | None = field(default=None, repr=False)
    join_key: str | None = field(default=None, repr=False)  # the store's key for `joining`
    # The same as `info`, but set from the first window on.
    latest_info: RecordingInfo | None = field(default=None, repr=False)
    lone_penalty: float = field(default=0.0, repr=False)  # that of the model which scored it
    ignore: Polygons = ()

    @property
    def content(self) -> str | None:
        return self.hashed_video.content_hash if self.hashed_video else None

    @property
    def finished(self) -> bool:
        return bool(self.info or self.error)

    @property
    def seconds(self) -> float:
        return self.info.seconds if self.info else self.windows[-1].stop if self.windows else 0.0

    @property
    def unread(self) -> list[Unread]:
        gaps = find_gaps(self.windows, self.seconds)
        stored = self.latest_info.unread if self.latest_info else ()
        return merge_unread([*stored, *(Unread(*gap, "it holds no frames there") for gap in gaps)])

    @property
    def share_read(self) -> float:
        if self.finished:
            return 1.0
        return min(self.seconds / self._expected_seconds, 0.99) if self.windows else 0.0

    @cached_property
    def _expected_seconds(self) -> float:
        return VideoReader(self.path).estimate_duration() or math.inf


class Part(NamedTuple):
    """The part of an incident that lies in one file.

    Attributes
    ----------
    recording : Recording
        The file.
    span : Span
        The interval within it.
    """

    recording: Recording
    span: Span


class RecordingTimeline:
    """Recordings that continue one another. Times are seconds from the start of the first."""

    def __init__(self, recordings: list[Recording]) -> None:
        self.recordings = recordings
        durations = (recording.seconds for recording in recordings)
        *self.offsets, self.duration_seconds = accumulate(durations, initial=0.0)

    @cached_property
    def windows(self) -> list[Scored]:
        """All windows in order, except short ones at a file boundary that a longer one contains."""
        if len(self.recordings) == 1 and not can_continue(self.recordings[0]):
            return get_smoothed_windows(self.recordings[0])
        windows: list[Scored] = []
        for recording, offset in zip(self.recordings, self.offsets, strict=True):
            file_windows = sorted(get_smoothed_windows(recording), key=lambda w: (w.start, -w.stop))
            for start, stop, score in file_windows:
                if not windows or offset + stop > windows[-1].stop + TIME_TOLERANCE_SECONDS:
                    windows.append(Scored(round(offset + start, 3), round(offset + stop, 3), score))
        return windows

    def split_interval(self, start: float, stop: float) -> list[tuple[Recording, float, float]]:
        """Return each file between `start` and `stop`, with that interval in the file's time."""
        return [
            (file, _clamp_time(start - offset, file), _clamp_time(stop - offset, file))
            for file, offset in self._select_recordings(start, stop)
        ]

    def get_clock_time(self, seconds: float) -> datetime | None:
        """Use the start time of the file that contains `seconds`, so that no drift accumulates."""
        ((recording, start, _),) = self.split_interval(seconds, seconds)
        return recording.began and recording.began + timedelta(seconds=start)

    def find_unfinished_before(self, span: Span) -> Recording | None:
        """Return the file before this timeline, if it is unfinished and `span` may start in it."""
        previous = self.recordings[0].previous
        is_near_start = span.start <= _EDGE_SECONDS
        return previous if is_near_start and previous and not previous.finished else None

    def find_unfinished_after(self, span: Span) -> Recording | None:
        """Return the unread or partly read file that `span` may extend into."""
        last = self.recordings[-1]
        if span.stop < self.duration_seconds - _EDGE_SECONDS:
            return None
        if not last.finished:
            return last
        return last.next if last.next and not last.next.finished and can_continue(last) else None

    def split_span(self, span: Span) -> tuple[Part, ...]:
        """Split `span` at the file boundaries. Each part's peak is its highest-scoring window."""
        parts = []
        for recording, offset in self._select_recordings(span.start, span.stop):
            start = _clamp_time(span.start - offset, recording)
            stop = _clamp_time(span.stop - offset, recording)
            first = bisect_right(self.windows, offset + start, key=lambda window: window.stop)
            last = bisect_left(self.windows, offset + stop, key=lambda window: window.start)
            unscored = Scored(offset + start, offset + stop, NO_ALARM_SCORE)
            best = max(self.windows[first:last], key=lambda window: window.score, default=unscored)
            peak = Scored(round(best.start - offset, 3), round(best.stop - offset, 3), best.score)
            parts.append(Part(recording, Span(start, stop, peak)))
        return tuple(parts)

    def _select_recordings(self, start: float, stop: float) -> Iterable[tuple[Recording, float]]:
        first = max(0, bisect_right(self.offsets, start + TIME_TOLERANCE_SECONDS) - 1)
        last = max(first + 1, bisect_left(self.offsets, stop - TIME_TOLERANCE_SECONDS))
        return zip(self.recordings[first:last], self.offsets[first:last], strict=True)


def build_timelines(recordings: Iterable[Recording]) -> list[RecordingTimeline]:
    """Group linked `recordings` into runs in which each file continues the previous one."""
    runs: list[list[Recording]] = []
    for recording in recordings:
        last = runs[-1][-1] if runs else None
        is_next = last and last.next is recording and last.info and recording.windows
        if last and is_next and can_continue(last):
            runs[-1].append(recording)
        else:
            runs.append([recording])
    return list(map(RecordingTimeline, runs))


def link_recordings(recordings: Sequence[Recording]) -> None:
    """Set `previous` and `next` in `recordings`, which must be sorted by camera and time."""
    for earlier, later in pairwise(recordings):
        if earlier.camera.casefold() == later.camera.casefold():
            earlier.next = later
            later.previous = earlier


def list_extra_tracks(recordings: Iterable[Recording]) -> list[Recording]:
    """Return a linked recording for each additional video track, as a separate camera."""
    tracks = [
        Recording(MediaFragment(r.path, number).path, f"{r.camera} track {number}", r.began)
        for r in recordings
        for number in (r.info.other_tracks if r.info else ())
    ]
    tracks.sort(key=lambda track: track.camera.casefold())
    link_recordings(tracks)
    return tracks


def list_following_files(recording: Recording) -> list[Recording]:
    """Return the files that a window which starts in `recording` may extend into."""
    if not (recording.next and can_continue(recording)):
        return []
    files = [recording.next]
    total_seconds = 0.0
    while len(files) < MAX_FOLLOWING_FILES and (later := files[-1].next) and not later.error:
        total_seconds += get_next_start_offset(files[-1]) or math.inf
        if total_seconds >= _WINDOW_SECONDS:
            break
        files.append(later)
    return files


def get_next_start_offset(recording: Recording) -> float | None:
    """Return the seconds from the start of `recording` to that of the next one, if known."""
    start_time = recording.began
    next_start_time = recording.next.began if recording.next else None
    # A program that splits a file may copy its creation time to every segment.
    if start_time and next_start_time and start_time != next_start_time:
        return (next_start_time - start_time).total_seconds()
    return None


def can_continue(recording: Recording) -> bool:
    """Return True if the next file continues `recording`, or may once both have been read."""
    following = recording.next
    if following is None or recording.error or following.error:
        return False
    info = recording.latest_info
    if not (info and info.finished):
        return True
    thumbnail = following.latest_info.first if following.latest_info else None
    return is_continuation(info.seconds, get_next_start_offset(recording), info.last, thumbnail)


def is_continuation(
    duration_seconds: float,
    next_start_offset: float | None,
    last_thumbnail: bytes,
    first_thumbnail: bytes | None,
) -> bool:
    """Return True if the next file starts where a file of `duration_seconds` ends.

    `next_start_offset` decides, if it is known. Otherwise this file's `last_thumbnail` must
    resemble the next file's `first_thumbnail`, if that is known.
    """
    if next_start_offset is not None:
        return is_contiguous_in_time(duration_seconds, next_start_offset)
    if first_thumbnail is None:
        return True
    images = (np.frombuffer(pixels, np.uint8) for pixels in (last_thumbnail, first_thumbnail))
    return bool(np.abs(np.subtract(*images, dtype=int)).mean() < _MAX_THUMBNAIL_DIFFERENCE)


def is_contiguous_in_time(duration_seconds: float, next_start_offset: float) -> bool:
    """Return True if a file ends where the next starts, `next_start_offset` after its own start."""
    return abs(next_start_offset - duration_seconds) <= CLOCK_TOLERANCE_SECONDS


def score_windows(
    model: Model, windows: Iterable[EmbeddedWindow], camera: str | None = None
) -> list[Scored]:
    return [Scored(w.start, w.stop, model.score(w.embedding, camera)) for w in windows]


def get_smoothed_windows(recording: Recording) -> list[Scored]:
    """Return the windows that start in `recording`, in order of `stop`, with smoothed scores."""
    windows = recording.windows + (recording.joining if can_continue(recording) else [])
    if not recording.lone_penalty:
        return windows
    previous = recording.previous
    boundary_windows = previous.joining[-1:] if previous and can_continue(previous) else []
    history = [Scored(-1, 1, window.score) for window in boundary_windows]
    return smooth_scores([*history, *windows], recording.lone_penalty)[len(history) :]


def get_analyzed_windows(recording: Recording) -> list[Scored]:
    """Return `get_smoothed_windows`, without the unscored windows inside an unread interval."""
    unread = recording.unread
    unread_starts = [interval.start for interval in unread]

    def is_analyzed(window: Scored) -> bool:
        index = bisect_right(unread_starts, window.start)
        stop = min(window.stop, recording.seconds)
        return window.score > NO_ALARM_SCORE or not index or unread[index - 1].stop < stop

    return list(filter(is_analyzed, get_smoothed_windows(recording)))


def _clamp_time(seconds: float, recording: Recording) -> float:
    return round(min(max(seconds, 0.0), recording.seconds), 3)
