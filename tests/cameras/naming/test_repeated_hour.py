"""File names with local times in the hour that a clock change repeats or skips."""

import os
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from random import Random
from zoneinfo import ZoneInfo

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.cameras.naming.helpers import (
    MOUNT_POINT,
    format_time,
    get_camera_and_time,
    name_in_input_order,
    name_paths,
)

DST_END_TIMES = {
    "Europe/Berlin": datetime(2027, 10, 31, 1, tzinfo=UTC),
    "Europe/Dublin": datetime(2027, 10, 31, 1, tzinfo=UTC),
    "America/New_York": datetime(2027, 11, 7, 6, tzinfo=UTC),
    "Australia/Lord_Howe": datetime(2027, 4, 3, 15, tzinfo=UTC),  # by half an hour
}


def make_file_names(offsets, duration=None, zone="Europe/Berlin"):
    """Map file names to their true start times, which are `offsets` seconds after DST ends."""
    files = {}
    for offset in offsets:
        start_time = DST_END_TIMES[zone] + timedelta(seconds=offset)
        name = f"door/{start_time.astimezone(ZoneInfo(zone)):%Y%m%d_%H%M%S}"
        if duration:
            name += (
                f"_{(start_time + timedelta(seconds=duration)).astimezone(ZoneInfo(zone)):%H%M%S}"
            )
        files[f"{name}_1.mp4" if f"{name}.mp4" in files else f"{name}.mp4"] = start_time
    return files


def write_files(directory, files, mtime_delay):
    (directory / "door").mkdir()
    for name, start_time in files.items():
        (directory / name).touch()
        os.utime(directory / name, (0, start_time.timestamp() + mtime_delay))


def assert_start_times(files, mount_point=MOUNT_POINT, **options):
    result = name_paths(*sorted(files), mount_point=mount_point, **options)
    assert [(file.path, file.start_time) for file in result.recordings] == [
        (mount_point / name, start_time) for name, start_time in files.items()
    ]
    return result


@given(
    st.sampled_from(list(DST_END_TIMES)),
    st.sampled_from([10, 59, 60, 61, 301, 600]),
    st.integers(1, 5000),
    st.integers(0, 5000),
    st.booleans(),
)
def test_contiguous_files_stay_contiguous(zone, duration, before, after, has_end_times):
    offsets = range(-before - duration, after + duration, duration)
    # If the files span exactly the repeated interval, their names do not determine the start.
    assume(min(abs(len(offsets) * duration - shift) for shift in (1800, 3600)) > 5)
    # Known limit: folds that interleave at half a file look like files of half the duration,
    # unless end times or enough files outside the repeated interval give the duration.
    shift = 1800 if zone == "Australia/Lord_Howe" else 3600
    is_interleaved = abs(shift % duration - duration / 2) <= 1
    assume(has_end_times or not is_interleaved or max(before, after) > shift + 4 * duration)
    files = make_file_names(offsets, duration if has_end_times else None, zone)
    for file in assert_start_times(files, timezone=zone).recordings:
        assert file.start_time.utcoffset() == file.start_time.astimezone(ZoneInfo(zone)).utcoffset()
        assert file.end_time == (
            file.start_time + timedelta(seconds=duration) if has_end_times else None
        )


@pytest.mark.parametrize(
    "offsets",
    [
        [-2, 0],
        [-4, -2, 0, 2],
        [-3604, -3602, -3600, -3598],
        [3596, 3598, 3600, 3602],
        [-1800, 1800],
        range(-7200, 7201, 3600),
        [-3300, -2900, -600],  # motion-triggered clips keep their order
        [-7000, -5000, -4800, -3900, -3300, -2900, -600, 4000],
        [*range(-6000, -3600, 600), *range(0, 6000, 600)],  # fold 1 overwrote fold 0
        [-5400, -4800, -4200, -3600, -3400, -3000, -2400],  # the recorder restarted
    ],
)
def test_folds_are_inferred_from_adjacent_files(offsets):
    (note,) = assert_start_times(make_file_names(offsets)).notes
    assert "clock change" in note


@pytest.mark.parametrize(
    ("offsets", "duration"),
    [
        ([-3000, -1700, -200, 100, 900, 2500], 20),
        ([600], 20),
        ([-7200, 0, 3600, 7200, 10800], 3600),
        ([-14400, -10800, -7200, -3600, 3600], 3600),
    ],
)
def test_folds_are_read_from_modification_times(tmp_path, offsets, duration):
    files = make_file_names(offsets)
    write_files(tmp_path, files, duration)
    assert not assert_start_times(files, mount_point=tmp_path).notes


def test_skewed_modification_times_are_ignored(tmp_path):
    files = make_file_names(range(-3630, -3570, 10))
    write_files(tmp_path, files, 3610)
    assert_start_times(files, mount_point=tmp_path)


def test_folds_are_read_from_header_times():
    files = make_file_names([-4000, -3000, -200, 100, 900])
    opened_paths = []

    def read_creation_time(path):
        opened_paths.append(path)
        return files[f"door/{path.name}"].isoformat()

    assert (
        not assert_start_times(files, read_creation_time=read_creation_time).notes
        and len(opened_paths) == 4
    )


def test_header_with_local_time_labelled_utc_is_ignored():
    def read_creation_time(path):
        return f"{datetime.strptime(path.stem, '%Y%m%d_%H%M%S').isoformat()}Z"

    assert_start_times(
        make_file_names([-4, -2, 0], zone="Europe/Dublin"),
        timezone="Europe/Dublin",
        read_creation_time=read_creation_time,
    )


def test_reolink_dst_marker_selects_first_fold():
    names = "RecM02_20271031_023000_023010_0_1.mp4", "RecM02_DST20271031_023000_023010_0_1.mp4"
    files = name_in_input_order(*names)
    assert [format_time(file.start_time)[-6:] for file in files] == ["+01:00", "+02:00"]


def test_utc_names_are_converted():
    first, second = name_in_input_order(
        "2027-10-31/00/door/59.58.mp4", "2027-10-31/01/door/00.00.mp4"
    )
    assert format_time(first.start_time) == "2027-10-31 02:59:58+02:00"
    assert format_time(second.start_time) == "2027-10-31 02:00:00+01:00"
    assert second.start_time - first.start_time == timedelta(seconds=2)


def test_times_are_resolved_when_dst_starts():
    assert get_camera_and_time("door/20270328_023000.mp4")[1] == "2027-03-28 03:30:00+02:00"
    (file,) = name_in_input_order("door/20270328_015950_030010.mp4")
    assert file.end_time - file.start_time == timedelta(seconds=20)


@given(st.sampled_from([10, 60, 130, 600]), st.integers(3700, 5000), st.integers())
def test_start_jitter_of_one_second_leaves_no_gap(duration, before, seed):
    rng = Random(seed)
    offsets = [offset + rng.randint(0, 1) for offset in range(-before, 5000, duration)]
    files = name_paths(*sorted(make_file_names(offsets))).recordings
    steps = [(b.start_time - a.start_time).total_seconds() for a, b in pairwise(files)]
    assert all(abs(step - duration) <= 1 for step in steps)
