"""`--layout`, `--time-format` and `--timezone`."""

import re
import time
from datetime import datetime

import pytest
import tzlocal
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import OptionError
from ctxviolence.cameras.naming import NamingOptions
from tests.cameras.naming.helpers import (
    format_time,
    get_camera_and_time,
    get_cameras,
    name_in_input_order,
    name_paths,
)

START_TIME = "2027-01-02 21:14:05+01:00"
FRIGATE_LAYOUT = "{date}/{hour}/{camera}/{minute}.{second}.mp4"


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        (FRIGATE_LAYOUT, "a/2027-01-02/20/door/14.05.mp4"),
        (FRIGATE_LAYOUT + "{local}", "a/2027-01-02/21/door/14.05.mp4"),
        (FRIGATE_LAYOUT + "{utc}", "a/2027-01-02/20/door/14.05.MP4"),
        ("{camera}/{day}.{month}.{yy}/{time}", "a/door/2.1.27/21h14m05.avi"),
        (r".\{camera}\{month}{day}{year}\{time}.avi", "a/door/01022027/211405.avi"),
        ("{day} {month} {year}/{time}.avi", "a/door/02 01 2027/211405.avi"),
        ("*-{camera}-{epoch}-{any}", "a/7-door-1798920845000-x-y.mp4"),
        ("{camera}/{camera}_{date}_*_{time}{offset}", "door/door_20270102_x_y_151405-0500.ts"),
        ("{year}/{date} {hour}.{minute}.{second}{ampm}", "door/2027/20270102 9.14.05pm.mp4"),
        ("{camera}/*/*.mp4", "a/door/b/20270102_211405.mp4"),
        ("{camera}/{date}/*.mp4", "a/door/2027-01-02/21-14-05.mp4"),
        ("{camera}+({time})", "2027-01-02/a/b/door+(211405).mp4"),
    ],
)
def test_layout_parses_camera_and_start_time(layout, name):
    assert get_camera_and_time(name, layout=layout) == ("door", START_TIME)


def test_layout_parses_end_time_and_camera_with_separator():
    (file,) = name_in_input_order(
        "a_b_20270102_235950_000010.mp4", layout="{camera}_{date}_{time}_{end_time}"
    )
    assert (file.camera, format_time(file.end_time)) == ("a_b", "2027-01-03 00:00:10+01:00")


def test_date_alone_is_start_time_only_in_file_name():
    result = get_camera_and_time("door/2027-01-02/a.mp4", layout="{camera}/{date}/*")
    assert result == ("door", None)
    result = get_camera_and_time("door/2027-01-02.mp4", layout="{camera}/{date}")
    assert result == ("door", "2027-01-02 00:00:00+01:00")


@pytest.mark.parametrize(
    ("time_format", "name"),
    [
        ("ch1_%d%m%Y_%H%M%S", "door/ch1_02012027_211405.mp4"),
        ("%Y-%m-%d/%H/%M.%S", "a/door/2027-01-02/21/14.05.mp4"),
        ("%d %b %Y/%H%M%S.mp4", "a/door/02 Jan 2027/211405.mp4"),
        ("x%H%M%S", "door/2027/01/02/x211405.mp4"),
        ("x%M%S", "door/2027-01-02/21/x1405.mp4"),
        ("%d.%m_%H%M%S", "door/2027/02.01_211405.mp4"),
        ("%-m-%-d-%y %I.%M.%S %p", "door/1-2-27 9.14.05 PM.mp4"),
        ("%F %T%z", "door/2027-01-02 15:14:05-0500.mp4"),
        ("%Y%j_%H%M%S 100%%", "door/2027002_211405 100%.mp4"),
        ("%d%m%Y/%d%m%Y_%H%M%S", "door/02012027/02012027_211405.mp4"),
    ],
)
def test_time_format_parses_start_time(time_format, name):
    (file,) = name_in_input_order(name, time_format=time_format)
    assert (format_time(file.start_time), file.end_time) == (START_TIME, None)
    assert file.camera == "door"


@pytest.mark.parametrize(
    ("time_format", "name"),
    [
        ("%d%m%Y_%H%M%S-%H%M%S", "02012027_235950-000010.mp4"),
        ("%d%m%Y%H%M%S_%d%m%Y%H%M%S", "02012027235950_03012027000010.mp4"),
    ],
)
def test_repeated_directive_is_end_time(time_format, name):
    (file,) = name_in_input_order(name, time_format=time_format)
    assert format_time(file.start_time) == "2027-01-02 23:59:50+01:00"
    assert format_time(file.end_time) == "2027-01-03 00:00:10+01:00"


