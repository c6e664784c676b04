"""The events that `watch` reports, and their notification texts."""

from dataclasses import asdict, dataclass, field
from datetime import datetime, tzinfo
from typing import Any, Literal

CameraState = Literal["online", "offline", "blind", "unscored"]
ArchiveState = Literal["saved", "unsaved"]
WarningKind = Literal["overloaded", "unjudged", "undelivered", "unsaved"]
EventKind = Literal[
    "alert", "suppressed", "clip", "digest", "test", CameraState, ArchiveState, WarningKind
]


def format_current_time(zone: tzinfo | None = None) -> str:
    return datetime.now().astimezone(zone).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Event:
    """An alert, or a change in a camera's state, from `watch`.

    Attributes
    ----------
    event : str
        "alert", "online", "offline", "blind" for a black, covered or frozen image, or "unscored"
        if frames have arrived without being scored for `outage_seconds`. "overloaded" means that
        footage was skipped to keep up, "unjudged" that footage was lost, damaged or too degraded,
        "undelivered" that a target did not accept a message or its attachment, "unsaved" that the
        archive could not be written, and "saved" that it can again. Only targets get "clip" and
        "test". "suppressed" replaces "alert", with the same attributes, for a camera that is
        snoozed or in trial mode; no target gets it. "digest" is the daily digest.
    camera : str
        The camera's name. It is empty if the event concerns none.
    time : str
        When it was reported, as ISO 8601 local time with its offset.
    probability : float or None
        For an alert, the probability of violence.
    calibrated : bool or None
        For "alert" and "online", whether the model has been calibrated for this camera.
    snapshot : str or None
        For an alert, the path of its JPEG image, unless that could not be saved.
    detail : str or None
        The cause of a failure, or of an alert's delay or suppression; or a digest's text.
    region, actions : tuple or None
        For an alert, its `Evidence`, if the model gives any.
    id : str or None
        The same in every repeat of a message to a target. An alert's is that of its incident.
    clip : str or None
        For an alert, the path of its clip, which is complete soon after the incident ends.
    start_time : str or None
        When an alert's incident, or a digest's period, began. It has the format of `time`.
    end_time : str or None
        When a digest's period ended.
    url : str or None
        If the site has a `review_url`, the link to an alert's incident, or for a digest that URL.
    cameras : tuple of dict or None
        For a digest, the attributes of each `CameraDigest`.
    """

    event: EventKind
    camera: str
    time: str = field(default_factory=format_current_time)
    probability: float | None = None
    calibrated: bool | None = None
    snapshot: str | None = None
    detail: str | None = None
    region: tuple[float, float, float, float] | None = None
    actions: tuple[str, ...] | None = None
    id: str | None = None
    clip: str | None = None
    start_time: str | None = None
    end_time: str | None = None
    url: str | None = None
    cameras: tuple[dict[str, Any], ...] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the event as the `watch` command prints it.

        Returns
        -------
        dict
            The attributes that are not None, by name.
        """
        return {key: value for key, value in asdict(self).items() if value is not None}


_TITLES = {
    "alert": "Possible violence: {}",
    "clip": "Clip of the alert: {}",
    "digest": "Daily digest of the cameras",
    "offline": "Camera offline: {}",
    "blind": "Camera shows nothing: {}",
    "unscored": "Camera is not being scored: {}",
    "unsaved": "Incidents cannot be saved",
    "saved": "Incidents are being saved again",
    "online": "Camera back: {}",
    "undelivered": "Another notification target is failing: {}",
    "test": "Test message from ctxviolence",
}


def format_title(event: Event) -> str:
    return _TITLES[event.event].format(event.camera)


def format_body(event: Event) -> str:
    """The link has its own line, so that no app takes punctuation for a part of it."""
    text = event.detail if event.event == "digest" else _format_summary(event)
    return "\n".join(filter(None, (text, event.url)))


def _format_summary(event: Event) -> str:
    time = datetime.fromisoformat(event.time).isoformat(" ", "seconds")
    parts = [
        time,
        event.start_time and f"began at {datetime.fromisoformat(event.start_time):%H:%M:%S}",
        event.probability is not None and f"probability {event.probability:.2f}",
        event.actions and f"nearest to {event.actions[0]}",
        event.detail,
        f"id {event.id}",
    ]
    return ", ".join(part for part in parts if part)
