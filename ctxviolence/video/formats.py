"""Supported formats and limits, and the files that a video's path denotes.

A path may name a file, an image sequence (a directory, or a pattern such as `a_*.png`), an MP4
fragment whose header is in a separate init file, or a `MediaFragment` of any of these.
"""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from ctxviolence.support.errors import VideoError

VIDEO_SUFFIXES = frozenset(
    {
        *(".264", ".265", ".3g2", ".3gp", ".asf", ".avi", ".dav", ".divx", ".dv", ".f4v", ".flv"),
        *(".gif", ".h264", ".h265", ".hevc", ".m1v", ".m2t", ".m2ts", ".m2v", ".m4s", ".m4v"),
        *(".mjpeg", ".mjpg", ".mkv", ".mod", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf"),
        *(".ogv", ".qt", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
    }
)
IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})

# Self-contained formats only: a playlist or concat script would make FFmpeg open what it names.
DEMUXERS = (
    "asf,avi,dhav,dv,flv,gif,h264,hevc,hxvs,ivf,m4v,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,"
    "mxf,nut,ogg,yuv4mpegpipe,image2,bmp_pipe,jpeg_pipe,png_pipe,tiff_pipe,webp_pipe"
)

MAX_PIXELS = 8192 * 8192
MAX_ASPECT_RATIO = 8
MAX_CLIP_SECONDS = 6 * 3600  # for a video that is embedded as one clip; scans have no limit

# Synology stores transcoded copies in @eaDir, and its recorder's previews in @SSRECMETA.
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "@ssrecmeta"}

_DECIMAL = r"[0-9]+(?:\.[0-9]+)?"
_MEDIA_FRAGMENT_PATTERN = re.compile(
    rf"(?s)(.+?)(?:#track=([0-9]+))?(?:#t=({_DECIMAL})(?:,({_DECIMAL}))?)?"
)

_DEFAULT_INIT_NAME = "init.mp4"
_INIT_NAME_PATTERN = re.compile("init(?:iali[sz]ation)?", re.IGNORECASE)
_MAX_INIT_BYTES = 2**16
_FRAGMENT_START_BOXES = {b"styp", b"sidx", b"moof", b"emsg", b"prft"}

_MIN_SEQUENCE_LENGTH = 5  # beside videos or subdirectories, fewer images than this are stills
_LAST_NUMBER_PATTERN = re.compile(r"(?s)(.*?)([0-9]+)([^0-9]*)")
_TIME_PATTERN = re.compile(
    r"(?<![0-9])(?:20\d\d\D?[01]\d\D?[0-3]\d\D{0,4}[0-2]\d\D?[0-5]\d\D?[0-5]\d"  # date and time
    r"|[0-2]\d[-_.:][0-5]\d[-_.:][0-5]\d(?!\d)"  # time of day
    r"|1\d{9})"  # Unix time
)
_SequenceKey = tuple[str, str]  # the prefix and suffix around the frame counter in a file's stem


@dataclass(frozen=True)
class MediaFragment:
    """A track (`a.mkv#track=2`) or segment (`a.mp4#t=10,20`), in W3C media fragment syntax.

    Its path is stored and printed like any other.
    """

    source_path: Path  # the file or image sequence
    track: int | None = None  # among the file's video tracks, from 1; None is the main track
    start: float = 0.0
    stop: float | None = None

    @staticmethod
    def from_path(path: Path) -> MediaFragment:
        """Parse `path`, unless a file with exactly that name exists."""
        if "#" not in path.name or os.path.lexists(path):
            return MediaFragment(path)
        match = _MEDIA_FRAGMENT_PATTERN.fullmatch(path.name)
        assert match
        name, track, start, stop = match.groups()
        return MediaFragment(
            path.with_name(name),
            int(track) if track else None,
            float(start or 0),
            float(stop) if stop else None,
        )

    @property
    def suffix(self) -> str:
        """The text after the file's name, which is empty if the entire video is selected."""
        track = "" if self.track is None else f"#track={self.track}"
        bounds = [self.start] if self.stop is None else [self.start, self.stop]
        segment = "#t=" + ",".join(f"{bound:.3f}".rstrip("0").rstrip(".") for bound in bounds)
        return track + (segment if any(bounds) else "")

    @property
    def path(self) -> Path:
        return self.source_path.with_name(self.source_path.name + self.suffix)


class ImageGroups(NamedTuple):
    """The names of a directory's images."""

    sequences: dict[str, list[str]]  # each video's frames in order, by a pattern such as `a_*.png`
    ignored: dict[str, str]  # the reason that each other image is not a frame
    is_single_clip: bool  # whether the directory has one sequence and no other video

    @property
    def single_clip_names(self) -> list[str]:
        return next(iter(self.sequences.values())) if self.is_single_clip else []


class DirectoryListing(NamedTuple):
    images: ImageGroups
    init_names: list[str]


