"""Naming all the recordings of one command, and omitting the files that duplicate others."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from ctxviolence.cameras.naming.cameras import assign_axis_sources, assign_cameras
from ctxviolence.cameras.naming.heuristics import parse_directory
from ctxviolence.cameras.naming.path_parser import (
    ParsedPath,
    PathParts,
    apply_layout,
    apply_time_format,
    parse_path,
)
from ctxviolence.cameras.naming.patterns import NamingOptions
from ctxviolence.cameras.naming.repeated_hour import assign_utc_offsets
from ctxviolence.cameras.naming.selection import (
    NamedRecording,
    escape_name,
    format_file_count,
    sort_recordings,
)
from ctxviolence.support.errors import OptionError
from ctxviolence.support.intervals import Interval, IntervalSet
from ctxviolence.video.formats import MediaFragment

# Two streams of one camera are cut at different keyframes, so their boundaries differ.
_BOUNDARY_TOLERANCE_SECONDS = 3
# A file whose successor starts within this time is assumed to be contiguous, and is not opened.
_MAX_SEGMENT_SECONDS = 15

DurationReader = Callable[[Path], float]  # returns seconds, or 0 if unknown


class SourceFiles(NamedTuple):
    """A file or directory from the user's input, with the recordings that it contains."""

    camera: str | None  # from NAME=PATH
    root: Path
    paths: Sequence[Path]


@dataclass(frozen=True)
class NamingResult:
    recordings: list[NamedRecording]  # unique, in the order of `sort_recordings`
    notes: list[str]  # for the user
    duplicates: dict[Path, str]  # the omitted files, with the reasons


def name_recordings(
    sources: Iterable[tuple[str | None, Path, Sequence[Path]]],
    naming: NamingOptions,
    *,
    known_cameras: Collection[str] = (),
    read_creation_time: Callable[[Path], str | None] = lambda path: None,
    read_duration: DurationReader = lambda path: 0,
) -> NamingResult:
    """Infer the camera and time of every recording.

    Parameters
    ----------
    sources : iterable of SourceFiles
        All of the command's input, since some rules compare files with each other.
    naming : NamingOptions
        The user's options. A pattern that matches no file raises `OptionError`.
    known_cameras : collection of str
        The model's calibrated cameras, case-folded.
    read_creation_time : callable
        Returns the `creation_time` in a file's header. It is called only if the path has no time,
        or one in the repeated autumn hour that the modification time does not disambiguate.
    read_duration : callable
        Returns a file's duration in seconds, or 0. It is called only for a file that is named after
        its end, and to compare a sub-stream or an export with the main recordings.
    """
    source_files = [SourceFiles(*source) for source in sources]
    files, notes = _parse_sources(source_files, naming)
    _drop_false_offsets(files)
    _drop_false_channels(files)
    assign_axis_sources(files)
    cameras = assign_cameras(files, known_cameras)
    files_by_camera = defaultdict(list)
    for file, camera in cameras.items():
        files_by_camera[camera.casefold()].append(file)
    read_header_time = cache(lambda path: _parse_header_time(read_creation_time(path)))
    inferred_count = 0
    for camera_files in files_by_camera.values():
        _drop_shared_directory_times(camera_files)
        for file in camera_files:
            file.start_time = file.start_time or read_header_time(file.path)
        inferred_count += assign_utc_offsets(camera_files, naming.zone, read_header_time)
    if inferred_count:
        notes.append(
            f"{format_file_count(inferred_count)} started in the hour that the clock change "
            "repeats; the UTC offset was inferred from adjacent files, and may be off by an hour"
        )
    for file in files:
        if file.is_named_by_end and file.start_time and (duration := read_duration(file.path)):
            file.end_time = file.start_time
            file.start_time -= timedelta(seconds=duration)
    # A site's patterns also yield single files, but those have a camera name.
    requested_paths = {source.root for source in source_files if not source.camera}
    duplicates = {
        file.path: reason
        for file, reason in _find_duplicates(files, read_duration).items()
        if file.path not in requested_paths
    }
    recordings = [
        NamedRecording(file.path, cameras[file], file.start_time, file.end_time)
        for file in files
        if file.path not in duplicates
    ]
    return NamingResult(sort_recordings(recordings), notes, duplicates)


