"""A camera's consecutive files are scanned as one video."""

import os
from datetime import UTC, datetime, timedelta

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import Archive
from ctxviolence.cameras.recordings.index import build_timelines
from ctxviolence.cameras.windows.sampler import cut_boundary_windows, cut_windows
from ctxviolence.execution.shards import Shard
from ctxviolence.video.frames import wrap_rgb_frames
from tests.cameras.segments import NOON, concatenate_scenes, make_fight_frames, write_segments
from tests.footage import encode_video

BLANK_FRAME = np.zeros((8, 8, 3), np.uint8)


def get_windows(result):
    return [
        window for timeline in build_timelines(result.recordings) for window in timeline.windows
    ]


def read_duration(clip):
    with av.open(clip) as file:
        return file.duration / 1e6


@pytest.mark.parametrize(
    ("segment_seconds", "start_time"), [(1, NOON), (2, NOON), (5, NOON), (10, NOON), (2, None)]
)
def test_fight_across_files_scores_as_in_single_file(
    segment_seconds, start_time, scanner, tmp_path
):
    frames = make_fight_frames(9.2, 1.6, 3.2)
    single_file_result = scanner(encode_video(tmp_path / "whole.mp4", frames), out=None)
    write_segments(tmp_path / "door", frames, segment_seconds, start_time)
    result = scanner(tmp_path / "door", timezone="UTC")
    assert np.allclose(get_windows(result), get_windows(single_file_result), atol=1.5)
    (incident,) = list(result)
    (row,) = scanner.read_rows()
    assert incident.end_seconds - incident.start_seconds == 2 and len(incident.parts) == 2
    assert row["clock_time"] == ("2027-01-02 12:00:09+00:00" if start_time else "")
    assert read_duration(scanner.out / row["clip"]) == pytest.approx(4, abs=0.1)
    (rescanned,) = scanner(tmp_path / "door")
    assert rescanned.probability == incident.probability and not scanner.embedded_starts


@given(st.integers(1, 120), st.integers(50, 80), st.sampled_from([5, 12.5, 25, 30]))
def test_window_stride_is_at_most_one_second_across_files(first_count, second_count, fps):
    *inner_windows, last = cut_windows(wrap_rgb_frames([BLANK_FRAME] * first_count, fps))
    boundary_windows = list(
        cut_boundary_windows(last, [wrap_rgb_frames([BLANK_FRAME] * (3 * second_count), fps)])
    )
    starts = [window.start for window in (*inner_windows, last, *boundary_windows)] + [last.stop]
    assert np.diff(starts).max() <= 1.001
    assert all(w.start < last.stop < w.stop and len(w.frames) == 50 for w in boundary_windows)


@given(st.integers(1, 300), st.sampled_from([2, 7, 25, 29.97]), st.integers(0, 20))
def test_resuming_at_any_window_yields_same_frames(frame_count, fps, offset):
    def get_frame_indices(start):
        windows = cut_windows(wrap_rgb_frames([BLANK_FRAME] * frame_count, fps), start)
        return [(w.start, [frame.decoded.index for frame in w.frames]) for w in windows]

    all_windows = get_frame_indices(None)
    remaining = all_windows[offset % len(all_windows) :]
    assert get_frame_indices(remaining[0][0]) == remaining


def test_files_are_not_joined_across_gaps_or_cameras(scanner, tmp_path):
    frames = make_fight_frames(0, 3, 0)
    for name in ("D01_20270102120000", "D01_20270102120100", "D02_20270102120003"):
        encode_video(tmp_path / f"shop/{name}.mp4", frames)
    incidents = list(scanner(tmp_path / "shop"))
    expected = [("shop/D01", 1), ("shop/D01", 1), ("shop/D02", 1)]
    assert [(i.camera, len(i.parts)) for i in incidents] == expected
    assert len(scanner.embedded_starts) == 2  # the copies are embedded once


def test_incident_is_not_split_when_dst_ends(scanner, tmp_path):
    frames = make_fight_frames(3.2, 1.6, 3.2)
    change_time = datetime(2027, 10, 31, 1, tzinfo=UTC)
    for name, part, end_offset in (("025956", frames[:100], 0), ("020000", frames[100:], 4)):
        path = encode_video(tmp_path / f"door/20271031_{name}.mp4", part)
        os.utime(path, (0, change_time.timestamp() + end_offset))
    scanner(tmp_path / "door", timezone="Europe/Rome")
    assert [row["clock_time"] for row in scanner.read_rows()] == ["2027-10-31 02:59:59+02:00"]


