"""One attempt to send an event to a target. Its URL is a secret, and appears in no message."""

import base64
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import requests

from ctxviolence.cameras.site.config import AttachmentKind, Target
from ctxviolence.cameras.watch.events import Event, format_body, format_title
from ctxviolence.cameras.watch.frigate import FrigateClient, FrigateError
from ctxviolence.cameras.watch.home_assistant import HomeAssistantPublisher
from ctxviolence.support.errors import OptionError

if TYPE_CHECKING:
    from apprise import NotifyBase

_BASE_TIMEOUT_SECONDS = 10
_MIN_UPLOAD_BYTES_PER_SECOND = 16_000
_INFO_EVENTS = ("online", "saved", "clip", "digest")

# Apprise's plugins for these services declare `attachment_support`, but discard a video, or
# discard every attachment in some modes, and still report success.
_IMAGE_ONLY_SERVICES = frozenset(
    {"BlueSky", "Dot.", "GroupMe", "Pushover", "Pushsafer", "SMS Eagle", "Sparetext", "Twitter"}
)
_ATTACHMENT_MODES = {"Cisco Webex Teams": "bot", "Notifyre": "fax", "Slack": "bot"}


@dataclass
class DeliveryProgress:
    """The recipients and parts of one message that were delivered, so that retries skip them.

    Apprise's plugins record these through four hooks, whose state lasts for one `notify` call.
    `install_hooks` makes it last for all attempts. Otherwise a rejected upload, or one invalid
    recipient, would repeat the text for the other recipients with each retry.
    """

    delivered_keys: set[str] = field(default_factory=set)
    values: dict[str, Any] = field(default_factory=dict)

    def install_hooks(self, service: NotifyBase) -> None:
        if service.overflow_mode == "split":
            return  # the chunks of a split message use the same keys
        vars(service).update(
            is_delivered=lambda key, per_message=False: repr(key) in self.delivered_keys,
            mark_delivered=lambda key, per_message=False: self.delivered_keys.add(repr(key)),
            remember=lambda key, value, per_message=False: self.values.update({repr(key): value}),
            recall=lambda key, default=None, per_message=False: self.values.get(repr(key), default),
        )


class Sender:
    """Raises `OptionError` if the target's URL is invalid, or its `attach` is unsupported."""

    def __init__(self, target: Target) -> None:
        if target.unset_variable_errors:
            raise OptionError("\n".join(target.unset_variable_errors))
        self.target = target
        self._client = _create_client(target)
        self.publisher: HomeAssistantPublisher | None = None  # its user connects and closes it
        if target.discovery_prefix:
            if not (isinstance(self._client, _AppriseClient) and self._client.is_mqtt):
                raise OptionError(f"{target.name}: home_assistant needs an mqtt:// or mqtts:// url")
            self.publisher = HomeAssistantPublisher(target, self._client.create_service())

    def get_attachment(self, event: Event) -> Path | None:
        """Return the event's snapshot or clip, if it exists and the target's `attach` lists it."""
        kind = get_attachment_kind(event)
        path = event.clip if kind == "clip" else event.snapshot
        return Path(path) if path and kind in self.target.attach and Path(path).is_file() else None

    def send(self, event: Event, attachment: Path | None, progress: DeliveryProgress) -> str | None:
        """Return the cause of the failure, or None if the target accepted the message."""
        try:
            upload_bytes = attachment.stat().st_size if attachment else 0
            timeout_seconds = _BASE_TIMEOUT_SECONDS + upload_bytes / _MIN_UPLOAD_BYTES_PER_SECOND
            if isinstance(self._client, FrigateClient):
                self._client.create_event(event)
            elif cause := self._client.send(event, attachment, progress, timeout_seconds):
                return cause
            elif self.publisher and event.event == "alert":
                self.publisher.publish_alert(event, timeout_seconds)
        except FrigateError as error:
            return str(error)
        except (OSError, ValueError) as error:
            return type(error).__name__  # the error's text may contain the URL
        return None


def _create_client(target: Target) -> FrigateClient | _WebhookClient | _AppriseClient:
    if target.is_frigate:
        return FrigateClient(target)
    return _WebhookClient(target) if target.is_webhook else _AppriseClient(target)


def get_attachment_kind(event: Event) -> AttachmentKind:
    return "clip" if event.event == "clip" else "picture"


