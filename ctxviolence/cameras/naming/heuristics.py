"""Recorder-independent heuristics that parse times, channels and labels from path components."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache

from ctxviolence.cameras.naming.times import (
    TimeRange,
    compile_fields,
    parse_fields,
    parse_time_range,
)
from ctxviolence.video.formats import VIDEO_SUFFIXES

# Words that describe the content of a file or directory, and do not identify a camera.
_COMMON_WORD = (
    r"vid(?:eos?)?|rec(?:ord(?:ings?|s)?)?|clips?|out(?:put)?|seg(?:ments?)?|chunks?|parts?|files?"
    r"|cap(?:tures?)?|mov(?:ies?)?|img|pxl|dji|frames?|exports?|footage|archive|backup|copy|mp4"
    r"|motion|alarms?|alerts?|events?|person|vehicle|normal|manual|continuous|scheduled?|main|dst"
)
_COMMON_TEXT = re.compile(rf"(?ai)(?:(?:{_COMMON_WORD})[-_ .\d]*)+")

_CHANNEL = r"(?<![a-z])ch(?:n|an|annel)?[-_ ]?\d{1,3}(?!\d)"
_WITH_CHANNEL = re.compile(rf"(?ai)(?:\d+[-_ ])?(.*?{_CHANNEL}(?:_(?:sub|extra)\d?)?|[AD]\d\d$)")
_NUMBERED_CAMERA = re.compile(
    rf"(?ai){_CHANNEL}|(?<![a-z])cam(?:era)?[-_ ]?\d{{1,3}}(?!\d)|^D\d\d(?=_\d{{8}})"
)
_WORDS = re.compile(r"[^\W\d_]{3,}(?:[-_ ][^\W\d_]+)*\d{0,2}")
_SEPARATORS = " -_.,@#*"

# Four digits without a separator are more often a sequence number than a time, so do not match.
_TIME = r"(?=\d{6}|\d\d?[-_.:h]\d\d|\d{4}[-_.:m]\d\d(?!\d)){time}"
_TIME_SUFFIX = (
    r"(?:(?:\.|(?<=\d{6}))(?P<fraction>\d{3}|\d{6}))?(?!\d)(?:\W?{ampm}(?![a-z]))?"
    # After a minus sign, only existing UTC offsets match, since it may also start a serial number.
    r"(?:[ _]?(?=[Z+]|UTC|GMT|-(?:0[1-9]|1[01]):?[03]0"
    r"|(?<=T\d\d_\d\d_\d\d)-(?:0[1-9]|1[01])_[03]0){offset}(?![a-z\d])"
    r"|(?P<serial>-\d{4})(?!\d))?"
)
_DELIMITER = r"(?:[-_ T.@]|, | - | at |__|_-_|--)?"  # between a date and a time
_END_TIME = (
    rf"(?:(?:[-_~]| - |--|[-_ ]to[-_ ])(?:{{end_date}}{_DELIMITER})?"
    r"(?=\d\d[-_.:]?\d\d[-_.:]?\d\d){end_time}(?!\d)(?: ?(?=[Z+]|UTC|GMT){end_offset})?)?"
)
_TAIL = _TIME_SUFFIX + _END_TIME
# From 2014 to 2033. Other ten-digit numbers are more often an id, or a date with its hour.
_EPOCH = r"(?<![a-z\d])(?=1[4-9]){epoch}(?![a-z])(?:[-_](?=1[4-9]){end_epoch})?"

_FULL_TIMESTAMPS = [
    compile_fields(rf"(?<!\d){{date}}{_DELIMITER}{_TIME}{_TAIL}"),
    compile_fields(_EPOCH),
]
_TIME_OF_DAY = compile_fields(
    r"(?:(?<![a-z\d])(?<!\d[-_.:])(?=\d\d?[-_.:h]\d\d[-_.:m]\d\d)"
    rf"|(?<=\d[-_ ])(?=\d\d[-.:]\d\d[-.:]\d\d(?![-.:]?\d))|(?<![a-z\d])(?=\d{{6}})){{time}}{_TAIL}"
)
_MINUTE = compile_fields(r"^(?=\d\d(?:$|_new$|[-_.:m]\d\d(?!\d))){minute}(?:[-_.:m]{second}s?)?")
# Keyed by the number of time units (year, month, day, hour, minute) that the directories supply.
_PARTIAL_TIMESTAMPS = {
    1: [compile_fields(rf"^{{month}}[-_.]?{{day}}{_DELIMITER}{_TIME}{_TAIL}")],
    2: [compile_fields(rf"^{{day}}{_DELIMITER}{_TIME}{_TAIL}")],
    3: [_TIME_OF_DAY],
    4: [_TIME_OF_DAY, _MINUTE],
    5: [_TIME_OF_DAY, compile_fields(r"^(?=\d\d$){second}")],
}
# The day or the month may come first.
_AMBIGUOUS_DATE = re.compile(r"(?a)(?<!\d)\d\d?[-_.]\d\d?[-_.]20\d\d(?!\d)")

_DIRECTORY_DATE = re.compile(
    r"(?ai)(20\d\d)(?:[-_.Y]?(0[1-9]|1[0-2]|(?<=\D)[1-9](?=\D))"
    r"(?:[-_.M]?(0[1-9]|[12]\d|3[01]|(?<=\D)[1-9]$)(?:[-_ TD]?([01]\d|2[0-3])H?|[AP]M)?)?)?"
)
# The directory name that may follow a year, a month, a day and an hour.
_NEXT_UNIT = {
    1: re.compile(r"(0?[1-9]|1[0-2])(?:[-_.]?([0-3][0-9]))?"),
    2: re.compile(r"(0?[1-9]|[12][0-9]|3[01])"),
    3: re.compile(r"([01][0-9]|2[0-3])"),
    4: re.compile(r"([0-5][0-9])"),
}
# Directories that cameras create on their memory cards, directly above or below the dates.
_CARD_DIRECTORY = re.compile(r"(?ai)Mp4Record|record(?:\d{3})?")
_UNKNOWN_DAY = (0, 0, 0)  # an invalid date, which still lets an hour directory follow


@dataclass(slots=True)
class ParsedName:
    start_time: datetime | None = None
    end_time: datetime | None = None
    channel: str | None = None  # a recorder's input, such as `NVR_ch3`
    label: str | None = None  # other text, which may name a camera
    has_serial: bool = False  # the time is followed by `-` and four digits that are not an offset


@dataclass(frozen=True)
class ParsedDirectory:
    """The information in the names of a directory and its ancestors."""

    name: str = ""
    location: tuple[str, ...] = ()  # the path without date and time directories
    units: tuple[int, ...] = ()  # year, month and so on, from the nearest directories with any
    depth_below_date: int = 0  # the number of other directories below the first of those
    is_time: bool = False
    time_range: TimeRange = (None, None)  # if its name, or its parent's, has a full timestamp

    @property
    def nearby_units(self) -> tuple[int, ...]:
        """`units`, unless they are too far up to be a recorder's, such as a backup's date."""
        return self.units if self.depth_below_date <= 1 else ()

    @property
    def is_dated(self) -> bool:
        return len(self.nearby_units) > 1


def parse_name(stem: str, directory_units: Sequence[int] = ()) -> ParsedName:
    """Parse a file stem. `directory_units` are the year, month and so on from its directories."""
    for pattern in (*_FULL_TIMESTAMPS, *_PARTIAL_TIMESTAMPS.get(len(directory_units), ())):
        for match in pattern.finditer(stem):
            fields = parse_fields(match) or {}
            start_time, end_time = parse_time_range(fields, directory_units)
            prefix = stem[: match.start()]
            if start_time and not _is_sequence_number(prefix, match[0]):
                channel, label = _parse_channel_or_label(prefix, stem[match.end() :])
                return ParsedName(start_time, end_time, channel, label, "serial" in fields)
    if date := _AMBIGUOUS_DATE.search(stem):
        return ParsedName(None, None, *_parse_channel_or_label(stem[: date.start()], ""))
    camera = _NUMBERED_CAMERA.search(stem)
    return ParsedName(label=camera[0] if camera else None)


def remove_suffix(name: str) -> str:
    """Remove a file's suffix. A directory of frames, such as `21.14.05`, has none."""
    stem, _, suffix = name.rpartition(".")
    is_suffix = suffix[:1].isalpha() and suffix.isalnum() and len(suffix) <= 5
    return stem if stem and (is_suffix or f".{suffix.lower()}" in VIDEO_SUFFIXES) else name


