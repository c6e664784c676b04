"""The timeline and the player in a real browser. The tests share one archive and its server."""

import re
import shutil
from datetime import timedelta

import pytest

from ctxviolence import Archive, Site, review
from tests.cameras.review.archives import NOON, add_coverage, add_footage, add_incident
from tests.footage import encode_video, make_scene

MIDNIGHT = NOON - timedelta(hours=12)
FILE_SECONDS = 4
MOTION_HOURS = range(1, 24, 2)
NIGHT_STARTS = {
    "midnight": -3,
    "first": 300,
    "second": 304,
    "deleted": 308,
    "third": 312,
    "later": 3 * 86400,
}


def build_archive(directory):
    """Write the cameras `brief`, `motion`, `night` and `live`, with footage around 2027-01-02."""
    out = directory / "out"
    video = encode_video(directory / "source.mp4", make_scene("calm", 25 * FILE_SECONDS))

    def add_recording(camera, name, start_seconds):
        path = shutil.copy(video, directory / f"{name}.mp4")
        return add_footage(out, path, start_seconds, FILE_SECONDS, camera, MIDNIGHT)

    add_footage(out, "brief.mp4", 0, 20, "brief")
    for hour in MOTION_HOURS:
        add_recording("motion", hour, 3600 * hour)
    night = {name: add_recording("night", name, start) for name, start in NIGHT_STARTS.items()}
    add_incident(out, night["deleted"], 0, 1)
    night["deleted"].path.unlink()
    add_coverage(
        out,
        (0, 3600, "scored", ""),
        (3600, 7200, "static", ""),
        (7200, 7210, "skipped", "overload"),
        (7210, 14400, "offline", "connection refused"),
        (14400, 18000, "unscored", "too dark"),
        camera="live",
    )
    return Site(directory / "model.json", out, timezone="UTC")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return build_archive(tmp_path_factory.mktemp("timeline"))


@pytest.fixture(scope="module")
def server(site):
    with review(site=site, port=0) as server:
        yield server


@pytest.fixture
def operator(visit, server):
    """Paused, in the first recording of the camera `night`."""
    operator = visit(f"{server.url}#at={len(MOTION_HOURS) + 2},0")
    operator.wait_for_frame("2027-01-01 23:59:57")
    return operator


def test_the_days_gaps_are_listed_and_drawn_at_any_zoom(operator):
    page = operator.page
    page.select_option("#timeline-camera", "brief")
    operator.wait_for_text("#judged", "Judged: 20 s, with 2 gaps")
    expected = ["00:00:00–12:00:00", "12:00:20–24:00:00"]
    assert page.locator("#gaps button").all_inner_texts() == expected
    with page.expect_response("**/api/timeline?*"):
        page.dispatch_event("#chart", "wheel", {"deltaY": 4000})
    operator.wait_for_colours({0.25: "missing", 0.5: "judged", 0.75: "missing"})
    assert page.locator("#gaps button").all_inner_texts() == expected
    assert "(23 h 59 min 40 s)" in page.inner_text("#gaps")

    page.select_option("#timeline-camera", "motion")
    operator.wait_for_frame("2027-01-02 01:00:00")
    hours = MOTION_HOURS[1:]  # the cursor covers the first
    operator.wait_for_colours({hour / 24: "judged" for hour in hours} | {0.5: "missing"})
    operator.click_timeline(13 / 24 + 0.003, "13:00:00")
    page.click("#gaps >> text=9 more")
    assert page.locator("#gaps button").count() == len(MOTION_HOURS) + 1

    page.select_option("#timeline-camera", "live")
    operator.wait_for_text("#judged", "Judged: 2 h, with 5 gaps")
    operator.wait_for_colours({12.5 / 24: "judged", 13.5 / 24: "judged", 15 / 24: "other"})
    assert page.locator("#gaps .not-judged").all_inner_texts() == [
        "Not judged: skipped, overload (10 s) 14:00:00–14:00:10",
        "Not judged: offline, connection refused (1 h 59 min 50 s) 14:00:10–16:00:00",
        "Not judged: unscored, too dark (1 h) 16:00:00–17:00:00",
    ]
    page.click("text=14:00:10–16:00:00")
    operator.wait_for_text("#cover", "Not judged: offline, connection refused")
    operator.go_to_time("12:30")
    operator.wait_for_text("#cover", "That time was judged live")


