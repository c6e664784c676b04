"""Assigning a camera name to every file, by comparing all the parsed paths."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from itertools import combinations, pairwise
from pathlib import Path
from xml.etree import ElementTree

from ctxviolence.cameras.naming.heuristics import is_numbered_camera
from ctxviolence.cameras.naming.path_parser import (
    SUBSTREAM_SUFFIX,
    ParsedPath,
    PathParts,
    has_time_overlap,
)
from ctxviolence.cameras.naming.selection import escape_name

_MAX_SINGLE_FILE_CAMERAS = 16  # a greater number of unique labels are file ids, not cameras


@dataclass(eq=False)
class _CameraGroup:
    """Files that are certainly from one camera."""

    location: PathParts  # their directories, then the camera or channel in their names, if any
    name_index: int  # the index in `location` at which `name` starts
    name: str
    root_index: int  # the index of the highest directory that may name a camera of the model
    is_recognized: bool
    is_channel: bool
    files: list[ParsedPath] = field(default_factory=list)


def assign_cameras(
    parsed_paths: Sequence[ParsedPath], known_cameras: Collection[str]
) -> dict[ParsedPath, str]:
    """Return the camera of every file. `known_cameras` are a model's cameras, case-folded."""
    cameras = {file: file.explicit_camera or "" for file in parsed_paths}
    cameras |= _separate_lenses(parsed_paths)
    groups = _group_files([f for f in parsed_paths if not f.explicit_camera], known_cameras)
    _apply_known_names(groups, known_cameras)
    groups_by_name = defaultdict(list)
    for group in groups:
        groups_by_name[group.name.casefold()].append(group)
    for name, colliding_groups in groups_by_name.items():
        if _has_distinct_cameras(colliding_groups, name in known_cameras):
            _disambiguate_names(colliding_groups)
    for group in groups:
        cameras.update(dict.fromkeys(group.files, group.name))
    # The name is written to databases and file names, which require valid Unicode.
    escaped_names = {
        name: name if name.casefold() in known_cameras else escape_name(name)
        for name in {*cameras.values()}
    }
    return {file: escaped_names[name] for file, name in cameras.items()}


def assign_axis_sources(parsed_paths: Sequence[ParsedPath]) -> None:
    """Append to an Axis file's `camera` any sensor number but 1, and the suffix of a sub-stream.

    The paths of a device's sensors and streams differ only in random ids, so its metadata is read.
    A sub-stream is one that the same sensor recorded in parallel with a wider one.
    """
    read_metadata = cache(_read_axis_metadata)
    streams_by_camera = defaultdict[str, dict[int, list[ParsedPath]]](dict)
    for file in parsed_paths:
        if file.recorder == "Axis":
            source, width = read_metadata(file.path.parent / ".." / "recording.xml")
            file.camera = file.camera if source == "1" else f"{file.camera}_{source}"
            if width:
                streams_by_camera[f"{file.camera}"].setdefault(width, []).append(file)
    for camera, streams in streams_by_camera.items():
        main_files = streams.pop(max(streams))
        for files in streams.values():
            if has_time_overlap(files, main_files):
                for file in files:
                    file.camera = camera + SUBSTREAM_SUFFIX


def _read_axis_metadata(path: Path) -> tuple[str, int]:
    """Return the source token and the frame width, or "1" and 0 if `path` is not readable."""
    with suppress(OSError, ValueError, ElementTree.ParseError):
        root = ElementTree.parse(path)
        source = root.findtext("SourceToken", "").strip()
        return source or "1", int(root.findtext(".//Width") or 0)
    return "1", 0


def _separate_lenses(parsed_paths: Sequence[ParsedPath]) -> dict[ParsedPath, str]:
    """Append the lens or channel to an explicit name that covers several simultaneous ones."""
    # A recorder's first lens may have no name.
    files = [f for f in parsed_paths if f.explicit_camera and (f.source_name or f.recorder)]
    sources_by_start = defaultdict(set)
    sources_by_location: dict[tuple[str | None, PathParts], dict[str, list[ParsedPath]]] = {}
    for file in files:
        source = file.source_name.casefold()
        files_by_source = sources_by_location.setdefault((file.explicit_camera, file.location), {})
        files_by_source.setdefault(source, []).append(file)
        if file.start_time and source:
            sources_by_start[file.explicit_camera, file.start_time].add(source)
    shared_names = {name for (name, _), sources in sources_by_start.items() if len(sources) > 1}
    for (name, _), files_by_source in sources_by_location.items():
        if any(has_time_overlap(*pair) for pair in combinations(files_by_source.values(), 2)):
            shared_names.add(name)
    return {
        file: f"{file.explicit_camera}/{file.source_name}"
        for file in files
        if file.explicit_camera in shared_names and file.source_name
    }


