"""The log of who viewed, exported or deleted what. Its entries outlive their incidents."""

import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.records import ArchivedIncident, Footage
from ctxviolence.support.tables import escape_unprintable

AccessAction = Literal["viewed", "exported", "deleted", "snoozed", "resumed"]

_VIEW_SECONDS = 300  # a user's further requests for the same video within this time are one view


class AccessLogEntry(NamedTuple):
    """One view, export, deletion or change of a snooze.

    Attributes
    ----------
    time : datetime
        When it happened, in UTC.
    action : str
        "viewed", "exported" or "deleted"; or "snoozed" or "resumed", for a camera's alerts.
    user : str
        The name that a reviewer gave, if any, or else the account that ran the command.
    source : str
        "review at ADDRESS" with the browser's address, "archive delete", "keep_days",
        "keep_gigabytes" or "snooze".
    incident : str or None
        The incident's id, unless the entry concerns a recording, a camera or all decisions.
    subject : str
        What was accessed, with its camera and time.
    """

    time: datetime
    action: AccessAction
    user: str
    source: str
    incident: str | None
    subject: str


def log_access(
    archive: ArchiveDatabase,
    action: AccessAction,
    user: str,
    source: str,
    subject: str,
    incident_id: str | None = None,
) -> None:
    """Append an entry, unless it repeats a recent view."""
    now = time.time()
    values = (action, *map(escape_unprintable, (user, source, subject)), incident_id)
    repeat_query = (
        "SELECT 1 FROM access_log WHERE epoch BETWEEN ? AND ? "
        "AND action = ? AND user = ? AND source = ? AND subject = ? AND incident IS ?"
    )

    def is_repeated_view() -> bool:
        bounds = now - _VIEW_SECONDS, now + _VIEW_SECONDS  # a concurrent request may be later
        return action == "viewed" and bool(archive.execute(repeat_query, *bounds, *values))

    if not is_repeated_view():  # checked twice, so that a repeated view needs no write lock
        with archive.transaction():
            if not is_repeated_view():
                archive.replace_row("access_log", None, now, *values)


def delete_incident(archive: ArchiveDatabase, incident_id: str, source: str) -> list[Path]:
    """Log the deletion, and return `archive.delete_incident(incident_id)`, in one transaction."""
    with archive.transaction():
        for incident in archive.query_incidents("id = ?", incident_id):
            subject = f"{incident.decision or 'undecided'} incident, {describe_incident(incident)}"
            log_access(archive, "deleted", archive.author, source, subject, incident_id)
        return archive.delete_incident(incident_id)


def read_access_log(
    archive: ArchiveDatabase, since: datetime | None, incident_id: str | None
) -> list[AccessLogEntry]:
    query = (
        "SELECT epoch, action, user, source, incident, subject FROM access_log "
        "WHERE epoch >= ?1 AND (?2 IS NULL OR incident = ?2) ORDER BY id"
    )
    rows = archive.execute(query, since.timestamp() if since else 0, incident_id)
    return [AccessLogEntry(datetime.fromtimestamp(epoch, UTC), *values) for epoch, *values in rows]


def describe_incident(incident: ArchivedIncident) -> str:
    return describe_position(incident.parts[0].footage, incident.start_seconds)


def describe_position(footage: Footage, seconds: float) -> str:
    if clock_time := footage.get_clock_time(seconds):
        return f"{footage.camera} at {clock_time.isoformat(' ', 'seconds')}"
    return f"{footage.camera}, {footage.path.name} at {seconds:.0f} s"
