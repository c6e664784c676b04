"""Selecting, sorting and summarizing recordings."""

from datetime import date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import OptionError
from ctxviolence.cameras.naming import NamedRecording, Period, describe_recordings, sort_recordings
from tests.cameras.naming.helpers import format_time

BERLIN = ZoneInfo("Europe/Berlin")
NOW = datetime.fromisoformat("2027-03-28 12:00+02:00")  # DST started that night


def get_time_after(seconds):
    return None if seconds is None else NOW + timedelta(seconds=seconds)


def make_recording(name, camera="door", start_seconds=None, end_seconds=None):
    return NamedRecording(
        Path(name), camera, get_time_after(start_seconds), get_time_after(end_seconds)
    )


@pytest.mark.parametrize(
    ("value", "since", "until"),
    [
        ("2027-01-02", "2027-01-02 00:00:00+01:00", "2027-01-03 00:00:00+01:00"),
        ("20270102", "2027-01-02 00:00:00+01:00", "2027-01-03 00:00:00+01:00"),
        (date(2027, 1, 2), "2027-01-02 00:00:00+01:00", "2027-01-03 00:00:00+01:00"),
        ("Today", "2027-03-28 00:00:00+01:00", "2027-03-29 00:00:00+02:00"),
        ("2027-10-31 02:30", "2027-10-31 02:30:00+02:00", "2027-10-31 02:30:00+01:00"),
        (" 2027-01-02  21:14 ", "2027-01-02 21:14:00+01:00", None),
        ("2027/1/2 9:14 PM", "2027-01-02 21:14:00+01:00", None),
        ("20270102_211405", "2027-01-02 21:14:05+01:00", None),
        ("2027-01-02T20:14:05.5Z", "2027-01-02 21:14:05.500000+01:00", None),
        ("2027-01-02 15:14-05:00", "2027-01-02 21:14:00+01:00", None),
        (datetime(2027, 1, 2, 21, 14), "2027-01-02 21:14:00+01:00", None),
        ("yesterday 9pm", "2027-03-27 21:00:00+01:00", None),
        ("9:30", "2027-03-28 09:30:00+02:00", None),
        ("12h", "2027-03-27 23:00:00+01:00", None),
        ("1h30m", "2027-03-28 10:30:00+02:00", None),
        ("3 days ago", "2027-03-25 11:00:00+01:00", None),
        ("now", "2027-03-28 12:00:00+02:00", None),
    ],
)
def test_period_bounds_are_parsed(value, since, until):
    period = Period.parse(value, value, BERLIN, NOW)
    assert (format_time(period.since), format_time(period.until)) == (since, until or since)


@pytest.mark.parametrize(
    ("since", "until", "expected_message"),
    [
        ("1/2/2027", None, "--since '1/2/2027' could have the day or the month first"),
        (None, "02.01.27 21:14", "--until .* year first"),
        ("01.02.27", None, "year first"),
        ("2027-01-03", "2027-01-01", "is after --until"),
        *(
            (value, None, "not a valid date")
            for value in ["2027-02-30", "2027", "2027-01", "2", "3 months", "999999w", "25:00", " "]
        ),
    ],
)
def test_invalid_period_raises_with_hint(since, until, expected_message):
    with pytest.raises(OptionError, match=expected_message):
        Period.parse(since, until, BERLIN)


def test_period_selects_overlapping_and_untimed_files():
    files = [make_recording(str(start), start_seconds=start) for start in (0, 96, 110, 203, 204)]
    files += [make_recording("no time"), make_recording("last", "gate", -9000)]
    files += [make_recording("ended", "yard", 0, 96), make_recording("edge", "yard", 10, 97)]
    period = Period(get_time_after(100), get_time_after(200))
    selected = period.select_recordings(sort_recordings(files))
    assert [file.path.name for file in selected] == ["96", "110", "203", "no time", "last", "edge"]
    assert period.get_notes(selected) == ["--since and --until do not apply to 1 file with no time"]
    assert Period().select_recordings(files) == files and not Period().get_notes(files)


@given(st.lists(st.integers(0, 30), min_size=1), st.integers(0, 40))
def test_every_file_that_may_contain_an_instant_is_selected(starts, instant):
    files = sort_recordings(
        make_recording(str(index), start_seconds=start * 10) for index, start in enumerate(starts)
    )
    latest = max((start for start in starts if start <= instant), default=-1)
    selected = Period(
        get_time_after(instant * 10 + 5), get_time_after(instant * 10 + 5)
    ).select_recordings(files)
    assert selected == [file for file in files if file.start_time == get_time_after(latest * 10)]


def test_recordings_are_sorted_and_summarized_by_camera():
    files = [
        make_recording("z", "Door", 0),
        make_recording("a2", start_seconds=5),
        make_recording("a10", start_seconds=5, end_seconds=9),
        make_recording("b2"),
    ]
    files += [make_recording("b10", "DOOR"), make_recording("a", "Gate\n")]
    assert sort_recordings(reversed(files)) == files
    assert describe_recordings(files) == [
        "Door: 5 files, 2027-03-28 12:00:00+02:00 to 2027-03-28 12:00:09+02:00, 2 with no time",
        "Gate\\n: 1 file, no time",
    ]


def test_summary_is_limited_to_twenty_lines():
    lines = describe_recordings(
        sort_recordings(make_recording("a", f"camera{number}") for number in range(300))
    )
    assert len(lines) == 20 and lines[-1] == "281 more cameras: 281 files, no time"