def is_common_word(text: str) -> bool:
    return bool(_COMMON_TEXT.fullmatch(text))


def is_numbered_camera(text: str) -> bool:
    """Return True for a name such as `cam1` or `ch1`, which is not unique across sites."""
    return bool(_NUMBERED_CAMERA.fullmatch(text))


def _is_sequence_number(prefix: str, digits: str) -> bool:
    """Return True for a name such as `segment_000001`."""
    return len(digits) == 6 and digits.startswith("00") and is_common_word(prefix)


def _parse_channel_or_label(prefix: str, suffix: str) -> tuple[str | None, str | None]:
    """Return (channel, label) from the text before and after a timestamp."""
    prefix = prefix.strip(_SEPARATORS)
    suffix = suffix.strip(_SEPARATORS)
    if match := _WITH_CHANNEL.match(prefix) or _WITH_CHANNEL.match(suffix):
        return match[1], None
    if prefix and not is_common_word(prefix):
        return None, prefix
    # A suffix is usually a sequence number or a hash, so only words are accepted.
    return None, suffix if _WORDS.fullmatch(suffix) and not is_common_word(suffix) else None


@lru_cache(maxsize=4096)
def parse_directory(parts: tuple[str, ...]) -> ParsedDirectory:
    if not parts:
        return ParsedDirectory()
    parent = parse_directory(parts[:-1])
    name = parts[-1]
    location = get_location_above_dates(parent)
    if units := _extend_units(parent, name):
        return ParsedDirectory(name, location, units, parent.depth_below_date, is_time=True)
    if date := _DIRECTORY_DATE.fullmatch(name):
        if date[2]:
            return ParsedDirectory(name, location, _parse_groups(date), is_time=True)
        # A year alone may be a room number, so it stays in the location until a month follows.
        return ParsedDirectory(name, (*parent.location, name), _parse_groups(date))
    if _AMBIGUOUS_DATE.fullmatch(name):
        return ParsedDirectory(name, location, _UNKNOWN_DAY, is_time=True)
    if parent.is_time and _CARD_DIRECTORY.fullmatch(name):
        return replace(parent, name=name)
    return _parse_other_directory(parent, name)


