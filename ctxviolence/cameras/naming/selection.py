"""Sorting and summarizing named recordings, and selecting them by `--since` and `--until`."""

import math
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from itertools import groupby
from pathlib import Path

from ctxviolence.cameras.naming.times import (
    TIME_UNITS,
    compile_fields,
    parse_fields,
    parse_time_range,
    resolve_local_time,
)
from ctxviolence.support.errors import OptionError
from ctxviolence.video.formats import get_natural_sort_key

_MAX_SUMMARY_LINES = 20
# Names have whole seconds, and a window at the edge of the period extends into the next file.
_PERIOD_MARGIN_SECONDS = 3

_ABSOLUTE_TIME = compile_fields(
    r"(?:(?:{year}[-/.]{month}[-/.]{day}|(?=\d{8}){date}|(?P<word>today|yesterday))(?:,? |[T_]|))?"
    r"(?:(?:(?=\d\d?\D?\d\d){time}(?:[.,]{fraction})?|{hour}(?= ?[ap]m))"
    r" ?{ampm}? ?(?P<offset>Z|UTC|GMT|(?:UTC|GMT)?[-+]\d\d?(?::?[0-5]\d)?)?)?"
)
_DURATION = (
    r"(\d{1,6}(?:\.\d+)?) ?"
    r"(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?|w(?:eeks?)?) ?"
)
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}


@dataclass(frozen=True, slots=True)
class NamedRecording:
    """A recording with the camera and times that were inferred from its path.

    Attributes
    ----------
    path : Path
        The input path, unchanged.
    camera : str
        The camera's name, which is case-insensitive.
    start_time, end_time : datetime or None
        Each has the fixed UTC offset of the user's zone at that time, so that their difference is
        correct across a clock change. `end_time` is None unless the file name contains it.
    """

    path: Path
    camera: str
    start_time: datetime | None = None
    end_time: datetime | None = None


def sort_recordings(recordings: Iterable[NamedRecording]) -> list[NamedRecording]:
    """Sort by camera, time and path. A camera's files without a time come last."""
    result: list[NamedRecording] = []
    for _, group in groupby(sorted(recordings, key=_get_sort_key), _get_sort_key):
        tied_files = list(group)
        if len(tied_files) > 1:
            tied_files.sort(key=lambda file: get_natural_sort_key(file.path))
        result += tied_files
    return result


def describe_recordings(sorted_recordings: Iterable[NamedRecording]) -> list[str]:
    """Return a summary line for each camera. With over 20 cameras, the last line sums the rest."""
    groups = list(_group_by_camera(sorted_recordings))
    count = len(groups) if len(groups) <= _MAX_SUMMARY_LINES else _MAX_SUMMARY_LINES - 1
    lines = [f"{escape_name(g[0].camera)}: {_summarize_files(g)}" for g in groups[:count]]
    if remaining_groups := groups[count:]:
        files = [file for group in remaining_groups for file in group]
        lines.append(f"{len(remaining_groups):,} more cameras: {_summarize_files(files)}")
    return lines


def format_file_count(count: int) -> str:
    return "1 file" if count == 1 else f"{count:,} files"


def escape_name(name: str | Path) -> str:
    """Escape the control characters in `name`, and any bytes that are not UTF-8."""
    text = os.fsencode(name).decode(errors="backslashreplace")
    return "".join(repr(character)[1:-1] if character < " " else character for character in text)


def _group_by_camera(sorted_files: Iterable[NamedRecording]) -> Iterator[list[NamedRecording]]:
    return (list(files) for _, files in groupby(sorted_files, lambda file: file.camera.casefold()))


def _get_sort_key(file: NamedRecording) -> tuple[str, float]:
    return file.camera.casefold(), file.start_time.timestamp() if file.start_time else math.inf


def _summarize_files(files: list[NamedRecording]) -> str:
    times = [time for file in files for time in (file.start_time, file.end_time) if time]
    untimed_count = sum(file.start_time is None for file in files)
    if not times:
        return f"{format_file_count(len(files))}, no time"
    bounds = dict.fromkeys(time.isoformat(" ", "seconds") for time in (min(times), max(times)))
    summary = f"{format_file_count(len(files))}, {' to '.join(bounds)}"
    return f"{summary}, {untimed_count:,} with no time" if untimed_count else summary