@pytest.mark.parametrize("is_archive_shared", [False, True])
def test_shards_report_each_incident_once_and_completely(is_archive_shared, scanner, tmp_path):
    frames = np.concatenate([make_fight_frames(3.2, 1.6, 5.2), make_fight_frames(1, 11, 2)])
    write_segments(tmp_path / "door", frames, 2)

    def get_bounds(incidents):
        return [(i.video, i.start_seconds, i.end_seconds) for i in incidents]

    expected = get_bounds(scanner(tmp_path / "door", out=None))
    directories = [tmp_path / f"out{0 if is_archive_shared else index}" for index in range(6)]
    results = [
        scanner(tmp_path / "door", shard=f"{i + 1}/6", store=tmp_path / f"{i}.db", out=directory)
        for i, directory in enumerate(directories)
    ]
    assert len(expected) == 2 and [b for result in results for b in get_bounds(result)] == expected
    archives = map(Archive, dict.fromkeys(directories))
    assert [b for archive in archives for b in get_bounds(archive.incidents())] == expected


@given(st.integers(0, 50), st.integers(1, 20))
def test_shards_are_contiguous_and_balanced(item_count, shard_count):
    items = range(item_count)
    parts = [Shard(n + 1, shard_count).select_contiguous(items) for n in range(shard_count)]
    assert [item for part in parts for item in part] == list(items)
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_fight_spanning_two_scans_is_detected(order, scanner, tmp_path):
    frames = make_fight_frames(3.2, 1.6, 3.2)
    start_time = datetime(2027, 1, 2, 23, 59, 56)
    write_segments(tmp_path / "0", frames[:100], 4, start_time)
    write_segments(tmp_path / "1", frames[100:], 4, start_time + timedelta(seconds=4))
    assert [len(list(scanner(f"door={tmp_path / str(day)}"))) for day in order] == [0, 1]
    assert len(scanner.read_rows()) == 1


def test_scanning_a_period_does_not_withdraw_incidents_outside_it(scanner, tmp_path):
    frames = np.concatenate(
        [make_fight_frames(1, 2, 17), make_fight_frames(1, 2, 7), make_fight_frames(1, 2, 17)]
    )
    write_segments(tmp_path / "door", frames, 10)
    write_segments(tmp_path / "yard", frames[:100], 10)
    cameras = [tmp_path / "door", tmp_path / "yard"]
    result = scanner(cameras, since="2027-01-02 12:00:15", until="2027-01-02 12:00:28")
    assert [incident.clock_time.second for incident in result] == [pytest.approx(20.5, abs=0.5)]
    assert [recording.began.second for recording in result.recordings] == [10, 20, 30]
    assert len(list(scanner(cameras))) == 4
    scanner(cameras, since="2027-01-02 12:00:15", until="2027-01-02 12:00:28", threshold=1 - 1e-15)
    assert len(scanner.read_rows()) == 3


@pytest.mark.parametrize("suffix", [".ts", ".h264"])
def test_scan_resumes_in_file_that_has_grown(suffix, scanner, tmp_path):
    frames = concatenate_scenes(
        ("calm", 3), ("violent", 3), ("calm", 12), ("violent", 3), ("calm", 1)
    )
    options = {"crf": "12", "g": "25"}
    complete_file = encode_video(tmp_path / f"whole{suffix}", frames, options=options)
    expected = scanner(complete_file, out=None, store=tmp_path / "other.db").recordings[0].windows
    growing_file = tmp_path / f"door/a{suffix}"
    content = complete_file.read_bytes()
    growing_file.parent.mkdir()
    growing_file.write_bytes(content[: len(content) * 2 // 3])
    scanned_seconds = scanner(growing_file).recordings[0].seconds
    (first,) = scanner.read_rows()
    growing_file.write_bytes(content)
    (recording,) = scanner(growing_file).recordings
    assert recording.windows == expected and not recording.unread
    assert scanned_seconds > 10 and min(scanner.embedded_starts) > scanned_seconds - 5
    assert len(scanner.read_rows()) == 2 and scanner.read_rows()[0] == first


def test_file_that_grows_during_scan_is_completed_by_next_scan(scanner, tmp_path):
    content = encode_video(tmp_path / "whole.ts", concatenate_scenes(("calm", 12))).read_bytes()
    (growing_file := tmp_path / "a.ts").write_bytes(content[: len(content) // 2])

    def append_remainder():
        with growing_file.open("ab") as file:
            file.write(content[file.tell() :])

    scanner.on_window = append_remainder
    assert 3 < scanner(growing_file).recordings[0].seconds < 9
    assert scanner(growing_file).recordings[0].seconds == 12
