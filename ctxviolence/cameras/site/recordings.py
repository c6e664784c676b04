"""Listing the recordings of a site's cameras."""

import glob
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from ctxviolence.cameras.naming import NamedRecording, NamingOptions, sort_recordings
from ctxviolence.cameras.naming.patterns import PathLayout
from ctxviolence.cameras.recordings.index import Recording
from ctxviolence.cameras.site.config import Camera, Site, get_camera
from ctxviolence.cameras.sources import (
    RecordingListing,
    Sources,
    list_recordings,
    parse_path_sources,
)
from ctxviolence.support.errors import OptionError, VideoError
from ctxviolence.support.files import make_absolute
from ctxviolence.video import formats

_PLACEHOLDER_PATTERN = re.compile(r"\{[^{}]*\}|\*")


class PathPattern:
    """A camera's `recordings`: a directory, or a path that contains `--layout` fields and `*`.

    An unknown field raises `OptionError`.
    """

    def __init__(self, pattern: Path, camera: str) -> None:
        parts = [part.replace("{camera}", camera) for part in pattern.parts]
        variable_indices = (i for i, part in enumerate(parts) if re.search(r"[{}*]", part))
        literal_count = next(variable_indices, len(parts))
        self.root = Path(*parts[:literal_count])
        self._variable_parts = parts[literal_count:]
        text = "/".join(self._variable_parts).replace("{any}", "*")
        self.layout = PathLayout(text) if re.search(r"[{}]", text) else None

    def find_matches(self) -> list[Path]:
        """Return the matching files and directories, without searching those of other cameras."""
        if not self._variable_parts:
            return [self.root] if self.root.exists() else []
        literals = map(glob.escape, _PLACEHOLDER_PATTERN.split("/".join(self._variable_parts)))
        suffix = "*" if self.layout else ""  # a layout may omit the file suffix
        glob_pattern = re.sub(r"\*+", "*", "*".join(literals) + suffix)
        return [path for path in sorted(self.root.glob(glob_pattern)) if self._is_match(path)]

    def _is_match(self, path: Path) -> bool:
        if any(map(formats.is_hidden_name, path.relative_to(self.root).parts)):
            return False
        return self.layout is None or self.layout.match_path(path.parts) is not None


def create_recording(file: NamedRecording, site: Site | None) -> Recording:
    ignored_areas = get_camera(site, file.camera).ignore
    return Recording(make_absolute(file.path), file.camera, file.start_time, ignore=ignored_areas)


def describe_unknown_cameras(files: Iterable[NamedRecording], site: Site | None) -> list[str]:
    """Return a note if any of `files` is from a camera that `site` does not define."""
    defined = set(map(str.casefold, site.cameras if site else ()))
    names = ", ".join(dict.fromkeys(f.camera for f in files if f.camera.casefold() not in defined))
    note = f"the site has no camera {names}, so no ignored areas apply; name it as NAME=PATH"
    return [note] if site and names else []


def list_footage(
    sources: Sources | None,
    site: Site | None,
    known_cameras: Collection[str],
    naming: NamingOptions,
) -> RecordingListing:
    """List `sources`, or else the recordings of `site`. `known_cameras` are those of a model."""
    if sources or site is None:
        names = {*known_cameras, *map(str.casefold, site.cameras if site else ())}
        return list_recordings(parse_path_sources(sources or ()), names, naming)
    listings = [list_camera_recordings(c, naming) for c in site.cameras.values() if c.recordings]
    if not listings:
        raise OptionError('no camera of the site has recordings; add recordings = "PATH" to one')
    merged = RecordingListing()
    camera_by_path: dict[Path, str] = {}
    for listing in listings:
        for file in listing.recordings:
            if (first_camera := camera_by_path.setdefault(file.path, file.camera)) != file.camera:
                raise OptionError(
                    f"{file.path} matches the recordings of both {first_camera} and {file.camera}; "
                    "give each camera a separate directory or pattern"
                )
        merged.recordings += listing.recordings
        merged.not_footage |= listing.not_footage
        merged.unreadable |= listing.unreadable
        merged.notes += listing.notes
        merged.roots += listing.roots
    return replace(merged, recordings=sort_recordings(merged.recordings))


def list_camera_recordings(camera: Camera, naming: NamingOptions) -> RecordingListing:
    """List a camera's recordings. If it has none, mark it unreadable, so that others continue."""
    assert camera.recordings
    pattern = PathPattern(camera.recordings, camera.name)
    paths = [
        p for p in pattern.find_matches() if p == pattern.root or not p.is_dir() or any(p.iterdir())
    ]
    # A pattern that matches directories only selects them; the times come from the file names.
    if pattern.layout and not any(path.is_dir() for path in paths):
        naming = replace(naming, layout=pattern.layout.text)
    listing = RecordingListing()
    cause = f"the camera {camera.name} has no recordings there"
    try:
        if paths:
            listing = list_recordings([(camera.name, path) for path in paths], (), naming)
    except VideoError as error:
        cause = str(error)
    if not (listing.recordings or listing.unreadable):
        listing.unreadable[camera.recordings] = cause
    return replace(listing, roots=[pattern.root])
