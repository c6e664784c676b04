"""Adding clips, evidence and an alert cooldown to one live camera's `IncidentDetector`."""

import math
import time
from collections import deque
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from ctxviolence.cameras.archive.clips import find_unused_clip_path
from ctxviolence.cameras.archive.database import generate_random_id
from ctxviolence.cameras.heads.base import Evidence
from ctxviolence.cameras.incidents import NO_ALARM_SCORE, IncidentDetector, Scored
from ctxviolence.cameras.model import Model
from ctxviolence.cameras.site import Camera, Site
from ctxviolence.cameras.windows.sampler import Window
from ctxviolence.store.recordings import EmbeddedWindow
from ctxviolence.video.frames import Geometry
from ctxviolence.video.packet_buffer import PacketRingBuffer

CLIP_LEAD_SECONDS = 5
_MAX_INCIDENT_SECONDS = 120  # a longer incident is split, so that its packets can be released


class LiveWindow(NamedTuple):
    """A window, its connection's packet buffer, and the wall-clock time of its end."""

    window: Window
    packet_buffer: PacketRingBuffer
    end_time: datetime


@dataclass(frozen=True)
class LiveIncident:
    """The current state of an incident. Its times are in stream seconds."""

    id: str
    camera: str
    clip: Path
    clip_start: float
    clip_start_time: datetime
    thumbnail: bytes
    geometry: Geometry
    packet_buffer: PacketRingBuffer
    start: float
    stop: float
    score: float = NO_ALARM_SCORE  # that of its highest window
    evidence: Evidence | None = None
    has_alerted: bool = False
    windows: tuple[tuple[EmbeddedWindow, float], ...] = ()  # those in its clip, with their scores

    @property
    def start_time(self) -> datetime:
        lead = timedelta(seconds=self.start - self.clip_start)
        return (self.clip_start_time.astimezone(UTC) + lead).astimezone(self.clip_start_time.tzinfo)

    @property
    def scored_windows(self) -> list[Scored]:
        """Its windows, in seconds from the start of its clip."""
        origin = self.clip_start
        return [Scored(w.start - origin, w.stop - origin, score) for w, score in self.windows]


class Alert(NamedTuple):
    incident: LiveIncident
    is_deferred: bool  # whether the incident began during the cooldown
    has_ended: bool
    other_ids: tuple[str, ...]  # of the lower-scoring incidents of the same cooldown


class TrackerUpdate(NamedTuple):
    """What one call to an `IncidentTracker` has changed."""

    ended: LiveIncident | None = None
    started: LiveIncident | None = None
    alert: Alert | None = None
    is_alert_deferred: bool = False  # whether `started` must wait for the cooldown


