"""Path patterns of the recorders that the heuristics would parse incorrectly or incompletely.

Each pattern is a regular expression with the `{fields}` of a layout. It matches the end of a path,
and omits the file suffix unless it ends in `$`. The first matching pattern is used. Without
`camera` or `channel`, the camera is the nearest directory that is not a date. Other named groups,
such as `substream`, set the attributes of a `ParsedPath`.
"""

import re
from collections.abc import Iterator, Sequence

from ctxviolence.cameras.naming.times import (
    US_ZONE_HOURS,
    FieldValues,
    compile_fields,
    parse_fields,
)

_TIMESTAMP = r"(?=\d{14}){date}{time}"
_DATE = "{year}-{month}-{day}"
# A 24-hour time is accepted only before a zone, since other programs may put the day first.
_UNIFI_START = (
    r"{month}-{day}-{year}, {hour}\.{minute}\.{second}(?:\W?{ampm}|(?= [A-Z]))"
    "(?: {offset}| (?P<us_zone>" + "|".join(US_ZONE_HOURS) + "))?"
)
_UNIFI_END = re.sub(r"\{|\?P<", r"\g<0>end_", _UNIFI_START)
_ZONEMINDER_FILE = (
    r"(?:(?:(?P<event_video>\d+-video)|(?P<event_incomplete>incomplete))(?:\.\w+(?=\.))?"
    r"|(?P<event_frames>[\d*%d]+-capture))"
)
_MOTION_TIME = _TIMESTAMP + "(?P<derived>m)?"
_ZONEMINDER_DEEP = r"(?P<camera>\d+)/{yy}/{month}/{day}/{hour}/{minute}/{second}"

