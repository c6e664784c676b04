"""Parses the columns with each row's time interval, as typed or as saved by a spreadsheet."""

import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from ctxviolence.datasets.labels import normalize_word
from ctxviolence.support.errors import DatasetError, VideoError
from ctxviolence.support.tables import CsvRow, CsvTable
from ctxviolence.video.clip import FPS
from ctxviolence.video.reader import VideoReader

_NUMBER_PATTERN = re.compile(
    r"(?a)(\d{1,12}(?:[.,]\d*)?|[.,]\d+)(e[+-]?0?\d)? ?(?:s|secs?|seconds?)?"
)
_CLOCK_PATTERN = re.compile(
    r"(?a)(?:(\d{1,6}):)?(\d{1,6}):([0-5]\d)([.,]\d+)?(?: ?([ap])\.? ?m\.?)?"
)
_THOUSANDS_PATTERN = re.compile(r"(?a)\d{1,3}(?:([ ,.'’])\d{3})+(?!\1)(?:[.,]\d+)?")
_ROLE_PATTERNS = {
    "start": "start|starts|begin|from|onset",
    "end": "end|ends|stop|finish|to|until",
    "duration": "duration|length",
}
_PREFIX_PATTERN = "(?:clip|segment|seg|event|time|timestamp|t)*"
_SUFFIX_PATTERN = "(?:time|timestamp|at|in|s|secs?|seconds?|h{0,2}mmss)*"
_UNIT_PATTERN = "(ms|msecs?|milliseconds?)?"
# Ignoring such a column would train on the whole video, under the label of one interval of it.
_AMBIGUOUS_COLUMN_PATTERN = re.compile(
    r"(?<![a-z])(start|begin|end|stop|offset)(?![a-z])"
    r"|(start|begin|first|from|end|stop|last|to).?frame|frame.?(start|begin|from|end|stop|to\b)"
)
_NON_TIME_COLUMN_PATTERN = re.compile(r"date|day|video|file|path")
_SPREADSHEET_ADVICE = (
    "A spreadsheet turns minutes and seconds such as 1:23 into 01:23:00 or 1:23:00 AM. "
    "Write the times as numbers of seconds"
)


@dataclass(frozen=True)
class TimeColumns:
    """The names of a table's time columns. Each is empty if there is no such column."""

    start: str
    end: str
    duration: str

    @staticmethod
    def from_table(table: CsvTable) -> TimeColumns:
        start = _find_column(table, "start")
        end = _find_column(table, "end")
        # With no start, a duration is only the length of the whole video.
        columns = TimeColumns(start, end, _find_column(table, "duration") if start else "")
        if not (start and (end or columns.duration)):
            _reject_ambiguous_columns(table, {start, end})
        columns._reject_ambiguous_times(table)
        return columns

    def parse_interval(self, row: CsvRow) -> tuple[float, float | None]:
        """Return a row's start and stop in seconds. The stop is None for the video's end."""
        start = _parse_column(row, self.start) or 0.0
        stop = _parse_column(row, self.end)
        if stop is None and (duration := _parse_column(row, self.duration)) is not None:
            stop = start + duration
        if stop is not None and stop <= start:
            raise DatasetError(f"the end ({stop:g} s) must be after the start ({start:g} s)")
        if stop is not None and round(stop - start, 3) < 1 / FPS and stop < 1:
            raise DatasetError(
                f"the interval from {start:g} to {stop:g} s is shorter than a frame. If a "
                "spreadsheet has converted the times to fractions of a day, write them in seconds"
            )
        return start, stop

    def find_ambiguous_cells(self, row: CsvRow) -> list[str]:
        """Return the row's times that a spreadsheet may have made 60 times too long."""
        cells = self._get_cells(row)
        return [cell for cell in cells if _is_ambiguous_time(cell) and parse_seconds(cell)]

    def _get_cells(self, row: CsvRow) -> list[str]:
        end_column = self.end if self.end and row[self.end] else self.duration
        return [row[name] for name in (self.start, end_column) if name]

    def _reject_ambiguous_times(self, table: CsvTable) -> None:
        """Reject times such as 01:23:00, unless another row shows that the table uses hours."""
        cells = (cell for _, row in table for cell in self._get_cells(row))
        if any(_has_hours(cell) and not _is_ambiguous_time(cell) for cell in cells):
            return
        for line, row in table:
            with table.locate_errors(line):
                for cell in self.find_ambiguous_cells(row):
                    seconds = parse_seconds(cell)
                    raise DatasetError(
                        f"{cell!r} could mean {seconds:g} s or {seconds / 60:g} s. "
                        + _SPREADSHEET_ADVICE
                    )


