"""Queuing notifications, and retrying each until its target accepts it.

Messages are stored in the archive so that they survive a restart. They are sent from memory, so
that a full disk or a locked archive delays none.
"""

import hashlib
import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from datetime import datetime, tzinfo
from functools import partial
from typing import get_args

from ctxviolence.cameras.archive.database import ArchiveDatabase, generate_random_id
from ctxviolence.cameras.site.config import DEFAULT_OUTAGE_SECONDS, Target
from ctxviolence.cameras.watch.events import ArchiveState, CameraState, Event, format_current_time
from ctxviolence.cameras.watch.muting import MutePolicy
from ctxviolence.cameras.watch.targets import DeliveryProgress, Sender, get_attachment_kind
from ctxviolence.cameras.watch.write_queue import ArchiveChange, ArchiveWriter

_BACKOFF_SECONDS = (0.5, 1, 2, 4, 8, 16, 30)  # the last delay repeats
_MAX_ATTACHMENT_ATTEMPTS = 2


@dataclass(eq=False)
class Message:
    """An event for one target, and the results of the attempts to send it."""

    event: Event
    failure_count: int = 0
    failure_cause: str | None = None  # of the latest attempt that failed
    first_attempt_time: float | None = None  # by `time.monotonic`
    is_attachment_omitted: bool = False
    is_escalated: bool = False
    progress: DeliveryProgress = field(default_factory=DeliveryProgress)

    @property
    def is_failing(self) -> bool:
        """Whether an attempt without the attachment has failed too."""
        return self.failure_count > _MAX_ATTACHMENT_ATTEMPTS

    @property
    def backoff_seconds(self) -> float:
        return _BACKOFF_SECONDS[min(self.failure_count, len(_BACKOFF_SECONDS)) - 1]

    def attempt_delivery(self, sender: Sender) -> bool:
        """Send the event once, and return True if the target accepted it.

        Services report a rejected attachment in many ways, and Apprise exposes none of them, so
        the attachment is omitted after two failures of any kind.
        """
        event = self.event
        attachment = sender.get_attachment(event)
        if attachment and self.failure_count >= _MAX_ATTACHMENT_ATTEMPTS:
            self.is_attachment_omitted = True
            attachment = None
        if event.event == "clip" and not attachment:
            event = replace(event, detail="the clip could not be attached")
        if self.first_attempt_time is None:
            self.first_attempt_time = time.monotonic()
        if cause := sender.send(event, attachment, self.progress):
            self.failure_cause = cause
            self.failure_count += 1
        return cause is None


