"""Writing to the archive from one thread, in order. A failed write is reported and retried."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ctxviolence.cameras.archive.database import ArchiveDatabase, connect_archive
from ctxviolence.cameras.archive.incident_list import write_incident_list
from ctxviolence.cameras.watch.events import Event
from ctxviolence.support.errors import CtxViolenceError

ArchiveChange = Callable[[ArchiveDatabase], object]
ReportCallback = Callable[[Event | BaseException], None]

_RETRY_SECONDS = 5
_LIST_RETRY_SECONDS = 60
_LIST_BACKOFF_FACTOR = 20  # limits rewriting `incidents.csv` to a twentieth of the time


class SerialExecutor:
    """Runs jobs in order. Library and OS errors become events; others are reported as is."""

    def __init__(self, report: ReportCallback) -> None:
        self._report = report
        self._executor = ThreadPoolExecutor(1)

    def submit_job(self, job: Callable[[], object], camera: str = "") -> Future[None]:
        with suppress(RuntimeError):  # a slow target may respond after `close`
            return self._executor.submit(self._run_job, job, camera)
        return Future()

    def close(self) -> None:
        self._executor.shutdown()

    def _run_job(self, job: Callable[[], object], camera: str) -> None:
        try:
            job()
        except (CtxViolenceError, OSError) as error:
            self._report(Event("unsaved", camera, detail=str(error)))
        except BaseException as error:
            self._report(error)


class WriteQueue(SerialExecutor):
    """Also has a queue of writes, in which one that fails is retried before any later one runs."""

    def __init__(self, report: ReportCallback) -> None:
        super().__init__(report)
        self.failure: str | None = None  # the cause, until the failed write succeeds
        self._writes: dict[Hashable, tuple[Callable[[], object], str]] = {}
        self._lock = threading.Lock()
        self._retry_time = float("inf")

    @property
    def pending_count(self) -> int:
        return len(self._writes)

    def enqueue_write(
        self, write: Callable[[], object], camera: str, key: Hashable | None = None
    ) -> Future[None]:
        """Queue `write`, replacing any with the same `key`. The future never waits for a retry."""
        with self._lock:
            self._writes[key or object()] = write, camera
        return self.submit_job(self._run_unless_failing)

    def retry_if_due(self) -> None:
        if time.monotonic() >= self._retry_time:
            self._retry_time = float("inf")
            self.submit_job(self._run_writes)

    def close(self) -> None:
        """Make a last attempt, and report the writes that are lost."""
        self.submit_job(self._run_writes)
        super().close()
        if self.failure:
            detail = f"{self.pending_count} writes were lost at shutdown: {self.failure}"
            self._report(Event("unsaved", "", detail=detail))

    def _run_unless_failing(self) -> None:
        if not self.failure:
            self._run_writes()

    def _run_writes(self) -> None:
        while self._writes:
            with self._lock:
                key, entry = next(iter(self._writes.items()))
            write, camera = entry
            try:
                write()
            except (CtxViolenceError, OSError) as error:
                if not self.failure:
                    self._report(Event("unsaved", camera, detail=str(error)))
                self.failure = str(error)
                self._retry_time = time.monotonic() + _RETRY_SECONDS
                return
            self.failure = None
            with self._lock:
                if self._writes[key] is entry:
                    del self._writes[key]


class ArchiveWriter(WriteQueue):
    def __init__(self, directory: Path, report: ReportCallback) -> None:
        super().__init__(report)
        self.directory = directory
        self.is_list_stale = False  # whether `incidents.csv` must be written again
        self._next_list_time = 0.0

    def submit_change(self, change: ArchiveChange, camera: str) -> Future[None]:
        def apply_change() -> None:
            with connect_archive(self.directory) as archive, archive.transaction():
                change(archive)

        return self.enqueue_write(apply_change, camera)

    def write_list_if_due(self) -> None:
        if self.is_list_stale and time.monotonic() >= self._next_list_time:
            self._next_list_time = float("inf")
            self.submit_job(self._write_list)

    def close(self) -> None:
        self.submit_job(self._run_writes)  # first, so that the list includes them
        self.submit_job(self._write_list)
        super().close()

    def _write_list(self) -> None:
        start_time = time.monotonic()
        was_stale = self.is_list_stale
        self.is_list_stale = False
        try:
            if was_stale:
                with connect_archive(self.directory) as archive:
                    write_incident_list(archive)
        except BaseException:  # on Windows, a spreadsheet that has the list open is enough
            self.is_list_stale = True
            self._next_list_time = start_time + _LIST_RETRY_SECONDS
            raise
        self._next_list_time = start_time + _LIST_BACKOFF_FACTOR * (time.monotonic() - start_time)