@given(
    st.datetimes(datetime(2000, 1, 1), datetime(2060, 1, 1)),
    st.permutations(["%Y", "%m", "%d", "%H", "%M", "%S"]),
    st.sampled_from(["", "-", "_", "/", " ", "."]),
)
def test_fields_round_trip_in_any_order(start_time, directives, separator):
    pattern = separator.join(directives)
    fields = {"Y": "year", "m": "month", "d": "day", "H": "hour", "M": "minute", "S": "second"}
    layout = re.sub("%(.)", lambda match: f"{{{fields[match[1]]}}}", pattern)
    for options in {"time_format": pattern}, {"layout": layout}:
        _, parsed = get_camera_and_time(f"{start_time:{pattern}}.mp4", timezone="UTC", **options)
        assert parsed == f"{start_time:%Y-%m-%d %H:%M:%S}+00:00"


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"layout": FRIGATE_LAYOUT}, "door/a.mp4"),
        ({"layout": "{camera}/{camera}_*"}, "door/yard_1.mp4"),
        ({"layout": "{year}/{date}_{time}"}, "2026/20270102_211405.mp4"),
        ({"layout": "{date}_{time}"}, "20271302_211405.mp4"),
        ({"layout": "*a" * 40 + "{epoch}"}, "a" * 200),
        ({"time_format": "%d%m%Y"}, "door/a.mp4"),
        ({"time_format": "%H%M%S"}, "door/211405.mp4"),
    ],
)
def test_pattern_without_matches_raises_with_example_path(options, name):
    with pytest.raises(OptionError, match=f"matches no file, such as .*{name.split('/')[-1]}"):
        name_paths(name, **options)


def test_unmatched_files_are_counted_in_note():
    names = "a/door 02012027 2114.mp4", "yard/20270102_211405.mp4"
    layout = "{camera} {day}{month}{year} {time}"
    assert get_cameras(*names, layout=layout) == ["door", "yard"]
    (note,) = name_paths(*names, layout=layout).notes
    assert "does not match 1 of 2 files" in note and "20270102_211405.mp4" in note


def test_time_format_that_parses_utc_as_local_time_adds_note():
    name = "2027-01-02/21/door/14.05.mp4"
    (note,) = name_paths(name, time_format="%Y-%m-%d/%H/door/%M.%S").notes
    assert "usually in UTC" in note
    assert not name_paths(name, layout=FRIGATE_LAYOUT + "{local}").notes


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"layout": "{camra}/*"}, "did you mean {camera}"),
        ({"layout": "{camera/*"}, "brace"),
        ({"layout": "%Y/*.mp4"}, "no field"),
        ({"layout": "{camera}/**/{time}"}, "one * per directory"),
        ({"time_format": "%Y%Q"}, "%Q"),
        ({"time_format": "%Y%"}, "stray"),
        ({"time_format": "%s"}, "{epoch}"),
        ({"time_format": "YYYYMMDD"}, "no date or time"),
        ({"time_format": "%G%H"}, "incompatible directives"),
        ({"time_format": "%c %H"}, "incompatible directives"),
        ({"timezone": "Europe/Berln"}, "did you mean Europe/Berlin"),
        ({"timezone": "new york"}, "did you mean America/New_York"),
        ({"timezone": "../x"}, "not a time zone"),
    ],
)
def test_invalid_option_raises_with_hint(options, expected_message):
    with pytest.raises(OptionError, match=re.escape(expected_message)):
        NamingOptions(**options)


@pytest.mark.parametrize(
    ("zone", "offset"),
    [(" europe/berlin", "+01:00"), ("utc", "+00:00"), ("UTC-5", "-05:00"), ("+0530", "+05:30")],
)
def test_timezone_spellings_are_accepted(zone, offset):
    _, start_time = get_camera_and_time("20270102_211405.mp4", timezone=zone)
    assert start_time == f"2027-01-02 21:14:05{offset}"


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="the zone cannot be set")
@pytest.mark.parametrize("setting", ["Europe/Berlin", "CET-1CEST,M3.5.0,M10.5.0/3"])
def test_system_zone_has_dst_rules(setting):
    names = ["20270102_211405", "20270702_211405", "20270328_023000"]
    names += ["a/20271031_025958", "a/20271031_020000", "20271031T003000Z", "20271031T013000Z"]
    expected = [format_time(file.start_time) for file in name_in_input_order(*names)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", setting)
        patch.setattr(tzlocal.unix, "_cache_tz", None)
        time.tzset()
        try:
            files = name_in_input_order(*names, timezone=None)
            assert [format_time(file.start_time) for file in files] == expected
        finally:
            patch.undo()
            time.tzset()