class DeliveryQueue:
    """One target's queue. Clips are sent by a second thread, so that no upload delays an alert.

    `on_complete` receives each event that leaves the queue, and `report` each "undelivered" event.
    `escalate` receives one for the other targets once the target, or a single message, has been
    failing for `outage_seconds`.
    """

    def __init__(
        self,
        sender: Sender,
        *,
        outage_seconds: float,
        on_complete: Callable[[Event], object],
        report: Callable[[Event], object],
        escalate: Callable[[Event], object],
    ) -> None:
        self.target = sender.target
        self._sender = sender
        self._outage_seconds = outage_seconds
        self._on_complete = on_complete
        self._report = report
        self._escalate = escalate
        self._messages: list[Message] = []
        self._condition = threading.Condition()
        self._outage_start_time: float | None = None  # None after each successful delivery
        self._is_outage_escalated = False
        self._is_closing = False
        self._is_stopped = False

    def __len__(self) -> int:
        return len(self._messages)

    @property
    def is_failing(self) -> bool:
        with self._condition:
            return any(message.is_failing for message in self._messages)

    def add_event(self, event: Event) -> None:
        with self._condition:
            self._messages.append(Message(event))
            self._condition.notify_all()

    def close(self) -> None:
        """Make `run` skip the backoff, and return once its queue is empty or a message fails."""
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()

    def run(self, *, sends_clips: bool) -> None:
        """Send either the clips or all other messages, until `close` is called."""
        retry_time = 0.0
        while message := self._wait_for_message(sends_clips, retry_time):
            if self._send_message(message) or self._send_superseding_state(message):
                retry_time = 0.0
                continue
            retry_time = time.monotonic() + message.backoff_seconds
            with self._condition:
                self._is_stopped |= self._is_closing and message.is_failing
                self._condition.notify_all()

    def _wait_for_message(self, sends_clips: bool, retry_time: float) -> Message | None:
        """Return the next message: a new one immediately, and a failed one at `retry_time`."""
        with self._condition:
            while not self._is_stopped:
                queue = [m for m in self._messages if (m.event.event == "clip") == sends_clips]
                if self._is_closing and not queue:
                    break
                message = min(self._select_unblocked(queue), key=_get_priority, default=None)
                delay_seconds = retry_time - time.monotonic()
                if message and (
                    not message.failure_count or delay_seconds <= 0 or self._is_closing
                ):
                    return message
                self._condition.wait(delay_seconds if message else None)
            return None

    def _select_unblocked(self, queue: list[Message]) -> list[Message]:
        """Omit a clip whose alert is being sent, and all but each camera's oldest state."""
        pending_alert_ids = {
            m.event.id for m in self._messages if m.event.event == "alert" and not m.is_failing
        }
        oldest_states = {m.event.camera: m for m in reversed(queue) if _is_state(m)}
        return [
            message
            for message in queue
            if not (message.event.event == "clip" and message.event.id in pending_alert_ids)
            and not (_is_state(message) and oldest_states[message.event.camera] is not message)
        ]

    def _send_superseding_state(self, failed_message: Message) -> bool:
        """Try the camera's newest state, so that one which is always rejected cannot block it.

        If it is accepted, remove the older states, which would now be out of order.
        """
        if not (_is_state(failed_message) and failed_message.is_failing):
            return False
        camera = failed_message.event.camera
        with self._condition:
            *older, newest = (
                m for m in self._messages if _is_state(m) and m.event.camera == camera
            )
        if not (older and self._send_message(newest)):
            return False
        for message in older:
            self._remove_message(message)
        return True

    def _send_message(self, message: Message) -> bool:
        was_failing = message.is_failing
        start_time = time.monotonic()
        if message.attempt_delivery(self._sender):
            with self._condition:
                self._outage_start_time = None
                self._is_outage_escalated = False
            if message.is_attachment_omitted:
                kind = get_attachment_kind(message.event)
                self._report(self._describe_failure(message, f"was sent without its {kind}"))
            self._remove_message(message)
            return True
        with self._condition:
            self._outage_start_time = self._outage_start_time or start_time
        if message.is_failing:
            failure = self._describe_failure(message, "stays in the outbox")
            if not was_failing:
                self._report(failure)
            if self._claim_escalation(message):
                self._escalate(failure)
        return False

    def _claim_escalation(self, message: Message) -> bool:
        """Return True at most once per message, and once between two successful deliveries."""
        assert message.first_attempt_time is not None
        start_time = min(message.first_attempt_time, self._outage_start_time or math.inf)
        is_overdue = time.monotonic() - start_time >= self._outage_seconds
        # Two failing targets must not keep escalating each other's "undelivered" messages.
        if not is_overdue or message.is_escalated or message.event.event == "undelivered":
            return False
        with self._condition:
            is_new_outage = not self._is_outage_escalated
            message.is_escalated = self._is_outage_escalated = True
        return is_new_outage

    def _describe_failure(self, message: Message, outcome: str) -> Event:
        event = message.event
        detail = (
            f"{self.target.name}: the {event.event} message of {event.time} failed "
            f"{message.failure_count} times ({message.failure_cause}), and {outcome}"
        )
        return Event("undelivered", event.camera, detail=detail, id=event.id)

    def _remove_message(self, message: Message) -> None:
        with self._condition:
            self._messages.remove(message)
            self._condition.notify_all()
        self._on_complete(message.event)


def _is_state(message: Message) -> bool:
    return message.event.event in (*get_args(CameraState), *get_args(ArchiveState))


def _get_priority(message: Message) -> tuple[int, bool]:
    """Order messages that are not failing first, alerts first among them; rotate the others."""
    return message.failure_count if message.is_failing else 0, message.event.event != "alert"


_ARCHIVE_TIMEOUT_SECONDS = 2
_DELETE_QUERY = "DELETE FROM outbox WHERE target = ? AND message = ?"
_REASSIGN_QUERY = "UPDATE OR REPLACE outbox SET target = ? WHERE target = ?"


