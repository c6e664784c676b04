"""Selecting the video to play for an incident, a recording or a timeline position."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.records import ArchivedIncident, Footage, Stretch
from ctxviolence.cameras.review.errors import NotFoundError
from ctxviolence.cameras.review.footage import (
    MAX_JOIN_SECONDS,
    NO_DAY,
    find_live_intervals,
    find_nearest_footage,
    find_next_footage,
    find_previous_footage,
    find_timeline_entries,
    get_footage,
    get_position,
)
from ctxviolence.cameras.review.media import verify_recording
from ctxviolence.support.intervals import IntervalSet
from ctxviolence.support.tables import escape_unprintable
from ctxviolence.video.unread import Unread

CHUNK_SECONDS = 4  # short, to bound the latency of the first chunk
_MAX_CLIP_PADDING_SECONDS = 10  # on either side of its incident
_SEARCH_TIMEOUT_SECONDS = 10  # for a playable recording; an overwritten one must be hashed
_FRAME_SECONDS = 0.05


@dataclass(frozen=True)
class PlaybackSegment:
    """The interval of one recording that a video contains."""

    footage: int
    start: float
    stop: float
    position: float  # of the recording's start
    file: str
    start_time: datetime | None
    unread: list[Unread]


@dataclass(frozen=True)
class Playback:
    camera: str
    url: str
    segments: list[PlaybackSegment]
    seek: float = 0.0  # where in the video to begin
    is_clip: bool = False
    is_looped: bool = False
    next: tuple[int, float] | None = None  # the recording and the seconds that follow
    notice: str = ""  # why this is not the footage that was requested
    gap_seconds: float = 0.0  # the time with no recording since the previous position


def find_playback_at_position(
    archive: ArchiveDatabase,
    camera: str,
    day: str,
    position: float,
    direction: int = 0,
    snap_seconds: float = 0.0,
) -> Playback:
    """In a gap, play the nearest recording within `snap_seconds`, or the next in `direction`."""
    entries = find_timeline_entries(archive, camera, day, position, position)
    if entries:
        # Where recordings overlap, as a live incident and a recorder's file do, take the longest.
        entry = max(entries, key=lambda entry: entry.seconds)
        footage = get_footage(archive, entry.id)
        return find_playback(archive, footage, position - entry.start, direction)
    if direction:
        return _find_playback_past_gap(archive, camera, day, position, direction)
    stop = position + max(snap_seconds, MAX_JOIN_SECONDS)
    if entries := find_timeline_entries(archive, camera, day, position - snap_seconds, stop):
        entry = min(entries, key=lambda entry: max(entry.start - position, position - entry.stop))
        seconds = 0 if entry.start > position else entry.seconds - snap_seconds
        return find_playback(archive, get_footage(archive, entry.id), seconds)
    for interval in find_live_intervals(archive, camera, position, position + _FRAME_SECONDS):
        raise NotFoundError(
            "That time was judged live. Only the clips of its incidents are kept"
            if interval.is_judged
            else f"Not judged: {interval.format_cause()}"
        )
    raise NotFoundError("No recording of that time was scanned")


def _find_playback_past_gap(
    archive: ArchiveDatabase, camera: str, day: str, position: float, direction: int
) -> Playback:
    """If no recording lies in `direction`, stop at the last or first one."""
    if day == NO_DAY:  # these recordings have no gaps between them
        entries = find_timeline_entries(archive, camera, day, 0, float("inf"))
        before = get_footage(archive, entries[-1].id) if entries and position > 0 else None
        after = get_footage(archive, entries[0].id) if entries and position < 0 else None
    else:
        before = find_nearest_footage(archive, camera, "<=", position)
        after = find_nearest_footage(archive, camera, ">", position)
    footage = (after or before) if direction > 0 else (before or after)
    if not footage:
        raise NotFoundError("The archive has no recording of this camera")
    playback = find_playback(
        archive, footage, 0 if footage is after else footage.seconds - 1, direction
    )
    if not (after if direction > 0 else before):
        return replace(playback, notice=_format_end(direction))
    return playback


def _format_end(direction: int) -> str:
    return f"There is no {'later' if direction > 0 else 'earlier'} footage"


def find_playback(
    archive: ArchiveDatabase, footage: Footage, seconds: float, direction: int = 0
) -> Playback:
    """With a `direction` of 1 or -1, skip the recordings that cannot be played."""
    try:
        return _find_chunk_playback(archive, footage, seconds)
    except NotFoundError as error:
        if direction:
            return _find_playable_neighbour(archive, footage, direction, str(error))
        if playback := _find_clip_playback(archive, footage, seconds):
            notice = f"{error}. This is an incident's clip"
            following = _find_following(archive, footage)
            return replace(playback, is_looped=False, next=following, notice=notice)
        raise


def _find_playable_neighbour(
    archive: ArchiveDatabase, footage: Footage, direction: int, cause: str
) -> Playback:
    find_neighbour = find_next_footage if direction > 0 else find_previous_footage
    deadline = time.monotonic() + _SEARCH_TIMEOUT_SECONDS
    skipped_count = 0
    while neighbour := find_neighbour(archive, footage):
        footage = neighbour
        try:
            seconds = 0 if direction > 0 else footage.seconds - 1
            playback = _find_chunk_playback(archive, footage, seconds)
        except NotFoundError:
            skipped_count += 1
            if time.monotonic() > deadline:
                raise NotFoundError(
                    f"{cause}, and at least {skipped_count} more cannot be played. "
                    "Choose another time"
                ) from None
        else:
            suffix = f", and {skipped_count} more cannot be played" if skipped_count else ""
            return replace(playback, notice=cause + suffix)
    raise NotFoundError(f"{cause}. {_format_end(direction)} that can be played")


def _find_chunk_playback(archive: ArchiveDatabase, footage: Footage, seconds: float) -> Playback:
    if footage.error and not footage.seconds:
        raise NotFoundError(
            f"{escape_unprintable(footage.path.name)} cannot be read: {footage.error}"
        )
    verify_recording(footage)
    seconds = min(max(0, seconds), max(0, footage.seconds - _FRAME_SECONDS))
    chunk_index = int(seconds // CHUNK_SECONDS)
    segment = get_chunk_segment(footage, chunk_index)
    is_last = segment.stop > footage.seconds - _FRAME_SECONDS
    following = _find_following(archive, footage) if is_last else (footage.id, segment.stop)
    url = f"media/recordings/{footage.id}/{chunk_index}.mp4"
    segments = _make_playback_segments(archive, [segment])
    return Playback(footage.camera, url, segments, seconds - segment.start, next=following)


def _find_following(archive: ArchiveDatabase, footage: Footage) -> tuple[int, float] | None:
    following = find_next_footage(archive, footage)
    return (following.id, _compute_overlap_seconds(footage, following)) if following else None


def measure_gap(archive: ArchiveDatabase, playback: Playback, origin: float | None) -> Playback:
    """Set `gap_seconds` for a move from the position `origin` to `playback`."""
    segment = playback.segments[0]
    if origin is None or not segment.start_time or playback.notice:
        return playback
    start, stop = sorted((origin, segment.position + segment.start + playback.seek))
    day = str(segment.start_time.date())
    margin = MAX_JOIN_SECONDS
    entries = find_timeline_entries(archive, playback.camera, day, start - margin, stop + margin)
    recorded = IntervalSet(((e.start, e.stop) for e in entries), lambda gap: gap <= margin)
    seconds = recorded.compute_uncovered_seconds(start, stop)
    return replace(playback, gap_seconds=seconds if seconds > margin else 0.0)


def get_chunk_segment(footage: Footage, chunk_index: int) -> Stretch:
    start = chunk_index * CHUNK_SECONDS
    if start > footage.seconds:
        raise NotFoundError(
            f"Chunk {chunk_index} starts at {start} s, past the end of the recording "
            f"({footage.seconds:.1f} s)"
        )
    return Stretch(footage, start, min(start + CHUNK_SECONDS, footage.seconds))


def find_incident_playback(archive: ArchiveDatabase, incident: ArchivedIncident) -> Playback:
    """Return the incident's longest clip or, if it has none, the recording from its start."""
    for path, intervals in archive.get_clips(incident.id).items():
        parts = [Stretch(get_footage(archive, n), *times) for n, *times in intervals]
        segments = _make_playback_segments(archive, parts or incident.parts)
        # The size in the URL invalidates the browser's cache when the clip is replaced.
        url = f"media/incidents/{incident.id}.mp4?size={path.stat().st_size}"
        return Playback(incident.camera, url, segments, is_clip=True, is_looped=True)
    return find_playback(archive, incident.parts[0].footage, incident.start_seconds)


