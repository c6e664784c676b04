"""Stores the window embeddings of recordings, and caches the hashes of their large files."""

import json
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from ctxviolence.store.database import Store, has_fps_conflict
from ctxviolence.store.recipe import Recipe
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.files import hash_value
from ctxviolence.support.intervals import TIME_TOLERANCE_SECONDS
from ctxviolence.support.sqlite import append_checksum
from ctxviolence.support.versions import READER_VERSION
from ctxviolence.video.frames import Polygons
from ctxviolence.video.hashing import HashedVideo, hash_video
from ctxviolence.video.unread import Unread

JOIN_PREFIX = "join-"
_PAGE_ROWS = 500
_INCOMPLETE_TAIL_SECONDS = 2  # the last frames of a file that is being written may be incomplete
_SAVE_INTERVAL_SECONDS = 2  # a transaction for each file would take longer than hashing it


@dataclass(frozen=True)
class EmbeddedWindow:
    start: float
    stop: float
    embedding: FloatArray | None  # None if nothing moved, or masking dropped every frame
    skip_cause: str | None = None  # why it cannot be scored; stored in `RecordingInfo.unread`
    is_idle: bool = False  # whether it was skipped without being decoded


@dataclass(frozen=True)
class RecordingInfo:
    """The properties of a recording, as determined by decoding it.

    Attributes
    ----------
    seconds : float
        Its duration.
    partial : bool
        Whether it is damaged or truncated.
    given_fps : float or None
        The frame rate that it was read at, if the file has no timestamps.
    created : str or None
        The creation time in its metadata.
    first, last : bytes
        Grayscale thumbnails of its first and last frames, to test if one file continues another.
    unread : tuple of Unread
        The intervals that could not be decoded, or whose quality is too low to score.
    other_tracks : tuple of int
        The numbers of the file's other video tracks, each of which is a separate recording.
    reader : int
        The version of the code that read it.
    finished : bool
        Whether it has been read to its end. If not, the other fields describe the part read.
    own_fps : float or None
        The rate in its header, if it has no timestamps. It applies unless another is given.
    """

    seconds: float
    partial: bool
    given_fps: float | None
    created: str | None
    first: bytes
    last: bytes
    unread: tuple[Unread, ...] = ()
    other_tracks: tuple[int, ...] = ()
    reader: int = READER_VERSION
    finished: bool = True
    own_fps: float | None = None


class DamagedWindowsError(Exception):
    """Some of a recording's stored windows are damaged or missing."""


def make_join_key(content_hashes: Sequence[str]) -> str:
    """Return the key that replaces the content hash for windows that span consecutive files."""
    return JOIN_PREFIX + hash_value(content_hashes)[:32]


def delete_windows(store: Store, content_hashes: Collection[str]) -> None:
    """Delete the windows and thumbnails of these recordings or joins, under every recipe."""
    store.execute("PRAGMA secure_delete = ON")  # overwrite the embeddings in freed pages
    with store.transaction():
        for table in ("windows", "scans"):
            rows = ((content_hash,) for content_hash in content_hashes)
            store.execute_many(f"DELETE FROM {table} WHERE content = ?", rows)


