"""Finding the recordings and streams that the user named, with their cameras and start times."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ctxviolence.cameras.naming import NamedRecording, NamingOptions, SourceFiles, name_recordings
from ctxviolence.support.errors import OptionError, VideoError
from ctxviolence.support.files import PathLike, hash_value
from ctxviolence.video import formats
from ctxviolence.video.discovery import discover_videos
from ctxviolence.video.reader import VideoReader

Sources = PathLike | Iterable[PathLike]
NamedPath = tuple[str | None, Path]


@dataclass
class RecordingListing:
    """Every file under `roots` belongs to a recording, or is listed with a reason or a cause."""

    recordings: list[NamedRecording] = field(default_factory=list)  # by camera and time
    not_footage: dict[Path, str] = field(default_factory=dict)
    unreadable: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    input_order: list[Path] = field(default_factory=list)
    roots: list[Path] = field(default_factory=list)  # the paths that were searched


def split_sources(sources: Sources) -> tuple[list[NamedPath], dict[str, str]]:
    """Split `[NAME=]PATH` and `[NAME=]URL` into (name, path) pairs and URLs by camera name."""
    paths: list[NamedPath] = []
    urls: dict[str, str] = {}
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        text = os.fspath(source)
        match = None if os.path.lexists(text) else re.fullmatch(r"([^=:/\\]+)=(.+)", text)
        name, location = match.groups() if match else (None, text)
        if formats.is_stream_url(location):
            if not name:
                name = make_stream_name(location)
                if name in urls:  # the same URL was given twice
                    name += f"-{len(urls)}"
            if name.casefold() in map(str.casefold, urls):
                raise OptionError(f"two streams are named {name}; camera names must be unique")
            urls[name] = location
        elif re.search(r"\w:/+.*@|://", location) and not os.path.lexists(location):
            # The message omits the URL, which may contain a password.
            raise OptionError("a stream's URL must start with rtsp://, http:// or https://")
        else:
            paths.append((name, Path(location)))
    return paths, urls


def make_stream_name(url: str) -> str:
    """Return the default camera name for `url`, which does not depend on its credentials."""
    # Four hex digits distinguish a site's cameras, and cannot reveal a password in the query.
    return f"stream-{hash_value(url.rpartition('@')[2].rpartition('://')[2])[:4]}"


def parse_path_sources(sources: Sources) -> list[NamedPath]:
    """Return the (name, path) pairs of `sources`, which must have some, and no stream."""
    paths, urls = split_sources(sources)
    if urls or not paths:
        raise OptionError("give video files or directories; for a live stream use 'watch'")
    return paths


def list_recordings(
    paths: Sequence[NamedPath], known_cameras: Collection[str], naming: NamingOptions
) -> RecordingListing:
    """Search `paths`, and infer each recording's camera. `known_cameras` are those of a model."""
    listing = RecordingListing(roots=[root for _, root in paths])
    sources = []
    for name, root in paths:
        videos = [root]
        if root.is_dir():
            discovery = discover_videos(root)
            if not (discovery.videos or discovery.unreadable):
                raise VideoError("the directory contains no videos", root)
            videos = discovery.videos
            listing.not_footage |= discovery.ignored
            listing.unreadable |= discovery.unreadable
        listing.input_order += videos
        sources.append(SourceFiles(name, root, videos))
    named = name_recordings(
        sources,
        naming,
        known_cameras=known_cameras,
        read_creation_time=lambda path: VideoReader(path).read_creation_time(),
        read_duration=lambda path: VideoReader(path).estimate_duration(),
    )
    listing.not_footage |= named.duplicates
    # A file that was given twice may have two spellings.
    skipped_paths = set(map(os.path.abspath, named.duplicates))
    listing.input_order = [
        path
        for path in listing.input_order
        if os.path.abspath(path) not in skipped_paths  # noqa: PTH100
    ]
    listing.recordings = named.recordings
    listing.notes = named.notes
    return listing