def _compute_overlap_seconds(earlier: Footage, later: Footage) -> float:
    if not (earlier.began and later.began):
        return 0.0
    seconds = earlier.seconds - (later.began - earlier.began).total_seconds()
    return seconds if seconds > MAX_JOIN_SECONDS else 0.0


def _find_clip_playback(
    archive: ArchiveDatabase, footage: Footage, seconds: float
) -> Playback | None:
    search_range = Stretch(
        footage, seconds - _MAX_CLIP_PADDING_SECONDS, seconds + _MAX_CLIP_PADDING_SECONDS
    )
    for incident in (i for i in archive.find_overlapping_incidents([search_range]) if i.clips):
        playback = find_incident_playback(archive, incident)
        offset = 0.0
        for segment in playback.segments:
            if segment.footage == footage.id and segment.start <= seconds <= segment.stop:
                return replace(playback, seek=offset + seconds - segment.start)
            offset += segment.stop - segment.start
    return None


def _make_playback_segments(
    archive: ArchiveDatabase, parts: Sequence[Stretch]
) -> list[PlaybackSegment]:
    return [
        PlaybackSegment(
            footage.id,
            start,
            stop,
            get_position(archive, footage),
            escape_unprintable(footage.path.name),
            footage.began,
            [
                interval
                for interval in footage.unread
                if interval.stop > start and interval.start < stop
            ],
        )
        for footage, start, stop, _ in parts
    ]
