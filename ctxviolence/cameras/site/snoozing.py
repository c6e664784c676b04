"""The public functions that snooze a camera and list the snoozes."""

import time
from datetime import timedelta

from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.snoozes import Snooze, find_snooze, get_snoozes, set_snooze
from ctxviolence.cameras.naming.selection import parse_duration
from ctxviolence.cameras.site.config import Site
from ctxviolence.cameras.site.loading import load_archive_site
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import PathLike


def snooze_camera(
    camera: str,
    duration: str | timedelta | None,
    *,
    site: Site | PathLike | None = None,
    archive: PathLike | None = None,
) -> Snooze | None:
    """Suspend a camera's alerts. Its incidents are still recorded, and its outages announced.

    A running `watch` applies the change within a few seconds. The access log records it.

    Parameters
    ----------
    camera : str
        The camera's name, which is case-insensitive.
    duration : str or timedelta or None
        For how long from now, such as ``"2h"`` or ``"1h 30m"``, up to 30 days. It replaces an
        earlier snooze. None resumes the alerts.
    site : Site or path-like, optional
        A site or its file, which names the cameras and the archive.
    archive : path-like, optional
        The directory that `watch` writes to. Default: the site's, or else `incidents`.

    Returns
    -------
    Snooze or None
        The new snooze, or None if `duration` is None.

    Raises
    ------
    ArchiveError
        If there is no archive, or it cannot be written.
    OptionError
        If the camera is unknown, or `duration` is not valid.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> cv.snooze_camera("door", "2h", site="site.toml")  # doctest: +SKIP
    """
    site = load_archive_site(site, archive)
    names = {name.casefold(): name for name, entry in site.cameras.items() if entry.stream}
    period = parse_duration(duration) if isinstance(duration, str) else duration
    if period is None and duration is not None:
        raise OptionError(f"duration={duration!r} is not valid; write it like 30m, 2h or 1d")
    with connect_archive(site.archive) as database:
        names = names or dict(database.execute("SELECT folded, name FROM cameras"))
        if not (name := names.get(camera.strip().casefold())):
            known_names = ", ".join(names.values()) or "none"
            raise OptionError(f"there is no camera {camera!r} to snooze; cameras: {known_names}")
        now = time.time()
        until_epoch = None if period is None else now + period.total_seconds()
        set_snooze(database, name, until_epoch, database.author)
        return find_snooze(database, name, now)


def list_snoozes(
    *, site: Site | PathLike | None = None, archive: PathLike | None = None
) -> list[Snooze]:
    """Return the snoozes that have not expired.

    Parameters
    ----------
    site : Site or path-like, optional
        A site or its file, which names the archive.
    archive : path-like, optional
        The directory that `watch` writes to. Default: the site's, or else `incidents`.

    Returns
    -------
    list of Snooze
        Sorted by camera.

    Raises
    ------
    ArchiveError
        If there is no archive.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> cv.list_snoozes(archive="incidents")
    []
    """
    with connect_archive(load_archive_site(site, archive).archive) as database:
        return list(get_snoozes(database, time.time()).values())
