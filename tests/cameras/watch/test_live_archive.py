"""What a watch leaves in the archive, sends to its targets, and serves as metrics."""

import errno
import threading
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import requests

from ctxviolence import Archive, Calibration, Evidence, Hours, Model, Target
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.incident_writer import read_embeddings
from ctxviolence.cameras.sources import make_stream_name
from ctxviolence.cameras.watch.camera import InferenceQueue
from ctxviolence.cameras.watch.incident_saver import LiveIncidentSaver
from ctxviolence.cameras.watch.watch import _migrate_positional_calibrations
from ctxviolence.cli.console import print_unbuffered
from ctxviolence.video.frames import Size
from ctxviolence.video.reader import VideoReader
from experiments.servers import MqttBroker, find_free_port
from tests.cameras.segments import make_fight_frames


def measure_motion_interval(clip):
    frames = np.array([p.to_rgb(Size(128, 96))[30:] for p in VideoReader(clip).read_frames()], int)
    changes = np.flatnonzero(np.abs(np.diff(frames, axis=0)).mean(axis=(1, 2, 3)) > 4)
    return changes[0] / 25, (changes[-1] + 1) / 25, len(frames) / 25


def test_an_incident_is_archived_with_its_clip(live, scanner, monkeypatch):
    evidence = Evidence((0.1, 0.2, 0.5, 0.6), ("a fight",))
    monkeypatch.setattr(Model, "evidence", lambda *_: evidence)
    monkeypatch.setattr("ctxviolence.video.packet_buffer._BUFFER_SECONDS", 9)
    events = live.run(live.make_camera(make_fight_frames(12, 6, 6)))
    assert [event.event for event in events] == ["online", "alert", "offline"]
    alert = events[1]
    archive = Archive(live.site.archive)
    (incident,) = archive.incidents()
    (row,) = scanner.read_rows()
    assert (incident.id, incident.clips) == (alert.id, (Path(alert.clip),))
    assert (row["id"], row["camera"], incident.evidence) == (alert.id, "door", evidence)
    assert (incident.start_seconds, incident.end_seconds) == (5, 11)
    assert measure_motion_interval(incident.clips[0]) == pytest.approx((5, 11, 12), abs=0.1)
    assert (
        Path(alert.snapshot).is_file() and incident.parts[0].footage.to_hashed_video().is_intact()
    )
    assert alert.time.endswith("+09:00") and row["clock_time"].endswith("+09:00")
    assert timedelta(seconds=1.9) < datetime.fromisoformat(alert.time) - incident.clock_time
    with connect_archive(archive.folder) as database:
        assert len(read_embeddings(database, incident, live.model.recipe)) == 5
        assert database.find_adjacent_footage("door", datetime.now(UTC), after=False) is None
    archive.delete(alert.id)
    with connect_archive(archive.folder) as database:
        assert not database.query_footage("1") and not list(archive.folder.glob("clips/*"))


def test_incidents_in_the_cooldown_share_one_alert_at_shutdown(live, monkeypatch):
    monkeypatch.setattr("ctxviolence.cameras.watch.incident_tracker._MAX_INCIDENT_SECONDS", 4)
    once = make_fight_frames(1, 2, 3)
    events = live.run(
        live.make_camera(np.concatenate([once, once[::-1][25:], make_fight_frames(3, 7, 0)]))
    )
    incidents = Archive(live.site.archive).incidents()
    assert len(live.filter_events(events, "alert")) == 2 and len(incidents) == 4
    assert all(incident.clips for incident in incidents)


def test_scoring_continues_while_a_still_is_saved(live, scanner, monkeypatch):
    save_still = LiveIncidentSaver._save_still
    is_scored = threading.Event()
    wait_results = []

    def score_window(queue, camera, live_window):
        window = live_window.window
        clip = window.to_clip(live.model.recipe)
        camera.add_embedding(live_window, scanner.embed(window.start, window.stop, clip))
        if window.start >= 2:
            is_scored.set()

    def save_still_after_scoring(*arguments):
        wait_results.append(is_scored.wait(10))
        return save_still(*arguments)

    monkeypatch.setattr(InferenceQueue, "submit_window", score_window)
    monkeypatch.setattr(LiveIncidentSaver, "_save_still", save_still_after_scoring)
    (alert,) = live.filter_events(live.run(live.make_camera(make_fight_frames(0, 4, 0))), "alert")
    assert wait_results == [True]
    assert Path(alert.snapshot).is_file() and Path(alert.clip).is_file()


def test_stored_calibrations_apply_to_unnamed_streams(scanner):
    urls = [f"rtsp://127.0.0.1/{index}" for index in range(3)]
    names = [make_stream_name(url) for url in urls]
    thresholds = {"camera1": 1, "camera2": 2, names[1]: 3, "camera3": 4}
    cameras = {name: Calibration(0, value, 1, 1, True) for name, value in thresholds.items()}
    sources = [*urls[:2], f"door={urls[2]}"]
    model = _migrate_positional_calibrations(replace(scanner.model, cameras=cameras), sources)
    assert [model.calibration(name).threshold for name in names[:2]] == [1, 3]
    assert model.calibration("door") is None


def test_a_cameras_settings_apply(live):
    frames = make_fight_frames(0, 3, 0)
    day = (datetime.now().weekday() + 3) % 7
    live.model = replace(live.model, coefficients=(0, 0), intercept=1)
    frames[:, :, 100:] = frames[0, :, 100:]
    events = live.run(
        live.make_camera(frames, "plain"),
        live.make_camera(frames, "strict", threshold=0.9),
        live.make_camera(frames, "closed", active=(Hours((day,), 0, 1440),)),
        live.make_camera(frames, "masked", ignore=(((0, 0), (0.9, 0), (0.9, 1), (0, 1)),)),
    )
    assert [alert.camera for alert in live.filter_events(events, "alert")] == ["plain"]