def _group_files(files: Sequence[ParsedPath], known_cameras: Collection[str]) -> list[_CameraGroup]:
    labelled_locations = _find_locations_with_camera_labels(files, known_cameras)
    groups: dict[tuple[object, ...], _CameraGroup] = {}
    for file in files:
        is_camera_label = file.label and (
            file.location in labelled_locations or file.label.casefold() in known_cameras
        )
        source_name = file.camera or file.channel or (file.label if is_camera_label else None)
        key = file.location, source_name, file.root_depth, file.is_recognized
        if key not in groups:
            groups[key] = _create_group(file, source_name)
        groups[key].files.append(file)
    return list(groups.values())


def _create_group(file: ParsedPath, source_name: str | None) -> _CameraGroup:
    location = file.location or ("camera",)  # for files in the filesystem root
    root_index = max(min(file.root_depth, len(location)) - 1, 0)
    if source_name and source_name.casefold() != location[-1].casefold():
        location += (source_name,)
    if file.channel:
        index = max(len(location) - 2, 0)
        return _CameraGroup(location, index, "/".join(location[index:]), root_index, True, True)
    is_recognized = file.is_recognized or bool(source_name)
    index = len(location) - 1 if is_recognized else min(file.root_depth, len(location) - 1)
    return _CameraGroup(location, index, location[index], root_index, is_recognized, False)


def _find_locations_with_camera_labels(
    files: Iterable[ParsedPath], known_cameras: Collection[str]
) -> set[PathParts]:
    """Return the locations whose files have labels that differ, as in `door_…` and `yard_…`."""
    labels_by_location = defaultdict(list)
    for file in files:
        if file.label and not (file.location and file.location[-1].casefold() in known_cameras):
            labels_by_location[file.location].append((file.label.casefold(), file.start_time))
    return {key for key, labels in labels_by_location.items() if _has_camera_labels(labels)}


def _has_camera_labels(labels_and_times: list[tuple[str, datetime | None]]) -> bool:
    labels = {label for label, _ in labels_and_times}
    times = [time for _, time in labels_and_times if time]
    if len(labels) < len(labels_and_times) or len(set(times)) < len(times):
        return len(labels) > 1
    # With one file for every label, the labels may be sequence numbers or ids.
    are_ids = len(labels) > _MAX_SINGLE_FILE_CAMERAS or all(map(str.isdigit, labels))
    return len(labels) > 1 and (not are_ids or all(map(is_numbered_camera, labels)))


def _apply_known_names(groups: Sequence[_CameraGroup], known_cameras: Collection[str]) -> None:
    """Rename each group if a suffix of its location, or else a directory, is a known camera."""
    locations_by_prefix = defaultdict(set)
    for group in groups:
        if group.is_recognized:
            for length in range(1, len(group.location) + 1):
                locations_by_prefix[group.location[:length]].add(group.location)
    for group in groups:
        indices = range(len(group.location))
        candidates = [(index, "/".join(group.location[index:])) for index in indices]
        candidates += [
            (index, group.location[index])
            for index in reversed(indices[group.root_index :])
            # A directory that contains several of a recorder's cameras names none of them.
            if not group.is_recognized or len(locations_by_prefix[group.location[: index + 1]]) == 1
        ]
        matches = ((i, name) for i, name in candidates if name.casefold() in known_cameras)
        group.name_index, group.name = next(matches, (group.name_index, group.name))


def _has_distinct_cameras(groups: Sequence[_CameraGroup], is_known: bool) -> bool:
    """Return True if `groups`, which have the same name, are from different cameras."""
    times_by_location: dict[PathParts, list[datetime]] = {}
    for group in groups:
        times = [file.start_time.replace(tzinfo=None) for file in group.files if file.start_time]
        times_by_location.setdefault(_fold_case(group.location), []).extend(times)
    if len(times_by_location) == 1:
        return False
    first = groups[0]
    if is_known:
        return first.is_channel and first.name == first.location[-1]
    is_numbered = first.is_channel or first.name.isdigit() or is_numbered_camera(first.name)
    if is_numbered and all(group.is_recognized for group in groups):
        return True
    # One camera does not write to two directories during the same period.
    periods = sorted((min(times), max(times)) for times in times_by_location.values() if times)
    return any(later[0] <= earlier[1] for earlier, later in pairwise(periods))


def _disambiguate_names(groups: Sequence[_CameraGroup]) -> None:
    """Prefix each name with the directories in which the locations of `groups` differ."""
    levels = list(zip(*(_fold_case(group.location) for group in groups), strict=False))
    common_depth = next((i for i, names in enumerate(levels) if len(set(names)) > 1), len(levels))
    for group in groups:
        group.name = "/".join(group.location[min(common_depth, group.name_index) :])


def _fold_case(location: PathParts) -> PathParts:
    return tuple(map(str.casefold, location))
