"""What a watch sends for a camera that is snoozed or in trial mode, and an alert's link."""

import time
from dataclasses import replace
from datetime import datetime

import numpy as np

from ctxviolence import Archive, Camera, Event, Target, snooze_camera
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.snoozes import set_snooze
from ctxviolence.cameras.watch.events import format_body
from ctxviolence.cameras.watch.muting import MutePolicy
from ctxviolence.cameras.watch.outbox import Outbox
from ctxviolence.cameras.watch.targets import DeliveryProgress, Sender
from ctxviolence.cameras.watch.write_queue import ArchiveWriter
from tests.cameras.segments import make_fight_frames
from tests.cameras.watch.conftest import wait_until
from tests.cameras.watch.mock_services import read_body
from tests.conftest import send_response


def test_trial_camera_is_recorded_and_never_announced(live, hook):
    webhook = hook()
    target = Target("1", webhook.address.replace("http", "json"), attach=("clip",))
    live.site.archive.mkdir()
    writer = ArchiveWriter(live.site.archive, print)
    Outbox([Sender(target)], writer, print).post_event(Event("alert", "DOOR", id="earlier"))
    writer.close()
    camera = live.make_camera(make_fight_frames(0, 3, 0), trial=True)
    events = live.run(camera, notify=(target,), outage_seconds=0)
    assert [event.event for event in events] == ["online", "suppressed", "offline"]
    (incident,) = Archive(live.site.archive).incidents()
    assert incident.id == events[1].id and incident.clips and not webhook.requests
    with connect_archive(live.site.archive) as archive:
        assert not archive.execute("SELECT 1 FROM outbox UNION SELECT 1 FROM announced")


def test_snooze_applies_to_a_running_watch(live, hook, monkeypatch):
    """The second fight is in the first one's cooldown, so its alert is stored before the snooze."""
    monkeypatch.setattr("ctxviolence.cameras.watch.notification_tasks._ARCHIVE_POLL_SECONDS", 0.02)
    reserve_alert = Outbox.reserve_alert

    def reserve_and_snooze(outbox, alert):
        reserve_alert(outbox, alert)
        snooze_camera("door", "1h", archive=live.site.archive)
        wait_until(lambda: outbox.mute_policy.get_mute_cause("door"))

    monkeypatch.setattr(Outbox, "reserve_alert", reserve_and_snooze)
    webhook = hook()
    once = make_fight_frames(1, 2, 3)
    events = live.run(
        live.make_camera(np.concatenate([once, once[::-1][25:]])),
        notify=(Target("1", webhook.address, is_webhook=True),),
        review_url="https://review.example.org/depot/",
        outage_seconds=0,
        until=lambda: len(webhook.accepted) == 2,
    )
    first, second = Archive(live.site.archive).incidents()
    alert, outage = webhook.accepted
    assert (alert["id"], outage["event"]) == (first.id, "offline")
    assert alert["url"] == f"https://review.example.org/depot/#incident={first.id}"
    start_time = datetime.fromisoformat(alert["start_time"])
    assert abs((start_time - first.clock_time).total_seconds()) < 0.01
    body = format_body(Event(**alert))
    assert f"began at {start_time:%H:%M:%S}" in body and body.endswith(f"\n{alert['url']}")
    (suppressed,) = live.filter_events(events, "suppressed")
    assert suppressed.id == second.id and "snoozed until" in suppressed.detail
    with connect_archive(live.site.archive) as archive:
        assert not archive.execute("SELECT * FROM outbox")


def test_cached_snooze_expires_without_the_archive(tmp_path, monkeypatch):
    policy = MutePolicy([Camera("door")])
    until_epoch = time.time() + 60
    with connect_archive(tmp_path) as archive:
        set_snooze(archive, "Door", until_epoch, "guard")
        policy.load_snoozes(archive)
    assert policy.get_mute_cause("door") and not policy.get_mute_cause("yard")
    monkeypatch.setattr(time, "time", lambda: until_epoch + 1)
    assert policy.get_mute_cause("door") is None


def test_ntfy_opens_the_link_unless_its_url_sets_click(serve):
    click_urls = []

    def record_click(handler):
        read_body(handler)
        click_urls.append(handler.headers["X-Click"])
        send_response(handler, b"{}")

    url = serve(record_click).replace("http", "ntfy") + "/depot"
    alert = Event("alert", "door", url="https://review.example.org/#incident=bcdfghjk")
    sender = Sender(Target("1", url))
    for event in (alert, replace(alert, event="offline", url=None)):
        assert sender.send(event, None, DeliveryProgress()) is None
    Sender(Target("2", f"{url}?click=https://example.org")).send(alert, None, DeliveryProgress())
    assert click_urls == [alert.url, None, "https://example.org"]
