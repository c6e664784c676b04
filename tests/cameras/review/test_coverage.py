"""A day's judged time and gaps, from scanned recordings and from `watch`'s coverage."""

import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.review.coverage import MISSING_CAUSE, compute_day_coverage
from ctxviolence.cameras.review.days import CameraCalendar
from ctxviolence.cameras.review.timeline import build_timeline
from ctxviolence.video.unread import Unread
from tests.cameras.review.archives import NOON, add_coverage, add_footage

DAY = "2027-01-02"
HALF_DAY_SECONDS = 43200


def get_coverage(directory):
    with connect_archive(directory) as archive:
        return compute_day_coverage(CameraCalendar(archive, "door", UTC), DAY)


def list_gaps(directory):
    noon = NOON.timestamp()
    return [(gap.start - noon, gap.stop - noon, gap.cause) for gap in get_coverage(directory).gaps]


def test_a_live_incidents_clip_does_not_hide_skipped_time(tmp_path):
    out = tmp_path / "out"
    clip = add_footage(out, "clip.mp4", 5, 20)
    add_coverage(out, (0, 10, "scored", ""), (10, 20, "skipped", "busy"), (20, 30, "static", ""))
    with connect_archive(out) as archive:
        archive.replace_row("live_footage", clip.id)
    assert list_gaps(out) == [
        (-HALF_DAY_SECONDS, 0, MISSING_CAUSE),
        (10, 20, "skipped, busy"),
        (30, HALF_DAY_SECONDS, MISSING_CAUSE),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_time_is_judged_if_either_scan_or_watch_judged_it(seed, tmp_path):
    out = tmp_path / "out"
    rng = np.random.default_rng(seed)
    expected = {}
    for start in range(0, 300, 10):
        scan_state = rng.choice(["absent", "judged", "unread"])
        live_state = rng.choice(["absent", "scored", "static", "skipped", "unscored", "offline"])
        if scan_state != "absent":
            unread = (Unread(0, 10, "lost"),) if scan_state == "unread" else ()
            add_footage(out, f"{start}.mp4", start, 10, unread=unread)
        if live_state != "absent":
            add_coverage(out, (start, start + 10, live_state, ""))
        kind = "missing" if scan_state == live_state == "absent" else "not judged"
        is_judged = scan_state == "judged" or live_state in ("scored", "static")
        expected[NOON.timestamp() + start + 5] = {"judged" if is_judged else kind}
    coverage = get_coverage(out)
    intervals = [gap[:3] for gap in coverage.gaps]
    intervals += [(*interval, "judged") for interval in coverage.judged.intervals]
    for position, kinds in expected.items():
        assert {kind for start, stop, kind in intervals if start < position < stop} == kinds


@pytest.mark.parametrize(("now", "expected"), [(110, []), (400, [(100, 400, MISSING_CAUSE)])])
def test_the_future_is_not_a_gap(now, expected, tmp_path, monkeypatch):
    add_coverage(tmp_path, (0, 100, "scored", ""))
    monkeypatch.setattr(time, "time", lambda: NOON.timestamp() + now)
    assert list_gaps(tmp_path)[1:] == expected


def test_live_days_follow_the_sites_zone_across_a_clock_change(tmp_path):
    out = tmp_path / "out"
    add_footage(out, "winter.mp4", began=datetime.fromisoformat("2027-01-02T12:00:00+01:00"))
    origin = datetime.fromisoformat("2027-03-27T23:30:00+01:00")
    add_coverage(out, (0, 24 * 3600, "offline", "refused"), origin=origin)
    with connect_archive(out) as archive:
        calendar = CameraCalendar(archive, "door", ZoneInfo("Europe/Berlin"))
        assert calendar.list_days() == [DAY, "2027-03-27", "2027-03-28", "2027-03-29"]
        view = build_timeline(calendar, "2027-03-28", None, None)
    midnight = origin.timestamp() + 1800
    assert view.offsets == [(midnight, 3600), (midnight + 7200, 7200)]
    assert view.gaps == [(midnight, midnight + 23 * 3600, "not judged", "offline, refused")]
    assert view.judged == [] and view.first_position is None
