"""The record types that an archive stores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal, NamedTuple

from ctxviolence.cameras.heads.base import Evidence
from ctxviolence.support.intervals import compute_overlap
from ctxviolence.video.frames import Polygons
from ctxviolence.video.hashing import HashedVideo
from ctxviolence.video.unread import Unread

# "withdrawn" was an alarm until it was rescored; "added" was marked by a reviewer.
IncidentState = Literal["alarm", "near miss", "withdrawn", "added"]
Verdict = Literal["confirmed", "rejected"]


@dataclass(frozen=True)
class Footage:
    """A scanned recording. Its file may no longer exist.

    Attributes
    ----------
    camera : str
        The camera's name.
    path : Path
        The path at which the file was last scanned.
    content : str or None
        The SHA-256 of its content at that time, or None if it could not be opened.
    size : int or None
        The number of bytes that were hashed, if it is a single file.
    thumbnail : bytes or None
        Its first frame, downscaled and in greyscale, which identifies a file that has grown.
    began : datetime or None
        Its start time, if known.
    seconds : float
        Its duration, or the duration that was read.
    fps : float or None
        The frame rate at which it was read, if it has no timestamps.
    finished : bool
        Whether it was read to its end.
    error : str or None
        The error message, if it could not be read.
    unread : tuple of Unread
        The intervals that were not scored.
    peaks : bytes
        The maximum probability of violence in each equal-length time bin, in percent.
    threshold : float
        The probability above which a window raised an alarm.
    calibrated : bool
        Whether the model was calibrated for the camera.
    first_content : str or None
        Its `content` when it was first scanned.
    id : int
        Its row id in the archive.
    ignore : tuple of polygons, or None
        The areas that were masked when it was scored, or None if that was not recorded.
    """

    camera: str
    path: Path
    content: str | None
    size: int | None = None
    thumbnail: bytes | None = field(default=None, repr=False)
    began: datetime | None = None
    seconds: float = 0.0
    fps: float | None = None
    finished: bool = False
    error: str | None = None
    unread: tuple[Unread, ...] = ()
    peaks: bytes = field(default=b"", repr=False)
    threshold: float = 0.5
    calibrated: bool = False
    first_content: str | None = None
    id: int = 0
    ignore: Polygons | None = None

    def get_clock_time(self, seconds: float) -> datetime | None:
        """Return the time at `seconds` from its start, if its start time is known."""
        return self.began and self.began + timedelta(seconds=seconds)

    def to_hashed_video(self, stat_signature: str | None = None) -> HashedVideo:
        return HashedVideo(self.path, self.content or "", stat_signature, self.size)


class Stretch(NamedTuple):
    """A time segment of one recording.

    Attributes
    ----------
    footage : Footage
        The recording.
    start, stop : float
        Seconds from the start of the recording.
    probability : float or None
        The probability of violence in the segment's highest-scoring window, if it was scored.
    """

    footage: Footage
    start: float
    stop: float
    probability: float | None = None


class Original(NamedTuple):
    """A file with the camera's own packets for an incident, which were not re-encoded.

    Attributes
    ----------
    path : Path
        The file, in the archive's `clips` directory.
    sha256 : str
        Its SHA-256 when it was written.
    footage : Footage
        The recording that it was copied from or, if it came from a stream, the live clip.
    start, stop : float
        The interval that it shows, in seconds from the start of `footage`. `start` is negative if
        it begins before a live clip.
    audio_codecs : tuple of str
        The codec of each audio track, such as "aac". It is empty if there is no sound.
    """

    path: Path
    sha256: str
    footage: Footage
    start: float
    stop: float
    audio_codecs: tuple[str, ...]


@dataclass(frozen=True)
class ArchivedIncident:
    """An incident in an archive.

    Attributes
    ----------
    id : str
        Its identifier, which is stable across scans.
    state : str
        "alarm" if it is above the threshold, "withdrawn" if it no longer is, "near miss" if it was
        among a scan's top windows below the threshold, or "added" if a reviewer marked it.
    parts : tuple of Stretch
        Its segment of each file.
    decision : str or None
        "confirmed" or "rejected", if a reviewer has decided.
    clips : tuple of Path
        Its clips, the longest first. There are several if a later scan extended it. Each has a
        still with the same name and the suffix `.jpg`.
    evidence : Evidence or None
        The region and the actions of its highest-scoring window, if the model provides them.
    originals : tuple of Original
        Its footage in the camera's own quality, in time order: at least one for each recording.
    listed : bool
        Whether it is in `incidents.csv`: it is an alarm, or has been decided.
    camera : str
        The camera's name.
    video : Path
        The file in which it starts.
    start_seconds, end_seconds : float
        Seconds from the start of `video`. `end_seconds` continues into the following files.
    probability : float or None
        The probability of violence in its highest-scoring window. None if a reviewer added it.
    clock_time : datetime or None
        Its start time, if known.
    """

    id: str
    state: IncidentState
    parts: tuple[Stretch, ...]
    decision: Verdict | None = None
    clips: tuple[Path, ...] = ()
    evidence: Evidence | None = None
    originals: tuple[Original, ...] = ()

    @property
    def listed(self) -> bool:
        return self.state == "alarm" or self.decision is not None

    @property
    def camera(self) -> str:
        return self.parts[0].footage.camera

    @property
    def video(self) -> Path:
        return self.parts[0].footage.path

    @property
    def start_seconds(self) -> float:
        return self.parts[0].start

    @property
    def end_seconds(self) -> float:
        return round(self.start_seconds + sum_durations(self.parts), 3)

    @property
    def probability(self) -> float | None:
        return max((p.probability for p in self.parts if p.probability is not None), default=None)

    @property
    def clock_time(self) -> datetime | None:
        return self.parts[0].footage.get_clock_time(self.start_seconds)


@dataclass(frozen=True)
class HistoryEntry:
    """One decision on an incident. The verdict None is an undo, or a note while undecided."""

    number: int
    verdict: Verdict | None
    author: str
    time: str
    note: str


def get_current_decision(history: Sequence[HistoryEntry]) -> HistoryEntry:
    """Return the first entry of `history` (latest first), with its author's note on that verdict.

    That note may be in an earlier entry, if no other author, other verdict or undo lies between.
    """
    current = history[0]
    for index, entry in enumerate(history):
        previous_verdict = history[index + 1].verdict if index + 1 < len(history) else None
        is_note_only = entry.verdict is None and previous_verdict is None
        if entry.author != current.author or not (is_note_only or entry.verdict == current.verdict):
            break
        if entry.note:
            return replace(current, note=entry.note)
    return current


def to_verdict(is_violent: bool) -> Verdict:
    return "confirmed" if is_violent else "rejected"


def sum_durations(segments: Iterable[Stretch]) -> float:
    return sum(segment.stop - segment.start for segment in segments)


def compute_segment_overlap(first: Iterable[Stretch], second: Iterable[Stretch]) -> float:
    """Return the overlap in seconds. `first` and `second` each have at most one segment a file."""
    second_by_id = {segment.footage.id: segment for segment in second}
    pairs = ((s, second_by_id[s.footage.id]) for s in first if s.footage.id in second_by_id)
    return sum(compute_overlap((a.start, a.stop), (b.start, b.stop)) for a, b in pairs)
