"""Archives of formats 3 and 4 still load. Their values are synthetic; never regenerate them."""

import getpass
import math
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from ctxviolence import Archive, Site
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.originals import OriginalSettings, read_settings
from ctxviolence.cameras.archive.scores import (
    UNJUDGED_SCORE,
    StoredChunk,
    decode_chunks,
    read_live_chunks,
)
from ctxviolence.cameras.site import Target
from ctxviolence.cameras.site.retention import apply_retention
from ctxviolence.cameras.watch.outbox import Outbox
from ctxviolence.cameras.watch.targets import Sender


def copy_archive(format_version, directory):
    path = Path(__file__).with_name("frozen") / f"archive-{format_version}.sqlite"
    shutil.copy(path, directory / "archive.db")
    return Archive(directory)


@pytest.fixture(params=[3, 4])
def archive(request, tmp_path):
    return copy_archive(request.param, tmp_path)


def test_originals_and_their_settings_are_read(tmp_path):
    archive = copy_archive(4, tmp_path)
    path = tmp_path / "clips/bcdfghjk_original.mov"
    path.parent.mkdir()
    path.touch()
    (incident,) = archive.incidents()
    footage = incident.parts[0].footage
    assert incident.originals == ((path, "ab" * 32, footage, 2, 11.04, ("pcm_alaw",)),)
    with connect_archive(tmp_path) as database:
        assert read_settings(database) == OriginalSettings(3, 2, keep_audio=False)


def test_window_scores_are_decoded(tmp_path):
    copy_archive(4, tmp_path)
    with connect_archive(tmp_path) as database:
        (live,) = read_live_chunks(database, "Door", 0, math.inf)
        (row,) = database.execute("SELECT threshold, estimate_limit, windows FROM footage_scores")
    assert live[:4] == (datetime(2027, 1, 2, 13, tzinfo=UTC).timestamp(), None, 0.5, -1)
    windows = decode_chunks([StoredChunk(0, None, *row), live])
    assert windows.starts.tolist() == [0, 1, 1.52, 0, 1, 2]
    assert windows.stops.tolist() == [2, 3, 3.52, 2, 3, 4]
    expected_scores = [-math.inf, -1.25, 3, UNJUDGED_SCORE, math.nan, 2]
    np.testing.assert_allclose(windows.scores, expected_scores, atol=0.002)


def test_access_log_outlives_a_deleted_incident(tmp_path, cli):
    archive = copy_archive(4, tmp_path)
    cli("archive", "delete", "bcdfghjk", "BCDFGHJK", "--archive", tmp_path)
    viewed, deleted = archive.get_access_log(incident="BCDFGHJK")
    time = datetime(2027, 1, 2, 13, tzinfo=UTC)
    assert viewed == (time, "viewed", "Zoë", "review at 192.0.2.9", "bcdfghjk", "clip, Door")
    assert deleted[1:5] == ("deleted", getpass.getuser(), "archive delete", "bcdfghjk")
    assert deleted.subject.startswith("confirmed incident, Door at 2027-01-02 ")
    assert archive.get_access_log(incident="other") == []
    assert archive.get_access_log(since="1h") == [deleted]
    output = cli("archive", "log", "--archive", tmp_path).stdout
    assert "viewed Zoë review at 192.0.2.9 bcdfghjk clip, Door" in " ".join(output.split())


def test_incident_keeps_its_decision_and_ignored_areas(archive):
    (incident,) = archive.incidents()
    assert (incident.id, incident.decision, incident.end_seconds) == ("bcdfghjk", "confirmed", 9)
    assert incident.parts[0].footage.ignore == (((0.5, 0), (1, 0), (1, 0.25)),)


def test_coverage_is_read_and_clipped(archive):
    def make_time(minute, second):
        return datetime(2027, 1, 2, 12, minute, second, tzinfo=UTC)

    assert archive.get_coverage() == [
        ("Door", make_time(0, 0), make_time(0, 20), "scored", ""),
        ("Door", make_time(0, 20), make_time(1, 20), "offline", "no answer"),
    ]
    (interval,) = archive.get_coverage(since=make_time(0, 30))
    assert interval.start == make_time(0, 30)


def test_coverage_command_prints_minutes_by_state(archive, cli):
    output = cli("archive", "coverage", "--archive", archive.folder).stdout
    assert "Door offline 1.0 no answer" in " ".join(output.split())


def test_retention_deletes_old_coverage(archive):
    apply_retention(Site(Path(), archive.folder, archive.folder / "store.db", keep_days=1))
    assert archive.get_coverage() == []


@pytest.mark.parametrize(
    "target",
    [
        Target("notify 1", "https://alerts.example.org/hook", True),
        Target("notify 2", "https://alerts.example.org/hook", True),
        Target("notify 1", "https://alerts.example.org/corrected", True),
    ],
)
def test_queued_alert_is_matched_by_url_or_name(archive, target):
    outbox = Outbox([Sender(target)], None, None)
    with connect_archive(archive.folder) as database:
        outbox.load_pending(database, None)
    assert [len(delivery) for delivery in outbox.deliveries.values()] == [1]
