"""The threads of `watch`. None of them blocks on the consumer of the events."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from ctxviolence.cameras.archive.archive import open_archive
from ctxviolence.cameras.archive.database import ArchiveDatabase, generate_random_id, put_coverage
from ctxviolence.cameras.archive.scores import put_live_chunks
from ctxviolence.cameras.model import Model
from ctxviolence.cameras.site import Site
from ctxviolence.cameras.site.retention import apply_retention, get_retention_cutoff
from ctxviolence.cameras.watch.camera import InferenceQueue, WatchedCamera
from ctxviolence.cameras.watch.events import ArchiveState, CameraState, Event, format_current_time
from ctxviolence.cameras.watch.health import StateDebouncer
from ctxviolence.cameras.watch.incident_saver import LiveIncidentSaver
from ctxviolence.cameras.watch.muting import MutePolicy
from ctxviolence.cameras.watch.notification_tasks import NotificationTasks
from ctxviolence.cameras.watch.outbox import Outbox
from ctxviolence.cameras.watch.status_writer import StatusWriter
from ctxviolence.cameras.watch.targets import Sender
from ctxviolence.cameras.watch.write_queue import ArchiveWriter
from ctxviolence.support.logs import log_notes

POLL_SECONDS = 0.2
_JOIN_TIMEOUT_SECONDS = 6
_COVERAGE_FLUSH_SECONDS = 10
_PRUNE_INTERVAL_SECONDS = 60
_PRUNE_BACKOFF_FACTOR = 200  # limits pruning a large archive to 0.5 % of the time


class Watcher:
    def __init__(
        self, site: Site, model: Model, inference_queue: InferenceQueue, senders: Sequence[Sender]
    ) -> None:
        self.event_counts: Counter[tuple[str, str]] = Counter()  # of events, by camera and kind
        self._site = site
        self._inference_queue = inference_queue
        self._events: queue.Queue[Event | BaseException] = queue.Queue()
        self._closing = threading.Event()
        self._writer = ArchiveWriter(site.archive, self._report_event)
        self.outbox = Outbox(
            senders,
            self._writer,
            self._report_event,
            outage_seconds=site.outage_seconds,
            zone=site.zone,
            mute_policy=MutePolicy(site.cameras.values(), site.zone),
        )
        self._notification_tasks = NotificationTasks(
            site, senders, self.outbox, self._writer, self._report_event
        )
        self._saver = LiveIncidentSaver(site, model, self._writer, self.outbox, self._report_event)
        self.cameras = [
            WatchedCamera(camera, site, model, self._saver, self._report_event, self._closing)
            for camera in site.cameras.values()
            if camera.stream
        ]
        self._debouncers: dict[WatchedCamera, StateDebouncer[CameraState]] = {}
        self._archive_debouncer = StateDebouncer[ArchiveState](
            "saved", site.outage_seconds, "saved"
        )
        self._workers: list[threading.Thread] = []
        self._delivery_threads: list[threading.Thread] = []
        self._next_prune_time = 0.0
        self._coverage_flush_time = 0.0

    def start(self) -> None:
        notes: list[str] = []
        with open_archive(self._site.archive, self._site.zone, notes) as archive:
            self.outbox.load_pending(archive, get_retention_cutoff(self._site))
            announced = dict(archive.execute("SELECT camera, state FROM announced"))
        self._writer.is_list_stale = True  # an earlier run may have been killed before it listed
        log_notes(notes)
        for camera in self.cameras:
            state = announced.get(camera.name.casefold(), "online")
            self._debouncers[camera] = StateDebouncer(state, self._site.outage_seconds)
        self._archive_debouncer.announced_state = announced.get("", "saved")
        self._notification_tasks.start()
        self._delivery_threads = [
            self._start_thread(worker) for worker in self.outbox.get_workers()
        ]
        self._workers = [
            self._start_thread(self._inference_queue.run)
            for _ in range(self._inference_queue.thread_count)
        ]
        self._workers += [
            self._start_thread(partial(self._read_camera, camera)) for camera in self.cameras
        ]
        self._workers.append(self._start_thread(self._run_periodic_tasks))
        poll_archive = partial(self._notification_tasks.poll_archive, self._closing)
        self._workers.append(self._start_thread(poll_archive))
        status_writer = StatusWriter(
            self._site.archive, self.cameras, self.outbox, self._get_archive_failure
        )
        # It is joined first, so that a blocked reader cannot use up the time to delete pictures.
        self._workers.insert(0, self._start_thread(partial(status_writer.run, self._closing)))

    @property
    def is_archive_failing(self) -> bool:
        return self._archive_debouncer.announced_state == "unsaved"

    def get_camera_state(self, camera: WatchedCamera) -> CameraState | None:
        """Return the state for `/health`, in which "unscored" is debounced by `outage_seconds`."""
        state, _ = camera.get_state()
        debouncer = self._debouncers.get(camera)
        announced = debouncer.announced_state if debouncer else "online"
        if state in ("online", "unscored") and announced in ("online", "unscored"):
            return announced
        return state

    def drain_events(self, timeout_seconds: float) -> Iterator[Event]:
        """Yield the queued events, waiting up to `timeout_seconds` for the first."""
        try:
            while True:
                event = self._events.get(timeout=timeout_seconds)
                if isinstance(event, BaseException):
                    raise event
                yield event
                timeout_seconds = 0
        except queue.Empty:
            return

    def close(self) -> None:
        """Save the open incidents, and wait briefly for pending deliveries."""
        self._closing.set()
        self._inference_queue.close()
        _join_threads(self._workers)
        for camera in self.cameras:
            camera.close()
        self._flush_coverage()
        self._saver.close()
        self.outbox.close()
        _join_threads(self._delivery_threads)
        self._notification_tasks.close()
        self.outbox.report_unsent()
        self._writer.close()

    def _report_event(self, event: Event | BaseException) -> None:
        if isinstance(event, Event):
            self.event_counts[event.camera, event.event] += 1
            if event.event != "alert":  # an alert keeps the time that its targets were given
                event = replace(event, time=format_current_time(self._site.zone))
        self._events.put(event)

    def _start_thread(self, target: Callable[[], None]) -> threading.Thread:
        def run_target() -> None:
            try:
                target()
            except BaseException as error:  # a dead thread must stop the watch, not silence it
                self._report_event(error)

        thread = threading.Thread(target=run_target, daemon=True)
        thread.start()
        return thread

    def _read_camera(self, camera: WatchedCamera) -> None:
        self._inference_queue.ready.wait()
        camera.read_stream(self._inference_queue.submit_window)

    def _run_periodic_tasks(self) -> None:
        while not self._closing.wait(POLL_SECONDS):
            for camera in self.cameras:
                camera.poll_timers()
                self._announce_camera_state(camera)
            self._writer.retry_if_due()
            self._saver.retry_if_due()
            self._announce_archive_state()
            states = {camera.name: self.get_camera_state(camera) for camera in self.cameras}
            self._notification_tasks.publish_states(states)
            if time.monotonic() >= self._coverage_flush_time and not self._writer.failure:
                self._flush_coverage()
            self._writer.write_list_if_due()
            if time.monotonic() >= self._next_prune_time:
                self._next_prune_time = float("inf")
                self._writer.submit_job(self._prune_archive)

    def _flush_coverage(self) -> None:
        self._coverage_flush_time = time.monotonic() + _COVERAGE_FLUSH_SECONDS
        intervals = [interval for camera in self.cameras for interval in camera.pop_coverage()]
        chunks = [chunk for camera in self.cameras for chunk in camera.pop_scores()]

        def write_rows(archive: ArchiveDatabase) -> None:
            put_coverage(archive, intervals)
            put_live_chunks(archive, chunks)

        if intervals or chunks:
            self._writer.submit_change(write_rows, "")

    def _announce_camera_state(self, camera: WatchedCamera) -> None:
        state, cause = camera.get_state()
        if state == "blind" and not camera.is_active():
            return  # the lights may simply be off
        debouncer = self._debouncers[camera]
        previous_state = debouncer.announced_state
        if state and debouncer.update_state(state, time.monotonic()):
            # The camera reports its other state changes itself, without debouncing.
            if state == "unscored" or (previous_state, state) == ("unscored", "online"):
                camera.report_state(state, cause)
            self._post_state(state, camera.name, cause)

    def _get_archive_failure(self) -> str | None:
        return self._writer.failure or self._saver.failure

    def _announce_archive_state(self) -> None:
        cause = self._get_archive_failure()
        state: ArchiveState = "unsaved" if cause else "saved"
        if self._archive_debouncer.update_state(state, time.monotonic()):
            self._report_event(Event(state, "", detail=cause))
            self._post_state(state, "", cause)

    def _post_state(
        self, state: CameraState | ArchiveState, camera: str, cause: str | None
    ) -> None:
        """`camera` is empty for the archive's state."""
        self.outbox.post_event(
            Event(
                state,
                camera,
                format_current_time(self._site.zone),
                detail=cause,
                id=generate_random_id(),
            ),
            lambda archive: archive.replace_row("announced", camera.casefold(), state),
        )

    def _prune_archive(self) -> None:
        start_time = time.monotonic()
        try:
            log_notes(apply_retention(self._site))
        finally:
            interval_seconds = max(
                _PRUNE_INTERVAL_SECONDS, _PRUNE_BACKOFF_FACTOR * (time.monotonic() - start_time)
            )
            self._next_prune_time = start_time + interval_seconds


def _join_threads(threads: list[threading.Thread]) -> None:
    deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
