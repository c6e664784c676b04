"""Setting, listing and cancelling snoozes."""

import time
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from ctxviolence import Archive, OptionError, list_snoozes, snooze_camera
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.snoozes import get_snoozes
from ctxviolence.cli import app
from tests.cameras.review.archives import add_coverage


@pytest.fixture
def site_path(tmp_path):
    add_coverage(tmp_path / "incidents", (0, 1, "scored", ""), camera="yard")
    path = tmp_path / "site.toml"
    path.write_text('timezone = "Asia/Tokyo"\ncameras.Door.stream = "rtsp://192.0.2.7/a"')
    return path


def test_snooze_expires_and_is_logged(site_path):
    directory = site_path.with_name("incidents")
    snooze = snooze_camera("dOOr", "1 hour 30 min", site=site_path)
    assert snooze.until.timestamp() == pytest.approx(time.time() + 5400, abs=60)
    assert list_snoozes(archive=directory) == [snooze] and snooze.camera == "Door"
    with connect_archive(directory) as archive:
        assert not get_snoozes(archive, snooze.until.timestamp() + 0.001)
    for _ in range(2):
        assert snooze_camera("door", None, site=site_path) is None
    entries = Archive(directory).get_access_log()
    assert [entry.action for entry in entries] == ["snoozed", "resumed"]
    assert entries[0].subject.startswith("Door until ") and entries[0].user == snooze.author
    assert snooze_camera("yard", timedelta(days=30), archive=directory).camera == "yard"


@pytest.mark.parametrize(
    ("camera", "duration", "expected_message"),
    [
        ("dor", "2h", "no camera 'dor' to snooze; cameras: Door"),
        *(("door", text, "write it like 30m") for text in ("2", "", "-1h", "forever", "07:00")),
        *(("door", value, "next 30 days") for value in ("0s", "31d", "999999w", timedelta(-1))),
    ],
)
def test_invalid_snooze_changes_nothing(camera, duration, expected_message, site_path):
    with pytest.raises(OptionError, match=expected_message):
        snooze_camera(camera, duration, site=site_path)
    assert list_snoozes(site=site_path) == []


def test_command_sets_lists_and_cancels(site_path):
    def run_command(*arguments):
        return CliRunner().invoke(app, ["snooze", "--site", str(site_path), *arguments])

    assert "+09:00" in run_command("door", "2h").stdout
    for arguments in (["door"], ["--cancel"], ["door", "2h", "--cancel"]):
        assert isinstance(run_command(*arguments).exception, OptionError)
    assert "Door" in run_command().stdout
    assert run_command("door", "--cancel").stdout == "No camera is snoozed\n"
