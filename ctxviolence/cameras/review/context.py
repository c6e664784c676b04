"""The state that the routes share, and the monitor of the archive's changes."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Annotated

from fastapi import Depends, Request
from pydantic import Field

from ctxviolence.cameras.archive.database import ArchiveDatabase, connect_archive
from ctxviolence.cameras.archive.incident_list import try_write_incident_list, write_incident_list
from ctxviolence.cameras.review.media import Transcoder
from ctxviolence.cameras.site import Site
from ctxviolence.pipeline.options import Options
from ctxviolence.support.errors import CtxViolenceError
from ctxviolence.support.logs import log_once
from ctxviolence.support.tables import escape_unprintable

_POLL_SECONDS = 0.25
# Rewriting `incidents.csv` blocks the next decision, so a longer list is debounced for longer.
_DEBOUNCE_SECONDS = 2
_DEBOUNCE_SECONDS_PER_INCIDENT = 0.005


class ChangeMonitor:
    """Increments `revision` after any write to the archive, and rewrites `incidents.csv`."""

    def __init__(self, directory: Path) -> None:
        self.revision = time.time_ns() // 10**6  # so that it differs after a restart
        self._directory = directory
        self._last_decision_time = 0.0
        self._last_listed_decision_time = 0.0
        self._stopping = Event()
        self._thread = Thread(target=self._poll_archive, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def record_decision(self) -> None:
        self._last_decision_time = time.monotonic()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        if self._last_decision_time != self._last_listed_decision_time:
            with connect_archive(self._directory) as archive:
                write_incident_list(archive)

    def _poll_archive(self) -> None:
        version = None
        with connect_archive(self._directory) as archive:
            while not self._stopping.wait(_POLL_SECONDS):
                try:
                    previous = version
                    version = archive.execute("PRAGMA data_version")
                    self.revision += version != previous
                    self._write_list_if_due(archive)
                except (CtxViolenceError, OSError) as error:  # a spreadsheet may hold it open
                    log_once(f"The list is not up to date yet: {error}", logging.WARNING)
                    self.record_decision()

    def _write_list_if_due(self, archive: ArchiveDatabase) -> None:
        decision_time = self._last_decision_time
        if decision_time == self._last_listed_decision_time:
            return
        ((incident_count,),) = archive.execute("SELECT count(*) FROM incidents")
        delay_seconds = _DEBOUNCE_SECONDS + _DEBOUNCE_SECONDS_PER_INCIDENT * incident_count
        if time.monotonic() > decision_time + delay_seconds and try_write_incident_list(archive):
            self._last_listed_decision_time = decision_time


@dataclass(frozen=True)
class ReviewContext:
    directory: Path
    change_monitor: ChangeMonitor
    options: Options
    site: Site | None
    zone: tzinfo  # the site's, or else the system's
    transcoder: Transcoder = field(default_factory=Transcoder)
    transcoder_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @contextmanager
    def open_archive(self) -> Iterator[ArchiveDatabase]:
        with connect_archive(self.directory) as archive:
            yield archive

    @contextmanager
    def open_archive_as(self, author: str) -> Iterator[ArchiveDatabase]:
        with self.open_archive() as archive:
            archive.author = escape_unprintable(author.strip())  # never the server's account
            yield archive
        self.change_monitor.record_decision()


async def _get_context(request: Request) -> ReviewContext:
    context: ReviewContext = request.app.state.context
    return context


def _create_temporary_directory() -> Iterator[Path]:
    with TemporaryDirectory(prefix="ctxviolence-") as directory:
        yield Path(directory)


ContextDependency = Annotated[ReviewContext, Depends(_get_context)]
TemporaryDirectoryDependency = Annotated[
    Path, Depends(_create_temporary_directory)
]  # deleted once the response has been sent
SqliteInteger = Annotated[int, Field(ge=0, lt=2**53)]  # larger values overflow SQLite or JavaScript
