"""The digest's sums and text, and its schedule across restarts and clock changes."""

import json
from dataclasses import replace
from datetime import UTC, datetime, time, timedelta
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ctxviolence import Archive, Camera, OptionError, Site, Target, get_digest, snooze_camera
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.records import Stretch
from ctxviolence.cameras.watch.notification_tasks import DigestSchedule, NotificationTasks
from ctxviolence.cameras.watch.outbox import Outbox
from ctxviolence.cameras.watch.targets import Sender
from ctxviolence.cameras.watch.write_queue import ArchiveWriter
from ctxviolence.cli import app
from tests.cameras.review.archives import add_coverage, add_footage
from tests.cameras.segments import make_fight_frames

MIDNIGHT = datetime(2026, 1, 2, tzinfo=UTC)
STREAM = "rtsp://192.0.2.7/a"


@pytest.fixture
def site(tmp_path):
    directory = tmp_path / "incidents"
    add_coverage(
        directory,
        (-600, 3600, "scored", ""),
        (3000, 7200, "static", ""),  # overlaps, as after the clock was set back
        (7200, 7220, "skipped", "overloaded"),
        (10_000, 10_600, "unscored", "too dark"),
        (82_800, 90_000, "offline", "refused"),
        origin=MIDNIGHT,
    )
    footage = add_footage(directory, "a.mp4", -100, 1000, began=MIDNIGHT)
    with connect_archive(directory) as archive:
        ids = [
            archive.put_incident(None, state, [Stretch(footage, start, start + 5, 0.9)])
            for start, state in ((0, "alarm"), (200, "alarm"), (300, "alarm"), (400, "withdrawn"))
        ]
    Archive(directory).decide(ids[1], "confirmed")
    cameras = {name: Camera(name, STREAM, trial=name == "new") for name in ("Door", "yard", "new")}
    return Site(Path(), directory, cameras=cameras, timezone="UTC", digest_time=time(0))


def test_digest_accounts_for_every_second(site):
    digest = get_digest(site=site, since="2026-01-02", until="2026-01-02")
    assert [sum(camera.coverage_seconds.values()) for camera in digest.cameras] == [86400] * 3
    assert str(digest).splitlines()[:3] == [
        "From 2026-01-02 00:00+00:00 to 2026-01-03 00:00+00:00",
        "Door: scored 1 h, static 1 h, skipped 20 s, unscored 10 min, offline 1 h, "
        "watch not running 20 h 50 min. Incidents found: 1 undecided, 1 confirmed.",
        "yard: watch not running 24 h. Incidents found: none.",
    ]
    snooze_camera("door", "1h", site=site)
    output = CliRunner().invoke(app, ["digest", "--archive", str(site.archive)]).stdout
    assert "door: watch not running 24 h. Incidents found: none. Snoozed until" in output


def test_deleted_coverage_is_not_reported_as_unwatched(site):
    site = replace(site, keep_days=0.5)
    digest = get_digest(site=site)
    assert timedelta(hours=11.9) < digest.end_time - digest.start_time < timedelta(hours=12)
    with pytest.raises(OptionError, match="keep_days"):
        get_digest(site=site, until="2026-01-02")


def test_digest_is_queued_once_and_omits_trial_cameras(site):
    def run_once(site, now):
        events = []
        writer = ArchiveWriter(site.archive, events.append)
        targets = Target("1", "https://192.0.2.8", True), Target("2", "https://192.0.2.9")
        senders = [Sender(targets[0]), Sender(replace(targets[1], is_frigate=True))]
        outbox = Outbox(senders, writer, events.append)  # its send loops are not started
        tasks = NotificationTasks(site, senders, outbox, writer, events.append)
        with connect_archive(site.archive) as archive:
            tasks.send_due_digest(archive, now)
        writer.close()
        return events

    morning = MIDNIGHT + timedelta(days=1, hours=9)
    assert not run_once(site, MIDNIGHT + timedelta(hours=9))
    assert not run_once(replace(site, digest_time=None), morning)
    (event,) = run_once(site, morning)
    assert not run_once(site, morning)
    assert [camera["camera"] for camera in event.cameras] == ["Door", "yard"]
    assert event.end_time == "2026-01-03T00:00:00+00:00" and "new" not in event.detail
    with connect_archive(site.archive) as archive:
        ((text,),) = archive.execute("SELECT event FROM outbox")
    assert json.loads(text)["cameras"][0]["coverage_seconds"]["offline"] == 3600


def test_watch_sends_the_digest_that_it_missed(live, hook, monkeypatch):
    monkeypatch.setattr("ctxviolence.cameras.watch.notification_tasks._ARCHIVE_POLL_SECONDS", 0.02)
    live.site.archive.mkdir()
    list_sent_periods(live.site.archive, [datetime.now(UTC) - timedelta(days=5)])
    service = hook()
    events = live.run(
        live.make_camera(make_fight_frames(0, 1, 0)),
        notify=(Target("1", service.address.replace("http", "json")),),
        digest_time=(datetime.now(live.site.zone) - timedelta(hours=1)).time(),
        until=lambda: service.accepted,
    )
    (digest,) = live.filter_events(events, "digest")
    assert [post["message"] for post in service.accepted] == [digest.detail]
    assert "door: watch not running" in digest.detail


def list_sent_periods(directory, times):
    """Return the periods that are sent by a watch which restarts at each of `times`."""
    site = Site(Path(), directory, timezone="Europe/Rome", digest_time=time(2, 30))
    periods = []
    with connect_archive(directory) as archive:
        for now in times:
            schedule = DigestSchedule(site, ["door"])
            if day := schedule.find_due_date(archive, now):
                schedule.mark_sent(day)(archive)
                periods.append(schedule.get_period(day))
                assert periods[-1][1] < now
    return periods


@pytest.mark.parametrize(("first_day", "hours"), [((3, 28), [24, 23]), ((10, 24), [24, 25])])
def test_skipped_or_repeated_digest_time_gives_adjacent_periods(first_day, hours, tmp_path):
    start_time = datetime(2026, *first_day, 12, tzinfo=UTC)
    times = [start_time + timedelta(minutes=20 * step) for step in range(144)]
    first, second = list_sent_periods(tmp_path, times)
    assert first[1] == second[0]
    assert [(stop - start) / timedelta(hours=1) for start, stop in (first, second)] == hours


def test_wrong_clock_neither_repeats_nor_suppresses_digests(tmp_path):
    day_offsets = [0, 1, 0, 1, -20_000, 1, 365, 2, 3]
    times = [MIDNIGHT + timedelta(days=offset, hours=12) for offset in day_offsets]
    periods = list_sent_periods(tmp_path, times)
    assert [(stop - MIDNIGHT).days for _, stop in periods] == [1, 365, 2, 3]