def is_stream_url(text: object) -> bool:
    """Return True for a stream's URL, even if `Path` has collapsed its `//` to `/`."""
    return bool(re.match(r"(rtsps?|https?):/", str(text), re.IGNORECASE))


def is_hidden_name(name: str) -> bool:
    """Return True for a hidden file or directory, or for an operating system's metadata."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a symbolic link to itself
        return False


def is_frame_pattern(path: Path) -> bool:
    is_image = path.suffix.lower() in IMAGE_SUFFIXES
    return is_image and "*" in path.name and not os.path.lexists(path)


def get_natural_sort_key(path: Path | str) -> list[tuple[str, int]]:
    """Return a key that sorts `clip2` before `clip10`."""
    parts = re.findall(r"([^0-9]*)([0-9]*)", str(path))
    return [(text, int(number or -1)) for text, number in parts]


def list_video_files(path: Path) -> list[Path]:
    """Return the files whose bytes make up a video, in order."""
    source_path = MediaFragment.from_path(path).source_path
    is_sequence = is_frame_pattern(source_path) or source_path.is_dir()
    files = list_frame_files(source_path) if is_sequence else [source_path]
    # Reading a pipe or a device would block forever.
    if not all(file.is_file() for file in files) or (is_frame_pattern(source_path) and not files):
        raise FileNotFoundError(path)
    with suppress(VideoError):  # reported when the fragment is read
        if not is_sequence and (init_path := find_init_file(source_path)):
            return [init_path, source_path]
    return files


def list_frame_files(path: Path) -> list[Path]:
    """Return the frames, in order, of a single-clip directory or of a pattern like `a_*.png`."""
    if is_frame_pattern(path):
        names = _match_pattern(list_directory(path.parent).images, path.name)
        return [path.parent / name for name in names]
    return [path / name for name in list_directory(path).images.single_clip_names]


def list_directory(directory: Path) -> DirectoryListing:
    """List `directory`, cached until it changes, since it may contain a million files."""
    status = directory.stat()
    # A second change within the resolution of mtime is undetectable. FAT's resolution is 2 s.
    resolution_seconds = 0.02 if status.st_mtime_ns % 10**9 else 2
    is_recent = abs(time.time() - status.st_mtime) < resolution_seconds
    scan = _scan_directory.__wrapped__ if is_recent else _scan_directory
    return scan(directory, (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=32)
def _scan_directory(directory: Path, stat_signature: tuple[int, ...]) -> DirectoryListing:
    image_names = []
    video_names = []
    has_subdirectories = False
    with os.scandir(directory) as entries:
        for entry in (entry for entry in entries if not is_hidden_name(entry.name)):
            suffix = os.path.splitext(entry.name)[1].lower()  # noqa: PTH122 (a Path is far slower)
            if is_directory(entry):
                has_subdirectories = True
            elif suffix in IMAGE_SUFFIXES:
                image_names.append(entry.name)
            elif suffix in VIDEO_SUFFIXES:
                video_names.append(entry.name)
    image_names.sort(key=get_natural_sort_key)
    return DirectoryListing(
        _group_images(image_names, video_names, has_subdirectories),
        [name for name in video_names if _is_init_file(directory, name)],
    )


def find_init_file(path: Path) -> Path | None:
    """Return the init file of an HLS or DASH fragment, or None if `path` is not a fragment."""
    if not _is_fragment(path):
        return None
    # A recorder's directory changes too often for its listing to stay cached.
    has_default = path.stem.isdigit() and path.with_name(_DEFAULT_INIT_NAME).is_file()
    init_names = [_DEFAULT_INIT_NAME] if has_default else list_directory(path.parent).init_names
    if name := _choose_init_file(path.name, init_names):
        return path.with_name(name)
    raise VideoError(
        f"it is a fragment, and its init file (such as {_DEFAULT_INIT_NAME}) is missing", path
    )


def _is_fragment(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix != ".m4s" and not (suffix == ".mp4" and path.with_name(_DEFAULT_INIT_NAME).is_file()):
        return False
    with path.open("rb") as file:
        return file.read(8)[4:] in _FRAGMENT_START_BOXES


def _is_init_file(directory: Path, name: str) -> bool:
    """Return True if the file is named like an init file, and has a header but no frames."""
    if not _INIT_NAME_PATTERN.search(name):
        return False
    path = directory / name
    try:
        is_small = path.is_file() and path.stat().st_size < _MAX_INIT_BYTES
        data = path.read_bytes() if is_small else b""
    except OSError:
        return False
    return b"moov" in data and b"mdat" not in data


def _choose_init_file(fragment_name: str, init_names: Sequence[str]) -> str | None:
    """Match by the rest of the name: `init-stream0.m4s` goes with `chunk-stream0-00001.m4s`."""
    tags = {
        name: _INIT_NAME_PATTERN.sub("", Path(name).stem).strip("-_.")
        for name in sorted(init_names)
    }
    offsets = {name: fragment_name.find(tag) for name, tag in tags.items() if tag in fragment_name}
    fallback = init_names[0] if len(init_names) == 1 else None
    return min(offsets, key=lambda name: (-len(tags[name]), offsets[name]), default=fallback)


def compute_frame_indices(names: Sequence[str]) -> list[int]:
    """Index an image sequence from 0. If its numbering is regular, missing frames leave gaps."""
    keys = set()
    numbers = []
    for name in names:
        match = _LAST_NUMBER_PATTERN.fullmatch(_get_stem(name))
        assert match
        keys.add((match[1], match[3]))
        numbers.append(int(match[2]))
    # In a time of day, 59 to 00 is one step.
    steps = [1 if (a % 100, b % 100) == (59, 0) else b - a for a, b in pairwise(numbers)]
    stride, stride_count = Counter(steps).most_common(1)[0] if steps else (0, 0)
    is_dominant = stride > 0 and 2 * stride_count > len(steps)
    is_regular = is_dominant and all(step and step % stride == 0 for step in steps)
    if len(keys) > 1 or not is_regular:
        return list(range(len(names)))
    return list(accumulate((step // stride for step in steps), initial=0))


def _group_images(
    image_names: Sequence[str], video_names: Sequence[str], has_subdirectories: bool
) -> ImageGroups:
    """Split `image_names`, which must be in natural order, into sequences and stills."""
    video_stems = {*video_names, *map(_get_stem, video_names)}
    ignored = {
        name: "a still beside its video" for name in image_names if _get_stem(name) in video_stems
    }
    numbered = [
        name for name in image_names if name not in ignored and re.search("[0-9]", _get_stem(name))
    ]
    has_only_images = not video_names and not has_subdirectories
    groups = _group_by_key(numbered)
    for prefix, suffix in list(groups):
        # ZoneMinder saves some frames a second time, with a motion overlay.
        if suffix == "-analyse" and (prefix, "-capture") in groups:
            ignored |= dict.fromkeys(groups.pop((prefix, suffix)), "an analysis copy of a frame")
    accepted = {key: names for key, names in groups.items() if _is_sequence(names, has_only_images)}
    are_all_numbered = len(numbered) == len(image_names) > 0 and not ignored
    if has_only_images and len(accepted) <= 1 and are_all_numbered:
        accepted = {next(iter(accepted)) if len(groups) == len(accepted) else ("", ""): numbered}
    sequences = {
        f"{prefix}*{suffix}.{names[0].rpartition('.')[2]}": names
        for (prefix, suffix), names in accepted.items()
    }
    accounted = {name for names in sequences.values() for name in names} | ignored.keys()
    reason = "a still beside frames" if sequences else "a still picture"
    ignored |= {name: reason for name in image_names if name not in accounted}
    return ImageGroups(sequences, ignored, has_only_images and len(sequences) == 1)


def _match_pattern(images: ImageGroups, pattern: str) -> list[str]:
    """Return the sequence whose key is `pattern`, or else the frames whose names match it."""
    if pattern in images.sequences:
        return images.sequences[pattern]
    prefix, _, suffix = pattern.partition("*")
    names = (name for names in images.sequences.values() for name in names)
    return [name for name in names if name.startswith(prefix) and name.endswith(suffix)]


def _group_by_key(names: Sequence[str]) -> dict[_SequenceKey, list[str]]:
    """Group by the first key function that leaves at most half of `names` as singletons."""
    key_functions: list[Callable[[str], _SequenceKey]] = [_get_counter_key, _get_prefix_key]
    for get_key in key_functions:
        groups: dict[_SequenceKey, list[str]] = {}
        for name in names:
            groups.setdefault(get_key(_get_stem(name)), []).append(name)
        if 2 * sum(len(group) == 1 for group in groups.values()) <= len(names):
            break
    return groups


def _get_counter_key(stem: str) -> _SequenceKey:
    """Return the text around the last number, or around the span from a time to that number."""
    number_match = _LAST_NUMBER_PATTERN.fullmatch(stem)
    time_match = _TIME_PATTERN.search(stem)
    assert number_match
    return stem[: time_match.start()] if time_match else number_match[1], number_match[3]


def _get_prefix_key(stem: str) -> _SequenceKey:
    return re.split("[0-9]", stem, maxsplit=1)[0], ""


def _is_sequence(names: Sequence[str], has_only_images: bool) -> bool:
    if has_only_images or len(names) < _MIN_SEQUENCE_LENGTH:
        return has_only_images and len(names) > 1
    # Recorders save a snapshot of each event beside their videos, named by its time.
    matches = filter(None, map(_TIME_PATTERN.search, names))
    times = [int(re.sub(r"\D", "", match[0])) for match in matches]
    return len(times) < len(names) or median(b - a for a, b in pairwise(times)) <= 2


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0]
