"""Parsing time zones, and the times in the `{fields}` of path patterns."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from difflib import get_close_matches
from itertools import count
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import tzlocal

from ctxviolence.support.errors import OptionError

TIME_UNITS = ("year", "month", "day", "hour", "minute", "second")
_ONE_OR_TWO_DIGITS = r"\d\d|(?<!\d)\d(?!\d)"
_TIME_FIELD_PATTERNS = {
    "date": r"20\d\d(?:[-_.]?\d\d[-_.]?\d\d|[-_.]\d\d?[-_.]\d\d?)",
    "time": r"(?:\d\d[-_.:h]?|(?<!\d)\d[-_.:h])\d\d(?:[-_.:m]?\d\ds?)?",
    "year": r"(?:19|20)\d\d",
    "yy": r"\d\d",
    **dict.fromkeys(TIME_UNITS[1:], _ONE_OR_TWO_DIGITS),
    "fraction": r"\d{1,9}",
    "ampm": r"[ap]m",
    "epoch": r"(?<!\d)[1-3]\d{9}(?:\d{3}|\d{6}|\.\d{1,9})?(?!\d)",
    "offset": r"Z|(?:UTC|GMT)(?:[-+]\d\d?(?::?\d\d)?)?|[-+]\d\d[-_:]?\d\d",
}
FIELD_PATTERNS = {
    "camera": r"[^/]+?",
    **_TIME_FIELD_PATTERNS,
    "utc": "",
    "local": "",
    **{f"end_{name}": pattern for name, pattern in _TIME_FIELD_PATTERNS.items()},
}
# The abbreviations that American English date formats write in place of a numeric offset.
US_ZONE_HOURS = {"AST": -4, "EST": -5, "CST": -6, "MST": -7, "PST": -8, "AKST": -9, "HST": -10}
US_ZONE_HOURS |= {name[:-2] + "DT": hours + 1 for name, hours in US_ZONE_HOURS.items()}
_UTC_OFFSET = re.compile(r"(?ai)(?:UTC|GMT)? ?([-+])(0?\d|1[0-4])(?:[-_:]?([0-5]\d))?")

# An undated end time that implies a longer file is treated as an unrelated number.
_MAX_FILE_DURATION = timedelta(hours=4)
_DST_SHIFT = timedelta(hours=1)

FieldValues = dict[str, Any]
TimeRange = tuple[datetime | None, datetime | None]  # start and end; local times are naive


def compile_fields(template: str) -> re.Pattern[str]:
    """Compile a regular expression that contains `{field}` placeholders, which may repeat."""
    indices = count()

    def format_group(field: re.Match[str]) -> str:
        return f"(?P<{field[1]}__{next(indices)}>{FIELD_PATTERNS[field[1]]})"

    return re.compile(re.sub(r"\{([a-z_]+)\}", format_group, template), re.ASCII | re.IGNORECASE)


def parse_fields(match: re.Match[str] | None) -> FieldValues | None:
    """Return the values of the named groups in `match`, or None if a repeated field differs."""
    if match is None:
        return None
    fields: FieldValues = {}
    for group_name, text in match.groupdict().items():
        if text is not None:
            for name, value in _parse_field(group_name.partition("__")[0], text):
                if fields.setdefault(name, value) != value:
                    return None
    return fields


def get_missing_units(present_units: Sequence[str] | FieldValues) -> Sequence[str]:
    """Return the units above the largest of `present_units`: for a time of day, the date's."""
    indices = (index for index, unit in enumerate(TIME_UNITS) if unit in present_units)
    return TIME_UNITS[: next(indices, len(TIME_UNITS))]


def parse_time_range(fields: FieldValues, directory_units: Sequence[int] = ()) -> TimeRange:
    """Return the start and end times. `directory_units` supplies a missing year, month, etc."""
    if "year" not in fields:
        fields = dict(zip(get_missing_units(fields), directory_units, strict=False)) | fields
    start_time = _build_datetime(fields)
    end_fields = {name[4:]: value for name, value in fields.items() if name.startswith("end_")}
    if not start_time or not end_fields:
        return start_time, None
    defaults = {name: value for name, value in fields.items() if name not in ("epoch", "fraction")}
    end_time = _build_datetime(defaults | end_fields)
    is_dated = "day" in end_fields or "epoch" in end_fields
    return start_time, end_time if is_dated else resolve_undated_end(start_time, end_time)


def resolve_undated_end(start_time: datetime, end_time: datetime | None) -> datetime | None:
    """Return `end_time`, which has the date of `start_time`, moved past midnight if necessary."""
    if end_time is None or bool(start_time.tzinfo) != bool(end_time.tzinfo):
        return None
    # The end may be up to an hour before the start, if the clock was set back between them.
    duration = (end_time - start_time + _DST_SHIFT) % timedelta(days=1) - _DST_SHIFT
    return start_time + duration if duration <= _MAX_FILE_DURATION else None


