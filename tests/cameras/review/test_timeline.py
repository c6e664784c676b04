"""A camera's day: what it shows, and what plays."""

import io
import os
from datetime import UTC, datetime

import av
import numpy as np
import pytest

from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.review.days import CameraCalendar
from ctxviolence.cameras.review.incidents import IncidentFilters, find_incidents
from ctxviolence.cameras.review.timeline import BAR_COUNT, build_timeline
from tests.cameras.review.archives import NOON, add_footage, add_incident
from tests.footage import encode_video, make_scene
from tests.video.test_formats import WRITERS, write_dahua, write_image_sequence

NOON_TIMESTAMP = NOON.timestamp()


def list_relative_gaps(timeline):
    return [
        (round(a - NOON_TIMESTAMP), round(b - NOON_TIMESTAMP), *rest)
        for a, b, *rest in timeline["gaps"]
    ]


def decode_response(client, url):
    response = client.get(f"/{url}")
    assert response.ok, response.text
    with av.open(io.BytesIO(response.content)) as video:
        assert video.streams.video[0].cctx.name == "h264"
        return np.array([frame.to_ndarray(format="rgb24") for frame in video.decode()], int)


def test_footage_that_is_missing_or_not_judged_is_marked_as_a_gap(scanner, start, tmp_path):
    door = tmp_path / "door"
    cut = encode_video(
        door / "20270102_120000.avi", make_scene("calm", 39 * 25), "mjpeg", pixel_format="yuvj420p"
    )
    os.truncate(cut, cut.stat().st_size * 8 // 39)
    (door / "20270102_120100.mp4").write_text("junk")
    encode_video(door / "20270102_120200.mp4", make_scene("calm", 50))
    scanner(door, timezone="UTC")
    client = start(scanner.out)
    gaps = list_relative_gaps(client.get_json("timeline", camera="door", day="2027-01-02"))
    kinds = [(8, 39, "not judged"), (39, 60, "missing"), (60, 120, "not judged")]
    assert [gap[:3] for gap in gaps] == kinds and "not a supported video" in gaps[2][3]
    assert client.get_json("archive")["unjudged"] == [["door", "2027-01-02", 2]]
    day_parameters = {"camera": "door", "day": "2027-01-02"}
    playback = client.get_json("timeline/playback", **day_parameters, position=NOON_TIMESTAMP + 20)
    assert (
        playback["segments"][0]["unread"]
        and np.median(decode_response(client, playback["url"])) < 5
    )
    added = client.post("/api/incidents", json={"footage": 1, "start_seconds": 20, "seconds": 4})
    assert added.status_code == 422 and "no footage" in added.text
    assert (
        client.get(
            "/api/timeline/playback", params=day_parameters | {"position": NOON_TIMESTAMP + 50}
        ).status_code
        == 404
    )
    back = client.get_json(
        "timeline/playback", **day_parameters, position=NOON_TIMESTAMP + 50, direction=-1
    )
    assert back["segments"][0]["file"] == cut.name


def test_many_files_are_one_timeline_that_loses_no_peak(tmp_path):
    out = tmp_path / "out"
    for number in range(30):  # the names round their times, and one file is missing
        peaks = bytes([0] * 599 + [99 * (number == 20)])
        if number != 7:
            add_footage(out, f"{number}.mp4", 600 * number, 599.2, peaks=peaks)
    add_footage(out, "reading.mp4", 18000, finished=False)
    with connect_archive(out) as archive:
        calendar = CameraCalendar(archive, "door", UTC)
        whole = build_timeline(calendar, "2027-01-02", NOON_TIMESTAMP, NOON_TIMESTAMP + 20000)
        day = build_timeline(calendar, "2027-01-02", None, None)
        near = build_timeline(
            calendar, "2027-01-02", NOON_TIMESTAMP + 12590, NOON_TIMESTAMP + 12600
        )
    assert day.gaps[0][:3] == (NOON_TIMESTAMP - 12 * 3600, NOON_TIMESTAMP, "missing")
    assert len(whole.peaks) == BAR_COUNT and np.flatnonzero(whole.peaks).tolist() == [629]
    assert np.flatnonzero(near.peaks)[[0, -1]].tolist() == pytest.approx([820, 920], abs=1)
    assert [(round(gap.start - NOON_TIMESTAMP, -1), gap.cause) for gap in whole.gaps] == [
        (4200, "nothing was scanned or watched"),
        (18010, "its scan has not finished"),
    ]


def test_days_follow_the_cameras_clock(tmp_path):
    out = tmp_path / "out"
    times = "2027-03-27T23:59:55+01:00", "2027-03-28T23:00:00+02:00", "2027-07-01T00:30:00+02:00"
    first, *_ = (add_footage(out, f"{t[:10]}.mp4", began=datetime.fromisoformat(t)) for t in times)
    for name in ("10.mp4", "9.mp4"):
        untimed = add_footage(out, name, began=None)
    after_midnight = add_incident(out, first, 7, 8)
    early = add_incident(out, untimed, 1, 2, 0.95)
    with connect_archive(out) as archive:
        calendar = CameraCalendar(archive, "door", UTC)
        assert calendar.list_days() == ["2027-03-27", "2027-03-28", "2027-07-01", "untimed"]
        day = build_timeline(calendar, "2027-03-28", None, None)
        assert day.bounds[1] - day.bounds[0] == 23 * 3600 and day.start == day.bounds[0]
        assert [offset for _, offset in day.offsets] == [3600, 7200]
        assert build_timeline(calendar, "untimed", None, None).markers[0][:3] == (
            1,
            2,
            early,
        )
        for filters, expected in (
            (IncidentFilters(), [early, after_midnight]),
            (IncidentFilters(order="oldest"), [after_midnight, early]),
            (IncidentFilters(date="2027-03-28"), [after_midnight]),
            (IncidentFilters(date="2027-03-27"), []),
            (IncidentFilters(camera="yard"), []),
            (IncidentFilters(decision="confirmed"), []),
        ):
            assert [name for name, _ in find_incidents(archive, filters)] == expected


def test_any_position_of_any_format_is_transcoded(start, tmp_path):
    frames = make_scene("violent", 125)
    out = tmp_path / "out"
    ways = [WRITERS[name] for name in ("xvid", "a.ts", "a.flv", "mpeg2", "a.h264", "hevc")]
    for number, make in enumerate([*ways, write_dahua, write_image_sequence]):
        (tmp_path / str(number)).mkdir()
        add_footage(out, make(tmp_path / str(number), frames), 5 * number, 5, fps=25)
    client = start(out)
    for footage in range(1, 9):
        playback = client.get_json(f"recordings/{footage}/playback", seconds=4.5)
        assert playback["seek"] == 0.5 and playback["next"] == (
            [footage + 1, 0] if footage < 8 else None
        )
        decoded = decode_response(client, playback["url"])
        nearest = [np.abs(frames - frame).mean(axis=(1, 2, 3)).argmin() for frame in decoded[::12]]
        assert len(decoded) == 25 and nearest == pytest.approx([100, 112, 124], abs=1)


def test_a_recording_that_is_gone_or_overwritten_falls_back_to_the_clip(start, tmp_path):
    video = encode_video(tmp_path / "a.mp4", make_scene("calm", 250))
    out = tmp_path / "out"
    name = add_incident(out, add_footage(out, video))
    client = start(out)
    assert not client.get_json("recordings/1/playback", seconds=4)["is_clip"]
    for change, cause in (
        (lambda: encode_video(video, make_scene("idle", 250)), "overwritten"),
        (video.unlink, "gone"),
    ):
        change()
        playback = client.get_json("recordings/1/playback", seconds=4)
        assert name in playback["url"] and playback["seek"] == 1
        for path in ("/api/recordings/1/playback?seconds=8", "/media/recordings/1/0.mp4"):
            response = client.get(path)
            assert response.status_code == 404 and cause in response.text


def test_steps_skip_deleted_recordings_in_either_direction(start, tmp_path):
    out = tmp_path / "out"
    for number in range(4):
        video = encode_video(tmp_path / f"{number}.mp4", make_scene("calm", 25))
        add_footage(out, video, 10 * number, 1)
        add_footage(out, video.copy(tmp_path / f"u{number}.mp4"), 0, 1, "untimed", None)
    for name in ("1.mp4", "2.mp4", "u1.mp4", "u2.mp4"):
        (tmp_path / name).unlink()
    client = start(out)
    for camera, day, position, direction, expected_file, expected_notice in (
        ("door", "2027-01-02", NOON_TIMESTAMP + 5, 1, "3.mp4", "1.mp4 is gone"),
        ("door", "2027-01-02", NOON_TIMESTAMP + 29.8, -1, "0.mp4", "1 more cannot be played"),
        ("door", "2027-01-02", NOON_TIMESTAMP + 35, 1, "3.mp4", "no later footage"),
        ("untimed", "untimed", 2.5, -1, "u0.mp4", "u2.mp4 is gone"),
        ("untimed", "untimed", -4, -1, "u0.mp4", "no earlier footage"),
    ):
        playback = client.get_json(
            "timeline/playback", camera=camera, day=day, position=position, direction=direction
        )
        assert playback["segments"][0]["file"] == expected_file
        assert expected_notice in playback["notice"]


def test_an_added_incident_reports_a_deleted_neighbour(start, tmp_path):
    out = tmp_path / "out"
    add_footage(out, "deleted.mp4", -10)
    add_footage(out, encode_video(tmp_path / "a.mp4", make_scene("calm", 50)), 0, 2)
    selection = {"footage": 2, "start_seconds": -1, "seconds": 3}
    added = start(out).post("/api/incidents", json=selection).json()
    assert added["incident"]["seconds"] == 2 and "deleted.mp4 is gone" in added["problems"][0]
    assert added["incident"]["history"][0]["author"] == ""  # not the server's account
