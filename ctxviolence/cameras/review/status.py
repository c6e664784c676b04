"""The status page's data. Only a current report from `watch` makes a camera healthy."""

import shutil
from dataclasses import dataclass
from typing import Literal

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.snoozes import Snooze, find_snooze
from ctxviolence.cameras.archive.watch_status import CameraStatus, StatusFiles, TargetStatus
from ctxviolence.cameras.site.config import Site, get_camera
from ctxviolence.support.tables import escape_unprintable

_MAX_LAG_SECONDS = 15
_MIN_FREE_BYTES = 10**9
_RECENT_SECONDS = 86400
_LAST_WATCHED_QUERY = (
    "SELECT name, (SELECT stop FROM coverage WHERE camera = cameras.id "
    "ORDER BY start DESC LIMIT 1) FROM cameras"
)

Severity = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class CameraView:
    name: str
    state: str
    severity: Severity
    cause: str | None
    is_trial: bool
    snooze: dict[str, object] | None  # the fields of a `Snooze`
    silent_seconds: float | None = None  # since its last report, if it is not being watched
    probability: float | None = None
    threshold: float | None = None
    lag_seconds: float | None = None
    picture_time: float | None = None


@dataclass(frozen=True)
class SiteView:
    time: float
    severity: Severity
    messages: list[str]  # the errors, and then the warnings
    cameras: list[CameraView]
    targets: list[TargetStatus] | None  # None if no `watch` is running
    outbox_count: int
    free_bytes: int


def build_site_view(archive: ArchiveDatabase, site: Site | None, now: float) -> SiteView:
    statuses = StatusFiles(archive.directory).read_statuses()
    cameras = _list_cameras(archive, site, statuses, now)
    current = [status for status in statuses if status.is_current(now)]
    # Several processes may have a target of the same name. The worst report is last, and is kept.
    reports = sorted(
        (target for status in current for target in status.targets),
        key=lambda target: (target.is_failing, target.pending_count),
    )
    targets = sorted({t.name: t for t in reports}.values(), key=lambda target: target.name)
    free_bytes = shutil.disk_usage(archive.directory).free
    errors = _name_cameras("Not being judged", [c for c in cameras if c.severity == "error"])
    if not current:
        errors = ["No watch is reporting to this archive"]
    errors += [f"Messages to {target.name} are failing" for target in targets if target.is_failing]
    failures = {status.archive_failure for status in current if status.archive_failure}
    errors += [f"The archive cannot be written: {failure}" for failure in sorted(failures)]
    if free_bytes < _MIN_FREE_BYTES:
        errors.append("The archive's disk is almost full")
    warnings = [
        *_name_cameras("Outside the active hours", [c for c in cameras if c.state == "inactive"]),
        *_name_cameras("Alerts are off", [c for c in cameras if c.snooze or c.is_trial]),
    ]
    return SiteView(
        time=now,
        severity="error" if errors else "warning" if warnings else "ok",
        messages=errors + warnings,
        cameras=cameras,
        targets=targets if current else None,
        outbox_count=archive.execute("SELECT count(*) FROM outbox")[0][0],
        free_bytes=free_bytes,
    )


def _name_cameras(label: str, cameras: list[CameraView]) -> list[str]:
    return [f"{label}: {', '.join(camera.name for camera in cameras)}"] if cameras else []


def _list_cameras(
    archive: ArchiveDatabase, site: Site | None, statuses: list[CameraStatus], now: float
) -> list[CameraView]:
    """List those with a status file, and the site's streams or else those watched recently."""
    last_watched = {name: stop for name, stop in archive.execute(_LAST_WATCHED_QUERY) if stop}
    streams = [c.name for c in site.cameras.values() if c.stream] if site else []
    recent = sorted(name for name, stop in last_watched.items() if now - stop < _RECENT_SECONDS)
    names = [*map(escape_unprintable, streams or recent), *sorted(s.camera for s in statuses)]
    status_by_name = {status.camera.casefold(): status for status in statuses}
    time_by_name = {name.casefold(): stop for name, stop in last_watched.items()}
    views = []
    for folded_name, name in {name.casefold(): name for name in names}.items():
        status = status_by_name.get(folded_name)
        snooze = find_snooze(archive, name, now)
        if status and status.is_current(now):
            views.append(_make_reported_view(status, snooze))
            continue
        last_time = status.time if status else time_by_name.get(folded_name)
        views.append(
            CameraView(
                name,
                "not reporting" if status else "not watched",
                "error",
                "watch was killed, has hung or cannot write" if status else "watch is not running",
                get_camera(site, name).trial,
                snooze._asdict() if snooze else None,
                silent_seconds=last_time and max(0.0, now - last_time),
            )
        )
    return views


def _make_reported_view(status: CameraStatus, snooze: Snooze | None) -> CameraView:
    state = status.state
    cause = status.cause
    lag_seconds = status.window_time and max(0.0, status.time - status.window_time)
    if state == "online" and lag_seconds is None:
        state = "starting"
        cause = "no window has been judged yet"
    elif state == "online" and (lag_seconds or 0) > _MAX_LAG_SECONDS:
        state = "stale"
        cause = f"nothing has been judged for over {_MAX_LAG_SECONDS} s"
    severity: Severity = "error"
    if state in ("online", "inactive"):
        severity = "warning" if state == "inactive" or snooze or status.is_trial else "ok"
    return CameraView(
        status.camera,
        state,
        severity,
        "outside its active hours" if state == "inactive" else cause,
        status.is_trial,
        snooze._asdict() if snooze else None,
        probability=status.probability if state == "online" else None,
        threshold=status.threshold,
        lag_seconds=None if state == "inactive" else lag_seconds,
        picture_time=status.picture_time,
    )