def _parse_field(name: str, text: str) -> list[tuple[str, Any]]:
    kind = name.removeprefix("end_")
    prefix = name.removesuffix(kind)
    if kind in TIME_UNITS:
        return [(name, int(text))]
    if kind == "yy":
        return [(prefix + "year", 2000 + int(text))]
    if kind in ("date", "time"):
        units = TIME_UNITS[:3] if kind == "date" else TIME_UNITS[3:]
        numbers = re.findall(r"^20\d\d|\d\d?" if kind == "date" else r"\d\d?", text)
        return [(prefix + unit, int(number)) for unit, number in zip(units, numbers, strict=False)]
    return [(name, text)]


def _build_datetime(fields: FieldValues) -> datetime | None:
    if epoch := fields.get("epoch"):
        return datetime.fromtimestamp(float(f"{epoch[:10]}.{epoch[10:].lstrip('.')}"), UTC)
    hour = fields.get("hour", 0)
    if meridiem := fields.get("ampm"):
        hour = hour % 12 + (12 if meridiem.lower() == "pm" else 0)
    minute = fields.get("minute", 0)
    second = fields.get("second", 0)
    microsecond = int(fields.get("fraction", "").ljust(6, "0")[:6])
    zone = UTC if "utc" in fields else None
    if "offset" in fields:
        zone = parse_utc_offset(fields["offset"])
    elif "us_zone" in fields:
        zone = timezone(timedelta(hours=US_ZONE_HOURS[fields["us_zone"].upper()]))
    try:
        year, month, day = (fields[unit] for unit in TIME_UNITS[:3])
        return datetime(year, month, day, hour, minute, second, microsecond, zone)
    except KeyError, ValueError:
        return None


def find_zone(name: str | None) -> tzinfo:
    """Return the zone `name`, such as `europe/berlin` or `+01:00`, or for None the system zone."""
    if name is None:
        return _get_system_zone()
    if offset := parse_utc_offset(name.strip()):
        return offset
    zones = {zone.casefold(): zone for zone in sorted(available_timezones())}
    folded_name = name.strip().replace(" ", "_").casefold()
    if folded_name in zones:
        return ZoneInfo(zones[folded_name])
    zones |= {key.rpartition("/")[2]: zone for key, zone in zones.items()}  # also index by city
    matches = get_close_matches(folded_name, zones, n=1, cutoff=0.75)
    # An abbreviation such as CEST is similar to many unrelated names.
    suggestion = f"did you mean {zones[matches[0]]}? " if matches and len(folded_name) > 4 else ""
    raise OptionError(
        f"--timezone {name!r} is not a time zone: {suggestion}"
        "give a name such as America/New_York, or an offset such as +01:00"
    )


def parse_utc_offset(text: str) -> timezone | None:
    """Parse `Z`, `UTC`, `+0100`, `-05:00` or `GMT+2`."""
    if text.upper() in {"Z", "UTC", "GMT"}:
        return UTC
    if not (match := _UTC_OFFSET.fullmatch(text)):
        return None
    offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
    return timezone(-offset if match[1] == "-" else offset)


def resolve_local_time(time: datetime, zone: tzinfo) -> list[datetime]:
    """Return the instants that `time` can denote, earliest first, each with its offset in `zone`.

    There are two if `time` is naive and in the hour that repeats when DST ends. A time in the hour
    that is skipped when DST starts is interpreted as standard time.
    """
    if time.tzinfo:
        local_time = time.astimezone(zone)
        return [local_time.replace(tzinfo=_get_fixed_zone(local_time), fold=0)]
    old_zone, new_zone = (_get_fixed_zone(time.replace(tzinfo=zone, fold=fold)) for fold in (0, 1))
    first = time.replace(tzinfo=old_zone, fold=0)
    if old_zone == new_zone:
        return [first]
    second = first.replace(tzinfo=new_zone)
    return [first, second] if first < second else [first.astimezone(new_zone)]


def _get_fixed_zone(time: datetime) -> timezone:
    offset = time.utcoffset()
    assert offset is not None
    return timezone(offset)


def _get_system_zone() -> tzinfo:
    with suppress(ZoneInfoNotFoundError, ValueError):
        zone = ZoneInfo(str(tzlocal.get_localzone()))  # a zone read from a file cannot be pickled
        tzlocal.assert_tz_offset(zone)  # /etc/timezone may be stale
        return zone
    return _UnnamedSystemZone()


class _UnnamedSystemZone(tzinfo):
    """The C library's local time, for a zone with no IANA name, such as `TZ=JST-9`."""

    def utcoffset(self, time: datetime | None) -> timedelta | None:
        if time is None:
            return None
        offset = time.replace(tzinfo=UTC).timestamp() - time.replace(tzinfo=None).timestamp()
        return timedelta(seconds=round(offset))

    def fromutc(self, time: datetime) -> datetime:
        return datetime.fromtimestamp(time.replace(tzinfo=UTC).timestamp()).replace(tzinfo=self)

    def dst(self, time: datetime | None) -> None:
        return None

    def tzname(self, time: datetime | None) -> None:
        return None
