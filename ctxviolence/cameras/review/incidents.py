"""Queries of incidents: the filtered list, the timeline's markers and one incident's details."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.records import (
    ArchivedIncident,
    HistoryEntry,
    IncidentState,
    Verdict,
    sum_durations,
)
from ctxviolence.cameras.archive.schema import CLIPS_DIRECTORY, UNSCORED_CONDITION
from ctxviolence.cameras.review.errors import NotFoundError
from ctxviolence.cameras.review.footage import CAMERA_CONDITION, NO_DAY, PATH_ORDER_SQL
from ctxviolence.support.tables import escape_unprintable


@dataclass(frozen=True)
class IncidentDetails:
    id: str
    state: IncidentState
    decision: Verdict | None
    camera: str
    file: str
    footage: int
    start_seconds: float
    seconds: float
    clock_time: datetime | None
    probability: float | None
    calibrated: bool
    clip_bytes: int  # 0 if it has no clip; a live incident's clip is replaced when it ends
    region: tuple[float, ...]
    actions: tuple[str, ...]
    history: list[HistoryEntry]


def get_incident(archive: ArchiveDatabase, incident_id: str) -> ArchivedIncident:
    if not (matches := archive.query_incidents("id = ?", escape_unprintable(incident_id))):
        raise NotFoundError("The archive has no such incident; it may have been deleted")
    return matches[0]


def find_archived_file(directory: Path, incident: ArchivedIncident, suffix: str) -> Path | None:
    """Return the incident's longest clip (`.mp4`) or its still (`.jpg`), if that is in the archive.

    An untrusted archive could name, or link to, any file on this machine.
    """
    for path in (clip.with_suffix(suffix) for clip in incident.clips[:1]):
        if path.is_file() and path.resolve().is_relative_to(
            (directory / CLIPS_DIRECTORY).resolve()
        ):
            return path
    return None


def get_details(archive: ArchiveDatabase, incident: ArchivedIncident) -> IncidentDetails:
    footage = incident.parts[0].footage
    (region, actions) = incident.evidence or ((), ())
    history = archive.get_history(incident.id)
    return IncidentDetails(
        id=incident.id,
        state=incident.state,
        decision=history[0].verdict if history else None,  # consistent with `history`
        camera=incident.camera,
        file=escape_unprintable(incident.video.name),
        footage=footage.id,
        start_seconds=incident.start_seconds,
        seconds=sum_durations(incident.parts),
        clock_time=incident.clock_time,
        probability=incident.probability,
        calibrated=footage.calibrated,
        clip_bytes=incident.clips[0].stat().st_size if incident.clips else 0,
        region=region,
        actions=actions,
        history=history,
    )


# "unlisted" is undecided and not an alarm: under the threshold, or added and then undone.
IncidentStatus = Literal["undecided", "confirmed", "rejected", "unlisted"]
IncidentOrder = Literal["confidence", "newest", "oldest"]

_STATUS_SQL = (
    "coalesce((SELECT verdict FROM decisions WHERE incident = incidents.id ORDER BY id DESC "
    "LIMIT 1), iif(state = 'alarm', 'undecided', 'unlisted'))"
)
_DAY_SQL = f"coalesce(date(substr(began, 1, 19), start || ' seconds'), '{NO_DAY}')"
_OLDEST_FIRST_SQL = f"epoch IS NULL, epoch + start, name, {PATH_ORDER_SQL}, start, incidents.id"
_ORDERS: dict[IncidentOrder, str] = {
    "oldest": _OLDEST_FIRST_SQL,
    "newest": "epoch + start DESC, footage.id DESC, start DESC, incidents.id",
    "confidence": "(SELECT max(probability) FROM parts AS part "
    f"WHERE part.incident = incidents.id) DESC, {_OLDEST_FIRST_SQL}",
}


@dataclass
class IncidentFilters:
    camera: str = ""
    date: str = ""
    decision: IncidentStatus | Literal[""] = ""  # by default, all but the unlisted
    order: IncidentOrder = "confidence"


class IncidentMarker(NamedTuple):
    """An incident's interval in one recording, as timeline positions."""

    start: float
    stop: float
    id: str
    status: IncidentStatus


def find_incidents(
    archive: ArchiveDatabase, filters: IncidentFilters
) -> list[tuple[str, IncidentStatus]]:
    """Return the id and the status of every incident that passes the filters, in order."""
    # CROSS JOIN keeps SQLite from starting at the recordings, which far outnumber the incidents.
    query = (
        f"SELECT incidents.id, {_STATUS_SQL} AS status FROM incidents "
        "CROSS JOIN parts ON incident = incidents.id AND position = 0 "
        "CROSS JOIN footage ON footage = footage.id CROSS JOIN cameras ON camera = cameras.id "
        f"WHERE ?1 IN ('', name) AND (?2 = '' OR ?2 = {_DAY_SQL}) "
        f"AND iif(?3 = '', status != 'unlisted', status = ?3) ORDER BY {_ORDERS[filters.order]}"
    )
    return archive.execute(query, filters.camera, filters.date, filters.decision)


def find_markers(archive: ArchiveDatabase, positions: Mapping[int, float]) -> list[IncidentMarker]:
    """Return the listed incidents of the recordings in `positions`, which maps ids to starts."""
    query = (
        f"SELECT footage, start, stop, incidents.id, {_STATUS_SQL} AS status FROM parts "
        "JOIN incidents ON incident = incidents.id "
        "WHERE footage IN (SELECT value FROM json_each(?)) AND status != 'unlisted'"
    )
    return [
        IncidentMarker(positions[footage] + start, positions[footage] + stop, *rest)
        for footage, start, stop, *rest in archive.execute(query, json.dumps(list(positions)))
    ]


def find_camera_markers(
    archive: ArchiveDatabase, camera: str, start: float, stop: float
) -> list[IncidentMarker]:
    """Return the camera's listed incidents that overlap two Unix times, whole and in order."""
    query = (
        "SELECT min(epoch + start) AS first, max(epoch + stop) AS last, incidents.id, "
        f"{_STATUS_SQL} AS status FROM incidents CROSS JOIN parts ON incident = incidents.id "
        f"CROSS JOIN footage ON footage = footage.id WHERE {CAMERA_CONDITION} "
        "GROUP BY incidents.id HAVING status != 'unlisted' AND last > ? AND first < ? ORDER BY 1"
    )
    return list(map(IncidentMarker._make, archive.execute(query, camera, start, stop)))


def list_unjudged_days(archive: ArchiveDatabase) -> list[tuple[str, str, int]]:
    """Return each camera and day with its number of recordings not judged in full, latest first."""
    return archive.execute(
        f"SELECT name, coalesce(substr(began, 1, 10), '{NO_DAY}'), count(*) "
        f"FROM footage CROSS JOIN cameras ON camera = cameras.id WHERE {UNSCORED_CONDITION} "
        "GROUP BY 1, 2 ORDER BY 2 DESC, 1"
    )
