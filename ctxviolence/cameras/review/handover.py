"""Packing an incident into one file, for the police or an insurer."""

import shutil
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

from PIL import Image

from ctxviolence.cameras.archive.clips import PersonDetector
from ctxviolence.cameras.archive.originals import select_complete_originals
from ctxviolence.cameras.archive.records import (
    ArchivedIncident,
    Footage,
    Original,
    Stretch,
    sum_durations,
)
from ctxviolence.cameras.archive.schema import CLIPS_DIRECTORY
from ctxviolence.cameras.review.errors import NotFoundError
from ctxviolence.cameras.review.incidents import find_archived_file
from ctxviolence.cameras.review.media import read_segment_frames
from ctxviolence.cameras.windows.motion_gate import TOO_DARK, TOO_SLOW
from ctxviolence.support.errors import VideoError
from ctxviolence.support.files import hash_file
from ctxviolence.support.intervals import Interval
from ctxviolence.support.tables import escape_unprintable
from ctxviolence.video.clip import FPS, is_gap
from ctxviolence.video.reader import VideoReader
from ctxviolence.video.writer import write_video

_BLURRED = "yes, automatically; anyone whom the detector missed is still visible"
_NO_CLOCK_TIME = "not known; the recording has no clock time"
_NO_ORIGINALS_IF_BLURRED = "Originals: left out, with their sound, since they cannot be blurred"
_MIN_GAP_SECONDS = 0.2
_CLOCK_TOLERANCE_SECONDS = 1  # file names give start times in whole seconds

ClipIntervals = Sequence[tuple[int, float, float]]  # footage id, start and stop, in clip order


class _HandoverSegment(NamedTuple):
    """An interval of an incident, in seconds from the start of `footage`."""

    footage: Footage
    start: float
    stop: float
    gap_cause: str | None = None  # None if the clip shows the interval


def write_handover(
    archive: Path,
    incident: ArchivedIncident,
    clip_intervals: ClipIntervals,
    output_directory: Path,
    blur: PersonDetector | None,
) -> Path:
    """Write a ZIP file in the empty `output_directory`, without notes, names or directories.

    `clip_intervals` are those that the incident's longest clip was cut from, or empty if unknown.
    With `blur` it contains no original, and therefore no sound.
    """
    if not find_archived_file(archive, incident, ".mp4"):
        raise NotFoundError("This incident has no clip to hand over")
    clip = output_directory / "clip.mp4"
    if blur:
        from ctxviolence.cameras.review.blurring import iter_blurred_frames

        write_video(clip, iter_blurred_frames(incident.clips[0], blur))
    else:
        shutil.copyfile(incident.clips[0], clip)
    segments = list(_split_incident(incident, clip_intervals)) if clip_intervals else []
    clip_seconds = VideoReader(clip).estimate_duration()
    # The archive's still is not used, because the model's boxes and actions are drawn on it.
    still_seconds = (
        _get_lead_seconds(incident, clip_intervals) + _sum_included_seconds(segments) / 2
    )
    still_seconds = min(still_seconds, clip_seconds - 1 / FPS) if segments else clip_seconds / 2
    _write_frame(clip, still_seconds, output_directory / "still.jpg")
    lines = list(_describe_incident(incident, segments, clip_seconds, bool(blur)))
    lines += (
        [_NO_ORIGINALS_IF_BLURRED] if blur else _copy_originals(archive, incident, output_directory)
    )
    lines.append(f"Packed: {_format_time(datetime.now().astimezone())}")
    text = "".join(f"{escape_unprintable(line)}\n" for line in lines)
    (output_directory / "incident.txt").write_text(text, encoding="utf-8")
    files = sorted(output_directory.iterdir())
    path = output_directory / f"{incident.clips[0].stem}{'_blurred' if blur else ''}.zip"
    with ZipFile(path, "w") as zip_file:
        for file in files:
            zip_file.write(file, file.name)
        zip_file.writestr("SHA256SUMS", "".join(f"{hash_file(f)}  {f.name}\n" for f in files))
    return path


