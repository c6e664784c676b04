"""`keep_days` counts from when an incident was first detected, if that is after it occurred."""

from datetime import UTC, datetime, timedelta

import pytest

from ctxviolence import Archive, load_site
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.archive.records import Stretch
from ctxviolence.cameras.review.playback import find_incident_playback
from ctxviolence.cameras.site.retention import apply_retention
from tests.cameras.review.archives import add_footage, add_incident


@pytest.fixture
def site(tmp_path):
    path = tmp_path / "site.toml"
    path.write_text('archive = "out"\nkeep_days = 30\n[cameras.door]\nrecordings = "door"\n')
    return load_site(path)


def get_past_time(days):
    return datetime.now(UTC) - timedelta(days)


@pytest.mark.parametrize(
    ("state", "age_days", "is_redetected", "is_retained"),
    [
        ("alarm", 1, False, True),
        ("alarm", 31, False, False),
        ("alarm", 31, True, False),
        ("near miss", 31, True, True),
    ],
)
def test_age_counts_from_the_first_alarm(state, age_days, is_redetected, is_retained, site):
    footage = add_footage(site.archive, "a.mp4", began=get_past_time(50))
    incident_id = add_incident(site.archive, footage, state=state)
    with connect_archive(site.archive) as database:
        database.execute("UPDATE incidents SET scanned = ?", get_past_time(age_days).isoformat())
        if is_redetected:
            database.put_incident(incident_id, "alarm", [Stretch(footage, 3, 5, 0.9)])
    apply_retention(site)
    assert bool(Archive(site.archive).incidents(unlisted=True)) == is_retained
    assert (site.archive / f"clips/{incident_id}.mp4").exists() == is_retained


def test_expired_footage_row_is_retained_while_a_clip_uses_it(site):
    start_time = get_past_time(50)
    previous = add_footage(site.archive, "a.mp4", began=start_time)
    footage = add_footage(site.archive, "b.mp4", 10, began=start_time)
    incident_id = add_incident(site.archive, footage, 0, 1)
    with connect_archive(site.archive) as database:
        clip = site.archive / f"clips/{incident_id}.mp4"
        database.put_clip(incident_id, clip, [Stretch(previous, 9, 10), Stretch(footage, 0, 2)])
        apply_retention(site)
        clip_view = find_incident_playback(database, database.query_incidents()[0])
    assert [segment.file for segment in clip_view.segments] == ["a.mp4", "b.mp4"]
