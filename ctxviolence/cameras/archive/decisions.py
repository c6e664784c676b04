"""Importing decisions from a file. A stale decision is reported as a conflict and not applied."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from ctxviolence.cameras.archive.clips import CLIP_PADDING_SECONDS, ClipWriter
from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.records import (
    ArchivedIncident,
    HistoryEntry,
    Stretch,
    Verdict,
    compute_segment_overlap,
    get_current_decision,
    to_verdict,
)
from ctxviolence.cameras.archive.schema import DECISIONS_FILE_NAME, PROBLEM_LOG_FILE_NAME
from ctxviolence.cameras.training.decisions import Decision, Provenance, read_decisions
from ctxviolence.support.files import hash_file, restrict_permissions
from ctxviolence.support.tables import escape_unprintable


def import_saved_decisions(archive: ArchiveDatabase) -> list[str]:
    """Import a `decisions.csv` in the archive's directory, once. Return the problems."""
    path = archive.directory / DECISIONS_FILE_NAME
    problems: list[str] = []
    if path.is_file():
        decisions = read_decisions(path)
        with archive.transaction():
            if archive.update_file_hash(DECISIONS_FILE_NAME, hash_file(path)):
                import_decisions(archive, decisions, problems)
                problems = [f"{DECISIONS_FILE_NAME}: {problem}" for problem in problems]
                log_problems(archive, problems)
    return problems


def log_problems(archive: ArchiveDatabase, problems: Sequence[str]) -> None:
    """Append to the archive's log, since the importing process may be an unattended `watch`."""
    if not problems:
        return
    path = archive.directory / PROBLEM_LOG_FILE_NAME
    timestamp = datetime.now().astimezone().isoformat(" ", "seconds")
    with path.open("a", encoding="utf-8") as log:
        restrict_permissions(path)
        log.writelines(f"{timestamp} {escape_unprintable(problem)}\n" for problem in problems)


def import_decisions(
    archive: ArchiveDatabase, decisions: Iterable[Decision], problems: list[str]
) -> list[str]:
    """Merge `decisions`, and return the ids of the incidents that have no conflict.

    An interval that is not yet an incident becomes one, with a clip.
    """
    decisions_by_id: dict[str, list[Decision]] = defaultdict(list)
    added_segments: dict[str, Stretch] = {}
    decided_ids = []
    with archive.transaction():
        for decision in decisions:
            timestamp = decision.provenance.timestamp
            if timestamp and not _parse_timestamp(timestamp):
                problems.append(
                    f"the decision on {decision.video} at {decision.start:g} s was not applied: "
                    f"decided_on={timestamp!r} must be empty or like 2027-01-02T21:14:05+01:00"
                )
            elif incident := find_matching_incident(archive, decision):
                decisions_by_id[incident.id].append(decision)
            elif recordings := archive.find_footage_by_path(decision.video):
                segment = Stretch(recordings[0], decision.start, decision.stop)
                incident_id = archive.put_incident(None, "added", [segment])
                added_segments[incident_id] = segment
                decisions_by_id[incident_id].append(decision)
            else:
                problems.append(
                    f"a decision was not applied: {decision.video} was never scanned into this "
                    "archive"
                )
        for incident_id, candidates in decisions_by_id.items():
            decision = max(candidates, key=_get_precedence)
            verdict = to_verdict(decision.violent)
            provenance = _get_provenance(decision, incident_id)
            if conflict := merge_decision(archive, incident_id, verdict, provenance):
                problems.append(conflict)
            else:
                decided_ids.append(incident_id)
    clip_writer = ClipWriter(archive, problems)
    for incident_id, segment in added_segments.items():
        footage, start, stop, _ = segment
        padded = Stretch(footage, max(0, start - CLIP_PADDING_SECONDS), stop + CLIP_PADDING_SECONDS)
        clip_writer.write(incident_id, [segment], [padded], (footage, (start + stop) / 2))
    return decided_ids


def _get_provenance(decision: Decision, incident_id: str) -> Provenance:
    """Omit a revision that refers to the history of an incident other than `incident_id`."""
    provenance = decision.provenance
    return provenance if decision.incident_id == incident_id else provenance._replace(revision=None)


