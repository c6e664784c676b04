"""A fight that both `watch` and a later scan detect is one incident."""

from datetime import UTC, datetime, timedelta

import pytest

from ctxviolence import Archive
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.incident_writer import IncidentWriter
from ctxviolence.cameras.archive.records import Footage, Stretch
from tests.cameras.segments import make_fight_frames, write_segments
from tests.stores import UNMASKED_RECIPE

NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)


def add_live_incident(directory, incident_id, start, stop, camera="Door"):
    """`start` and `stop` are seconds after noon."""
    clip = directory / "clips" / f"{incident_id}.mp4"
    clip.parent.mkdir(parents=True, exist_ok=True)
    clip.touch()
    start_time = NOON + timedelta(seconds=start - 5)
    duration = stop - start + 6
    footage = Footage(camera, clip, incident_id, began=start_time, seconds=duration, finished=True)
    with connect_archive(directory) as archive:
        part = Stretch(footage, 5, 5 + stop - start, 0.9)
        IncidentWriter(archive, UNMASKED_RECIPE).add_live_alarm(incident_id, part, [], None)


def add_scanned_alarms(directory, *bounds):
    """Return the archive's listed incidents, as (is live, seconds after noon, duration)."""
    with connect_archive(directory) as archive:
        writer = IncidentWriter(archive, UNMASKED_RECIPE)
        footage = Footage("door", directory / "a.mp4", "a", began=NOON, seconds=600, finished=True)
        footage = writer.add_footage(footage, is_rescored=True)
        for start, stop in bounds:
            writer.add_alarm([Stretch(footage, start, stop, 0.8)])
        writer.withdraw_stale_alarms(lambda _: True)
        return [
            (
                i.id.startswith("live"),
                (i.clock_time - NOON).seconds,
                i.end_seconds - i.start_seconds,
            )
            for i in archive.query_incidents()
            if i.listed
        ]


@pytest.mark.parametrize(
    ("verdict", "alarms", "expected"),
    [
        (None, [(100, 104)], [(True, 100, 4)]),
        (None, [(104, 108)], [(True, 100, 4)]),  # the recorder's clock is 4 s ahead
        ("rejected", [(101, 105)], [(True, 100, 4)]),
        (None, [(90, 130)], [(True, 90, 40)]),
        ("rejected", [(90, 130)], [(False, 90, 40), (True, 100, 4)]),
        (None, [(120, 124)], [(True, 100, 4), (False, 120, 4)]),
        (None, [(100, 104), (107, 109)], [(True, 100, 4), (False, 107, 2)]),
    ],
)
def test_scanned_alarm_is_matched_by_clock_time(verdict, alarms, expected, tmp_path):
    add_live_incident(tmp_path, "live", 100, 104)
    if verdict:
        Archive(tmp_path).decide("live", verdict)
    assert add_scanned_alarms(tmp_path, *alarms) == expected
    assert add_scanned_alarms(tmp_path, *alarms) == expected


def test_other_camera_is_not_matched(tmp_path):
    add_live_incident(tmp_path, "live", 100, 104, camera="yard")
    assert add_scanned_alarms(tmp_path, (100, 104)) == [(False, 100, 4), (True, 100, 4)]


@pytest.mark.parametrize(
    ("verdict", "alarm", "expected"),
    [
        (None, (100, 250), [(True, 100, 150)]),
        (None, (104, 254), [(True, 104, 150)]),  # the recorder's clock is 4 s ahead
        (None, (200, 240), [(True, 100, 120), (True, 219, 31)]),  # the recording has only a part
        ("confirmed", (100, 250), [(True, 100, 120), (True, 219, 31)]),
    ],
)
def test_scan_merges_live_incidents_that_watch_split(verdict, alarm, expected, tmp_path):
    add_live_incident(tmp_path, "live1", 100, 220)
    add_live_incident(tmp_path, "live2", 219, 250)
    if verdict:
        Archive(tmp_path).decide("live2", verdict)
    assert add_scanned_alarms(tmp_path, alarm) == expected
    assert add_scanned_alarms(tmp_path, alarm) == expected
    assert Archive(tmp_path).incidents()[0].id == "live1"
    assert [len(i.clips) for i in Archive(tmp_path).incidents(unlisted=True)] == [1, 1]


def test_late_live_write_does_not_revert_extended_incident(tmp_path):
    add_live_incident(tmp_path, "live", 100, 104)
    add_scanned_alarms(tmp_path, (60, 104))
    add_live_incident(tmp_path, "live", 100, 104)
    assert add_scanned_alarms(tmp_path) == []  # withdrawn, so its parts are still the scan's
    Archive(tmp_path).delete("live")
    with connect_archive(tmp_path) as archive:
        assert [footage.path.name for footage in archive.query_footage("1")] == ["a.mp4"]
    assert not list(tmp_path.glob("clips/*"))


def test_scan_does_not_duplicate_live_incident(scanner, tmp_path):
    add_live_incident(scanner.out, "live", 2, 5)
    write_segments(tmp_path / "door", make_fight_frames(2, 3, 1), 6)
    assert len(list(scanner(tmp_path / "door", timezone="UTC"))) == 1
    assert [row["id"] for row in scanner.read_rows()] == ["live"]
