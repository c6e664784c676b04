"""Creating events in a mock of Frigate's HTTP API."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

from ctxviolence import Camera, Event, Site, Target
from ctxviolence.cameras.check import _check_target
from ctxviolence.cameras.watch.outbox import Outbox
from ctxviolence.cameras.watch.targets import DeliveryProgress, Sender
from ctxviolence.cameras.watch.write_queue import ArchiveWriter
from tests.cameras.watch.mock_services import read_body
from tests.conftest import send_response


class MockFrigate:
    def __init__(self, serve):
        self.events = []
        self.role = "admin"
        self.token = "first"
        self.login_count = 0
        self.creation_status = 200  # any other is sent after the event was created
        url = serve(lambda handler: self._handle_request(handler))
        self.target = Target("1", f"{url}/", is_frigate=True, user="admin", password="s3cret")

    def _handle_request(self, handler):
        body = json.loads(read_body(handler) or "null")
        url = urlsplit(handler.path)
        if url.path == "/api/login" and body == {"user": "admin", "password": "s3cret"}:
            self.login_count += 1
            send_response(handler, headers={"Set-Cookie": f"frigate_token={self.token}; Path=/"})
        elif handler.headers["Cookie"] != f"frigate_token={self.token}":
            send_response(handler, status=401)
        else:
            status, value = self._route_request(url.path, dict(parse_qsl(url.query)), body)
            send_response(handler, json.dumps(value).encode(), status)

    def _route_request(self, path, query, body):
        match path.removeprefix("/api/").split("/"):
            case ["profile"]:
                return 200, {"role": self.role}
            case ["config"]:
                return 200, {"cameras": {"door": {}}}
            case ["events"]:
                sub_labels = query["sub_labels"].split(",")
                return 200, [event for event in self.events if event["sub_label"] in sub_labels]
            case ["events", "door", "violence", "create"]:
                self.events.append(body)
                return self.creation_status, {"success": True}
        return 404, {"success": False}


@pytest.fixture
def frigate(serve):
    return MockFrigate(serve)


def send_alert(sender, incident_id="first", age_seconds=20, camera="door"):
    start_time = (datetime.now(UTC) - timedelta(seconds=age_seconds)).isoformat()
    alert = Event("alert", camera, probability=0.9, id=incident_id, start_time=start_time)
    return sender.send(alert, None, DeliveryProgress())


def test_event_starts_before_the_fight_and_has_a_duration(frigate):
    sender = Sender(frigate.target)
    assert send_alert(sender) is None and send_alert(sender, "second", 7200) is None
    recent, old = frigate.events
    assert 25 <= recent.pop("pre_capture") < 85
    assert recent == {"sub_label": "first", "score": 0.9, "duration": 30}
    assert old == recent | {"sub_label": "second (delayed)", "include_recording": False}
    assert frigate.login_count == 1
    frigate.token = "rotated"
    assert send_alert(sender, "third") is None and frigate.login_count == 2


def test_lost_response_creates_no_duplicate_after_a_restart(frigate):
    frigate.creation_status = 504
    assert send_alert(Sender(frigate.target)) == "HTTP status 504"
    assert send_alert(Sender(frigate.target), age_seconds=7200) is None
    assert len(frigate.events) == 1


def test_failures_name_their_cause(frigate, serve):
    assert "user and password" in send_alert(Sender(replace(frigate.target, password="wrong")))
    assert "camera with this name" in send_alert(Sender(frigate.target), camera="a/b?c")
    page_url = serve(lambda handler: send_response(handler, b"<html>"))
    assert "not from Frigate" in send_alert(Sender(replace(frigate.target, address=page_url)))
    assert not frigate.events


def test_only_alerts_of_the_listed_cameras_are_queued(frigate, tmp_path):
    writer = ArchiveWriter(tmp_path, print)
    outbox = Outbox([Sender(replace(frigate.target, cameras=("Door",)))], writer, print)
    for kind, camera in (("alert", "door"), ("alert", "yard"), ("offline", "door")):
        outbox.post_event(Event(kind, camera, id=f"{kind} {camera}"))
    writer.close()
    assert [len(delivery) for delivery in outbox.deliveries.values()] == [1]


def test_check_tests_the_role_and_names_without_creating_an_event(frigate):
    cameras = {name: Camera(name, "rtsp://192.0.2.7/a") for name in ("door", "yard")}
    site = Site(Path(), Path(), cameras=cameras)
    assert "has no camera yard" in _check_target(frigate.target, site, True).errors[0]
    target = replace(frigate.target, cameras=("door",))
    assert not _check_target(target, site, True).errors
    frigate.role = "viewer"
    assert "role admin" in _check_target(target, site, True).errors[0] and not frigate.events