class _MergePlan(NamedTuple):
    """The note, author and time to record with a verdict, or a conflict, or neither."""

    entry: tuple[str, str, datetime | None] | None = None
    conflict: str | None = None


def find_conflict(archive: ArchiveDatabase, incident_id: str, decision: Decision) -> str | None:
    """Return the conflict that importing `decision` would report. Nothing is written."""
    provenance = _get_provenance(decision, incident_id)
    return _plan_merge(archive, incident_id, to_verdict(decision.violent), provenance).conflict


def merge_decision(
    archive: ArchiveDatabase, incident_id: str, verdict: Verdict, provenance: Provenance
) -> str | None:
    """Record a file's decision unless it is stale. Return a description of the conflict, if any.

    Call this inside a transaction.
    """
    entry, conflict = _plan_merge(archive, incident_id, verdict, provenance)
    if entry:
        archive.put_decision(incident_id, verdict, *entry)
    return conflict


def _plan_merge(
    archive: ArchiveDatabase, incident_id: str, verdict: Verdict, provenance: Provenance
) -> _MergePlan:
    """Plan to replace the current decision only if the row was exported from it, or is later."""
    history = archive.get_history(incident_id)
    author, timestamp, note, revision = provenance
    decision_time = _parse_timestamp(timestamp)
    if not history:
        return _MergePlan((note, author, decision_time))
    current = get_current_decision(history)
    # The entries from which the row may have been exported. Several can share one second.
    origins = [
        entry
        for entry in history
        if decision_time and _parse_timestamp(entry.time) == decision_time
    ]
    is_superseded = verdict != current.verdict and any(e.verdict == verdict for e in origins)
    is_from_current = history[0] in origins and author in ("", current.author)
    is_new_note = note not in ("", *(entry.note for entry in history))
    if revision == len(history) or (is_from_current and not is_superseded):
        # An edited row is the importing user's decision, so another author's note is dropped.
        if verdict != current.verdict or is_new_note:
            return _MergePlan((note if is_new_note else "", "", None))
    elif not origins and _is_later(decision_time, current):
        return _MergePlan((note, author, decision_time))
    elif verdict != current.verdict:
        action = "confirm" if verdict == "confirmed" else "reject"
        return _MergePlan(
            conflict=f"conflict: {verdict!r} was not applied to incident {incident_id}, which "
            f"{current.author or 'an unknown user'} set to {current.verdict or 'undecided'!r} at "
            f"{current.time}. To override that, run 'ctxviolence archive {action} {incident_id}'"
        )
    elif is_new_note and not decision_time:
        return _MergePlan((note, author, None))
    return _MergePlan()


def _parse_timestamp(text: str) -> datetime | None:
    """Return None unless `text` is ISO 8601. The result is naive if it has no UTC offset."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return None


def _is_later(decision_time: datetime | None, entry: HistoryEntry) -> bool:
    """Return True if `decision_time` follows `entry`, and is neither naive nor in the future."""
    entry_time = _parse_timestamp(entry.time)
    if not (decision_time and decision_time.tzinfo and entry_time):
        return False
    return entry_time.astimezone() < decision_time <= datetime.now(UTC)


def _get_precedence(decision: Decision) -> tuple[bool, float]:
    """Return a key that ranks any confirmation above rejections, and then the latest row first."""
    decision_time = _parse_timestamp(decision.provenance.timestamp)
    return decision.violent, decision_time.timestamp() if decision_time else 0


def find_matching_incident(archive: ArchiveDatabase, decision: Decision) -> ArchivedIncident | None:
    """Return the incident that overlaps at least half of the interval of `decision`.

    A rejection must also overlap at least half of the incident; a confirmation need not.
    """
    for footage in archive.find_footage_by_path(decision.video):
        segment = Stretch(footage, decision.start, decision.stop)
        candidates = archive.find_overlapping_incidents([segment])
        candidates.sort(key=lambda i: (i.id != decision.incident_id, not i.listed))
        for incident in candidates:
            part = next(part for part in incident.parts if part.footage.id == footage.id)
            duration = segment.stop - segment.start
            if not decision.violent:
                duration = max(part.stop - part.start, duration)
            if compute_segment_overlap([part], [segment]) >= duration / 2:
                return incident
    return None