class _WebhookClient:
    def __init__(self, target: Target) -> None:
        if not re.match(r"(?i)https?://[^/]", target.address):
            raise OptionError(f"{target.name}: a webhook URL must start with http:// or https://")
        self._url = target.address

    def send(
        self, event: Event, attachment: Path | None, _: DeliveryProgress, timeout_seconds: float
    ) -> str | None:
        body = event.to_dict()
        if attachment:
            body["snapshot_jpeg"] = base64.b64encode(attachment.read_bytes()).decode()
        with requests.post(
            self._url, json=body, timeout=timeout_seconds, allow_redirects=False, stream=True
        ) as response:
            return None if response.status_code < 300 else f"HTTP status {response.status_code}"


class _AppriseClient:
    """Thread-safe: each concurrent attempt uses a separate plugin instance."""

    def __init__(self, target: Target) -> None:
        self._name = target.name
        self._url = target.address
        self.is_mqtt = self._url.lower().startswith("mqtt")
        if self.is_mqtt and "qos=" not in self._url:  # at QoS 0 the broker acknowledges nothing
            self._url += "&qos=1" if urlsplit(self._url).query else "?qos=1"
        service = self.create_service()
        _validate_attachments(target, service)
        self._url_timeout_seconds = max(service.request_timeout)  # from `cto` and `rto`
        self._idle_services = [service]
        self._has_free_click_action = service.service_name == "ntfy" and not service.click

    def send(
        self,
        event: Event,
        attachment: Path | None,
        progress: DeliveryProgress,
        timeout_seconds: float,
    ) -> str | None:
        from apprise import Apprise, NotifyFormat, NotifyType
        from apprise.attachment.file import AttachFile

        try:
            service = self._idle_services.pop()
        except IndexError:
            service = self.create_service()
        # The connect timeout also limits the upload, and is the only one that SMTP uses.
        timeout_seconds = max(timeout_seconds, self._url_timeout_seconds)
        service.socket_connect_timeout = service.socket_read_timeout = timeout_seconds
        if self._has_free_click_action:
            service.click = event.url and requests.utils.requote_uri(event.url)
        progress.install_hooks(service)
        with Apprise(service, asset=service.asset).notify(
            json.dumps(event.to_dict()) if self.is_mqtt else format_body(event),
            "" if self.is_mqtt else format_title(event),
            NotifyType.INFO if event.event in _INFO_EVENTS else NotifyType.WARNING,
            NotifyFormat.TEXT,
            # Apprise would parse a plain path as a URL, in which `?` and `%` are special.
            attach=AttachFile(str(attachment)) if attachment else None,
        ) as result:
            if result:
                self._idle_services.append(service)
                return None
        # An instance that failed is not reused: the MQTT plugin, for one, would call `tls_set`
        # again, which paho rejects. Its client must stop reconnecting and resending.
        if self.is_mqtt:
            service.client.disconnect()
        return f"{service.service_name} failed or is unreachable"

    def create_service(self) -> Any:
        from apprise import Apprise, AppriseAsset

        asset = AppriseAsset(
            app_id="ctxviolence",
            app_desc="ctxviolence",
            http_redirects=False,  # a redirected POST becomes a GET, which delivers nothing
            service_timeout=0,  # the default abandons an upload after 60 s, without stopping it
        )
        services = Apprise(self._url, asset=asset)
        if len(services) != 1:
            raise OptionError(
                f"{self._name}: Apprise cannot parse this as one URL. See its documentation "
                'for your service or, to post JSON, write { webhook = "https://…" }'
            )
        return services[0]


def _validate_attachments(target: Target, service: Any) -> None:
    name = str(service.service_name)
    if not target.attach:
        return
    if not service.attachment_support:
        problem = "accepts no attachments; remove attach"
    elif (mode := _ATTACHMENT_MODES.get(name)) and service.mode != mode:
        problem = f"accepts attachments only in {mode} mode; use a {mode} URL, or remove attach"
    elif name == "GroupMe" and not service.token:
        problem = "accepts attachments only with an access token; add one, or remove attach"
    elif name in _IMAGE_ONLY_SERVICES and "clip" in target.attach:
        problem = 'accepts no clips; write attach = ["picture"]'
    else:
        return
    raise OptionError(f"{target.name}: {name} {problem}")
