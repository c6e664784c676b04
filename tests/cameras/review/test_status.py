"""The status report, which must not look healthy unless `watch` is judging every camera."""

import os
import time
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from ctxviolence import Archive, Camera, Site
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.watch_status import StatusFiles, TargetStatus
from ctxviolence.cameras.review.status import build_site_view
from tests.cameras.review.archives import add_coverage, write_status


@pytest.fixture(autouse=True)
def disk(monkeypatch):
    usage = SimpleNamespace(free=10**11)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    return usage


def get_view(directory, site=None):
    with connect_archive(directory) as archive:
        return build_site_view(archive, site, time.time())


@pytest.mark.parametrize(
    ("overrides", "state", "severity"),
    [
        ({}, "online", "ok"),
        ({"age_seconds": 11}, "not reporting", "error"),
        ({"age_seconds": -600}, "not reporting", "error"),
        ({"lag_seconds": 16}, "stale", "error"),
        ({"window_time": None}, "starting", "error"),
        ({"state": "offline"}, "offline", "error"),
        ({"state": "unscored"}, "unscored", "error"),
        ({"state": "inactive", "lag_seconds": 600}, "inactive", "warning"),
        ({"is_trial": True}, "online", "warning"),
        ({"archive_failure": "locked"}, "online", "error"),
        ({"targets": (TargetStatus("notify 1", 2, True),)}, "online", "error"),
    ],
)
def test_severity_follows_the_worst_camera(overrides, state, severity, tmp_path):
    write_status(tmp_path, "yard")
    write_status(tmp_path, "door", **overrides)
    view = get_view(tmp_path)
    door, yard = view.cameras
    assert (door.state, view.severity, yard.severity) == (state, severity, "ok")
    assert door.probability == (0.25 if state == "online" else None)


def test_cameras_without_a_status_file_are_errors(tmp_path):
    assert get_view(tmp_path).messages == ["No watch is reporting to this archive"]
    write_status(tmp_path, "yard")
    add_coverage(tmp_path, (-200, -100, "scored", ""), origin=datetime.now(UTC))
    assert get_view(tmp_path).messages == ["Not being judged: door"]
    cameras = [Camera("Yard", "rtsp://unused"), Camera("gate", "rtsp://unused"), Camera("nvr")]
    site = Site(Path(), tmp_path, cameras={camera.name: camera for camera in cameras})
    assert get_view(tmp_path, site).messages == ["Not being judged: gate"]


def test_a_full_disk_is_an_error(tmp_path, disk):
    write_status(tmp_path)
    disk.free = 10**8
    assert get_view(tmp_path).messages == ["The archive's disk is almost full"]


def test_pictures_need_the_token_and_are_deleted_after_watch_is_killed(tmp_path, start):
    write_status(tmp_path)
    files = StatusFiles(tmp_path)
    files.write_picture("door", b"jpeg")
    (path,) = tmp_path.glob(".status/*.jpg")
    os.utime(path, (0, 0))
    client = start(tmp_path)
    client.get_json("status")
    assert files.are_pictures_requested()
    assert client.get("/media/status.jpg?camera=door").content == b"jpeg"
    for url in ("/media/status.jpg?camera=door", "/api/status", "/status", "/thresholds"):
        assert client.get(url, headers={"Authorization": None}).status_code == 401
    write_status(tmp_path, age_seconds=60)
    client.get_json("status")
    assert not path.exists()
    path.symlink_to(tmp_path / "archive.db")
    assert client.get("/media/status.jpg?camera=door").status_code == 404


def test_invalid_snoozes_are_refused(tmp_path, start):
    write_status(tmp_path)
    client = start(tmp_path)
    for camera, seconds, status_code in (("other", 60, 404), ("door", -1, 422), ("door", 1e9, 422)):
        body = {"camera": camera, "seconds": seconds, "author": "Kim"}
        assert client.post("/api/snoozes", json=body).status_code == status_code
    assert Archive(tmp_path).get_access_log() == []
