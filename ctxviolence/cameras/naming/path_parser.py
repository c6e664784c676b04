"""Parsing one path: with a recorder's pattern or the heuristics, then with the user's patterns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from ctxviolence.cameras.naming.heuristics import (
    ParsedDirectory,
    get_location_above_dates,
    is_common_word,
    parse_directory,
    parse_name,
    remove_suffix,
)
from ctxviolence.cameras.naming.patterns import PathLayout, TimeFormat
from ctxviolence.cameras.naming.recorders import (
    EXPORT_SOURCES,
    LENS_NAMES,
    STORAGE_DIRECTORIES,
    match_recorders,
)
from ctxviolence.cameras.naming.times import compile_fields, parse_fields, parse_time_range

SUBSTREAM_SUFFIX = "@sub"  # at the end of a camera name, as Frigate writes it
_SUBSTREAM_TAG = re.compile(r"(?i)(?:^|_)(?:sub|extra)\d?$")  # at the end of a channel
_DATE = compile_fields(r"(?<!\d){date}(?!\d)")
_EVENT_FORMS = ("event_video", "event_incomplete", "event_frames")  # in order of preference
_START_TOLERANCE = timedelta(seconds=3)  # parallel streams are cut at different keyframes

PathParts = tuple[str, ...]


@dataclass(slots=True, eq=False)
class ParsedPath:
    path: Path
    parts: PathParts  # of the absolute path, without any media fragment
    location: PathParts  # its directories, except time directories and those that a pattern spans
    start_time: datetime | None = None  # local times are naive
    end_time: datetime | None = None
    camera: str | None = None  # a name that the recorder wrote
    channel: str | None = None  # a recorder's input, which is unique only within `location`
    label: str | None = None  # other text in the file name, which may name a camera
    is_recognized: bool = False  # False if the path has no recorder's structure
    is_dst: bool = False  # the file name has a daylight-saving marker
    has_serial: bool = False  # the time is followed by `-` and four digits that are not an offset
    has_directory_time: bool = False  # the time is from its directory, which other files may share
    explicit_camera: str | None = None  # from NAME=PATH or a layout
    root_depth: int = 0  # the number of `location` components in the user's input directory
    recorder: str | None = None  # the key of `RECORDERS` that matched
    is_named_by_end: bool = False  # `start_time` is the end, until the duration is subtracted
    is_derived: bool = False  # a time-lapse preview or a motion mask
    is_export: bool = False  # a clip that was cut from the recorder's other files
    event_rank: int | None = None  # for a ZoneMinder event's file, its index in `_EVENT_FORMS`

    @property
    def source_name(self) -> str:
        """The camera or channel that the recorder wrote, without any sub-stream tag."""
        if self.camera:
            return self.camera.removesuffix(SUBSTREAM_SUFFIX)
        return _SUBSTREAM_TAG.sub("", self.channel or "")

    @property
    def source_key(self) -> PathParts:
        """A key that is equal for one lens's main stream, sub-stream and exports."""
        return (*self.location, self.source_name) if self.source_name else self.location

    @property
    def is_substream(self) -> bool:
        return self.source_name != (self.camera or self.channel or "")


def has_time_overlap(*streams: Iterable[ParsedPath]) -> bool:
    """Return True if the ranges of start times of all `streams` intersect."""
    start_times = [
        [f.start_time.replace(tzinfo=None) for f in files if f.start_time] for files in streams
    ]
    return all(start_times) and (
        max(map(min, start_times)) <= min(map(max, start_times)) + _START_TOLERANCE
    )


def parse_path(path: Path, parts: PathParts) -> ParsedPath:
    return _parse_with_recorders(path, parts) or _parse_with_heuristics(path, parts)


def apply_layout(file: ParsedPath, layout: PathLayout) -> ParsedPath | None:
    """Return `file` with the camera and times from `layout`, or None if it does not match."""
    fields = layout.match_path(file.parts)
    if fields is None:
        return None
    start_time, end_time = parse_time_range(fields, _find_time_units(file.parts))
    if not start_time and fields.keys() & {"minute", "second"}:
        return None
    # A day or an hour alone is the start time only if the file name has no finer unit.
    is_precise = fields.keys() & {"minute", "second", "epoch"}
    if start_time and (is_precise or (layout.has_time_in_name and not file.start_time)):
        original = file
        file = _replace_times(file, start_time, end_time, layout.time_directory_count)
        # If the built-in rules parsed the same time, keep their interpretation: UTC, or an end.
        if (
            original.start_time
            and original.start_time.replace(tzinfo=None) == start_time
            and "local" not in fields
        ):
            file.start_time = original.start_time
            file.end_time = end_time and end_time.replace(tzinfo=original.start_time.tzinfo)
            file.is_named_by_end = original.is_named_by_end
    elif "utc" in fields and file.start_time and not file.start_time.tzinfo:
        file = replace(file, start_time=file.start_time.replace(tzinfo=UTC), end_time=None)
    return replace(file, explicit_camera=fields.get("camera"))