RECORDERS = {
    "Frigate": _DATE + r"/{hour}/{camera}/(?=\d\d\.\d\d\.){minute}\.{second}{utc}",
    "Frigate, clips": r"{camera}-(?=\d{10}\.){epoch}-[a-z\d]{6}",
    "Frigate, cache": "{camera}@" + _TIMESTAMP + "{offset}",
    "Frigate, exports": r"exports/{camera}_{date}_{time}-{end_date}_{end_time}_[a-z\d]+",
    "Frigate, previews": r"(?P<derived>previews)/{camera}/{epoch}-{end_epoch}",
    "Viseron": r"(?=\d{10}\.){epoch}\.m4s$",
    "Viseron, event clips": "event_clips/{camera}/{date}/{time}",
    "ZoneMinder, deep": _ZONEMINDER_DEEP + "/" + _ZONEMINDER_FILE,
    "ZoneMinder, deep, frames": _ZONEMINDER_DEEP + "$",
    "ZoneMinder, medium": r"{camera}/\d{4}-\d\d-\d\d/\d+/" + _ZONEMINDER_FILE,
    "ZoneMinder, medium, frames": r"(?P<camera>\d+)/\d{4}-\d\d-\d\d/\d+$",
    "ZoneMinder, shallow": r"(?P<camera>\d+)/\d+/" + _ZONEMINDER_FILE,
    "ZoneMinder, shallow, frames": r"events/(?P<camera>\d+)/\d+$",
    "MediaMTX": _DATE + r"_{hour}-{minute}-{second}-(?=\d{6}){fraction}(?:_?{offset})?",
    "Shinobi": _DATE + "T{hour}-{minute}-{second}",
    "unifi-protect-backup": _DATE
    + "T{hour}-{minute}-{second} (?P<named_by_end>motion|ring|smart.*)",
    # The event number has at least two digits. The camera id and the movie number are not padded.
    "Motion 5": r"(?:\d\d+-\d|0\d-\d+)-" + _MOTION_TIME,
    "Motion": r"(?:(?:0|(?P<channel>\d+))-)?\d+-" + _MOTION_TIME,
    "Motion, with a prefix": r"{camera}_\d+-\d\d+(?:-\d+)?-" + _MOTION_TIME,
    "Blue Iris": r"{camera}\.(?=\d{8}_\d{6}){date}_{time}(?:(?=Z){offset})?(?:_\d+)?",
    "Synology": r"{camera}-\d{8}-\d{6}-{epoch}(?:-\d+)?",
    "UniFi Protect": "{camera}(?: -)? " + f"{_UNIFI_START}(?: - {_UNIFI_END})?",
    "unifi-protect-video-downloader": "{camera} - {date} - {time}{offset}?",
    "Dahua, card": r"{date}/(?:001|(?P<channel>\d+))/dav/\d\d/{time}-{end_time}.*",
    # Stream, lens and format version. An unfinished file has the end 000000.
    "Reolink, card": (
        r"Rec(?:M|(?P<substream>S))(?:0|(?P<channel>\d))\w_"
        r"(?P<summer>DST)?{date}_{time}_(?:000000|{end_time})_.*"
    ),
    "Reolink, FTP": "{camera}_00_" + _TIMESTAMP,
    "Reolink and Hikvision, by channel": (
        r"(?!.*(?:ch|channel)_\d\d_)(?P<camera>.+?_\d\d)_"
        + _TIMESTAMP
        + r"(?:(?P<fraction>\d{3})|\d\d?)?(?:_\D*\d?)?"
    ),
    "CamHi": r"[AP]{yy}{month}{day}_(?=\d{6}_\d{6}){time}_{end_time}",
    "Axis": r"\d{8}_\d{6}_\w{4}_(?P<camera>[\dA-F]{12})/\d{8}_\d\d/{date}_{time}_\w{4}",
    "Tapo": r"{date}_{time}_tp\d+",
    "blinkpy": "{camera}-" + _DATE + "t{hour}-{minute}-{second}-00-00{utc}",
    # These two are case-sensitive, so that a hash such as `_123f` is not parsed as a lens.
    "Viofo": (
        r"{year}_?{month}{day}_?(?=\d{6}_){time}_"
        r"(?-i:(?:\d*[PE]?(?P<lens>[FRIT])|(?<=\d{14}_)\d{6})\.MP4)$"
    ),
    "BlackVue": (
        r"(?=\d{8}_\d{6}_){date}_{time}_(?-i:[A-Z](?P<lens>[FRIO])(?:L|(?P<substream>S))?\.mp4)$"
    ),
    "Xiaomi": r"\d\dM\d\dS_{epoch}",
    "Xiaomi, by lens": r"(?:00|(?P<channel>\d\d))_"
    + _TIMESTAMP
    + r"_(?=\d{14}){end_date}{end_time}",
    "Yi": r"{year}Y{month}M{day}D{hour}H/(?:E\d)?{minute}M{second}S\d*{utc}",
}

LENS_NAMES = {"F": "front", "R": "rear", "I": "interior", "T": "telephoto", "O": "optional"}
# Directories across which a recorder distributes one camera's files.
STORAGE_DIRECTORIES = {
    "Blue Iris": re.compile(r"(?i)New|Stored|Alerts|Aux ?\d*"),
    "Viofo": re.compile(r"(?i)DCIM|Movie|RO|Parking"),
    "BlackVue": re.compile(r"(?i)BlackVue|Record"),
}
# For each pattern of exported clips, the sibling directory that contains their source recordings.
EXPORT_SOURCES = {"Frigate, exports": "recordings", "Viseron, event clips": "segments"}


def _compile_pattern(template: str) -> tuple[int, re.Pattern[str]]:
    """Return the number of directories that `template` spans, and its regular expression."""
    suffix = "" if template.endswith("$") else r"(?:\.\w{2,5})?"
    return template.count("/"), compile_fields(template + suffix)


_PATTERNS = {name: _compile_pattern(template) for name, template in RECORDERS.items()}
_DEPTHS = {depth for depth, _ in _PATTERNS.values()}


def match_recorders(parts: Sequence[str]) -> Iterator[tuple[str, FieldValues, int]]:
    """Yield the name, fields and directory count of every pattern that matches the path `parts`."""
    tails = {depth: "/".join(parts[-depth - 1 :]) for depth in _DEPTHS}
    for name, (depth, pattern) in _PATTERNS.items():
        if (match := pattern.fullmatch(tails[depth])) and (fields := parse_fields(match)):
            yield name, fields, depth