class IntervalValidator:
    """Checks rows against the durations of their videos, which it caches."""

    def __init__(self, columns: TimeColumns) -> None:
        self._columns = columns
        self._durations: dict[Path, float] = {}

    def check_row(self, video: Path, row: CsvRow) -> None:
        """Raise if `row` starts after the video's end, or has an ambiguous stop time after it."""
        start, stop = self._columns.parse_interval(row)
        ambiguous_cells = self._columns.find_ambiguous_cells(row)
        # The 1 s margin allows for a stop time that was rounded up.
        min_duration = stop - 1 if ambiguous_cells and stop else start
        if not min_duration:
            return
        if video not in self._durations:
            self._durations[video] = VideoReader(video).estimate_duration()
        # A header's duration may be too short, so decode the end before rejecting the row.
        if 0 < self._durations[video] <= min_duration:
            seconds = measure_duration(video, None)
            self._durations[video] = seconds
            if seconds <= min_duration:
                problem = f"the interval goes past the end of {video.name}, at {seconds:g} s"
                raise DatasetError(
                    f"{problem}. {_SPREADSHEET_ADVICE}" if ambiguous_cells else problem
                )


def measure_duration(path: Path, fps: float | None) -> float:
    """Return the time at which a video's last frame ends, or infinity if it cannot be read."""
    video = VideoReader(path, fps=fps, max_seconds=math.inf)
    try:
        frames = video.read_frames(max(0, video.estimate_duration() - 1))
        return max(frame.timestamp + frame.duration for frame in frames)
    except VideoError:
        return math.inf


def parse_seconds(cell: str) -> float:
    """Parse a time such as `83.5`, `83,5`, `1:23.5`, `0:01:23.5` or `12:01:23.5 AM`."""
    text = _normalize_time(cell)
    if clock := _CLOCK_PATTERN.fullmatch(text):
        hours, minutes, seconds, fraction, meridiem = clock.groups()
        if (hours and int(minutes) < 60) or not (hours or meridiem):
            hour = int(hours or 0)
            if meridiem:
                hour = hour % 12 + (12 if meridiem == "p" else 0)
            return hour * 3600 + int(minutes) * 60 + _parse_decimal(seconds + (fraction or ""))
    # "1,500" could be 1.5 or 1500.
    elif not re.match(r"[1-9]\d{0,2},\d{3}( ?s\w*)?$", text):
        if number := _NUMBER_PATTERN.fullmatch(text):
            return _parse_decimal(number[1] + (number[2] or ""))
        if grouped := _THOUSANDS_PATTERN.fullmatch(text):
            return _parse_decimal(text.replace(grouped[1], ""))
    raise DatasetError(f"{cell!r} is not clearly a time; write it as 83.5 (seconds) or 1:23.5")


def _has_hours(cell: str) -> bool:
    return cell.count(":") == 2


def _is_ambiguous_time(cell: str) -> bool:
    """Return True if `cell` may be minutes and seconds that a spreadsheet read as hh:mm.

    A spreadsheet saves `1:23` as `01:23:00` or `1:23:00 AM`.
    """
    return _has_hours(cell) and bool(re.search(r":00( ?[ap]\.? ?m\.?)?$", _normalize_time(cell)))


def _normalize_time(cell: str) -> str:
    """Normalize `cell`, and remove the leading apostrophe that marks text in a spreadsheet."""
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split()).removeprefix("'")


def _parse_decimal(text: str) -> float:
    return float(text.replace(",", "."))


def _find_column(table: CsvTable, role: str) -> str:
    pattern = f"{_PREFIX_PATTERN}(?:{_ROLE_PATTERNS[role]}){_SUFFIX_PATTERN}{_UNIT_PATTERN}"
    names = [name for name in table.columns if re.fullmatch(pattern, normalize_word(name))]
    names = [name for name in names if "sec" in name] or names
    if len(names) > 1:
        raise DatasetError(
            f"{table.file.path}: both {names[0]!r} and {names[1]!r} give the {role}; keep one"
        )
    return names[0] if names else ""


def _reject_ambiguous_columns(table: CsvTable, time_columns: set[str]) -> None:
    for name in table.columns:
        if name in time_columns or _NON_TIME_COLUMN_PATTERN.search(name):
            continue
        if _AMBIGUOUS_COLUMN_PATTERN.search(name) and any(row[name] for _, row in table):
            reason = "frame numbers are not read" if "frame" in name else "its meaning is not clear"
            raise DatasetError(
                f"{table.file.path} has the column {name!r}, but {reason}. Write seconds in "
                "columns named start and end or, to use the whole videos, remove it"
            )


def _parse_column(row: CsvRow, column: str) -> float | None:
    if not column or not row[column]:
        return None
    is_milliseconds = re.search("((?<!m)ms|msecs?|milliseconds?)$", normalize_word(column))
    return parse_seconds(row[column]) / (1000 if is_milliseconds else 1)