def apply_time_format(file: ParsedPath, pattern: TimeFormat) -> ParsedPath | None:
    """Return `file` with the times from `pattern`, or None if it does not match."""
    path_units = _find_time_units(file.parts) if pattern.missing_unit_count else ()
    start_time, end_time = pattern.parse_times(file.parts, path_units)
    if not start_time:
        return None
    return _replace_times(file, start_time, end_time, pattern.time_directory_count)


def _parse_with_recorders(path: Path, parts: PathParts) -> ParsedPath | None:
    for recorder, fields, directory_count in match_recorders(parts):
        start_time, end_time = parse_time_range(fields)
        if start_time or "year" not in fields:
            channel = fields.get("channel") or LENS_NAMES.get(fields.get("lens", ""))
            if "substream" in fields:
                channel = f"{channel}_sub" if channel else "sub"
            event_ranks = (rank for rank, form in enumerate(_EVENT_FORMS) if form in fields)
            return ParsedPath(
                path,
                parts,
                _normalize_directories(_get_location(parts, directory_count), recorder),
                start_time,
                end_time,
                camera=fields.get("camera"),
                channel=channel,
                is_recognized=True,
                is_dst="summer" in fields,
                recorder=recorder,
                is_named_by_end="named_by_end" in fields,
                is_derived="derived" in fields,
                is_export=recorder in EXPORT_SOURCES,
                event_rank=next(event_ranks, None),
            )
    return None


def _normalize_directories(directories: PathParts, recorder: str) -> PathParts:
    """Return the same directories for all of a camera's files, wherever `recorder` stored each."""
    if recorder in EXPORT_SOURCES:
        return (*directories, EXPORT_SOURCES[recorder])
    if storage_pattern := STORAGE_DIRECTORIES.get(recorder):
        return tuple(name for name in directories if not storage_pattern.fullmatch(name))
    return directories


def _parse_with_heuristics(path: Path, parts: PathParts) -> ParsedPath:
    directory = parse_directory(parts[:-1])
    name = parse_name(remove_suffix(parts[-1]), directory.nearby_units)
    file = ParsedPath(path, parts, directory.location, name.start_time, name.end_time)
    file.channel = name.channel
    file.label = name.label
    file.has_serial = name.has_serial
    # In `door/videos/2027-01-02`, the parent of the date directory is not a camera.
    is_camera_tree = directory.is_dated and not is_common_word("".join(directory.location[-1:]))
    file.is_recognized = is_camera_tree or bool(name.channel)
    if not name.start_time:
        file.start_time, file.end_time = directory.time_range
        file.has_directory_time = bool(file.start_time)
    elif _is_camera_number(directory, name.start_time):
        file.location += (directory.name,)
    return file


def _is_camera_number(directory: ParsedDirectory, start_time: datetime) -> bool:
    """Return True if `directory`, such as `2027-01-02/03`, is not the hour of `start_time`."""
    if len(directory.units) != 4 or not re.fullmatch(r"\d\d", directory.name) or start_time.tzinfo:
        return False
    # A recording may be stored under the hour in which it ended.
    return directory.units[3] not in (start_time.hour, (start_time + timedelta(minutes=1)).hour)


def _replace_times(
    file: ParsedPath, start_time: datetime, end_time: datetime | None, directory_count: int
) -> ParsedPath:
    file = replace(file, start_time=start_time, end_time=end_time, is_named_by_end=False)
    file.has_serial = False
    file.has_directory_time = False
    if directory_count and not file.camera:
        file.location = _get_location(file.parts, directory_count)
        file.is_recognized = True
    return file


def _get_location(parts: PathParts, directory_count: int) -> PathParts:
    """Return a file's location above the last `directory_count` directories."""
    ancestor = parse_directory(parts[: -directory_count - 1])
    return get_location_above_dates(ancestor) if directory_count else ancestor.location


def _find_time_units(parts: PathParts) -> tuple[int, ...]:
    """Return the year, month and so on, from a path's directories or else its nearest date."""
    directory = parse_directory(parts[:-1])
    if len(directory.nearby_units) >= 3:
        return directory.units
    dates = (parse_fields(_DATE.search(part)) for part in reversed(parts))
    date = next(filter(None, dates), None)
    return directory.nearby_units or (tuple(date.values()) if date else directory.units)