def get_location_above_dates(parent: ParsedDirectory) -> tuple[str, ...]:
    """Return the location of a date directory's `parent`, without a year or a card directory."""
    location = parent.location
    if len(parent.units) == 1 and not parent.depth_below_date:
        location = location[:-1]
    is_card = not parent.is_time and location[1:] and _CARD_DIRECTORY.fullmatch(location[-1])
    return location[:-1] if is_card else location


def _parse_other_directory(parent: ParsedDirectory, name: str) -> ParsedDirectory:
    parsed = parse_name(name, parent.nearby_units if parent.is_time else ())
    time_range = parsed.start_time, parsed.end_time
    if parsed.start_time and not parsed.label and not parsed.channel:
        units = parsed.start_time.timetuple()[:3]
        return ParsedDirectory(name, parent.location, units, is_time=True, time_range=time_range)
    if not parsed.start_time and parent.is_time:
        time_range = parent.time_range
    location = (*parent.location, name)
    depth = parent.depth_below_date + 1
    return ParsedDirectory(name, location, parent.units, depth, time_range=time_range)


def _extend_units(parent: ParsedDirectory, name: str) -> tuple[int, ...]:
    """Return the units of `parent` followed by those in `name`, or () if `name` has none."""
    units = parent.nearby_units
    # A camera directory may be between a day and its hours, but not between a year and its months.
    if len(units) not in _NEXT_UNIT or (len(units) < 3 and parent.depth_below_date):
        return ()
    match = _NEXT_UNIT[len(units)].fullmatch(name)
    return units + _parse_groups(match) if match else ()


def _parse_groups(match: re.Match[str]) -> tuple[int, ...]:
    return tuple(int(number) for number in match.groups() if number)
