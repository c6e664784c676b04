"""The cameras whose alerts are suspended, and until when."""

import time
from datetime import UTC, datetime
from typing import NamedTuple

from ctxviolence.cameras.archive.access_log import log_access
from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.support.errors import OptionError
from ctxviolence.support.tables import escape_unprintable

MAX_SNOOZE_DAYS = 30


class Snooze(NamedTuple):
    """An interval in which `watch` records a camera's incidents, but sends no alert for them.

    Attributes
    ----------
    camera : str
        The camera's name.
    until : datetime
        When the snooze expires, in UTC.
    author : str
        Who set it.
    """

    camera: str
    until: datetime
    author: str


def set_snooze(
    archive: ArchiveDatabase,
    camera_name: str,
    until_epoch: float | None,
    author: str,
    source: str = "snooze",
) -> None:
    """Replace the camera's snooze, or cancel it if `until_epoch` is None, and log the change.

    `source` is that of the access log's entry. Raise `OptionError` unless `until_epoch` is in the
    next `MAX_SNOOZE_DAYS` days.
    """
    now = time.time()
    if until_epoch is not None and not now < until_epoch <= now + MAX_SNOOZE_DAYS * 86400:
        raise OptionError(
            f"a snooze must end in the next {MAX_SNOOZE_DAYS} days; to suspend a camera's alerts "
            "for longer, set trial = true for it in the site file"
        )
    with archive.transaction():
        camera_id = archive.put_camera(camera_name)
        if until_epoch is not None:
            archive.replace_row("snoozes", camera_id, until_epoch, escape_unprintable(author))
            until = datetime.fromtimestamp(until_epoch).astimezone().isoformat(" ", "seconds")
            log_access(archive, "snoozed", author, source, f"{camera_name} until {until}")
        elif find_snooze(archive, camera_name, now):
            archive.execute("DELETE FROM snoozes WHERE camera = ?", camera_id)
            log_access(archive, "resumed", author, source, f"alerts of {camera_name}")


def get_snoozes(archive: ArchiveDatabase, now_epoch: float) -> dict[str, Snooze]:
    """Return the unexpired snoozes by camera name, in the letter case that the archive stores."""
    query = "SELECT name, until, author FROM snoozes JOIN cameras ON camera = id WHERE until > ?"
    return {
        name: Snooze(name, datetime.fromtimestamp(until_epoch, UTC), author)
        for name, until_epoch, author in archive.execute(f"{query} ORDER BY folded", now_epoch)
    }


def find_snooze(archive: ArchiveDatabase, camera_name: str, now_epoch: float) -> Snooze | None:
    """Return the unexpired snooze of `camera_name` (case-insensitive), if any."""
    folded_name = escape_unprintable(camera_name).casefold()
    snoozes = get_snoozes(archive, now_epoch).values()
    return next((snooze for snooze in snoozes if snooze.camera.casefold() == folded_name), None)
