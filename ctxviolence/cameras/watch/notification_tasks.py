"""The notification work of `watch` that timers trigger: snoozes, the digest and sensor states."""

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, date, datetime, timedelta

from ctxviolence.cameras.archive.database import (
    ArchiveDatabase,
    connect_archive,
    generate_random_id,
)
from ctxviolence.cameras.site.config import Site
from ctxviolence.cameras.site.digest import COVERAGE_DELAY_SECONDS, compute_digest
from ctxviolence.cameras.watch.events import CameraState, Event, format_current_time
from ctxviolence.cameras.watch.home_assistant import SensorState
from ctxviolence.cameras.watch.outbox import Outbox
from ctxviolence.cameras.watch.targets import Sender
from ctxviolence.cameras.watch.write_queue import ArchiveWriter, ReportCallback
from ctxviolence.support.errors import ArchiveError

_ARCHIVE_POLL_SECONDS = 2
_MAX_STORED_DATES = 30


class NotificationTasks:
    def __init__(
        self,
        site: Site,
        senders: Sequence[Sender],
        outbox: Outbox,
        writer: ArchiveWriter,
        report: ReportCallback,
    ) -> None:
        self._site = site
        self._outbox = outbox
        self._writer = writer
        self._report = report
        self._names = [name for name, c in site.cameras.items() if c.stream and not c.trial]
        self._schedule = DigestSchedule(site, self._names)
        self._publishers = [sender.publisher for sender in senders if sender.publisher]

    def start(self) -> None:
        for publisher in self._publishers:
            publisher.connect(self._names)

    def poll_archive(self, closing: threading.Event) -> None:
        """Reload the snoozes and send due digests. A locked archive blocks only this thread."""
        while not closing.wait(_ARCHIVE_POLL_SECONDS):
            with suppress(ArchiveError), connect_archive(self._site.archive) as archive:
                self._outbox.mute_policy.load_snoozes(archive)
                if not self._writer.failure:  # otherwise the stored coverage is incomplete
                    self.send_due_digest(archive, datetime.now(UTC))

    def send_due_digest(self, archive: ArchiveDatabase, now: datetime) -> None:
        schedule = self._schedule
        if not (day := schedule.find_due_date(archive, now)):
            return
        digest = compute_digest(archive, self._site, self._names, *schedule.get_period(day))
        store_date = schedule.mark_sent(day)
        if digest is None:
            self._writer.submit_change(store_date, "")
            return
        event = Event(
            "digest",
            "",
            format_current_time(self._site.zone),
            detail=str(digest),
            id=generate_random_id(),
            start_time=digest.start_time.isoformat(timespec="seconds"),
            end_time=digest.end_time.isoformat(timespec="seconds"),
            url=self._site.review_url,
            cameras=tuple(map(asdict, digest.cameras)),
        )
        self._outbox.post_event(event, store_date)
        self._report(event)

    def publish_states(self, states: dict[str, CameraState | None]) -> None:
        """`states` maps each camera's name to its state, which is None until it has connected."""
        for publisher in self._publishers:
            publisher.publish_states(
                {name: self._get_sensor_state(name, states[name]) for name in self._names}
            )

    def close(self) -> None:
        for publisher in self._publishers:
            publisher.close()

    def _get_sensor_state(self, name: str, state: CameraState | None) -> SensorState:
        """Return "online" only if a fight would raise an alert."""
        is_active = self._site.cameras[name].is_active(datetime.now(self._site.zone))
        if state in ("online", "blind") and not is_active:  # the lights may simply be off
            return "inactive"
        if state == "online" and self._outbox.mute_policy.get_mute_cause(name):
            return "snoozed"
        return state or "connecting"


class DigestSchedule:
    """Tracks the local dates whose digests were sent.

    It stores several dates, so that a clock that is set back repeats no digest, and one that was
    wrongly set ahead suppresses no others. It stores them for each camera, since processes with
    different cameras may share an archive.
    """

    def __init__(self, site: Site, camera_names: Sequence[str]) -> None:
        self._site = site
        self._keys = [f"digest_dates {name.casefold()}" for name in camera_names]
        self._sent_dates: list[str] = []  # in ISO format, in the order of sending

    def find_due_date(self, archive: ArchiveDatabase, now: datetime) -> date | None:
        """Return the latest date whose digest time has passed, unless that digest was sent."""
        if self._site.digest_time is None or not self._keys:
            return None
        cutoff = now - timedelta(seconds=COVERAGE_DELAY_SECONDS)
        day = cutoff.astimezone(self._site.zone).date()
        while self._get_end_time(day) > cutoff:
            day -= timedelta(days=1)
        self._sent_dates = self._sent_dates or self._read_dates(archive)
        if not self._sent_dates:  # on the first run, the first digest is the next one
            with archive.transaction():
                self.mark_sent(day)(archive)
        is_due = str(day) not in self._sent_dates and str(day) > min(self._sent_dates)
        return day if is_due else None

    def get_period(self, day: date) -> tuple[datetime, datetime]:
        return self._get_end_time(day - timedelta(days=1)), self._get_end_time(day)

    def mark_sent(self, day: date) -> Callable[[ArchiveDatabase], None]:
        """Record `day` in memory, and return the change that stores it."""
        self._sent_dates = [*self._sent_dates, str(day)][-_MAX_STORED_DATES:]
        text = json.dumps(self._sent_dates)

        def store_dates(archive: ArchiveDatabase) -> None:
            for key in self._keys:
                archive.replace_row("settings", key, text)

        return store_dates

    def _read_dates(self, archive: ArchiveDatabase) -> list[str]:
        query = "SELECT value FROM settings WHERE name = ?"
        rows = (row for key in self._keys for row in archive.execute(query, key))
        return sorted({day for (text,) in rows for day in json.loads(text)})

    def _get_end_time(self, day: date) -> datetime:
        """A repeated local time is its first occurrence, and a skipped one is shifted forward."""
        assert self._site.digest_time is not None
        return datetime.combine(day, self._site.digest_time, self._site.zone).astimezone(UTC)