def _copy_originals(archive: Path, incident: ArchivedIncident, output_directory: Path) -> list[str]:
    """Copy the incident's originals, and return the lines that describe them."""
    clips_directory = (archive / CLIPS_DIRECTORY).resolve()
    # An untrusted archive could name, or link to, any file on this machine.
    originals = [o for o in incident.originals if o.path.resolve().is_relative_to(clips_directory)]
    lines: list[str] = []
    for number, original in enumerate(select_complete_originals(originals), 1):
        copy = output_directory / f"original-{number}{original.path.suffix}"
        shutil.copyfile(original.path, copy)
        lines += _describe_original(original, copy)
    return lines or ["Originals: the archive has none of this incident"]


def _describe_original(original: Original, copy: Path) -> Iterator[str]:
    footage = original.footage
    is_live = footage.path.parent == original.path.parent  # its footage is the archive's clip
    source = "the camera's stream" if is_live else footage.path.name
    sound = f"sound in {', '.join(original.audio_codecs)}" if original.audio_codecs else "no sound"
    yield f"Original: {copy.name}, {_format_interval(footage, original.start, original.stop)}"
    yield f"  Copied from {source} without re-encoding, with {sound}"
    yield f"  SHA-256 when it was archived: {original.sha256}"
    if hash_file(copy) != original.sha256:
        yield "  WARNING: the file has changed since it was archived"


def _write_frame(clip: Path, seconds: float, path: Path) -> None:
    (frame,) = islice(VideoReader(clip).read_frames(max(0, seconds)), 1)
    Image.fromarray(frame.to_rgb(frame.geometry.size)).save(path, quality=85)


def _get_lead_seconds(incident: ArchivedIncident, clip_intervals: ClipIntervals) -> float:
    """Return how much of the clip precedes the incident."""
    first_part = incident.parts[0]
    lead_seconds = 0.0
    for footage_id, start, stop in clip_intervals:
        if footage_id == first_part.footage.id:
            return lead_seconds + max(0, first_part.start - start)
        lead_seconds += stop - start
    return 0


def _split_incident(
    incident: ArchivedIncident, clip_intervals: ClipIntervals
) -> Iterator[_HandoverSegment]:
    """Yield the segments that the clip shows, and the gaps, in order."""
    previous = None
    for part in incident.parts:
        if previous and previous.footage.began and part.footage.began:
            start = (part.footage.began - previous.footage.began).total_seconds() + part.start
            if start - previous.stop > _CLOCK_TOLERANCE_SECONDS:
                cause = "the archive has no footage of that time"
                yield _HandoverSegment(previous.footage, previous.stop, start, cause)
        yield from _split_part(part, clip_intervals)
        previous = part


def _split_part(part: Stretch, clip_intervals: ClipIntervals) -> Iterator[_HandoverSegment]:
    footage = part.footage
    cut_intervals = [(a, b) for footage_id, a, b in clip_intervals if footage_id == footage.id]
    for start, stop, is_in_clip in _partition_interval(part.start, part.stop, cut_intervals):
        if not is_in_clip:
            yield _HandoverSegment(footage, start, stop, "the clip does not include it")
            continue
        decodable_intervals = _find_decodable_intervals(Stretch(footage, start, stop))
        for *interval, is_decodable in _partition_interval(start, stop, decodable_intervals):
            cause = None if is_decodable else "the recording has no decodable frames there"
            yield _HandoverSegment(footage, interval[0], interval[1], cause)


