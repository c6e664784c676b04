"""Queries of a camera's footage and live coverage by timeline position.

A position is a Unix time or, for recordings with no clock time, the offset in seconds in their
concatenation by name.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ctxviolence.cameras.archive.database import ArchiveDatabase, CoverageState
from ctxviolence.cameras.archive.records import Footage
from ctxviolence.cameras.review.errors import NotFoundError
from ctxviolence.support.arrays import FloatArray

NO_DAY = "untimed"  # replaces the date of recordings that have no clock time
MAX_JOIN_SECONDS = 1.5  # file names give whole seconds, so adjacent files leave small gaps
CAMERA_CONDITION = "camera = (SELECT id FROM cameras WHERE name = ?)"


def find_nearest_footage(
    archive: ArchiveDatabase, camera: str, operator: Literal["<", "<=", ">"], epoch: float
) -> Footage | None:
    """Unlike `find_adjacent_footage`, this also finds the footage of live incidents."""
    order = "epoch" if operator == ">" else "epoch DESC"
    matches = archive.query_footage(
        f"{CAMERA_CONDITION} AND epoch {operator} ? ORDER BY {order} LIMIT 1", camera, epoch
    )
    return matches[0] if matches else None


class LiveInterval(NamedTuple):
    """A row of `watch`'s coverage."""

    start: float
    stop: float
    state: CoverageState
    cause: str

    @property
    def is_judged(self) -> bool:
        return self.state in ("scored", "static")

    def format_cause(self) -> str:
        return f"{self.state}, {self.cause}" if self.cause else self.state


def find_live_intervals(
    archive: ArchiveDatabase, camera: str, start: float, stop: float, limit: int = -1
) -> list[LiveInterval]:
    """Return the first `limit` intervals that overlap the Unix times `start` to `stop`."""
    # So that the index can be used, look back only to the last interval that began by `start`.
    query = f"SELECT max(start) FROM coverage WHERE {CAMERA_CONDITION} AND start <= ?"
    earliest = archive.execute(query, camera, start)[0][0] or start
    query = (
        f"SELECT start, stop, state, cause FROM coverage WHERE {CAMERA_CONDITION} "
        "AND start >= ? AND start < ? AND stop > ? ORDER BY start LIMIT ?"
    )
    rows = archive.execute(query, camera, earliest, stop, start, limit)
    return list(map(LiveInterval._make, rows))


PATH_ORDER_SQL = "length(path), path"  # the length comes first, so that 9.mp4 is before 10.mp4
_WIDTH_SQL = "iif(seconds > 0, seconds, 1)"  # an unreadable file must still be visible
_COLUMNS = (
    f"{_WIDTH_SQL} AS width, id, began, finished, error, unread, peaks, threshold, "
    "id IN live_footage"
)
_UNTIMED_SQL = (
    f"SELECT sum({_WIDTH_SQL}) OVER (ORDER BY {PATH_ORDER_SQL}, id) - {_WIDTH_SQL} "
    f"AS position, {_COLUMNS} "
    f"FROM footage WHERE {CAMERA_CONDITION} AND epoch IS NULL"
)
_DAY_SECONDS = 86400


class TimelineEntry(NamedTuple):
    """A recording on a timeline. `start_time` and `unread` are the stored text."""

    start: float
    seconds: float
    id: int
    start_time: str | None
    is_finished: int
    error: str | None
    unread: str
    peaks: bytes
    threshold: float
    is_live: int  # whether it is the clip of a live incident

    @property
    def stop(self) -> float:
        return self.start + self.seconds


def find_timeline_entries(
    archive: ArchiveDatabase, camera: str, day: str, start: float, stop: float
) -> list[TimelineEntry]:
    """Return the recordings that overlap the positions `start` to `stop`, in order."""
    if day == NO_DAY:
        query = f"SELECT * FROM ({_UNTIMED_SQL}) WHERE position <= ? AND position + width > ?"
        return list(
            map(TimelineEntry._make, archive.execute(f"{query} ORDER BY 1", camera, stop, start))
        )
    # So that the index can be used, look back only to the last file that began a day earlier.
    query = f"SELECT max(epoch) FROM footage WHERE {CAMERA_CONDITION} AND epoch <= ?"
    earliest = archive.execute(query, camera, start - _DAY_SECONDS)[0][0] or start - _DAY_SECONDS
    query = (
        f"SELECT epoch, {_COLUMNS} FROM footage WHERE {CAMERA_CONDITION} "
        "AND epoch BETWEEN ? AND ? AND epoch + width > ? ORDER BY epoch, id"
    )
    return list(map(TimelineEntry._make, archive.execute(query, camera, earliest, stop, start)))


def expand_peaks(
    recordings: Sequence[tuple[float, float, bytes]],
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each bin's start, stop and peak. A recording is its start, duration and `peaks`."""
    counts = np.array([len(peaks) for _, _, peaks in recordings], int)
    values = np.frombuffer(b"".join(peaks for _, _, peaks in recordings), np.uint8)
    bin_indices = np.arange(len(values)) - np.repeat(np.cumsum(counts) - counts, counts)
    widths = np.repeat([seconds / max(1, len(peaks)) for _, seconds, peaks in recordings], counts)
    starts = np.repeat([start for start, _, _ in recordings], counts) + bin_indices * widths
    return starts, starts + widths, values.astype(float)


def get_position(archive: ArchiveDatabase, footage: Footage) -> float:
    if footage.began:
        return footage.began.timestamp()
    query = f"SELECT position FROM ({_UNTIMED_SQL}) WHERE id = ?"
    return float(archive.execute(query, footage.camera, footage.id)[0][0])


def get_footage(archive: ArchiveDatabase, footage_id: int) -> Footage:
    if not (matches := archive.query_footage("footage.id = ?", footage_id)):
        raise NotFoundError(f"The archive has no recording with id {footage_id}")
    return matches[0]


def find_next_footage(archive: ArchiveDatabase, footage: Footage) -> Footage | None:
    """Return the next recording on the timeline, skipping any that lie within this one."""
    if footage.began:
        start = footage.began.timestamp()
        condition = (
            f"{CAMERA_CONDITION} AND epoch > ? AND epoch + {_WIDTH_SQL} > ? ORDER BY epoch LIMIT 1"
        )
        return next(
            iter(archive.query_footage(condition, footage.camera, start, start + footage.seconds)),
            None,
        )
    return _find_untimed_neighbour(archive, footage, ">")


def find_previous_footage(archive: ArchiveDatabase, footage: Footage) -> Footage | None:
    """Return the recording that starts last before this one."""
    if footage.began:
        return find_nearest_footage(archive, footage.camera, "<", footage.began.timestamp())
    return _find_untimed_neighbour(archive, footage, "<")


def _find_untimed_neighbour(
    archive: ArchiveDatabase, footage: Footage, operator: Literal["<", ">"]
) -> Footage | None:
    key = f"{PATH_ORDER_SQL}, footage.id"
    order = key if operator == ">" else "length(path) DESC, path DESC, footage.id DESC"
    matches = archive.query_footage(
        f"{CAMERA_CONDITION} AND epoch IS NULL "
        f"AND ({key}) {operator} (SELECT {key} FROM footage WHERE id = ?) "
        f"ORDER BY {order} LIMIT 1",
        footage.camera,
        footage.id,
    )
    return matches[0] if matches else None
