"""The configuration of a site, from its file or from the command line."""

import os
import re
from dataclasses import dataclass, field, replace
from datetime import datetime, time, tzinfo
from functools import cached_property
from pathlib import Path
from typing import Literal

from ctxviolence.cameras.archive.originals import OriginalSettings
from ctxviolence.cameras.model import Model, to_log_odds
from ctxviolence.cameras.naming.times import find_zone
from ctxviolence.support.choices import DEFAULT_STORE
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import PathLike
from ctxviolence.video.connection import StreamConfig, Transport, embed_credentials
from ctxviolence.video.frames import Polygons

DEFAULT_COOLDOWN_SECONDS = 30.0
DEFAULT_OUTAGE_SECONDS = 30.0
TOKEN_VARIABLE = "CTXVIOLENCE_REVIEW_TOKEN"
_DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MINUTES_PER_DAY = 24 * 60
_TIME_PATTERN = r"([01]?\d|2[0-4])[:.]([0-5]\d)"
_HOURS_PATTERN = re.compile(rf"([a-z, -]*?) ?(?:{_TIME_PATTERN}-{_TIME_PATTERN})?")
_REVIEW_URL_PATTERN = re.compile(
    r"(?i)https?://(?:(?:[\w-]{1,63}\.)*[\w-]{1,63}|\[[0-9a-f:]+\])(?::\d{1,5})?(?:/\S*)?"
)
_HOURS_HINT = 'write days, hours or both, like "22:00-06:00", "sat,sun" or "mon-fri 18:00-07:00"'

AttachmentKind = Literal["picture", "clip"]


@dataclass(frozen=True)
class Hours:
    """A time interval that recurs weekly, such as `mon-fri 18:00-07:00`.

    Attributes
    ----------
    days : tuple of int
        The days on which it starts, from 0 for Monday.
    start, stop : int
        Minutes from that day's midnight. `stop` exceeds 1440 if it ends on the next day.
    """

    days: tuple[int, ...]
    start: int
    stop: int

    @staticmethod
    def parse(text: str) -> Hours:
        """Parse days, hours or both. Raise `ValueError` if `text` is invalid."""
        normalized = re.sub(r" ?(?:[-–]|\bto\b) ?", "-", " ".join(text.lower().split()))
        if not normalized or not (match := _HOURS_PATTERN.fullmatch(normalized)):
            raise ValueError(f"{text!r} cannot be parsed; {_HOURS_HINT}")
        day_names, *clock = match.groups()
        start = 0
        stop = _MINUTES_PER_DAY
        if clock[0]:
            start, stop = (60 * int(hour) + int(minute) for hour, minute in (clock[:2], clock[2:]))
        if start == stop or max(start, stop) > _MINUTES_PER_DAY:
            raise ValueError(f"{text!r} is empty or exceeds 24:00; a whole day is 00:00-24:00")
        if stop < start:
            stop += _MINUTES_PER_DAY
        return Hours(_parse_days(day_names, text), start, stop)

    def contains_time(self, local_time: datetime) -> bool:
        """Return True if the wall-clock time `local_time` is in the interval."""
        minute = 60 * local_time.hour + local_time.minute
        return any(
            (local_time.weekday() - days_ago) % 7 in self.days
            and self.start <= minute + days_ago * _MINUTES_PER_DAY < self.stop
            for days_ago in (0, 1)
        )