class StoredWindows:
    """One recording's stored windows, for one recipe and one set of ignored areas.

    Embeddings are stored as float16, because a day has 86,400 windows.
    """

    def __init__(
        self, store: Store, content_hash: str, recipe: Recipe, ignored_areas: Polygons = ()
    ) -> None:
        self._store = store
        self._recipe = recipe
        self._ignored_areas = ignored_areas
        store.migrate_keys([recipe])
        recipe_key = hash_value([recipe.key, ignored_areas]) if ignored_areas else recipe.key
        self._key = (content_hash, recipe_key)

    def read_info(self) -> RecordingInfo | None:
        return self._read_scan_row()[0]

    def append_windows(
        self, windows: Sequence[EmbeddedWindow], info: RecordingInfo, total_count: int
    ) -> None:
        """Store `windows` and the latest `info`. `total_count` includes the earlier windows."""
        json_values = json.dumps(info.unread), json.dumps(info.other_tracks)
        values = (info.seconds, info.partial, info.given_fps, info.created, info.first, info.last)
        with self._store.transaction():
            if (stored_info := self.read_info()) and has_fps_conflict(
                stored_info.given_fps, info.given_fps
            ):
                self.delete_all()  # another run is reading the same file at another rate
            for window in windows:
                blob = (
                    None if window.embedding is None else window.embedding.astype("<f2").tobytes()
                )
                row = append_checksum(window.start, window.stop, blob)
                self._store.replace_row("windows", *self._key, *row, window.is_idle)
            row = append_checksum(
                *values, *json_values, info.reader, info.finished, info.own_fps, total_count
            )
            self._store.replace_row("scans", *self._key, *row)

    def read_range(
        self, start: float = -math.inf, stop: float = math.inf
    ) -> Iterator[EmbeddedWindow]:
        """Yield the windows that start after `start` and before `stop`, in order."""
        query = (
            "SELECT * FROM windows WHERE content = ? AND key = ? AND start > ? AND start < ? "
            f"ORDER BY start LIMIT {_PAGE_ROWS}"
        )
        while rows := self._store.execute(query, *self._key, start, stop):
            for _, _, window_start, window_stop, blob, crc, is_idle in rows:
                if not self._store.is_intact((window_start, window_stop, blob), crc, "<f2"):
                    raise DamagedWindowsError
                embedding = blob and np.frombuffer(blob, "<f2")
                if is_idle is None:  # not stored before format 5; only prefiltered scans skip
                    is_idle = embedding is None and self._recipe.prefilter_streams
                yield EmbeddedWindow(window_start, window_stop, embedding, is_idle=bool(is_idle))
            if len(rows) < _PAGE_ROWS:
                return
            start = rows[-1][2]

    def read_embedding(self, start: float) -> FloatArray | None:
        """Return the embedding of the window at `start` seconds, or None if missing or damaged."""
        windows = self.read_range(start - TIME_TOLERANCE_SECONDS, start + TIME_TOLERANCE_SECONDS)
        with suppress(DamagedWindowsError):  # the store has logged a warning
            return next((window.embedding for window in windows), None)
        return None

    def read_all(self) -> Iterator[EmbeddedWindow]:
        """Yield every window that the stored count includes, or raise `DamagedWindowsError`."""
        expected_count = self._read_scan_row()[1]
        count = 0
        for window in self.read_range():
            if count == expected_count:  # another run has appended more windows
                return
            count += 1
            yield window
        if expected_count not in (None, count):
            raise DamagedWindowsError

    def delete_all(self) -> None:
        for table in ("scans", "windows"):
            rows = f"FROM {table} WHERE content = ? AND key = ?"
            if self._store.execute(f"SELECT 1 {rows} LIMIT 1", *self._key):  # avoids a write lock
                self._store.execute(f"DELETE {rows}", *self._key)

    def transfer_to(self, content_hash: str) -> None:
        """Move the windows to `content_hash`, the hash of this file after data was appended."""
        target = StoredWindows(self._store, content_hash, self._recipe, self._ignored_areas)
        with self._store.transaction():
            info = self.read_info()
            if not info or info.reader != READER_VERSION or target.read_info():
                return
            query = "SELECT max(stop) FROM windows WHERE content = ? AND key = ?"
            last_stop = self._store.execute(query, *self._key)[0][0] or 0
            max_stop = last_stop - _INCOMPLETE_TAIL_SECONDS
            target.delete_all()
            moved_rows = self._store.execute(
                "UPDATE windows SET content = ?, key = ? "
                "WHERE content = ? AND key = ? AND stop <= ? RETURNING stop",
                *(*target._key, *self._key, max_stop),
            )
            self.delete_all()
            if moved_rows:
                unread = tuple(
                    interval._replace(stop=min(interval.stop, max_stop))
                    for interval in info.unread
                    if interval.start < max_stop
                )
                info = replace(info, seconds=max(moved_rows)[0], unread=unread, finished=False)
                target.append_windows([], replace(info, partial=bool(unread)), len(moved_rows))

    def _read_scan_row(self) -> tuple[RecordingInfo | None, int | None]:
        """Return the info and the window count, which is None in rows from before format 3."""
        rows = self._store.execute("SELECT * FROM scans WHERE content = ? AND key = ?", *self._key)
        if not rows or not self._store.is_intact(rows[0][2:14], rows[0][14]):
            return None, None
        seconds, is_partial, given_fps, created, first, last = rows[0][2:8]
        unread_json, tracks_json, reader_version, is_finished, own_fps, count = rows[0][8:14]
        unread = tuple(Unread(*interval) for interval in json.loads(unread_json))
        other_tracks = tuple(json.loads(tracks_json))
        format_1_fields = (seconds, bool(is_partial), given_fps, created, first, last)
        format_3_fields = (unread, other_tracks, reader_version, bool(is_finished), own_fps)
        return RecordingInfo(*format_1_fields, *format_3_fields), count


def hash_recordings(
    store: Store,
    paths: Iterable[Path],
    recipe: Recipe | None = None,
    get_ignored_areas: Callable[[Path], Polygons] = lambda path: (),
) -> dict[Path, HashedVideo]:
    """Hash the `paths` that can be opened. A file that has grown keeps its windows for `recipe`."""

    @cache
    def get_stored_hash(stat_signature: str) -> str | None:
        rows = store.execute("SELECT content FROM stamps WHERE stamp = ?", stat_signature)
        return rows[0][0] if rows else None

    videos: dict[Path, HashedVideo] = {}
    unsaved: list[HashedVideo] = []
    last_save_time = time.monotonic()
    for path in paths:
        try:
            videos[path] = hash_video(path, get_stored_hash, may_grow=True)
        except OSError:
            continue
        if get_stored_hash(videos[path].stat_signature):
            continue
        if recipe and (prefix_hash := _find_prefix_hash(store, videos[path])):
            windows = StoredWindows(store, prefix_hash, recipe, get_ignored_areas(path))
            windows.transfer_to(videos[path].content_hash)
        unsaved.append(videos[path])
        if time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
            _save_hashes(store, unsaved)
            unsaved = []
            last_save_time = time.monotonic()
    _save_hashes(store, unsaved)
    return videos


def _find_prefix_hash(store: Store, video: HashedVideo) -> str | None:
    """Return the hash that the file had before data was appended to it, if any was."""
    query = "SELECT content, size FROM files WHERE path = ? AND size < ?"
    for content_hash, size in store.execute(query, os.fsencode(video.path), video.size_bytes):
        if HashedVideo(video.path, content_hash, size_bytes=size).is_intact():
            return str(content_hash)
    return None


def _save_hashes(store: Store, videos: list[HashedVideo]) -> None:
    if not videos:
        return
    with store.transaction():
        for video in videos:
            store.replace_row("stamps", video.stat_signature, video.content_hash)
            if video.size_bytes is not None:
                store.replace_row(
                    "files", os.fsencode(video.path), video.size_bytes, video.content_hash
                )