def _parse_sources(
    sources: list[SourceFiles], naming: NamingOptions
) -> tuple[list[ParsedPath], list[str]]:
    entries: dict[PathParts, tuple[SourceFiles, Path]] = {}
    for source in sorted(sources, key=lambda s: bool(s.camera)):  # NAME=PATH takes precedence
        entries.update((_split_path(path), (source, path)) for path in source.paths)
    files = [parse_path(path, _strip_fragment(path, parts)) for parts, (_, path) in entries.items()]
    files, notes = _apply_patterns(files, naming)
    split_root = cache(_split_path)
    for file, (source, _) in zip(files, entries.values(), strict=True):
        root = split_root(source.root)
        directories = file.parts[:-1]
        input_directory = root if directories[: len(root)] == root else directories
        file.root_depth = len(parse_directory(input_directory).location)
        file.explicit_camera = source.camera or file.explicit_camera
    return files, notes


def _apply_patterns(
    files: list[ParsedPath], naming: NamingOptions
) -> tuple[list[ParsedPath], list[str]]:
    notes: list[str] = []
    if layout := naming.parsed_layout:
        option = f"--layout {layout.text!r}"
        files = _apply_pattern(files, partial(apply_layout, layout=layout), option, notes)
    utc_flags = [file.start_time is not None and file.start_time.tzinfo is UTC for file in files]
    if pattern := naming.parsed_time_format:
        option = f"--time-format {pattern.text!r}"
        files = _apply_pattern(files, partial(apply_time_format, pattern=pattern), option, notes)
    for was_utc, file in zip(utc_flags, files, strict=True):
        if was_utc and file.start_time and not file.start_time.tzinfo:
            notes.append(
                f"the pattern parses {escape_name(file.path)} as local time, but such paths are "
                "usually in UTC; if so, omit --time-format"
            )
            break
    return files, notes


def _apply_pattern(
    files: list[ParsedPath],
    reparse: Callable[[ParsedPath], ParsedPath | None],
    option: str,
    notes: list[str],
) -> list[ParsedPath]:
    pairs = [(file, reparse(file)) for file in files]
    if unmatched := [original for original, reparsed in pairs if reparsed is None]:
        example = escape_name(os.path.abspath(unmatched[0].path))  # noqa: PTH100
        if len(unmatched) == len(files):
            raise OptionError(
                f"{option} matches no file, such as {example}. It must match the whole name, and "
                "any directories directly above it; if it has no date, the path must contain one, "
                "year first"
            )
        notes.append(
            f"{option} does not match {len(unmatched):,} of {format_file_count(len(files))}, "
            f"such as {example}; the built-in rules parse those"
        )
    return [reparsed or original for original, reparsed in pairs]


def _split_path(path: Path) -> PathParts:
    # Symlinks are not resolved, since a link's name is often the camera's.
    return tuple(filter(None, os.path.abspath(path).split(os.sep)))  # noqa: PTH100, PTH206


def _strip_fragment(path: Path, parts: PathParts) -> PathParts:
    """Remove a media fragment, such as `#track=2`, from the last of `parts`."""
    if "#" not in path.name:
        return parts
    return (*parts[:-1], MediaFragment.from_path(path).source_path.name)


def _drop_false_offsets(files: Sequence[ParsedPath]) -> None:
    """Treat `-0500` as a serial number, not a UTC offset, beside files that have `-0499` there."""
    serial_locations = {file.location for file in files if file.has_serial}
    for file in files if serial_locations else ():
        is_west = file.start_time and (file.start_time.utcoffset() or timedelta()) < timedelta()
        if file.start_time and is_west and file.location in serial_locations:
            file.start_time = file.start_time.replace(tzinfo=None)
            file.end_time = None


def _drop_false_channels(files: Sequence[ParsedPath]) -> None:
    """Treat `12-10-…` as movie 10 of event 12, not as camera 12, beside files of Motion 5."""
    locations = {file.location for file in files if file.recorder == "Motion 5"}
    for file in files:
        if file.recorder == "Motion" and file.location in locations and len(file.channel or "") > 1:
            file.channel = None


