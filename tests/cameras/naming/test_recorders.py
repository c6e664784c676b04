"""Parsing cameras and times with the built-in rules."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence.cameras.naming import NamingOptions, describe_recordings, name_recordings
from tests.cameras.naming.helpers import (
    MOUNT_POINT,
    format_time,
    get_camera_and_time,
    get_cameras,
    name_in_input_order,
    name_paths,
)

START_TIME = "2027-01-02 21:14:05+01:00"
# Path, camera, and the duration in seconds that the name implies. All start at START_TIME.
RECORDER_CASES = [
    ("frigate/recordings/2027-01-02/20/door/14.05.mp4", "door", None),
    ("frigate/recordings/2027-01/02/21/door/14.05.mp4", "door", None),
    ("frigate/clips/front-door-1798920845.123456-ab12cd.mp4", "front-door", None),
    ("cache/door@20270102151405-0500.mp4", "door", None),
    ("viseron/segments/street/1798920845.m4s", "street", None),
    ("zm/events/1/27/01/02/21/14/05", "1", None),
    ("zm/events/1/27/01/02/21/14/05/102-video.mp4", "1", None),
    ("zm/events/1/27/01/02/21/14/05/102-video.hevc.mkv", "1", None),
    ("frigate/recordings/2027-01-02/20/door@sub/14.05.mp4", "door@sub", None),
    ("frigate/exports/back_door_20270102_211405-20270102_211435_ab12cd.mp4", "back_door", 30),
    ("viseron/event_clips/street/2027-01-02/21:14:05.mp4", "street", None),
    ("motion/door/12-1-20270102211405.mp4", "door", None),
    ("motion/door/07-11-20270102211405.mp4", "door", None),
    ("motion/CAM01_1-12-20270102211405.mkv", "CAM01", None),
    ("motion/CAM01_101-12-1-20270102211405.mp4", "CAM01", None),
    ("blink/back-porch-2027-01-02t20-14-05-00-00.mp4", "back-porch", None),
    ("car/DCIM/Movie/2027_0102_211405_F.MP4", "car/front", None),
    ("car/DCIM/Movie/Parking/20270102_211405_0002PR.MP4", "car/rear", None),
    ("car/BlackVue/Record/20270102_211405_NI.mp4", "car/interior", None),
    ("mediamtx/door/2027-01-02_20-14-05-123456_Z.mp4", "door", None),
    ("mediamtx/door/2027-01-02_21-14-05-123456.mp4", "door", None),
    ("mediamtx/door/2027-01-02_15-14-05-123456_-0500.mp4", "door", None),
    ("videos/group/door/2027-01-02T21-14-05.mp4", "door", None),
    ("unifi/door/2027-01-02/2027-01-02T21-14-05 smartDetectZone (person).mp4", "door", None),
    ("unifi/Door - 1-2-2027, 9.14.05pm.mp4", "Door", None),
    ("unifi/Door 2 1-2-2027, 10.14.05pm GMT+2 - 1-2-2027, 10.14.35pm GMT+2.mp4", "Door 2", 30),
    ("unifi/G5 1-2-2027, 21.14.05 GMT+1 - 1-2-2027, 21.14.35 GMT+1.mp4", "G5", 30),
    ("unifi/Door 1-2-2027, 3.14.05pm EST - 1-2-2027, 3.14.35pm EST.mp4", "Door", 30),
    ("unifi/Door 1-2-2027, 1.14.05pm PDT - 1-2-2027, 12.14.35pm PST.mp4", "Door", 30),
    ("unifi/2027/01/02/Door (1a2b) - 2027-01-02 - 21.14.05+0100.mp4", "Door (1a2b)", None),
    ("motion/door/12-20270102211405.mkv", "door", None),
    ("motion/shop/2-12-20270102211405.mkv", "shop/2", None),
    ("motioneye/Camera1/2027-01-02/21-14-05.mp4", "Camera1", None),
    ("zlm/live/door/2027-01-02/21-14-05-7.mp4", "door", None),
    ("zlm/live/door/2027-01-02/2027-01-02-21-14-05-7.mp4", "door", None),
    ("BlueIris/New/door.20270102_211405.mp4", "door", None),
    ("BlueIris/New/door.20270102_201405Z.mp4", "door", None),
    ("surveillance/Door/20270102PM/Door-20270102-211405-1798920845000-7.mp4", "Door", None),
    ("a/door/2027-01-02/001/dav/21/21.14.05-21.14.07[M][0@0][0].dav", "door", 2),
    ("a/nvr/2027-01-02/003/dav/21/21.14.05-21.14.07[M][0@0][0].dav", "nvr/003", 2),
    ("a/shop/NVR_ch3_main_20270102211405_20270102221405.dav", "shop/NVR_ch3", 3600),
    ("a/shop/D01_20270102211405.mp4", "shop/D01", None),
    ("a/shop/2027-01-02/ch01_20270102211405.mp4", "shop/ch01", None),
    ("a/shop/20270102-211405-211905_192.168.1.11-CH2.avi", "shop/192.168.1.11-CH2", 300),
    ("web/192.168.1.64_01_20270102211405123.mp4", "192.168.1.64_01", None),
    ("a/door/Mp4Record/2027-01-02/RecM01_20270102_211405_211407_6D28808_1A468F9.mp4", "door", 2),
    ("a/door/Mp4Record/2027-01-02/RecS0A_20270102_211405_211407_0_55_1A.mp4", "door/sub", 2),
    ("web/192.168.1.64_02_2027010221140577.mp4", "192.168.1.64_02", None),
    ("a/door/Mp4Record/2027-01-02/RecM13_20270102_211405_211407_1F1EC20_7D.mp4", "door/1", 2),
    ("a/door/Mp4Record/2027-01-02/RecS13_20270102_211405_211407_1F1EC20_7D.mp4", "door/1_sub", 2),
    ("a/door/Mp4Record/2027-01-02/RecM09_20270102_211405_000000_0_9D_1B.mp4", "door", None),
    ("ftp/2027/01/02/NVR_01_20270102211405.mp4", "NVR_01", None),
    ("car/DCIM/Movie/RO/20270102211405_000123.MP4", "car", None),
    ("nas/door/00_20270102211405_20270102211505.mp4", "door", 60),
    ("nas/door/10_20270102211405_20270102211505.mp4", "door/10", 60),
    ("ftp/2027/01/02/Back yard_00_20270102211405.mp4", "Back yard", None),
    ("a/door/20270102/record000/A270102_211405_211407.264", "door", 2),
    (
        "axis/20270102/21/20270102_210000_857A_ACCC8EAF31F3/20270102_21/20270102_211405_5E30.mkv",
        "ACCC8EAF31F3",
        None,
    ),
    ("a/door/20270102_211405_tp00001.mp4", "door", None),
    ("xiaomi/50ec503b63bf/2027010221/14M05S_1798920845.mp4", "50ec503b63bf", None),
    ("a/door/record/2027Y01M02D20H/E114M05S55.mp4", "door", None),
    ("nvr/2027/01/02/door/21-14-05.mp4", "door", None),
    ("nvr/2027/1/2/door/211405.mp4", "door", None),
    ("nvr/2027/01/02/door/21/14.05.mp4", "door", None),
    ("nvr/2027/01/02/21/door/20270102_211405.mp4", "door", None),
    ("nvr/door/2027/0102/21/14/05.mp4", "door", None),
    ("nvr/door/2027/01/02_211405.mp4", "door", None),
    ("nvr/door/2027/2027-01/2027-01-02/Corridor1_21-14-05.mp4", "door", None),
    ("nvr/door/2027-01-02/21.14.05", "door", None),
    ("nvr/door/2027-01-02/21-14-05/a_*.png", "door", None),
    ("nvr/2027-01-02/03/20270102211405.mp4", "03", None),
    ("nvr/2027-01-02/3/21-14-05.mp4", "3", None),
]


@pytest.mark.parametrize(("name", "camera", "seconds"), RECORDER_CASES)
def test_recorder_path_parses_identically_from_every_root(name, camera, seconds):
    def fail_on_open(path):
        raise AssertionError("the file was opened")

    for root in [name, *Path(name).parents]:
        (file,) = name_in_input_order(name, root=root, read_creation_time=fail_on_open)
        assert (file.camera, format_time(file.start_time.replace(microsecond=0))) == (
            camera,
            START_TIME,
        )
        assert file.end_time == (seconds and file.start_time + timedelta(seconds=seconds))


@pytest.mark.parametrize(
    ("name", "expected_time"),
    [
        ("20270102_211405.mp4", START_TIME),
        ("out-2027-01-02_21h14m05s.ts", START_TIME),
        ("2027-01-02T21:14:05+01:00.mkv", START_TIME),
        ("20270102T201405Z.mp4", START_TIME),
        ("2027-01-02T20_14_05+00_00.mp4", START_TIME),
        ("2027-01-02T20-14-05+00-00.mp4", START_TIME),
        ("2027-01-02T15_14_05-05_00.mp4", START_TIME),
        ("20270102_211405-05_00.mp4", START_TIME),
        ("20270102_211405_123f.mp4", START_TIME),
        ("2027-01-02 15.14.05-0500.mp4", START_TIME),
        ("Screen 2027-01-02 at 9.14.05 PM.mov", START_TIME),
        ("20270102_211405-0001.mp4", START_TIME),
        ("rec1798920845.mp4", None),
        ("1798920845.mp4", START_TIME),
        ("seg_1798920845250.ts", "2027-01-02 21:14:05.250000+01:00"),
        ("2027-01-02_21-14.mp4", "2027-01-02 21:14:00+01:00"),
        ("record/20270102/21/14.mp4", "2027-01-02 21:14:00+01:00"),
        ("20270102_211405.mkv#track=2", START_TIME),
        ("20270102_211405/video.mp4", START_TIME),
        ("20270102_211405_*.png", START_TIME),
        ("20279902134501.mp4", None),
        ("20270102_0001.mp4", None),
        ("2027-01-02/segment_000001.ts", None),
        ("2027-01-02/21/0001.mp4", None),
        ("01-02-2027_21-14-05.mp4", None),
        ("door 01-02-2027, 21.14.05.mp4", None),
        ("13-02-2027/21-14-05.mp4", None),
        ("02012027_211405.mp4", None),
    ],
)
def test_time_is_parsed_in_unstructured_directory(name, expected_time):
    assert get_camera_and_time(f"door/{name}") == ("door", expected_time)


@pytest.mark.parametrize("mount_point", [MOUNT_POINT, MOUNT_POINT / "backup/2027-01-05/data"])
def test_dataset_files_get_directory_names_and_no_times(mount_point):
    names = ["fi033.mp4", "VIOLENCE_12.mp4", "1.mp4", "04-07.mp4", "59_10_2.mp4", "000001.mp4"]
    names += [
        "v_Basketball_g01_c01.avi",
        "A01_3.mp4",
        "A02_3.mp4",
        "9876543210.mp4",
        "21.14.05.avi",
    ]
    names = [f"set/{name}" for name in [*names, "cam1/5.mp4", "cam2/12/05.mp4", "2014/a/b.mp4"]]
    files = name_in_input_order(*names, mount_point=mount_point, root="set")
    assert [file.camera for file in files] == ["set"] * 11 + ["cam1", "cam2", "2014"]
    assert not any(file.start_time for file in files)


@pytest.mark.parametrize(
    ("name", "root"),
    [
        ("events/1/2027-01-02/101", "events"),
        ("events/1/2027-01-02/101405", "events/1/2027-01-02"),
        ("events/1/2027-01-02/102/102-video.mp4", "events/1/2027-01-02/102"),
        ("events/1/2027-01-02/101/*-capture.jpg", ""),
        ("events/1/2027-01-02/121530/121530-video.h264.mp4", ""),
        ("events/1/2027-01-02/121530/incomplete.h264.mp4", ""),
        ("events/1/101", ""),
        ("events/1/102/102-video.mp4", ""),
    ],
)
def test_zoneminder_event_has_monitor_and_no_time(name, root):
    assert get_camera_and_time(name, root=root) == ("1", None)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["s/D01_{}", "s/D02_{}", "s/NVR_ch3_main_{}"], ["s/D01", "s/D02", "s/NVR_ch3"]),
        (["a/ch1_{}", "b/ch1_{}"], ["a/ch1", "b/ch1"]),
        (["a/New/Cam1.20270102_211405Z", "a/Stored/Cam1.20270101_211405Z"], ["Cam1", "Cam1"]),
        (["a/New/Cam1.20270102_211405", "b/New/Cam1.20270101_211405"], ["a/Cam1", "b/Cam1"]),
        (["door/12-9-{}", "door/12-10-20270102211605"], ["door", "door"]),
        (["a/usb/ch1_{}", "b/usb/ch1_20270103000000"], ["a/usb/ch1", "b/usb/ch1"]),
        (["a/2027/01/02/ch1/{}", "b/2027/01/02/ch1/{}"], ["a/ch1", "b/ch1"]),
        (["s/door_{}", "s/yard_20270102211407"], ["door", "yard"]),
        (["s/{}-front", "s/{}-back"], ["front", "back"]),
        (["s/1_{}", "s/2_{}"], ["1", "2"]),
        (["s/ch1_0001", "s/ch2_0001"], ["ch1", "ch2"]),
        (["s/door_01-02-2027_21-14", "s/yard_01-02-2027_21-14"], ["door", "yard"]),
        (["s/1_{}", "s/2_20270102211407"], ["s", "s"]),
        (["s/motion_{}", "s/alarm_{}", "s/clip12_{}", "s/{}_6D2880"], ["s"] * 4),
        (["door/hik_{}", "yard/hik_{}"], ["door", "yard"]),
        (["door/videos/2027-01-02/{}", "yard/videos/2027-01-02/{}"], ["door", "yard"]),
        (["door/monday/{}", "door/tuesday/20270103211405"], ["door", "door"]),
        (["a/door/2027-01-02/{}", "b/door/2027-01-03/20270103211405"], ["door", "door"]),
        (["a/door/2027-01-02/{}", "b/door/2027-01-02/{}"], ["a/door", "b/door"]),
        (["site/door/{}", "site/yard/{}"], ["site/door", "site/yard"]),
        (["2027/01/02/door/a", "2027/01/02/yard/a", "door/clips/a"], ["door", "yard", "door"]),
    ],
)
def test_cameras_are_distinguished(names, expected):
    assert get_cameras(*(name.format("20270102211405") + ".mp4" for name in names)) == expected


@pytest.mark.parametrize(
    ("names", "known_cameras", "expected"),
    [
        (["site/Door/clips/a", "site/yard/a"], {"door"}, ["Door", "site"]),
        (["site/door/a"], {"site", "door"}, ["door"]),
        (["door/ch01_{}"], {"door"}, ["door"]),
        (["door/early_{}", "door/late_{}"], {"door"}, ["door", "door"]),
        (["shop/D01_{}", "shop/D02_{}"], {"shop"}, ["shop/D01", "shop/D02"]),
        (["shop/D01_{}", "shop/D02_{}"], {"d01"}, ["D01", "shop/D02"]),
        (["a/D01_{}", "b/D01_{}"], {"d01"}, ["a/D01", "b/D01"]),
        (["a/door/2027-01-02/{}"], {"a/door"}, ["a/door"]),
        (["shop/door_{}"], {"door"}, ["door"]),
        (["2027-01-02/17/door/59.58"], {"17"}, ["door"]),
    ],
)
def test_known_cameras_take_precedence(names, known_cameras, expected):
    names = [name.format("20270102211405") + ".mp4" for name in names]
    assert get_cameras(*names, known_cameras=known_cameras) == expected


def test_relative_paths_and_explicit_names_are_resolved(tmp_path, monkeypatch):
    (tmp_path / "2027-01-02/20/door").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "2027-01-02/20/door")
    first = Path("14.05.mp4")
    second = Path("../yard/14.05.mp4")
    third = Path("14.15.mp4")
    sources = [("gate", third, [third]), (None, Path(), [first, third]), (None, second, [second])]
    files = name_recordings(sources, NamingOptions(timezone="Europe/Berlin")).recordings
    assert [(file.path, file.camera) for file in files] == [
        (first, "door"),
        (third, "gate"),
        (second, "yard"),
    ]
    assert format_time(files[0].start_time) == format_time(files[2].start_time) == START_TIME


@pytest.mark.parametrize(
    ("creation_time", "expected_time"),
    [
        ("2027-01-02T20:14:05.000000Z", START_TIME),
        ("2027-01-02 21:14:05", START_TIME),
        ("1970-01-01T00:00:00Z", None),
        ("9999-12-31T23:59:59Z", None),
        ("soon", None),
    ],
)
def test_valid_header_time_is_fallback(creation_time, expected_time):
    assert get_camera_and_time("door/a.mp4", read_creation_time=lambda path: creation_time) == (
        "door",
        expected_time,
    )


def test_directory_time_is_dropped_when_files_share_it():
    files = name_in_input_order("door/20270102_211405/1.mp4", "door/20270102_211405/2.mp4")
    assert [(file.camera, file.start_time) for file in files] == [("door", None)] * 2


def test_explicit_name_does_not_merge_simultaneous_lenses():
    front = "car/2027_0102_211405_F.MP4"
    rear = "car/2027_0102_211405_R.MP4"
    assert get_cameras(front, rear, camera="bus") == ["bus/front", "bus/rear"]
    assert get_cameras(front, camera="bus") == ["bus"]
    names = "a/ch1_20270102211405.mp4", "b/D01_20270302211405.mp4"
    assert get_cameras(*names, camera="x") == ["x", "x"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            ["RecM03_20270102_211405_211505_1_1", "RecM13_20270102_211406_211505_1_1"],
            ["gate", "gate/1"],
        ),
        (
            ["00_20270102211405_20270102212405", "00_20270102212405_20270102213405"]
            + ["10_20270102211900_20270102212900"],
            ["gate", "gate", "gate/10"],
        ),
        (["NVR_00_20270102211405", "NVR_01_20270102211407"], ["gate/NVR", "gate/NVR_01"]),
        (["ch1_20270102211405", "ch2_20270302211405"], ["gate", "gate"]),  # moved to another input
    ],
)
def test_explicit_name_separates_lenses_with_overlapping_periods(names, expected):
    assert get_cameras(*(f"a/{name}.mp4" for name in names), camera="gate") == expected


@pytest.mark.parametrize(
    ("recordings", "expected"),
    [
        ([(1, 1920, "211405"), (2, 1920, "211405")], ["ACCC8EAF31F3", "ACCC8EAF31F3_2"]),
        ([(1, 1920, "211405"), (1, 640, "211405")], ["ACCC8EAF31F3"]),
        ([(1, 1920, "211405"), (1, 640, "215405")], ["ACCC8EAF31F3"] * 2),  # a changed setting
        ([(1, 1920, "211405"), (1, "<", "211405")], ["ACCC8EAF31F3"] * 2),  # malformed XML
    ],
)
def test_axis_sensors_and_substreams_are_read_from_metadata(tmp_path, recordings, expected):
    names = []
    for index, (source, width, start) in enumerate(recordings):
        directory = tmp_path / f"20270102/21/20270102_{start}_000{index}_ACCC8EAF31F3"
        (directory / "20270102_21").mkdir(parents=True)
        (directory / "recording.xml").write_text(
            f"<Recording><SourceToken>{source}</SourceToken><Track><VideoAttributes>"
            f"<Width>{width}</Width></VideoAttributes></Track></Recording>"
        )
        names.append(directory / f"20270102_21/20270102_{start}_5E30.mkv")
    files = name_paths(*names, mount_point=tmp_path, duration=300).recordings
    assert [(file.path, file.camera) for file in files] == list(zip(names, expected, strict=False))


def test_layout_parses_yi_names_as_local_time():
    name = "door/record/2027Y01M02D21H/14M05S55.mp4"
    layout = "{year}Y{month}M{day}D{hour}H/*{minute}M{second}S*{local}"
    assert get_camera_and_time(name, layout=layout) == ("door", START_TIME)


@pytest.mark.parametrize("layout", [None, "{date}T{time} *.mp4"])
def test_duration_is_subtracted_when_name_has_end_time(layout):
    name = "door/2027-01-02/2027-01-02T21-14-35 motion.mp4"
    (file,) = name_in_input_order(name, duration=30, layout=layout)
    assert format_time(file.start_time) == START_TIME
    assert format_time(file.end_time) == "2027-01-02 21:14:35+01:00"


def test_serial_number_is_not_parsed_as_utc_offset():
    files = name_in_input_order("door/20270102_211405-0499.mp4", "door/20270102_211415-0500.mp4")
    assert files[1].start_time - files[0].start_time == timedelta(seconds=10)


def test_undated_end_time_rolls_past_midnight():
    (file,) = name_in_input_order("door/A270102_235958_000003.264")
    assert format_time(file.end_time) == "2027-01-03 00:00:03+01:00"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows file names are not bytes")
def test_non_utf8_names_are_escaped():
    names = [os.fsdecode(b"caf%s/20270102_211405.mp4" % byte) for byte in (b"\xe8", b"\xe9")]
    assert describe_recordings(name_paths(*names).recordings) == [
        f"caf\\xe8: 1 file, {START_TIME}",
        f"caf\\xe9: 1 file, {START_TIME}",
    ]


TOKENS = [
    "2027",
    "01",
    "02",
    "31",
    "99",
    "0",
    "211405",
    "1798920845",
    "ch1",
    "é",
    "Z",
    "pm",
    "+0100",
]
PATH_COMPONENTS = st.lists(st.sampled_from([*TOKENS, *"-_. T#\n"]), min_size=1, max_size=9).map(
    "".join
)


@given(
    st.lists(
        st.lists(PATH_COMPONENTS, min_size=1, max_size=5).map("/".join), min_size=1, max_size=9
    )
)
def test_any_path_is_listed_with_a_camera(names):
    paths = {os.path.normpath(f"{name}x.mp4") for name in names if ".." not in name}
    files = name_paths(*paths).recordings
    assert sorted(file.path for file in files) == sorted(MOUNT_POINT / path for path in paths)
    assert all(
        file.camera and (not file.end_time or file.end_time > file.start_time) for file in files
    )
