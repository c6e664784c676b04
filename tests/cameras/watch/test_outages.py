"""A camera that is not scored, a full disk and a second watch are all reported."""

import errno
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ctxviolence import Archive, ArchiveError, Target, watch
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.live import CameraReader, DecodeLagError
from ctxviolence.cameras.watch import incident_saver, write_queue
from ctxviolence.cameras.watch.incident_tracker import IncidentTracker
from ctxviolence.cameras.watch.metrics import _make_health_response
from ctxviolence.cameras.watch.watcher import Watcher
from ctxviolence.cameras.windows.motion_gate import TOO_SLOW, GateResult
from ctxviolence.cameras.windows.sampler import Window
from ctxviolence.video.frames import wrap_rgb_frames
from tests.cameras.segments import make_fight_frames
from tests.cameras.watch.conftest import wait_until


@pytest.fixture
def watchers(monkeypatch):
    instances = []
    start = Watcher.start
    monkeypatch.setattr(Watcher, "start", lambda self: instances.append(self) or start(self))
    return instances


def test_unscored_camera_is_announced_and_fails_health(live, hook, watchers, monkeypatch):
    target = hook()
    responses = []

    def hold_stream_open(frames, stop):
        yield from frames
        wait_until(lambda: target.accepted)
        responses.append(_make_health_response(watchers[0]))

    monkeypatch.setattr("ctxviolence.cameras.live.pace_frames", hold_stream_open)
    monkeypatch.setattr(Window, "apply_gate", lambda *_: GateResult(False, TOO_SLOW))
    notify = (Target("1", target.address, is_webhook=True),)
    events = live.run(
        live.make_camera(make_fight_frames(0, 4, 0)), notify=notify, outage_seconds=0.3
    )
    assert (target.accepted[0]["event"], target.accepted[0]["detail"]) == ("unscored", TOO_SLOW)
    assert [event.detail for event in live.filter_events(events, "unscored")] == [TOO_SLOW]
    (response,) = responses
    assert response.status_code == 503 and b'"door": "unscored"' in response.body
    coverage = {(i.state, i.cause) for i in Archive(live.site.archive).get_coverage()}
    assert ("unscored", TOO_SLOW) in coverage


def test_full_disk_is_announced_and_the_incident_is_retried(live, hook, watchers, monkeypatch):
    target = hook()
    has_space = threading.Event()
    responses = []

    def fail_while_full(function):
        def wrapper(*args, **kwargs):
            if not has_space.is_set():
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*args, **kwargs)

        return wrapper

    def free_space_once_announced():
        kinds = [post["event"] for post in target.accepted]
        if "unsaved" in kinds and not has_space.is_set():
            responses.append(_make_health_response(watchers[0]))
            has_space.set()
        return "saved" in kinds

    for module, name in (
        (incident_saver, "atomic_write"),
        (incident_saver, "write_video"),
        (write_queue, "connect_archive"),
    ):
        monkeypatch.setattr(module, name, fail_while_full(getattr(module, name)))
    monkeypatch.setattr(write_queue, "_RETRY_SECONDS", 0)
    events = live.run(
        live.make_camera(make_fight_frames(0, 3, 0)),
        notify=(Target("1", target.address, is_webhook=True),),
        outage_seconds=0.3,
        until=free_space_once_announced,
    )
    assert b'"archive": "failing"' in responses[0].body
    assert (
        "No space" in next(post for post in target.accepted if post["event"] == "unsaved")["detail"]
    )
    (incident,) = Archive(live.site.archive).incidents()
    assert (incident.id, incident.end_seconds) == (live.filter_events(events, "alert")[0].id, 3)
    assert incident.clips[0].with_suffix(".jpg").is_file()


def test_deferred_alert_has_its_still_and_clip(live, hook):
    target = hook()
    once = make_fight_frames(1, 2, 3)
    notify = (Target("1", target.address.replace("http", "json"), attach=("picture", "clip")),)
    camera = live.make_camera(
        np.concatenate([once, once[::-1][25:], once[25:26].repeat(100, axis=0)])
    )
    events = live.run(camera, notify=notify, cooldown_seconds=13, until=lambda: target.accepted[3:])
    _, deferred = live.filter_events(events, "alert")
    assert "in the cooldown" in deferred.detail
    posts = [post for post in target.accepted if deferred.id in post["message"]]
    assert [post["attachments"][0]["mimetype"] for post in posts] == ["image/jpeg", "video/mp4"]


@pytest.mark.parametrize(("is_killed", "expected_count"), [(True, 2), (False, 0)])
def test_deferred_alerts_stay_in_the_outbox_until_sent(
    is_killed, expected_count, live, hook, monkeypatch
):
    if is_killed:
        monkeypatch.setattr(IncidentTracker, "close", IncidentTracker.end_incident)
    target = hook()
    once = make_fight_frames(1, 2, 3)
    camera = live.make_camera(
        np.concatenate([once, once[::-1][25:], once[25:26].repeat(75, 0), once])
    )
    live.run(camera, notify=(Target("1", target.address, is_webhook=True),))
    with connect_archive(live.site.archive) as archive:
        assert len(archive.query_incidents()) == 3
        assert len(archive.execute("SELECT * FROM outbox")) == expected_count


def test_second_watch_of_a_camera_is_refused(live, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    address = live.make_camera(make_fight_frames(0, 0.2, 0)).stream
    first = watch(live.model, f"door={address}")
    next(first)
    with pytest.raises(ArchiveError, match="already writing the camera 'Door'"):
        next(watch(live.model, f"Door={address}"))
    assert next(watch(live.model, f"yard={address}")).camera == "yard"
    first.close()
    assert next(watch(live.model, f"door={address}")).camera == "door"
    assert Archive().folder == Path("incidents").absolute()


def test_shot_under_two_seconds_alerts_as_in_a_scan(live):
    live.model = replace(live.model, coefficients=(0, 0), intercept=0.5, lone_penalty=1)
    assert (
        len(live.filter_events(live.run(live.make_camera(make_fight_frames(0, 1.5, 0))), "alert"))
        == 1
    )


def test_frames_before_a_stream_error_form_a_window(live, monkeypatch):
    def yield_then_fail(reader, stream):
        yield from wrap_rgb_frames(make_fight_frames(0, 1.2, 0), 25)
        raise DecodeLagError

    monkeypatch.setattr(CameraReader, "_read_frames", yield_then_fail)
    stop = threading.Event()
    reader = CameraReader(live.make_camera(make_fight_frames(0, 0.2, 0)), stop, on_lag=stop.set)
    assert [(window.start, window.stop) for window in reader.read_windows()] == [(0, 1.2)]
