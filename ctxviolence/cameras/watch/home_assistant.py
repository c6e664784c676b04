"""Publishing cameras' states and alerts to an MQTT broker, with Home Assistant's discovery."""

import json
import math
import re
import ssl
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from threading import Event as ThreadEvent
from typing import Any, Literal, get_args

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from ctxviolence import __version__
from ctxviolence.cameras.site.config import Target
from ctxviolence.cameras.watch.events import CameraState, Event
from ctxviolence.support.errors import OptionError
from ctxviolence.support.files import hash_value

SensorState = Literal[CameraState, "connecting", "inactive", "snoozed"]

_KEEPALIVE_SECONDS = 30
_MAX_RECONNECT_DELAY_SECONDS = 10
_CLOSE_TIMEOUT_SECONDS = 2
# States are repeated and expire, because a broker that restarts may lose the last will.
_STATE_INTERVAL_SECONDS = 10
_STATE_EXPIRY_SECONDS = 60


class HomeAssistantPublisher:
    """Keeps one connection open, whose last will marks every entity as unavailable.

    `service` is Apprise's MQTT plugin for the target's URL, which supplies the settings.
    """

    def __init__(self, target: Target, service: Any) -> None:
        if len(service.topics) != 1 or re.search("[+#]", service.topics[0]):
            raise OptionError(
                f"{target.name}: home_assistant needs one topic in the URL, like "
                "mqtt://192.0.2.9/ctxviolence"
            )
        if re.search("[+#]", target.discovery_prefix or ""):
            raise OptionError(f"{target.name}: the home_assistant prefix must not contain + or #")
        self._service = service
        self._discovery_prefix = target.discovery_prefix
        self._base_topic: str = service.topics[0].rstrip("/")
        self._client = Client(CallbackAPIVersion.VERSION2, protocol=service.mqtt_protocol)
        self._announced = ThreadEvent()  # set while connected, after the discovery messages
        self._availability_topic = ""
        self._discovery_messages: dict[str, str] = {}  # payloads by topic
        self._published_states: Mapping[str, SensorState] = {}
        self._state_publish_time = -math.inf

    def connect(self, camera_names: Sequence[str]) -> None:
        """Connect in the background, and reconnect until `close` is called."""
        # One topic for each set of cameras, so that two processes do not share a last will and
        # the entities of a removed camera stay unavailable.
        process_id = hash_value(sorted(map(_make_object_id, camera_names)))[:8]
        self._availability_topic = f"{self._base_topic}/availability/{process_id}"
        self._discovery_messages = {
            topic: payload for name in camera_names for topic, payload in self._iter_configs(name)
        }
        service = self._service
        client = self._client
        if service.user:
            client.username_pw_set(service.user, service.password)
        if service.secure and service.verify_certificate:
            client.tls_set(service.ca_certs)
        elif service.secure:
            client.tls_set(cert_reqs=ssl.CERT_NONE)
        client.will_set(self._availability_topic, "offline", qos=1, retain=True)
        client.on_connect = self._handle_connect
        client.on_disconnect = lambda *_: self._announced.clear()
        client.reconnect_delay_set(max_delay=_MAX_RECONNECT_DELAY_SECONDS)
        client.connect_async(service.host, service.port, _KEEPALIVE_SECONDS)
        client.loop_start()

    def publish_states(self, states: Mapping[str, SensorState]) -> None:
        """Publish `states`, by camera name, if they have changed or are due. It never blocks."""
        is_due = time.monotonic() - self._state_publish_time >= _STATE_INTERVAL_SECONDS
        if self._announced.is_set() and (is_due or states != self._published_states):
            self._published_states = states
            self._state_publish_time = time.monotonic()
            for name, state in states.items():
                self._client.publish(self._get_topic(name, "state"), state)

    def publish_alert(self, alert: Event, timeout_seconds: float) -> None:
        """Raise `TimeoutError` unless the broker acknowledges `alert`."""
        payload = json.dumps({"event_type": "alert", **alert.to_dict()})
        topic = self._get_topic(alert.camera, "alert")
        is_connected = self._announced.wait(timeout_seconds)
        if not (is_connected and self._publish_and_wait(topic, payload, timeout_seconds)):
            raise TimeoutError

    def close(self) -> None:
        # After a clean disconnection the broker does not publish the last will.
        if self._announced.is_set():
            topic = self._availability_topic
            self._publish_and_wait(topic, "offline", _CLOSE_TIMEOUT_SECONDS, retain=True)
        self._client.disconnect()
        self._client.loop_stop()

    def _publish_and_wait(
        self, topic: str, payload: str, timeout_seconds: float, *, retain: bool = False
    ) -> bool:
        with suppress(RuntimeError):  # the connection was lost
            message = self._client.publish(topic, payload, qos=1, retain=retain)
            message.wait_for_publish(timeout_seconds)
            return message.is_published()
        return False

    def _handle_connect(
        self, client: Client, _userdata: object, _flags: object, reason: ReasonCode, *_: object
    ) -> None:
        if reason.is_failure:
            return
        for topic, payload in self._discovery_messages.items():
            client.publish(topic, payload, qos=1, retain=True)
        client.publish(self._availability_topic, "online", qos=1, retain=True)
        self._state_publish_time = -math.inf
        self._announced.set()

    def _iter_configs(self, camera: str) -> Iterator[tuple[str, str]]:
        """Yield the discovery topic and payload of each of the camera's entities."""
        device_id = f"ctxviolence_{hash_value(self._base_topic)[:8]}_{_make_object_id(camera)}"
        sensor = {
            "device_class": "enum",
            "options": get_args(SensorState),
            "expire_after": _STATE_EXPIRY_SECONDS,
        }
        entities = (("sensor", "state", sensor), ("event", "alert", {"event_types": ["alert"]}))
        for component, name, settings in entities:
            config = {
                "name": name.capitalize(),
                "unique_id": f"{device_id}_{name}",
                "state_topic": self._get_topic(camera, name),
                "availability_topic": self._availability_topic,
                "qos": 1,
                "device": {"identifiers": [device_id], "name": f"ctxviolence {camera}"},
                "origin": {"name": "ctxviolence", "sw_version": __version__},
                **settings,
            }
            topic = f"{self._discovery_prefix}/{component}/{device_id}/{name}/config"
            yield topic, json.dumps(config)

    def _get_topic(self, camera: str, entity: str) -> str:
        return f"{self._base_topic}/cameras/{_make_object_id(camera)}/{entity}"


def _make_object_id(camera: str) -> str:
    """Return a distinct ID for `camera`, in the characters that a discovery topic allows."""
    name = camera.casefold()
    object_id = re.sub(r"[^a-z0-9_-]", "_", name)
    return object_id if object_id == name else f"{object_id}_{hash_value(name)[:8]}"
