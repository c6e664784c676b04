"""Home Assistant's discovery, states, alerts and availability, against mosquitto."""

import json
import re
from contextlib import contextmanager

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from ctxviolence import OptionError, Target
from ctxviolence.cameras.watch.targets import Sender
from experiments.servers import find_free_port
from tests.cameras.segments import make_fight_frames
from tests.cameras.watch.conftest import wait_until
from tests.cameras.watch.mock_services import run_mosquitto

DISCOVERY_TOPIC_PATTERN = re.compile(r"homeassistant/\w+/[\w-]+/[\w-]+/config", re.ASCII)


@contextmanager
def subscribe_to_all(port):
    """Yield a dictionary of each topic's payloads, which grows as they arrive."""
    payloads = {}
    subscriptions = []
    client = Client(CallbackAPIVersion.VERSION2)
    client.username_pw_set("user", "s3cret")
    client.on_subscribe = lambda *_: subscriptions.append(True)
    client.on_message = lambda _, __, m: payloads.setdefault(m.topic, []).append(m.payload.decode())
    client.connect("127.0.0.1", port)
    client.subscribe("#", qos=1)
    client.loop_start()
    try:
        wait_until(lambda: subscriptions)
        yield payloads
    finally:
        client.disconnect()
        client.loop_stop()


def get_configs(payloads):
    topics = filter(DISCOVERY_TOPIC_PATTERN.fullmatch, list(payloads))
    return [json.loads(payloads[topic][-1]) for topic in topics]


def create_target(port):
    url = f"mqtt://user:s3cret@127.0.0.1:{port}/depot"
    return Target("1", url, discovery_prefix="homeassistant")


def test_watch_publishes_entities_and_goes_offline(live, program, tmp_path):
    port = find_free_port()
    frames = make_fight_frames(0, 3, 0)
    cameras = live.make_camera(frames, "Entrée #1"), live.make_camera(frames[:1], "new", trial=True)
    with run_mosquitto(program, tmp_path, port, password="s3cret"):
        with subscribe_to_all(port) as payloads:

            def is_camera_offline():
                return any(t.endswith("/state") and "offline" in payloads[t] for t in [*payloads])

            events = live.run(*cameras, notify=(create_target(port),), until=is_camera_offline)
            sensor, alert_entity = get_configs(payloads)
            availability = payloads[sensor["availability_topic"]]
            wait_until(lambda: availability == ["online", "offline"])
        (alert,) = live.filter_events(events, "alert")
        (text,) = payloads[alert_entity["state_topic"]]
        assert json.loads(text) == {"event_type": "alert", **alert.to_dict()}
        assert alert_entity["event_types"] == ["alert"] and len(payloads["depot"]) == 1
        assert set(payloads[sensor["state_topic"]]) <= set(sensor["options"])
        assert sensor["device"] == alert_entity["device"] and sensor["expire_after"]
        with subscribe_to_all(port) as retained:
            wait_until(lambda: len(retained) == 3)
        assert len(get_configs(retained)) == 2
        assert retained[sensor["availability_topic"]] == ["offline"]


def test_reconnection_repeats_discovery_and_a_dead_process_is_offline(program, tmp_path):
    port = find_free_port()
    publisher = Sender(create_target(port)).publisher
    publisher.connect(["door", "a b", "a_b"])
    publisher._client.reconnect_delay_set(0.05, 0.05)
    try:
        with run_mosquitto(program, tmp_path, port, password="s3cret"):
            wait_until(publisher._announced.is_set)
        (tmp_path / "passwords").unlink()
        with (
            run_mosquitto(program, tmp_path, port, password="s3cret"),
            subscribe_to_all(port) as payloads,
        ):
            wait_until(lambda: len(payloads) == 7)
            configs = get_configs(payloads)
            assert len({config["unique_id"] for config in configs}) == 6
            publisher._client.loop_stop()
            publisher._client.socket().close()  # as the operating system does after a kill
            wait_until(lambda: payloads[configs[0]["availability_topic"]][-1] == "offline")
    finally:
        publisher._client.loop_stop()


@pytest.mark.parametrize(
    "url", ["mqtt://192.0.2.9", "mqtt://192.0.2.9/a,b", "ntfy://192.0.2.9/depot"]
)
def test_discovery_needs_one_mqtt_topic(url):
    with pytest.raises(OptionError, match="home_assistant needs"):
        Sender(Target("1", url, discovery_prefix="homeassistant"))
