"""Content hashes of videos, and detection of files that change while they are being read."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ctxviolence.support.errors import FileChangedError, VideoError
from ctxviolence.support.files import hash_file, hash_value
from ctxviolence.video.formats import MediaFragment, list_video_files


@dataclass(frozen=True)
class HashedVideo:
    """A video's state when it was hashed."""

    path: Path
    content_hash: str
    stat_signature: str | None = None  # while this is unchanged, rehashing is unnecessary
    size_bytes: int | None = None  # the hashed prefix of a single file, which may still grow

    def is_intact(self) -> bool:
        """Return True if `path` still has the hashed content, possibly with bytes appended."""
        with suppress(OSError):
            return (
                compute_stat_signature(self.path) == self.stat_signature
                or compute_content_hash(self.path, self.size_bytes) == self.content_hash
            )
        return False


class ChangeDetector:
    """Create one before reading a hashed video, and call it before storing any result.

    Both raise `FileChangedError` if the video was overwritten, as in a recorder's ring buffer.
    """

    def __init__(self, video: HashedVideo) -> None:
        self._video = video
        self._stat_signature, self._size_bytes = self._read_status()
        if not video.is_intact():
            raise FileChangedError(FileChangedError.CAUSE, video.path)

    def __call__(self) -> None:
        stat_signature, size_bytes = self._read_status()
        if stat_signature == self._stat_signature:
            return
        # Unless the file has grown, it may have been overwritten and then restored.
        if not ((size_bytes or 0) > (self._size_bytes or 0) and self._video.is_intact()):
            raise FileChangedError(FileChangedError.CAUSE, self._video.path)
        self._stat_signature = stat_signature
        self._size_bytes = size_bytes

    def _read_status(self) -> tuple[str, int | None]:
        try:
            return compute_stat_signature(self._video.path), get_file_size(self._video.path)
        except OSError as error:
            raise VideoError(error.strerror or "no such file", self._video.path) from error


def hash_video(
    path: Path,
    get_stored_hash: Callable[[str], str | None] = lambda stat_signature: None,
    *,
    may_grow: bool = False,
) -> HashedVideo:
    """Hash a video, unless `get_stored_hash` or this process has a hash for its stat signature.

    With `may_grow`, only the file's current bytes are hashed, and `size_bytes` is their count.
    """
    stat_signature = compute_stat_signature(path)  # first, to detect a change during the hashing
    size_bytes = get_file_size(path) if may_grow else None
    content_hash = get_stored_hash(stat_signature) or get_cached_hash(
        path.absolute(), size_bytes, stat_signature
    )
    return HashedVideo(path, content_hash, stat_signature, size_bytes)


@lru_cache(maxsize=4096)
def get_cached_hash(path: Path, max_bytes: int | None, stat_signature: str) -> str:
    """Return `compute_content_hash(path, max_bytes)`, computed once for each `stat_signature`."""
    return compute_content_hash(path, max_bytes)


def compute_stat_signature(path: Path) -> str:
    """Return a string that changes whenever any of the video's files does."""
    suffix = MediaFragment.from_path(path).suffix
    statuses = [(f"{file}{suffix}", file.stat()) for file in list_video_files(path)]
    rows = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in statuses]
    return hash_value(rows)[:32]


def get_file_size(path: Path) -> int | None:
    """Return the size in bytes of a single-file video, or else None."""
    source_path = MediaFragment.from_path(path).source_path
    return source_path.stat().st_size if list_video_files(path) == [source_path] else None


def compute_content_hash(path: Path, max_bytes: int | None = None) -> str:
    """Return the SHA-256 of a file's first `max_bytes`, or of the hashes of a video's files."""
    fragment = MediaFragment.from_path(path)
    files = list_video_files(path)
    if fragment.suffix:
        source_path = fragment.source_path
        source_hash = get_cached_hash(source_path, max_bytes, compute_stat_signature(source_path))
        return hash_value([source_hash, fragment.suffix])
    if files == [path]:
        return hash_file(path, max_bytes)
    return hash_value([hash_file(file) for file in files])