class IncidentTracker:
    """Processes one camera's windows in order. Its times are stream seconds."""

    def __init__(self, camera: Camera, site: Site, model: Model) -> None:
        self._camera = camera
        self._site = site
        self._model = model
        self._detector = IncidentDetector(camera.get_score_threshold(model), model.lone_penalty)
        self._current: LiveIncident | None = None
        self._history: deque[tuple[EmbeddedWindow, float]] = deque(maxlen=2 * _MAX_INCIDENT_SECONDS)
        self._unannounced: dict[str, LiveIncident] = {}  # by id
        self._cooldown_end = -math.inf
        self._clock_offset = -math.inf  # stream seconds minus `time.monotonic`

    @property
    def latest_score(self) -> float:
        """The smoothed score of the window that `add_window` received last."""
        return self._history[-1][1]

    def add_window(self, live_window: LiveWindow, embedded: EmbeddedWindow) -> TrackerUpdate:
        window = live_window.window
        name = self._camera.name
        was_open = self._detector.open_span is not None
        raw_score = self._model.score(embedded.embedding, name)
        detection = self._detector.add_window(Scored(window.start, window.stop, raw_score))
        score = detection.window.score
        self._history.append((embedded, score))
        # A clip cannot span two connections, so the incident is split, with no new alert.
        is_reconnected = (
            self._current is not None
            and self._current.packet_buffer is not live_window.packet_buffer
        )
        ended = self._pop_ended(window.stop, force=bool(detection.ended_span) or is_reconnected)
        started = None
        if detection.is_alarm:
            current = self._current or self._start_incident(live_window)
            if score > current.score:
                evidence = self._model.evidence(embedded.embedding, name)
                current = replace(current, score=score, evidence=evidence)
            current = replace(current, stop=max(current.stop, window.stop))
            if self._current is None:
                started = self._attach_windows(current)
            if detection.ended_span or not was_open or current.id in self._unannounced:
                self._unannounced[current.id] = self._attach_windows(current)
            self._current = current
        return self._advance_clock(window.stop, ended, started)

    def add_gated_window(self, start: float, stop: float) -> TrackerUpdate:
        """Add a window that needed no scoring, or that could not be judged."""
        ended_span = self._detector.add_window(Scored(start, stop, NO_ALARM_SCORE)).ended_span
        return self._advance_clock(stop, self._pop_ended(stop, force=bool(ended_span)))

    def skip_window(self, start: float, stop: float) -> TrackerUpdate:
        ended_span = self._detector.skip_window(start, stop)
        return self._advance_clock(stop, self._pop_ended(stop, force=bool(ended_span)))

    def end_incident(self) -> TrackerUpdate:
        """End the current incident, since the stream has ended."""
        self._detector.close_before(math.inf)
        return TrackerUpdate(self._pop_ended(math.inf, force=True))

    def poll_cooldown(self) -> TrackerUpdate:
        """Return the alert that has become due since the last window, if any."""
        return TrackerUpdate(alert=self._pop_due_alert(self._clock_offset + time.monotonic()))

    def close(self) -> TrackerUpdate:
        """End the current incident, and alert without waiting for the cooldown."""
        return self.end_incident()._replace(alert=self._pop_due_alert(math.inf))

    def _pop_ended(self, seconds: float, *, force: bool) -> LiveIncident | None:
        """End and return the current incident, if `force` or if it is too long at `seconds`."""
        current = self._current
        if current is None or not (force or seconds - current.start > _MAX_INCIDENT_SECONDS):
            return None
        self._current = None
        return self._attach_windows(current)

    def _advance_clock(
        self, seconds: float, ended: LiveIncident | None, started: LiveIncident | None = None
    ) -> TrackerUpdate:
        self._clock_offset = seconds - time.monotonic()
        alert = self._pop_due_alert(seconds, started)
        return TrackerUpdate(
            ended, started, alert, started is not None and started.id in self._unannounced
        )

    def _pop_due_alert(self, seconds: float, started: LiveIncident | None = None) -> Alert | None:
        """If the cooldown is over at `seconds`, return one alert for all unannounced incidents."""
        cooldown_seconds = self._site.cooldown_seconds
        if not self._unannounced or (cooldown_seconds and seconds < self._cooldown_end):
            return None
        self._cooldown_end = seconds + cooldown_seconds
        incident = max(self._unannounced.values(), key=lambda candidate: candidate.score)
        other_ids = tuple(
            incident_id for incident_id in self._unannounced if incident_id != incident.id
        )
        self._unannounced.clear()
        has_ended = True
        if self._current and self._current.id == incident.id:
            self._current = replace(self._current, has_alerted=True)
            has_ended = False
        return Alert(incident, not (started and started.id == incident.id), has_ended, other_ids)

    def _start_incident(self, live_window: LiveWindow) -> LiveIncident:
        window = live_window.window
        incident_id = generate_random_id()
        camera = self._camera.name
        clip_start = min(
            window.start,
            max(window.start - CLIP_LEAD_SECONDS, live_window.packet_buffer.get_oldest_timestamp()),
        )

        def to_clock_time(seconds: float) -> datetime:
            utc_time = live_window.end_time - timedelta(seconds=window.stop - seconds)
            return utc_time.astimezone(self._site.zone)

        clip = find_unused_clip_path(
            self._site.archive, camera, to_clock_time(window.start), incident_id
        )
        return LiveIncident(
            *(
                incident_id,
                camera,
                clip,
                clip_start,
                to_clock_time(clip_start),
                window.make_thumbnail(0),
            ),
            *(
                window.frames[0].decoded.geometry,
                live_window.packet_buffer,
                window.start,
                window.stop,
            ),
        )

    def _attach_windows(self, incident: LiveIncident) -> LiveIncident:
        start = incident.clip_start
        stop = incident.stop
        windows = (
            pair for pair in self._history if start <= pair[0].start and pair[0].stop <= stop
        )
        return replace(incident, windows=tuple(windows))