def test_a_chosen_day_stays_and_every_jump_is_announced(operator):
    page = operator.page
    page.select_option("#timeline-day", "2027-01-02")
    operator.wait_for_frame("2027-01-02 00:00:00")
    assert page.input_value("#timeline-day") == "2027-01-02"
    operator.press("ArrowRight")
    operator.wait_for_text("#notice", "No footage for 4 min 59 s. Jumped from 2027-01-02 00:00:00")
    operator.wait_for_frame("2027-01-02 00:05:00")
    operator.go_to_time("00:05:13")
    operator.wait_for_frame("00:05:13")
    operator.press("ArrowRight")
    operator.wait_for_text("#notice", "00:05:13 to 2027-01-05 00:00:00")
    page.go_back()
    operator.wait_for_frame("2027-01-02 00:05:00")

    operator.go_to_time("2027-01-01 11:59:59 pm")
    operator.wait_for_frame("2027-01-01 23:59:59")
    operator.press("Space")
    operator.wait_for_text("#notice", "Now on 2027-01-02")
    operator.wait_for_text("#notice", "No footage for 4 min 59 s")
    assert page.input_value("#timeline-day") == "2027-01-02"


def test_typed_times_are_parsed_or_refused(operator):
    page = operator.page
    page.select_option("#timeline-camera", "motion")
    operator.wait_for_frame("01:00:00")
    for text, clock in (
        (" 0300 ", "03:00:00"),
        ("5.00.02", "05:00:02"),
        ("7 PM", "19:00:00"),
        ("１３：００", "13:00:00"),  # noqa: RUF001
    ):
        operator.go_to_time(text)
        operator.wait_for_frame(f"2027-01-02 {clock}")
    for text in ("25:00", "12:61", "2027-02-30 12:00"):
        operator.go_to_time(text)
        operator.wait_for_text("#message", f"“{text}” is not a time")
    operator.go_to_time("2027-02-01 12:00")
    operator.wait_for_text("#message", "motion has no footage on 2027-02-01")


def test_marks_are_cleared_with_the_day_and_an_incident_spans_a_join(operator, site):
    page = operator.page
    operator.press("i")
    operator.wait_for_text("#marked", "From 23:59:57")
    page.select_option("#timeline-day", "2027-01-02")
    operator.wait_for_frame("2027-01-02 00:00:00")
    assert page.is_hidden("#marked")
    operator.go_to_time("00:05:04")
    operator.wait_for_frame("00:05:04")
    operator.press("a")
    operator.wait_for_text("#message", "Added: night · 2027-01-02 00:05:02, 4 s")
    (added,) = (i for i in Archive(site.archive).incidents() if i.state == "added")
    parts = [(part.footage.path.stem, part.start, part.stop) for part in added.parts]
    assert parts == [("first", 2, 4), ("second", 0, 2)]


def test_playback_continues_after_a_network_cut_and_a_deleted_recording(operator):
    page = operator.page
    page.route(re.compile("/playback.*direction=1"), lambda route: route.abort())
    operator.go_to_time("2027-01-02 00:05:07")
    operator.wait_for_frame("00:05:07")
    operator.press("Space")
    operator.wait_for_text("#cover", "The server cannot be reached. Trying again")
    page.unroute_all()
    operator.wait_for_text("#notice", re.compile(r"deleted\.mp4 is gone.* to 2027-01-02 00:05:12"))
    operator.pause_playback()
    operator.go_to_time("2027-01-02 00:05:11")
    operator.wait_for_text("#cover", "deleted.mp4 is gone")
    page.click("text=Next footage")
    operator.wait_for_frame("00:05:12")
    operator.go_to_time("00:05:08")
    operator.wait_for_text("#notice", "This is an incident's clip")
    operator.press("Space")
    operator.wait_for_text("#clock", re.compile("00:05:1[2-5]"))
