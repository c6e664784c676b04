"""Sub-streams, exports and previews beside a camera's main recordings."""

import pytest

from ctxviolence.cameras.naming import NamingOptions
from ctxviolence.cameras.sources import list_recordings
from tests.cameras.naming.helpers import MOUNT_POINT, name_paths
from tests.footage import write_recording

FRIGATE_PATH = "recordings/2027-01-02/20/{}.mp4"
REOLINK_PATH = "door/Mp4Record/2027-01-02/Rec{}02_20270102_{}_6D28808_1A468F9.mp4"
DAHUA_PATH = "shop/NVR_{}_20270102211405_20270102221405.dav"
ZONEMINDER_PATH = "events/3/2027-01-02/{}"


@pytest.mark.parametrize("camera", [None, "gate"])
@pytest.mark.parametrize(
    ("scanned", "skipped"),
    [
        (
            [FRIGATE_PATH.format(name) for name in ("door/14.05", "door/14.15", "door@sub/14.24")]
            + [FRIGATE_PATH.format("yard@sub/14.05")],
            [FRIGATE_PATH.format(name) for name in ("door@sub/14.04", "door@sub/14.14")],
        ),
        (
            [
                FRIGATE_PATH.format("door/14.05"),
                "exports/door_20270102_211405-20270102_211505_ab12.mp4",
            ],
            [
                "exports/door_20270102_211405-20270102_211412_cd34ef.mp4",
                "clips/previews/door/1798920000.1-1798923600.2.mp4",
            ],
        ),
        (
            [REOLINK_PATH.format("M", "211405_211505"), REOLINK_PATH.format("S", "211500_211600")],
            [REOLINK_PATH.format("S", "211404_211506")],
        ),
        (
            ["door/RecM03_20270102_211405_211505_1_1.mp4"]
            + ["door/RecS13_20270102_211405_211505_1_1.mp4"],  # another lens
            ["door/RecS03_20270102_211405_211505_1_1.mp4"],
        ),
        (
            ["door/RecM09_20270102_211405_000000_0_1_1.mp4"]  # unfinished
            + ["door/RecS09_20270102_221405_221505_0_1_1.mp4"],
            [],
        ),
        (
            ["car/20270102_211405_NF.mp4", "car/20270102_211405_NRS.mp4"],
            ["car/20270102_211405_NFS.mp4"],
        ),
        (
            [DAHUA_PATH.format("ch3_main"), DAHUA_PATH.format("ch4_extra1")],
            [DAHUA_PATH.format("ch3_extra1")],
        ),
        (
            ["segments/door/1798920845.m4s", "event_clips/door/2027-01-02/22:14:05.mp4"],
            ["event_clips/door/2027-01-02/21:14:05.mp4"],
        ),
        (
            [
                ZONEMINDER_PATH.format(name)
                for name in ("7/7-video.h264.mp4", "8/incomplete.h264.mp4")
            ],
            [ZONEMINDER_PATH.format(name) for name in ("7/incomplete.h264.mp4", "7/*-capture.jpg")],
        ),
        (["door/12-20270102211405.mkv"], ["door/12-20270102211405m.mkv"]),
    ],
)
def test_only_duplicate_footage_is_skipped(scanned, skipped, camera):
    result = name_paths(*scanned, *skipped, duration=10, camera=camera)
    assert {file.path for file in result.recordings} == {MOUNT_POINT / name for name in scanned}
    assert set(result.duplicates) == {MOUNT_POINT / name for name in skipped}


def test_substream_is_scanned_if_the_main_file_has_no_duration():
    names = FRIGATE_PATH.format("door/14.05"), FRIGATE_PATH.format("door@sub/14.05")
    assert [file.camera for file in name_paths(*names).recordings] == ["door", "door@sub"]


def test_skipped_file_is_reported_unless_it_is_requested_by_path(tmp_path):
    main, substream = (tmp_path / FRIGATE_PATH.format(f"{name}/14.05") for name in ("a", "a@sub"))
    for path in (main, substream):
        path.parent.mkdir(parents=True)
        write_recording(path, ("calm", 1))
    result = list_recordings([(None, tmp_path)], (), NamingOptions())
    assert result.input_order == [file.path for file in result.recordings] == [main]
    assert "sub-stream" in result.not_footage[substream]
    result = list_recordings([(None, main), (None, substream)], (), NamingOptions())
    assert [file.path for file in result.recordings] == [main, substream]