@dataclass(frozen=True)
class Camera:
    """One camera of a `Site`.

    Attributes
    ----------
    name : str
        Its name, which is case-insensitive.
    stream : str or None
        Its RTSP or HTTP URL.
    user, password : str or None
        Its credentials, which need no escaping. They replace any that are in `stream`.
    recordings : Path or None
        The directory of its recordings, or a pattern for their paths.
    ignore : tuple of polygons
        Areas that are masked in black. Each vertex is (x, y), as fractions from the top left.
    threshold : float or None
        The probability above which it raises an alarm. It overrides the model's threshold.
    active : tuple of Hours
        When `watch` scores it. An empty tuple means always.
    transport : {"auto", "tcp", "udp"}
        The RTSP transport. "auto" is TCP, with a fallback to UDP if the camera refuses TCP.
    certificate : Path or bool
        The PEM file to trust. True trusts the public authorities, and False disables verification.
    certificate_name : str or None
        The host name on its certificate, if that differs from the host in `stream`.
    trial : bool
        Whether `watch` records its incidents without sending any target a message about it.
    """

    name: str
    stream: str | None = field(default=None, repr=False)  # may contain a password
    user: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    recordings: Path | None = None
    ignore: Polygons = ()
    threshold: float | None = None
    active: tuple[Hours, ...] = ()
    transport: Transport = "auto"
    certificate: Path | bool = True
    certificate_name: str | None = None
    trial: bool = False
    unset_variable_errors: tuple[str, ...] = field(default=(), repr=False)

    def get_stream_config(self) -> StreamConfig:
        """Return the connection settings. Raise `OptionError` if a required one is missing."""
        if self.unset_variable_errors:
            raise OptionError("\n".join(self.unset_variable_errors))
        if not self.stream:
            raise OptionError(f"the camera {self.name} has no stream")
        if isinstance(self.certificate, Path) and not self.certificate.is_file():
            raise OptionError(f"{self.name}: there is no certificate at {self.certificate}")
        try:
            url = embed_credentials(self.stream, self.user, self.password)
        except OptionError as error:
            raise OptionError(f"{self.name}: {error}") from None
        return StreamConfig(url, self.transport, self.certificate, self.certificate_name)

    def get_score_threshold(self, model: Model) -> float:
        """Return the score, in log-odds, above which the camera raises an alarm."""
        return to_log_odds(self.threshold) if self.threshold else model.threshold_for(self.name)

    def is_active(self, local_time: datetime) -> bool:
        """Return True if `local_time`, in the site's time zone, is in the active hours."""
        return not self.active or any(hours.contains_time(local_time) for hours in self.active)


@dataclass(frozen=True)
class Target:
    """A destination for the notifications of a `Site`.

    Attributes
    ----------
    name : str
        Its name in events and metrics, since `address` is a secret.
    address : str
        An Apprise URL or, for a webhook or Frigate, an HTTP URL.
    is_webhook : bool
        Whether events are posted to it as JSON.
    attach : tuple of {"picture", "clip"}
        The kinds of attachment that it may be sent.
    is_frigate : bool
        Whether it is a Frigate server, in which each alert creates an event.
    user, password : str or None
        For Frigate, the credentials of an account with the role admin.
    certificate : Path or bool
        For Frigate, the PEM file to trust, as for a `Camera`.
    cameras : tuple of str
        For Frigate, the cameras whose alerts it gets. An empty tuple means all.
    discovery_prefix : str or None
        For MQTT, Home Assistant's discovery prefix. None publishes nothing for Home Assistant.
    """

    name: str
    address: str = field(repr=False)
    is_webhook: bool = False
    attach: tuple[AttachmentKind, ...] = ()
    # The URL before variable expansion, which stays the same when a token is rotated.
    url_template: str | None = field(default=None, repr=False)
    unset_variable_errors: tuple[str, ...] = field(default=(), repr=False)
    is_frigate: bool = False
    user: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    certificate: Path | bool = True
    cameras: tuple[str, ...] = ()
    discovery_prefix: str | None = None

    def includes_camera(self, name: str) -> bool:
        return not self.cameras or name.casefold() in map(str.casefold, self.cameras)