def test_each_target_receives_only_its_configured_attachments(live, hook, program, tmp_path):
    webhook = hook()
    text_only = hook()
    full = hook()
    broker = MqttBroker(program("mosquitto"), tmp_path)
    targets = (
        Target("1", webhook.address, is_webhook=True),
        Target("2", text_only.address.replace("http", "json")),
        Target("3", full.address.replace("http", "json"), attach=("picture", "clip")),
        Target("4", broker.url),
    )

    def are_all_received():
        return [len(t.accepted) for t in (webhook, text_only, full)] + [len(broker.received)] == [
            2,
            2,
            3,
            2,
        ]

    broker.start()
    try:
        camera = live.make_camera(make_fight_frames(0, 3, 0))
        events = live.run(camera, notify=targets, outage_seconds=0, until=are_all_received)
    finally:
        broker.kill()
    (alert,) = live.filter_events(events, "alert")
    assert webhook.accepted[0] == alert.to_dict() and webhook.accepted[1]["event"] == "offline"
    assert [post["title"] for post in text_only.accepted] == [
        "Possible violence: door",
        "Camera offline: door",
    ]
    assert (
        alert.id in text_only.accepted[0]["message"] and f'"id": "{alert.id}"' in broker.received[0]
    )
    assert not any(post["attachments"] for post in text_only.accepted)
    kinds = [file["mimetype"] for post in full.accepted for file in post["attachments"]]
    assert kinds == ["image/jpeg", "video/mp4"]


def test_the_outbox_survives_a_restart(live, hook):
    healthy = hook()
    unavailable = hook()
    unauthorized = hook()
    unavailable.status = lambda body: 503
    unauthorized.status = lambda body: 401
    targets = (
        Target("1", f"{unavailable.address}/s3cret", is_webhook=True),
        Target("2", f"{unauthorized.address.replace('http', 'json')}/s3cret"),
        Target("3", healthy.address, is_webhook=True),
    )
    camera = live.make_camera(make_fight_frames(0, 3, 0))
    events = live.run(
        camera, notify=targets, outage_seconds=0, until=lambda: len(healthy.accepted) == 4
    )
    kinds = sorted(post["event"] for post in healthy.accepted)
    assert kinds == ["alert", "offline", "undelivered", "undelivered"]
    assert [event.detail for event in events[-2:]] == [
        f"3 messages for {name} wait for the next start" for name in "12"
    ]
    assert "s3cret" not in str(events) + str(healthy.accepted)
    assert b"s3cret" not in (live.site.archive / "archive.db").read_bytes()
    unavailable.status = unauthorized.status = lambda body: 200
    live.run(
        camera,
        notify=targets,
        outage_seconds=0,
        until=lambda: len(unavailable.accepted) == len(unauthorized.accepted) == 3,
    )
    assert unavailable.accepted[0] == live.filter_events(events, "alert")[0].to_dict()
    assert unauthorized.accepted[0]["title"] == "Possible violence: door"
    with connect_archive(live.site.archive) as archive:
        assert archive.execute("SELECT * FROM outbox") == []


def test_a_message_that_always_fails_blocks_no_alert(live, hook):
    target = hook()
    frames = make_fight_frames(0, 3, 0)
    target.status = lambda body: 500 if body == (target.requests or [(body,)])[0][0] else 200
    cameras = live.make_camera(frames, "door"), live.make_camera(frames, "yard")
    notify = (Target("1", target.address, is_webhook=True),)
    events = live.run(*cameras, notify=notify, until=lambda: target.accepted)
    assert [post["event"] for post in target.accepted] == ["alert"]
    assert "stays in the outbox" in live.filter_events(events, "undelivered")[0].detail


def test_a_full_disk_suppresses_no_alert(live, hook, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for name in (
        "incident_saver.atomic_write",
        "incident_saver.write_video",
        "write_queue.connect_archive",
    ):
        monkeypatch.setattr(f"ctxviolence.cameras.watch.{name}", lambda *_, **__: raise_disk_full())
    target = hook()
    events = live.run(
        live.make_camera(make_fight_frames(0, 3, 0)), notify=(Target("1", target.address, True),)
    )
    assert live.filter_events(events, "unsaved") and "No space" in target.accepted[0]["detail"]


def test_metrics_and_health(live):
    address = f"127.0.0.1:{find_free_port()}"
    pages = {}

    def read_pages():
        with requests.Session() as session:
            session.trust_env = False
            for page in ("metrics", "health"):
                pages[page] = session.get(f"http://{address}/{page}", timeout=60)
        return True

    camera = live.make_camera(make_fight_frames(0, 3, 0), 'a "door"', user="a", password="s3cret")
    live.run(camera, metrics=address, until=read_pages)
    lines = pages["metrics"].text.splitlines()
    assert 'ctxviolence_camera_state{camera="a \\"door\\"",state="offline"} 1.0' in lines
    assert 'ctxviolence_events_total{camera="a \\"door\\"",event="alert"} 1.0' in lines
    assert pages["health"].status_code == 503 and "s3cret" not in str(lines)
    assert pages["health"].json()["cameras"] == {'a "door"': "offline"}


def test_a_black_camera_is_blind_until_image_returns(live):
    frames = make_fight_frames(0, 0.1, 16)
    frames[: 25 * 12 + 10] = 0
    states = [e.event for e in live.run(live.make_camera(frames)) if e.event != "alert"]
    assert states == ["online", "blind", "online", "offline"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_log_that_cannot_be_written_raises_no_error(monkeypatch):
    with Path("/dev/full").open("w") as full:
        monkeypatch.setattr("sys.stdout", full)
        assert print_unbuffered("alert", is_only_output=True) is None
