"""A camera's calendar: its days, their bounds and their UTC offsets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from itertools import groupby

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.review.footage import (
    CAMERA_CONDITION,
    NO_DAY,
    TimelineEntry,
    find_live_intervals,
    find_nearest_footage,
)
from ctxviolence.support.intervals import Interval

_OFFSET_STEP_SECONDS = 900  # clocks change only at multiples of this


@dataclass(frozen=True)
class CameraCalendar:
    """The archive stores its recordings' UTC offsets, but no zone, and none for live coverage.

    `default_zone` applies unless the nearest recording's offset contradicts it.
    """

    archive: ArchiveDatabase
    camera: str
    default_zone: tzinfo

    def list_days(self) -> list[str]:
        """Return the dates with footage or live coverage, in order, and then perhaps `NO_DAY`."""
        days = {*self._iter_recorded_days(), *self._iter_watched_days()}
        query = f"SELECT 1 FROM footage WHERE {CAMERA_CONDITION} AND epoch IS NULL LIMIT 1"
        has_untimed_footage = self.archive.execute(query, self.camera)
        return [*map(str, sorted(days)), *([NO_DAY] if has_untimed_footage else [])]

    def get_day_bounds(self, day: date) -> Interval:
        """Return the day's start and end as Unix times. It may last 23 or 25 hours."""
        return self._find_midnight(day), self._find_midnight(day + timedelta(1))

    def to_local_time(self, epoch: float) -> datetime:
        return datetime.fromtimestamp(epoch, self._find_zone(epoch))

    def list_utc_offsets(
        self, bounds: Interval, recordings: Sequence[TimelineEntry]
    ) -> list[tuple[float, float]]:
        """Return (position, UTC offset in seconds from there on) for a day's `recordings`."""
        zone = self._find_zone(bounds[0])
        times = [datetime.fromisoformat(r.start_time) for r in recordings if r.start_time]
        if all(_matches_zone(start_time, zone) for start_time in times):
            positions = range(int(bounds[0]), int(bounds[1]), _OFFSET_STEP_SECONDS)
            times = [datetime.fromtimestamp(position, zone) for position in positions]
        return [
            (next(group).timestamp(), (offset or timedelta()).total_seconds())
            for offset, group in groupby(times, datetime.utcoffset)
        ]

    def _iter_recorded_days(self) -> Iterator[date]:
        after = -math.inf
        while (footage := find_nearest_footage(self.archive, self.camera, ">", after)) and (
            footage.began
        ):
            first_day = footage.began.date()
            midnight = self._find_midnight(first_day + timedelta(1))
            last_day = max(first_day, self._find_last_date(midnight) or first_day)
            yield from (first_day + timedelta(n) for n in range((last_day - first_day).days + 1))
            after = max(footage.began.timestamp(), midnight - 1e-3)

    def _iter_watched_days(self) -> Iterator[date]:
        after = 0.0
        while intervals := find_live_intervals(self.archive, self.camera, after, math.inf, limit=1):
            start = max(after, intervals[0].start)
            day = self.to_local_time(start).date()
            yield day
            after = max(start + 1, self._find_midnight(day + timedelta(1)))

    def _find_last_date(self, before: float) -> date | None:
        """Return the date on which the last recording that began before a time ends."""
        last = find_nearest_footage(self.archive, self.camera, "<", before)
        if not (last and last.began):
            return None
        return (last.began + timedelta(seconds=last.seconds - 1)).date()

    def _find_midnight(self, day: date) -> float:
        midnight = datetime.combine(day, time(), UTC)
        for _ in range(2):  # the first guess may be 14 hours out, and so across a clock change
            midnight = midnight.replace(tzinfo=self._find_zone(midnight.timestamp()))
        return midnight.timestamp()

    def _find_zone(self, epoch: float) -> tzinfo:
        before = find_nearest_footage(self.archive, self.camera, "<=", epoch)
        after = find_nearest_footage(self.archive, self.camera, ">", epoch)
        times = [footage.began for footage in (before, after) if footage and footage.began]
        nearest = min(times, key=lambda other: abs(other.timestamp() - epoch), default=None)
        if nearest and nearest.tzinfo and not _matches_zone(nearest, self.default_zone):
            return nearest.tzinfo
        return self.default_zone


def _matches_zone(local_time: datetime, zone: tzinfo) -> bool:
    return local_time.utcoffset() == local_time.astimezone(zone).utcoffset()