def _drop_shared_directory_times(camera_files: Sequence[ParsedPath]) -> None:
    """Clear a start time that comes from a directory with several of `camera_files` in it."""
    files = [file for file in camera_files if file.has_directory_time]
    names_by_directory = defaultdict(set)
    for file in files:
        names_by_directory[file.parts[:-1]].add(file.parts[-1])
    for file in files:
        if len(names_by_directory[file.parts[:-1]]) > 1:
            file.start_time = None
            file.end_time = None


def _parse_header_time(text: str | None) -> datetime | None:
    with suppress(ValueError):
        # A recorder whose clock was never set writes 1970 or 1904.
        if text and 1990 < (time := datetime.fromisoformat(text.strip())).year < 2200:
            return time
    return None


def _find_duplicates(
    files: Sequence[ParsedPath], read_duration: DurationReader
) -> dict[ParsedPath, str]:
    """Return the files to skip, each with the reason. Their times must have UTC offsets."""
    reasons = {file: "a preview or motion mask" for file in files if file.is_derived}
    footage = [file for file in files if not file.is_derived]
    reasons |= dict.fromkeys(_find_repeated_events(footage), "a second copy of an event")
    files_by_source = defaultdict(list)
    for file in footage:
        if file.start_time:
            files_by_source[file.source_key].append(file)
    for source_files in files_by_source.values():
        for file in _find_covered_files(source_files, read_duration):
            kind = "a sub-stream" if file.is_substream else "an export"
            reasons[file] = f"{kind} of footage that is also in the main recordings"
    return reasons


def _find_repeated_events(files: Sequence[ParsedPath]) -> Iterator[ParsedPath]:
    """Yield all but the preferred form of each ZoneMinder event, which has one directory."""
    ranks_by_directory = defaultdict[PathParts, dict[ParsedPath, int]](dict)
    for file in files:
        if file.event_rank is not None:
            ranks_by_directory[file.parts[:-1]][file] = file.event_rank
    for ranks in ranks_by_directory.values():
        yield from (file for file, rank in ranks.items() if rank > min(ranks.values()))


def _find_covered_files(
    files: list[ParsedPath], read_duration: DurationReader
) -> Iterator[ParsedPath]:
    """Yield one camera's sub-stream files and exports whose whole interval is in its main files."""
    main_files = [file for file in files if not (file.is_substream or file.is_export)]
    if len(main_files) in (0, len(files)):
        return
    main_intervals = list(_get_intervals(main_files, read_duration).values())
    coverage = IntervalSet(main_intervals, lambda gap: gap <= _BOUNDARY_TOLERANCE_SECONDS).intervals
    intervals = _get_intervals([file for file in files if file.is_substream], read_duration)
    for export in (file for file in files if file.is_export):
        intervals |= _get_intervals([export], read_duration)
    for file, (start, stop) in intervals.items():
        index = bisect_right(coverage, start + _BOUNDARY_TOLERANCE_SECONDS, key=lambda i: i[0]) - 1
        if index >= 0 and coverage[index][1] > max(start, stop - _BOUNDARY_TOLERANCE_SECONDS):
            yield file


def _get_intervals(
    files: list[ParsedPath], read_duration: DurationReader
) -> dict[ParsedPath, Interval]:
    """Return the intervals of one stream's files in order, except those of unknown duration."""
    start_times = {file: file.start_time.timestamp() for file in files if file.start_time}
    sorted_files = sorted(start_times, key=start_times.__getitem__)
    intervals = {}
    for file, next_file in zip_longest(sorted_files, sorted_files[1:]):
        start = start_times[file]
        if file.end_time:
            stop = file.end_time.timestamp()
        elif next_file and 0 < start_times[next_file] - start <= _MAX_SEGMENT_SECONDS:
            stop = start_times[next_file]
        else:
            stop = start + read_duration(file.path)
        if stop > start:
            intervals[file] = start, stop
    return intervals
