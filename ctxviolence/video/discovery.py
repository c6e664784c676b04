"""Searching a directory tree for videos, and accounting for every other file in it."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import av
from av.container import InputContainer

from ctxviolence.support.errors import VideoError
from ctxviolence.video import formats
from ctxviolence.video.container import describe_error, list_video_tracks, open_container

HIDDEN_REASON = "hidden, or left by the operating system"

_NON_VIDEO_SUFFIX = re.compile(
    r"\.(txt|md|csv|tsv|json|jsonl|xml|ya?ml|ini|cfg|conf|log|html?|srt|vtt|smi|m3u8?|mpd"
    r"|pdf|docx?|xlsx?|od[st]|pptx?|db|sqlite3?|db-wal|db-shm|db-journal|idx|np[yz]|pt|pkl|mat"
    r"|wav|mp3|aac|m4a|flac|heic|svg|ico|thm|dll|zip|7z|rar|tar|gz|tgz)"
)
_MIN_VIDEO_BYTES = 1024
_BINARY_BYTE = re.compile(rb"[\x00-\x08]")


@dataclass
class DiscoveredFiles:
    """A directory's contents. Each entry is part of a video, or is listed with a reason."""

    videos: list[Path] = field(default_factory=list)
    ignored: dict[Path, str] = field(default_factory=dict)
    unreadable: dict[Path, str] = field(default_factory=dict)  # these could be videos


def discover_videos(root: Path) -> DiscoveredFiles:
    """Search `root` recursively, following symbolic links."""
    files = DiscoveredFiles()
    pending = [(root, frozenset[str]())]
    while pending:
        directory, ancestors = pending.pop()
        if (real_path := os.path.realpath(directory)) in ancestors:
            continue  # a cycle of symbolic links
        try:
            subdirectories = _search_directory(directory, files)
            pending += [(path, ancestors | {real_path}) for path in subdirectories]
        except OSError as error:
            files.unreadable[directory] = f"the folder cannot be read ({describe_error(error)})"
    files.videos.sort(key=formats.get_natural_sort_key)
    return DiscoveredFiles(
        files.videos, _sort_by_path(files.ignored), _sort_by_path(files.unreadable)
    )


def _search_directory(directory: Path, files: DiscoveredFiles) -> Iterator[Path]:
    """Add the files in `directory` to `files`, and yield the subdirectories to search."""
    images, init_names = formats.list_directory(directory)
    if images.is_single_clip:
        files.videos.append(directory)
    else:
        files.videos += [directory / pattern for pattern in images.sequences]
    reasons = images.ignored | dict.fromkeys(init_names, "the init file of fragments")
    frame_names = {name for names in images.sequences.values() for name in names}
    with os.scandir(directory) as all_entries:
        entries = {entry.name: entry for entry in all_entries if entry.name not in frame_names}
    if "archive.db" in entries or {"incidents.csv", "review.html"} <= entries.keys():
        reasons["clips"] = "the clips of a scan"
    for name, entry in entries.items():
        if reason := HIDDEN_REASON if formats.is_hidden_name(name) else reasons.get(name):
            files.ignored[directory / name] = reason
        elif formats.is_directory(entry):
            yield directory / name
        else:
            _add_file(directory / name, files)


def _add_file(path: Path, files: DiscoveredFiles) -> None:
    try:
        if reason := _get_ignore_reason(path):
            files.ignored[path] = reason
        else:
            files.videos.append(path)
    except (OSError, VideoError) as error:
        is_broken_link = os.path.lexists(path) and not os.path.exists(path)  # noqa: PTH110
        files.unreadable[path] = "it is a broken link" if is_broken_link else describe_error(error)


def _get_ignore_reason(path: Path) -> str | None:
    """Return None for a video. Raises `OSError` or `VideoError` if the file cannot be read."""
    suffix = path.suffix.lower()
    non_video_reason = f"not video ({suffix or 'no extension'})"
    if _NON_VIDEO_SUFFIX.fullmatch(suffix):
        return non_video_reason
    if not stat.S_ISREG(path.stat().st_mode):
        if suffix in formats.VIDEO_SUFFIXES:
            raise VideoError("it is not an ordinary file")
        return non_video_reason
    if not os.access(path, os.R_OK):
        raise VideoError("it cannot be opened; check its permissions")
    if suffix not in formats.VIDEO_SUFFIXES:
        return None if _has_video_content(path) else non_video_reason
    init_path = formats.find_init_file(path)
    header = init_path.read_bytes() if init_path else b""
    is_audio_only = b"soun" in header and b"vide" not in header
    return "a fragment of sound" if is_audio_only else None


def _has_video_content(path: Path) -> bool:
    """Probe a file whose suffix is unknown."""
    with path.open("rb") as file:
        header = file.read(_MIN_VIDEO_BYTES)
    if not header:
        return False
    try:
        with open_container(path) as (container, _):
            return bool(list_video_tracks(container)) and not _is_still_image(container)
    except av.FFmpegError:
        if len(header) < _MIN_VIDEO_BYTES or not _BINARY_BYTE.search(header):
            return False
        raise VideoError(
            "its format is unknown; if it is a recording, export it as MP4 with its maker's player"
        ) from None


def _is_still_image(container: InputContainer) -> bool:
    """Return True for a file of one image. Concatenated images count as a video."""
    if not container.format.name.endswith(("image2", "_pipe")):
        return False
    return sum(packet.size > 0 for packet in islice(container.demux(), 2)) < 2


def _sort_by_path(reasons: dict[Path, str]) -> dict[Path, str]:
    return {path: reasons[path] for path in sorted(reasons, key=str)}