@dataclass(frozen=True)
class Period:
    """A time interval. A bound that is None is open."""

    since: datetime | None = None
    until: datetime | None = None

    @staticmethod
    def parse(
        since: str | date | None,
        until: str | date | None,
        zone: tzinfo,
        now: datetime | None = None,
    ) -> Period:
        """Parse bounds such as `2027-01-02`, `2027-01-02 21:14`, `yesterday` and `2h` (ago).

        A date alone as `until` includes that day. A time with no offset is in `zone`; if a clock
        change repeats it, the period covers both occurrences.
        """
        now = (now or datetime.now(UTC)).astimezone(zone)
        start_time = _parse_bound("--since", since, now, zone)
        end_time = _parse_bound("--until", until, now, zone)
        if start_time and end_time and start_time > end_time:
            raise OptionError(
                f"--since ({start_time.isoformat(' ', 'seconds')}) is after --until "
                f"({end_time.isoformat(' ', 'seconds')}); swap them"
            )
        return Period(start_time, end_time)

    def select_recordings(
        self, sorted_recordings: Iterable[NamedRecording]
    ) -> list[NamedRecording]:
        """Return the files that may overlap the period, including those without a time."""
        groups = _group_by_camera(sorted_recordings)
        return [file for files in groups for file in self._select_camera_files(files)]

    def has_overlap(self, start_time: datetime | None, duration_seconds: float) -> bool:
        """Return True if the interval overlaps the period, or if `start_time` is None."""
        if start_time is None:
            return True
        is_before = self.since and start_time + timedelta(seconds=duration_seconds) < self.since
        return not (is_before or (self.until and start_time > self.until))

    def get_notes(self, selected: Iterable[NamedRecording]) -> list[str]:
        """Return a note if the period is bounded and some of `selected` have no time."""
        count = sum(file.start_time is None for file in selected)
        if not count or not (self.since or self.until):
            return []
        return [f"--since and --until do not apply to {format_file_count(count)} with no time"]

    def _select_camera_files(self, files: list[NamedRecording]) -> Iterator[NamedRecording]:
        since = self.since.timestamp() - _PERIOD_MARGIN_SECONDS if self.since else -math.inf
        until = self.until.timestamp() + _PERIOD_MARGIN_SECONDS if self.until else math.inf
        starts = [file.start_time.timestamp() for file in files if file.start_time] + [math.inf]
        for file in files:
            if file.start_time:
                start = file.start_time.timestamp()
                next_start = starts[bisect_right(starts, start)]
                end = file.end_time.timestamp() if file.end_time else next_start
                if end < since or start > until:
                    continue
            yield file


def _parse_bound(
    option: str, value: str | date | None, now: datetime, zone: tzinfo
) -> datetime | None:
    if value is None or value == "":
        return None
    is_end = option == "--until"
    # These errors are raised for a year that the platform cannot convert.
    with suppress(OverflowError, OSError, ValueError):
        bound = _parse_time_text(value, now) if isinstance(value, str) else value
        if isinstance(bound, datetime):
            return resolve_local_time(bound, zone)[-1 if is_end else 0]
        if bound:
            midnight = datetime.combine(bound + timedelta(days=1 if is_end else 0), time())
            return resolve_local_time(midnight, zone)[0]
    raise OptionError(f"{option} {value!r} {_explain_invalid_time(str(value))}")


def parse_duration(text: str) -> timedelta | None:
    """Parse text such as `2h` or `1 hour 30 min`. Return None if it is not a duration."""
    text = " ".join(text.split()).lower()
    if not re.fullmatch(f"(?:{_DURATION})+", text):
        return None
    terms = re.findall(_DURATION, text)
    return timedelta(seconds=sum(float(count) * _UNIT_SECONDS[unit[0]] for count, unit in terms))


def _parse_time_text(text: str, now: datetime) -> date | None:
    text = " ".join(text.split()).lower()
    age = parse_duration("0s" if text == "now" else text.removeprefix("-").removesuffix("ago"))
    if age is not None:
        return now.astimezone(UTC) - age
    fields = parse_fields(_ABSOLUTE_TIME.fullmatch(text))
    # Without a preceding date, text such as 2027 or 01.02.27 is not a time of day.
    if not fields or not (fields.keys() & {"year", "word", "ampm"} or re.match(r"\d\d?:", text)):
        return None
    day = now.date() - timedelta(days=1 if fields.get("word") == "yesterday" else 0)
    parsed, _ = parse_time_range(dict(zip(TIME_UNITS, day.timetuple()[:3], strict=False)) | fields)
    if parsed is None or ("offset" in fields and not parsed.tzinfo):
        return None
    return parsed if "hour" in fields else parsed.date()


def _explain_invalid_time(text: str) -> str:
    if re.match(r"\s*\d\d?[-/.]\d\d?[-/.]\d\d", text):
        return "could have the day or the month first; write the year first, as in 2027-01-02"
    return "is not a valid date or time; write it like 2027-01-02, '2027-01-02 21:14' or 2h (ago)"
