"""Saving decisions and added incidents, and exporting and importing `decisions.csv`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ctxviolence.cameras.archive.clips import CLIP_PADDING_SECONDS, ClipWriter
from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.decisions import import_decisions
from ctxviolence.cameras.archive.records import (
    Stretch,
    Verdict,
    compute_segment_overlap,
    get_current_decision,
    sum_durations,
)
from ctxviolence.cameras.review.errors import ConflictError, NotFoundError
from ctxviolence.cameras.review.footage import (
    find_next_footage,
    find_previous_footage,
    get_footage,
    get_position,
)
from ctxviolence.cameras.review.incidents import get_incident
from ctxviolence.cameras.review.media import has_frames, verify_recording
from ctxviolence.cameras.training.decisions import read_decisions
from ctxviolence.support.errors import DatasetError, OptionError
from ctxviolence.support.tables import write_table

_MIN_INCIDENT_SECONDS = 0.5
_MAX_INCIDENT_SECONDS = 600


@dataclass
class IncidentSelection:
    """A timeline interval of length `seconds`, from `start_seconds` in a recording.

    A negative `start_seconds` lies in the recordings before it.
    """

    footage_id: int
    start_seconds: float
    seconds: float


def save_decision(
    archive: ArchiveDatabase,
    incident_id: str,
    verdict: Verdict | None,
    note: str,
    expected_revision: int,
) -> None:
    """`expected_revision` is the number of the latest decision that the reviewer loaded, or 0."""
    with archive.transaction():
        get_incident(archive, incident_id)
        history = archive.get_history(incident_id)
        if history and history[0].number != expected_revision:
            author = history[0].author or "Someone"
            status = history[0].verdict or "undecided"
            raise ConflictError(f"Not saved: {author} has meanwhile set this incident to {status}")
        archive.put_decision(incident_id, verdict, note)


def retract_note(archive: ArchiveDatabase, incident_id: str, number: int) -> None:
    """Remove the note of the history entry `number`, which `archive.author` must have written."""
    history = archive.get_history(get_incident(archive, incident_id).id)
    if not any(entry.number == number and entry.author == archive.author for entry in history):
        raise NotFoundError(f"This incident has no entry {number} by {archive.author!r}")
    archive.execute("UPDATE decisions SET note = '' WHERE id = ?", number)


def add_incident(
    archive: ArchiveDatabase, selection: IncidentSelection, note: str, problems: list[str]
) -> str:
    """Add a confirmed incident with its clip, and return its id."""
    parts = _split_selection(archive, selection, problems)
    stat_signatures = {part.footage.id: verify_recording(part.footage) for part in parts}
    with archive.transaction():
        for other in archive.find_overlapping_incidents(parts):
            uncovered_seconds = sum_durations(parts) - compute_segment_overlap(other.parts, parts)
            if other.decision == "confirmed" and uncovered_seconds < _MIN_INCIDENT_SECONDS:
                raise ConflictError("Not added: that is already a confirmed incident")
        incident_id = archive.put_incident(None, "added", parts)
        archive.put_decision(incident_id, "confirmed", note)
    padded_parts = parts.copy()
    padded_parts[0] = parts[0]._replace(start=max(0, parts[0].start - CLIP_PADDING_SECONDS))
    end = min(parts[-1].footage.seconds, parts[-1].stop + CLIP_PADDING_SECONDS)
    padded_parts[-1] = padded_parts[-1]._replace(stop=end)
    footage, start, stop, _ = parts[len(parts) // 2]
    clips = ClipWriter(
        archive, problems, get_stat_signature=lambda footage: stat_signatures[footage.id]
    )
    clips.write(incident_id, parts, padded_parts, (footage, (start + stop) / 2))
    return incident_id


def _split_selection(
    archive: ArchiveDatabase, selection: IncidentSelection, problems: list[str]
) -> list[Stretch]:
    if not _MIN_INCIDENT_SECONDS <= selection.seconds <= _MAX_INCIDENT_SECONDS:
        raise OptionError(
            f"Not added: the length must be {_MIN_INCIDENT_SECONDS} to {_MAX_INCIDENT_SECONDS} s, "
            f"not {selection.seconds:.1f} s"
        )
    first = get_footage(archive, selection.footage_id)
    start = get_position(archive, first) + selection.start_seconds
    stop = start + selection.seconds
    parts = []
    footage = first
    while (
        get_position(archive, footage) > start
        and (previous := find_previous_footage(archive, footage))
        and get_position(archive, previous) + previous.seconds > start
    ):
        footage = previous
    while (position := get_position(archive, footage)) < stop and start < stop:
        times = round(max(0, start - position), 3), round(min(footage.seconds, stop - position), 3)
        if times[1] > times[0]:
            parts.append(Stretch(footage, *times))
        start = max(start, position + footage.seconds)  # so that overlapping files add no duplicate
        if not (following := find_next_footage(archive, footage)):
            break
        footage = following
    verify_recording(first)
    parts = list(_iter_decodable(parts, problems))  # a clip and training both need frames
    if sum_durations(parts) < _MIN_INCIDENT_SECONDS:
        raise OptionError("Not added: there is no footage there")
    return parts


def _iter_decodable(parts: Iterable[Stretch], problems: list[str]) -> Iterator[Stretch]:
    for part in parts:
        try:
            if has_frames(part):
                yield part
        except NotFoundError as error:
            problems.append(f"{error}, so its part was left out")


_COLUMNS = (
    *("video", "start_seconds", "end_seconds", "decision", "camera", "incident"),
    *("decided_by", "decided_on", "note"),
)


def write_decisions(archive: ArchiveDatabase, path: Path) -> None:
    write_table(path, _COLUMNS, _iter_decision_rows(archive))


def import_upload(archive: ArchiveDatabase, content: bytes, path: Path, problems: list[str]) -> int:
    """Return the number of decided incidents. `content` is written to the temporary `path`."""
    path.write_bytes(content)
    try:
        decisions = read_decisions(path)
    except DatasetError as error:
        raise DatasetError(str(error).replace(str(path), "The file")) from error
    return len(import_decisions(archive, decisions, problems))


def _iter_decision_rows(archive: ArchiveDatabase) -> Iterator[tuple[object, ...]]:
    for incident in archive.query_incidents("id IN (SELECT incident FROM decisions)"):
        history = archive.get_history(incident.id)
        if history and (last := get_current_decision(history)).verdict:
            for footage, start, stop, _ in incident.parts:
                segment = str(footage.path), start, stop, last.verdict
                yield *segment, incident.camera, incident.id, last.author, last.time, last.note
