"""The digest: each camera's coverage and incidents in a period, and its text."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import get_args

from ctxviolence.cameras.archive.archive import open_archive
from ctxviolence.cameras.archive.database import (
    ArchiveDatabase,
    CoverageInterval,
    CoverageState,
    read_coverage,
)
from ctxviolence.cameras.archive.snoozes import find_snooze
from ctxviolence.cameras.naming import Period
from ctxviolence.cameras.site.config import Site
from ctxviolence.cameras.site.loading import load_archive_site
from ctxviolence.cameras.site.retention import get_retention_cutoff
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import PathLike
from ctxviolence.support.logs import log_notes

COVERAGE_DELAY_SECONDS = 30  # `watch` has stored the coverage of footage that is older than this
_UNWATCHED_STATE = "unwatched"
_INCIDENT_CONDITION = (
    "id IN (SELECT incident FROM parts JOIN footage ON footage = footage.id "
    "WHERE position = 0 AND epoch + start >= ? AND epoch + start < ?)"
)


@dataclass(frozen=True)
class CameraDigest:
    """One camera's part of a `Digest`.

    Attributes
    ----------
    camera : str
        The camera's name.
    coverage_seconds : dict of str to float
        The time in each state of a `CoverageInterval`, and under "unwatched" the time during which
        `watch` did not run. The values add up to the digest's period.
    incident_counts : dict of str to int
        How many incidents that began in the period are "undecided", "confirmed" and "rejected".
    snoozed_until : str or None
        When its current snooze expires, as ISO 8601 local time with its offset.
    """

    camera: str
    coverage_seconds: dict[str, float]
    incident_counts: dict[str, int]
    snoozed_until: str | None


@dataclass(frozen=True)
class Digest:
    """What `watch` covered in a period, and the incidents in it. `str` returns it as text.

    Attributes
    ----------
    start_time, end_time : datetime
        The period's bounds, in the site's time zone.
    cameras : tuple of CameraDigest
        One for each camera.
    """

    start_time: datetime
    end_time: datetime
    cameras: tuple[CameraDigest, ...]

    def __str__(self) -> str:
        period = f"From {_format_time(self.start_time)} to {_format_time(self.end_time)}"
        return "\n".join([period, *map(_format_camera, self.cameras)])


def get_digest(
    *,
    site: Site | PathLike | None = None,
    archive: PathLike | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
) -> Digest:
    """Return each camera's coverage and incidents, by default for the last 24 hours.

    Parameters
    ----------
    site : Site or path-like, optional
        A site or its file. Its cameras that have a stream are listed, even if none was watched.
        Without one, the archive's cameras are listed.
    archive : path-like, optional
        The directory that `watch` writes to. Default: the site's, or else `incidents`.
    since : str or datetime, optional
        The period's start, such as ``"2027-01-02"`` or ``"7d"`` (ago). Default: 24 hours before
        its end. It is limited to the site's `keep_days`.
    until : str or datetime, optional
        The period's end. It is at least 30 s ago, since `watch` stores coverage with a delay.

    Returns
    -------
    Digest

    Raises
    ------
    ArchiveError
        If there is no archive.
    OptionError
        If `since` or `until` is not a valid time, or the period is empty.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> digest = cv.get_digest(archive="incidents", since="7d")
    >>> offline_seconds = {c.camera: c.coverage_seconds["offline"] for c in digest.cameras}
    """
    site = load_archive_site(site, archive)
    period = Period.parse(since, until, site.zone)
    latest_time = datetime.now(UTC) - timedelta(seconds=COVERAGE_DELAY_SECONDS)
    end_time = min(period.until or latest_time, latest_time).astimezone(UTC)
    start_time = period.since or end_time - timedelta(days=1)
    notes: list[str] = []
    with open_archive(site.archive, site.zone, notes) as database:
        log_notes(notes)
        names = [name for name, camera in site.cameras.items() if camera.stream]
        if not names:
            names = [name for (name,) in database.execute("SELECT name FROM cameras ORDER BY 1")]
        digest = compute_digest(database, site, names, start_time, end_time)
    if digest is None:
        raise OptionError(
            f"the period must start over {COVERAGE_DELAY_SECONDS} s ago, and end after its start "
            "and within keep_days"
        )
    return digest


def compute_digest(
    archive: ArchiveDatabase,
    site: Site,
    camera_names: Iterable[str],
    start_time: datetime,
    end_time: datetime,
) -> Digest | None:
    """Omit any part of the period that retention has deleted. Return None if nothing remains."""
    start_time = max(start_time, get_retention_cutoff(site) or start_time)
    start = start_time.timestamp()
    stop = end_time.timestamp()
    if start >= stop:
        return None
    intervals = read_coverage(archive, start_time)
    incident_counts: Counter[tuple[str, str]] = Counter(
        (incident.camera.casefold(), incident.decision or "undecided")
        for incident in archive.query_incidents(_INCIDENT_CONDITION, start, stop)
        if incident.listed
    )

    def summarize_camera(name: str) -> CameraDigest:
        folded_name = name.casefold()
        camera_intervals = (i for i in intervals if i.camera.casefold() == folded_name)
        decisions = ("undecided", "confirmed", "rejected")
        snooze = find_snooze(archive, name, time.time())
        return CameraDigest(
            name,
            _sum_coverage(camera_intervals, start, stop),
            {decision: incident_counts[folded_name, decision] for decision in decisions},
            snooze.until.astimezone(site.zone).isoformat(timespec="seconds") if snooze else None,
        )

    cameras = tuple(map(summarize_camera, camera_names))
    return Digest(start_time.astimezone(site.zone), end_time.astimezone(site.zone), cameras)


def _sum_coverage(
    sorted_intervals: Iterable[CoverageInterval], start: float, stop: float
) -> dict[str, float]:
    """Count each second once: intervals overlap if the clock was set back between two runs."""
    totals: dict[str, float] = dict.fromkeys(get_args(CoverageState), 0.0)
    counted_until = start
    for interval in sorted_intervals:
        interval_stop = min(interval.stop.timestamp(), stop)
        seconds = interval_stop - max(interval.start.timestamp(), counted_until)
        if seconds > 0:
            totals[interval.state] += seconds
            counted_until = interval_stop
    totals[_UNWATCHED_STATE] = max(0.0, stop - start - sum(totals.values()))
    return {state: round(seconds, 1) for state, seconds in totals.items()}


def _format_camera(digest: CameraDigest) -> str:
    coverage = ", ".join(
        f"{'watch not running' if state == _UNWATCHED_STATE else state} {_format_duration(seconds)}"
        for state, seconds in digest.coverage_seconds.items()
        if round(seconds)
    )
    counts = digest.incident_counts.items()
    incidents = ", ".join(f"{count} {decision}" for decision, count in counts if count)
    text = f"{digest.camera}: {coverage}. Incidents found: {incidents or 'none'}."
    if digest.snoozed_until:
        text += f" Snoozed until {_format_time(datetime.fromisoformat(digest.snoozed_until))}."
    return text


def _format_duration(seconds: float) -> str:
    if round(seconds) < 60:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return " ".join(f"{count} {unit}" for count, unit in ((hours, "h"), (minutes, "min")) if count)


def _format_time(local_time: datetime) -> str:
    return local_time.isoformat(" ", "minutes")