def _partition_interval(
    start: float, stop: float, intervals: Sequence[Interval]
) -> Iterator[tuple[float, float, bool]]:
    """Split `start` to `stop` into (start, stop, is within one of the sorted `intervals`)."""
    position = start
    for interval_start, interval_stop in intervals:
        if interval_stop <= position or interval_start >= stop:
            continue
        if interval_start - position > _MIN_GAP_SECONDS:
            yield position, interval_start, False
            position = interval_start
        end = stop if stop - interval_stop <= _MIN_GAP_SECONDS else interval_stop
        if end > position:
            yield position, end, True
            position = end
    if position < stop:
        yield position, stop, False


def _find_decodable_intervals(segment: Stretch) -> list[Interval]:
    """Decode the recording or, if it is gone, rely on what its scan could not read.

    Decoding comes first because a scan skips idle footage, and so may not have seen the damage.
    """
    intervals: list[Interval] = []
    previous = None
    try:
        for frame in read_segment_frames(segment):
            is_contiguous = previous is not None and not is_gap(previous, frame)
            start = intervals.pop()[0] if is_contiguous else frame.timestamp
            intervals.append((start, frame.timestamp + frame.duration))
            previous = frame
    except NotFoundError, VideoError:
        unread = [
            (a, b) for a, b, cause in segment.footage.unread if cause not in (TOO_DARK, TOO_SLOW)
        ]
        partition = _partition_interval(segment.start, segment.stop, unread)
        return [(start, stop) for start, stop, is_unread in partition if not is_unread]
    return intervals


def _sum_included_seconds(segments: Sequence[_HandoverSegment]) -> float:
    return sum(segment.stop - segment.start for segment in segments if not segment.gap_cause)


def _describe_incident(
    incident: ArchivedIncident,
    segments: Sequence[_HandoverSegment],
    clip_seconds: float,
    is_blurred: bool,
) -> Iterator[str]:
    last_part = incident.parts[-1]
    end_time = last_part.footage.get_clock_time(last_part.stop)
    if incident.clock_time and end_time:
        elapsed_seconds = (end_time - incident.clock_time).total_seconds()
    else:
        elapsed_seconds = sum_durations(incident.parts)
    yield f"Incident: {incident.id}"
    yield f"Camera: {incident.camera}"
    yield f"Start: {_format_time(incident.clock_time)}"
    yield f"End: {_format_time(end_time)}"
    included_text = f"{_sum_included_seconds(segments):.1f} s" if segments else "an unknown part"
    yield (
        f"Length: {elapsed_seconds:.1f} s from start to end, "
        f"of which the clip shows {included_text}"
    )
    yield f"Clip: {clip_seconds:.1f} s, with any footage just before and after; it skips the gaps"
    yield from map(_describe_segment, segments)
    yield f"Decision: {incident.decision or 'none; no person has confirmed it'}"
    yield f"People blurred: {_BLURRED if is_blurred else 'no'}"
    yield f"SHA-256 of the clip in the archive: {hash_file(incident.clips[0])}"
    for footage, start, stop, _ in incident.parts:
        if footage.content:
            yield f"Recording: {footage.path.name}, from {start:.2f} to {stop:.2f} s"
            hashed = f" of its first {footage.size} bytes" if footage.size else ""
            yield f"  SHA-256{hashed}, when it was scanned: {footage.content}"


def _describe_segment(segment: _HandoverSegment) -> str:
    footage, start, stop, gap_cause = segment
    interval = _format_interval(footage, start, stop)
    if not gap_cause:
        return f"Part: {interval}, in {footage.path.name}"
    location = "" if footage.began else f", in {footage.path.name}"
    return f"Gap: {interval}{location}: {gap_cause}"


def _format_interval(footage: Footage, start: float, stop: float) -> str:
    if footage.began:
        times = " to ".join(_format_time(footage.get_clock_time(time)) for time in (start, stop))
    else:
        times = f"{start:.2f} to {stop:.2f} s"
    return f"{times} ({stop - start:.1f} s)"


def _format_time(time: datetime | None) -> str:
    return time.isoformat(" ", "seconds") if time else _NO_CLOCK_TIME
