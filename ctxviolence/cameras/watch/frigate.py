"""Creating a manual event in Frigate for an alert, through its HTTP API."""

import math
import re
import time
import warnings
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import requests
from urllib3.exceptions import InsecureRequestWarning

from ctxviolence.cameras.site.config import Target
from ctxviolence.cameras.watch.events import Event
from ctxviolence.support.errors import OptionError

_LABEL = "violence"
# Frigate ends an event that has a duration by itself, so a killed `watch` leaves none open.
_DURATION_SECONDS = 30
_LEAD_SECONDS = 5
_MAX_PRE_CAPTURE_SECONDS = 600
_TIMEOUT_SECONDS = 10
_STATUS_HINTS = {
    401: "check user and password",
    403: "the user needs the role admin",
    404: "check the URL, and that Frigate has a camera with this name",
}


class FrigateError(Exception):
    """A failed request. The message contains no URL or credentials."""


class FrigateClient:
    """Not thread-safe. Its session holds the cookie with Frigate's token."""

    def __init__(self, target: Target) -> None:
        if not re.match(r"(?i)https?://[^/?#]+[^?#]*$", target.address):
            raise OptionError(f"{target.name}: write Frigate's URL like https://192.0.2.9:8971")
        self._verify: str | bool = bool(target.certificate)
        if isinstance(target.certificate, Path):
            if not target.certificate.is_file():
                raise OptionError(f"{target.name}: there is no certificate at {target.certificate}")
            self._verify = str(target.certificate)
        elif not target.certificate:
            host_pattern = f".*'{re.escape(urlsplit(target.address).hostname or '')}'"
            warnings.filterwarnings("ignore", host_pattern, InsecureRequestWarning)
        self._target = target
        self._api_url = f"{target.address.rstrip('/').removesuffix('/api')}/api"
        self._session = requests.Session()

    def create_event(self, alert: Event) -> None:
        """Create the event for `alert`, unless an earlier attempt has. Raises `FrigateError`."""
        delayed_sub_label = f"{alert.id} (delayed)"
        query = {
            "cameras": alert.camera,
            "labels": _LABEL,
            "sub_labels": f"{alert.id},{delayed_sub_label}",
        }
        if self._fetch_json("GET", "events", list, params=query):
            return
        start_epoch = datetime.fromisoformat(alert.start_time or alert.time).timestamp()
        pre_capture_seconds = math.ceil(max(0, time.time() - start_epoch)) + _LEAD_SECONDS
        body = {"sub_label": alert.id, "score": alert.probability, "duration": _DURATION_SECONDS}
        # An event always includes the time of the request. For an old alert it would either span
        # hours of recordings, or show other footage as the incident.
        if pre_capture_seconds <= _MAX_PRE_CAPTURE_SECONDS:
            body |= {"pre_capture": pre_capture_seconds}
        else:
            body |= {"sub_label": delayed_sub_label, "include_recording": False}
        path = f"events/{quote(alert.camera, safe='')}/{_LABEL}/create"
        if not self._fetch_json("POST", path, dict, json=body).get("success"):
            raise FrigateError("Frigate did not create the event")

    def check_access(self, camera_names: Iterable[str]) -> None:
        """Raise `FrigateError` unless events could be created for `camera_names`. Creates none."""
        # Releases before 0.16 have no roles.
        if self._fetch_json("GET", "profile", dict).get("role", "admin") != "admin":
            raise FrigateError(_STATUS_HINTS[403])
        frigate_names = self._fetch_json("GET", "config", dict).get("cameras", ())
        if missing_names := [name for name in camera_names if name not in frigate_names]:
            raise FrigateError(
                f"Frigate has no camera {', '.join(missing_names)}; use its names, in the same "
                "letter case, or list those that it has in this target's cameras"
            )

    def _fetch_json[T](self, method: str, path: str, expected_type: type[T], **options: Any) -> T:
        response = self._send_request(method, path, **options)
        if response.status_code == 401 and self._target.user:  # no token yet, or an expired one
            self._session.cookies.clear()
            credentials = {"user": self._target.user, "password": self._target.password}
            _check_status(self._send_request("POST", "login", json=credentials))
            response = self._send_request(method, path, **options)
        _check_status(response)
        try:
            value = response.json()
        except ValueError:
            value = None
        if not isinstance(value, expected_type):
            raise FrigateError("the response is not from Frigate's API; check the URL")
        return value

    def _send_request(self, method: str, path: str, **options: Any) -> requests.Response:
        try:
            return self._session.request(
                method,
                f"{self._api_url}/{path}",
                timeout=_TIMEOUT_SECONDS,
                allow_redirects=False,  # the password must reach no other host
                verify=self._verify,
                **options,
            )
        except requests.exceptions.SSLError:
            raise FrigateError("TLS failed; check this target's certificate") from None
        except (OSError, ValueError) as error:
            raise FrigateError(type(error).__name__) from None  # its text contains the URL


def _check_status(response: requests.Response) -> None:
    if (status := response.status_code) >= 300:
        hint = _STATUS_HINTS.get(status)
        raise FrigateError(f"HTTP status {status}; {hint}" if hint else f"HTTP status {status}")