class Outbox:
    def __init__(
        self,
        senders: Sequence[Sender],
        writer: ArchiveWriter,
        report: Callable[[Event], None],
        *,
        outage_seconds: float = DEFAULT_OUTAGE_SECONDS,
        zone: tzinfo | None = None,
        mute_policy: MutePolicy | None = None,
    ) -> None:
        self.mute_policy = mute_policy or MutePolicy()
        self._writer = writer
        self._report = report
        self._zone = zone
        self.deliveries = {
            key: DeliveryQueue(
                sender,
                outage_seconds=outage_seconds,
                on_complete=partial(self._delete_row, key),
                report=report,
                escalate=partial(self._notify_other_targets, key),
            )
            for sender in senders
            for key in [_compute_key(sender.target)]
        }

    def get_workers(self) -> list[Callable[[], None]]:
        """Return the send loops, each for its own thread. They return after `close`."""
        return [
            partial(delivery.run, sends_clips=sends_clips)
            for delivery in self.deliveries.values()
            for sends_clips in (False, True)
            if not sends_clips or "clip" in delivery.target.attach
        ]

    def close(self) -> None:
        for delivery in self.deliveries.values():
            delivery.close()

    def load_pending(self, archive: ArchiveDatabase, retention_cutoff: datetime | None) -> None:
        """Queue the messages that an earlier run left. Those for unlisted targets may expire."""
        self.mute_policy.load_snoozes(archive)
        for (stored_key,) in archive.execute("SELECT DISTINCT target FROM outbox"):
            if (key := self._resolve_key(stored_key)) != stored_key:
                archive.execute(_REASSIGN_QUERY, key, stored_key)
        unlisted_count = 0
        for key, message, text, epoch in archive.execute("SELECT * FROM outbox ORDER BY rowid"):
            event = Event(**json.loads(text))
            if self.mute_policy.is_trial(event.camera):
                archive.execute(_DELETE_QUERY, key, message)
            elif key in self.deliveries:
                if _accepts_event(self.deliveries[key].target, event):
                    self.deliveries[key].add_event(event)
                else:  # the target's settings have changed
                    archive.execute(_DELETE_QUERY, key, message)
            elif retention_cutoff and epoch < retention_cutoff.timestamp():
                archive.execute(_DELETE_QUERY, key, message)
            else:
                unlisted_count += 1
        if unlisted_count:
            detail = (
                f"{unlisted_count} messages in the outbox are for targets that are no longer listed"
            )
            self._report(Event("undelivered", "", detail=detail))

    def _resolve_key(self, stored_key: str) -> str:
        """Return the key of the target with the same URL or, failing that, with the same name.

        Correcting a password in a URL therefore loses no message. If no target matches, return the
        URL's hash alone, so that a target which is added later inherits no stale messages.
        """
        if stored_key in self.deliveries:
            return stored_key
        url_hash, _, name = stored_key.partition(" ")
        keys = [key for key in self.deliveries if key.startswith(url_hash)]
        keys += [key for key, delivery in self.deliveries.items() if delivery.target.name == name]
        return keys[0] if keys else url_hash

    def post_event(self, event: Event, change: ArchiveChange = lambda archive: None) -> None:
        """Queue `event` for the targets, in one transaction with `change`.

        For a camera in trial mode do neither, so that a state is not stored as announced.
        """
        if not self.mute_policy.is_trial(event.camera):
            self._enqueue_event(event, self._select_keys(event), change)

    def _select_keys(self, event: Event) -> list[str]:
        return [
            key for key, queue in self.deliveries.items() if _accepts_event(queue.target, event)
        ]

    def reserve_alert(self, alert: Event) -> None:
        """Store `alert` without sending it, so that the next run sends it if this one is killed."""
        self._writer.submit_change(
            partial(_insert_rows, alert, self._select_keys(alert)), alert.camera
        )

    def cancel_reservation(self, camera: str, incident_id: str) -> None:
        for key in self.deliveries:
            self._delete_row(key, Event("alert", camera, id=incident_id))

    def _notify_other_targets(self, failing_key: str, failure: Event) -> None:
        if keys := [key for key in self._select_keys(failure) if key != failing_key]:
            event = replace(failure, time=format_current_time(self._zone), id=generate_random_id())
            self._enqueue_event(event, keys, lambda archive: None)

    def _enqueue_event(self, event: Event, keys: Sequence[str], change: ArchiveChange) -> None:
        def insert_rows(archive: ArchiveDatabase) -> None:
            change(archive)
            _insert_rows(event, keys, archive)

        # Write first, so that a recipient of the alert finds the incident in the archive.
        wait([self._writer.submit_change(insert_rows, event.camera)], _ARCHIVE_TIMEOUT_SECONDS)
        for key in keys:
            self.deliveries[key].add_event(event)

    def report_unsent(self) -> None:
        for delivery in self.deliveries.values():
            if count := len(delivery):
                detail = f"{count} messages for {delivery.target.name} wait for the next start"
                self._report(Event("undelivered", "", detail=detail))

    def _delete_row(self, key: str, event: Event) -> None:
        self._writer.submit_change(
            lambda archive: archive.execute(_DELETE_QUERY, key, _format_message_key(event)),
            event.camera,
        )


def _insert_rows(event: Event, keys: Sequence[str], archive: ArchiveDatabase) -> None:
    for key in keys:
        archive.replace_row(
            "outbox", key, _format_message_key(event), json.dumps(event.to_dict()), time.time()
        )


def _accepts_event(target: Target, event: Event) -> bool:
    if target.is_frigate:
        return event.event == "alert" and target.includes_camera(event.camera)
    return event.event != "clip" or "clip" in target.attach


def _format_message_key(event: Event) -> str:
    return f"{event.event} {event.id}"


def _compute_key(target: Target) -> str:
    """Return the URL's hash and the target's name. The hash is slow: a URL may hold a password."""
    url = (target.url_template or target.address).encode(errors="surrogateescape")
    url_hash = hashlib.pbkdf2_hmac("sha256", url, b"ctxviolence outbox", 100_000, 8).hex()
    return f"{url_hash} {target.name}"