@dataclass(frozen=True)
class Site:
    """The contents of a site file, as `load_site` returns them.

    Attributes
    ----------
    model, archive, store : Path
        The model file, the archive directory and the store file.
    cameras : dict of str to Camera
        The cameras by name, in the file's order.
    timezone : str or None
        The time zone of the recorder's clock, active hours and results. None is the system's.
    notify : tuple of Target
        The targets to which `watch` sends alerts.
    keep_days, keep_gigabytes : float or None
        The age and the total size above which unconfirmed incidents are deleted.
    cooldown_seconds : float
        The minimum time between two alerts from one camera.
    outage_seconds : float
        How long a camera must be offline, blind or recovered before the targets are notified.
    lead_seconds, tail_seconds : float
        How much footage before and after an incident its originals include.
    keep_audio : bool
        Whether originals include the camera's sound.
    review_url : str or None
        The URL at which people reach the review, without its token. Alerts link to it.
    digest_time : time or None
        The local time at which `watch` sends the daily digest. None sends no digest.
    zone : tzinfo
        `timezone`, with its daylight-saving rules.
    """

    model: Path
    archive: Path
    store: Path = Path(DEFAULT_STORE)
    cameras: dict[str, Camera] = field(default_factory=dict)
    timezone: str | None = None
    notify: tuple[Target, ...] = ()
    keep_days: float | None = None
    keep_gigabytes: float | None = None
    cooldown_seconds: float = DEFAULT_COOLDOWN_SECONDS
    outage_seconds: float = DEFAULT_OUTAGE_SECONDS
    lead_seconds: float = OriginalSettings.lead_seconds
    tail_seconds: float = OriginalSettings.tail_seconds
    keep_audio: bool = OriginalSettings.keep_audio
    review_url: str | None = None
    digest_time: time | None = None

    def __post_init__(self) -> None:
        if self.review_url is not None:
            validate_review_url(self.review_url)

    @cached_property
    def zone(self) -> tzinfo:
        return find_zone(self.timezone)


def validate_review_url(url: str) -> None:
    """Raise `OptionError` unless `url` is safe to send to targets. The message omits `url`."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if re.search(r"(?i)[?#@]|token(=|%3d)", url) or (token and token in url):
        raise OptionError(
            "review_url is sent to every target, so it must have no token, user or password; "
            "remove those, and everything from ? or # on"
        )
    if not (url.isprintable() and _REVIEW_URL_PATTERN.fullmatch(url)):
        raise OptionError(
            'write review_url like "https://review.example.org" or "http://192.0.2.5:8470"'
        )


def parse_time_of_day(text: str) -> time:
    """Parse text such as `07:00`. Raise `ValueError` if it is invalid."""
    if not (match := re.fullmatch(f"{_TIME_PATTERN}(?::00)?", text)) or match[1] == "24":
        raise ValueError('write a time from 00:00 to 23:59, like "07:00"')
    return time(int(match[1]), int(match[2]))


def resolve_model(model: Model | PathLike | None, site: Site | None) -> Model | PathLike:
    """Return `model`, or else the model of `site`."""
    if resolved := model or (site and site.model):
        return resolved
    raise OptionError("model is required; give a model file or --site")


def resolve_original_settings(
    site: Site | None, lead_seconds: float | None = None, tail_seconds: float | None = None
) -> OriginalSettings:
    """Return the settings of `site`, overridden by the arguments that are not None."""
    defaults = site or OriginalSettings()
    return OriginalSettings(
        defaults.lead_seconds if lead_seconds is None else lead_seconds,
        defaults.tail_seconds if tail_seconds is None else tail_seconds,
        defaults.keep_audio,
    )


def get_camera(site: Site | None, name: str) -> Camera:
    """Return the site's camera `name` (case-insensitive), or else one with default settings."""
    cameras = site.cameras.values() if site else ()
    return next((c for c in cameras if c.name.casefold() == name.casefold()), Camera(name))


def get_camera_with_url(site: Site | None, name: str, url: str) -> Camera:
    """Return the site's camera `name`, with `url` in place of its stream and credentials."""
    camera = get_camera(site, name)
    return replace(camera, stream=url, user=None, password=None, unset_variable_errors=())


def _parse_days(day_names: str, text: str) -> tuple[int, ...]:
    days: set[int] = set()
    for day_range in re.findall(r"[^, ]+", day_names) or ["mon-sun"]:
        first_name, dash, last_name = day_range.partition("-")
        first = _parse_day(first_name, text)
        last = _parse_day(last_name, text) if dash else first
        days |= {(first + step) % 7 for step in range((last - first) % 7 + 1)}
    return tuple(sorted(days))


def _parse_day(name: str, text: str) -> int:
    for index, full_name in enumerate(_DAY_NAMES):
        if len(name) > 1 and full_name.startswith(name):
            return index
    raise ValueError(f"{name!r} in {text!r} is not a day; {_HOURS_HINT}")
