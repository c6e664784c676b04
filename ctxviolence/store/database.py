"""Opens a store, and reads and writes its datasets and per-clip results."""

import json
import logging
import os
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.masking.mask import RetainedMotion
from ctxviolence.store.recipe import (
    AnyTracking,
    ClipInputs,
    Recipe,
    make_clip_recipes,
    needs_inputs,
)
from ctxviolence.store.schema import STORE_SPEC, migrate_recipe_keys
from ctxviolence.store.timings import Timing
from ctxviolence.support.arrays import BoolArray, FloatArray
from ctxviolence.support.errors import StoreError
from ctxviolence.support.files import PathLike
from ctxviolence.support.logs import log_once
from ctxviolence.support.serialization import from_dict, to_dict
from ctxviolence.support.sqlite import Database, append_checksum, compute_checksum, open_connection
from ctxviolence.support.versions import READER_VERSION
from ctxviolence.tracking.tracks import ROW_DTYPE, Tracks

THUMBNAIL_SIDE = 24
FINGERPRINT_SIDE = 12


@dataclass(frozen=True)
class VideoInfo:
    """A clip's recipe-independent properties, in the column order of the table `videos`."""

    width: int
    height: int
    fps: float
    frame_count: int  # at 25 fps
    is_partial: bool
    given_fps: float | None  # the rate that it was read at, if it has no usable timestamps
    thumbnail: bytes  # the first frame, in RGB
    # Grayscale float16 thumbnails of the first minute, for detecting near-duplicates.
    temporal_fingerprint: bytes
    reader_version: int = READER_VERSION
    own_fps: float | None = None  # the header's rate, if `given_fps` may override it

    def has_same_frames(self, other: VideoInfo) -> bool:
        """Return True if two decodes of one file gave the same frame size and count."""
        has_same_size = (self.width, self.height) == (other.width, other.height)
        return has_same_size and self.frame_count == other.frame_count


@dataclass(frozen=True)
class StreamOutput:
    frame_count: int  # after masking
    embedding: FloatArray | None  # None for an empty clip


@dataclass
class ClipResults:
    """One clip's results, keyed by a recipe's tracking, stream, mask and outline keys."""

    info: VideoInfo | None = None
    tracks: dict[str, Tracks] = field(default_factory=dict)
    streams: dict[str, StreamOutput] = field(default_factory=dict)
    motion: dict[str, RetainedMotion] = field(default_factory=dict)
    outlines: dict[str, BoolArray] = field(default_factory=dict)  # a bitmap for each tracked box
    timings: dict[str, Timing] = field(default_factory=dict)  # of the newly computed results only


def combine_streams(recipe: Recipe, streams: Mapping[str, StreamOutput]) -> FloatArray | None:
    """Sum the streams' logits or concatenate their features. Return None for an empty clip."""
    outputs = (streams[key].embedding for key in recipe.stream_keys)
    embeddings = [embedding for embedding in outputs if embedding is not None]
    if not embeddings:
        return None
    return np.sum(embeddings, axis=0) if recipe.has_class_scores else np.concatenate(embeddings)


def has_fps_conflict(first_fps: float | None, second_fps: float | None) -> bool:
    """Return True if neither rate is None and they differ by more than rounding error.

    The results for a video without timestamps are valid only at the rate that it was read at.
    """
    return first_fps is not None and second_fps is not None and abs(first_fps - second_fps) > 1e-6


@contextmanager
def open_store(path: PathLike, *, create: bool = False) -> Iterator[Store]:
    """Open the store at `path`. Writers pass `create=True`, which also migrates it in place."""
    path = Path(path)
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.is_file():
        raise StoreError(f"there is no store at {path}; run extract first, or pass --store")
    with open_connection(path, STORE_SPEC) as connection:
        store = Store(connection, path, is_writer=create)
        is_outdated = store.get_schema_version() < len(STORE_SPEC.migrations)
        # The check reads the whole file. A reader does so anyway; a writer must start quickly.
        if not create and store.execute("PRAGMA quick_check(1)") != [("ok",)]:
            raise sqlite3.DatabaseError("some of its pages are inconsistent")
        # Reading never migrates a store: it may be read-only, or in use by an earlier release.
        if is_outdated and not (create and os.access(path, os.W_OK)):
            with store.open_migrated_copy() as copy:
                yield Store(copy, path, is_writer=False)
        else:
            store.migrate_schema()
            yield store


class Store(Database):
    """An open store in the current format. Videos are identified by their content hashes.

    A damaged row counts as missing, so that it is recomputed.
    """

    def __init__(self, connection: sqlite3.Connection, path: Path, *, is_writer: bool) -> None:
        super().__init__(connection, path, STORE_SPEC)
        self._is_writer = is_writer
        self._migrated_recipe_keys: set[str] = set()

    def migrate_keys(self, recipes: Iterable[Recipe]) -> None:
        """Finish the migration to format 7 for recipes that the store did not list at the time."""
        for recipe in recipes:
            if self._is_writer and recipe.key not in self._migrated_recipe_keys:
                migrate_recipe_keys(self, recipe)
                self._migrated_recipe_keys.add(recipe.key)

    def read_datasets(self) -> list[Dataset]:
        return [
            Dataset(name, _decode_path(source), self._read_clips(name))
            for name, source in self.execute("SELECT name, source FROM datasets ORDER BY name")
        ]

    def write_dataset(self, dataset: Dataset, recipes: Iterable[Recipe]) -> None:
        """Replace the dataset's list of clips, and record that `recipes` are requested for it."""
        name = dataset.name
        rows = [
            (name, position, os.fsencode(clip.path), clip.violent, clip.group, clip.split)
            + (clip.content, clip.stamp, json.dumps(clip.columns) if clip.columns else None)
            for position, clip in enumerate(dataset.clips)
        ]
        with self.transaction():
            self.execute("REPLACE INTO datasets VALUES (?, ?)", name, os.fsencode(dataset.source))
            self.execute("DELETE FROM clips WHERE dataset = ?", name)
            self.execute_many("INSERT INTO clips VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
            for recipe in recipes:
                migrate_recipe_keys(self, recipe)  # a reader of a listed recipe must find its rows
                self.execute("REPLACE INTO recipes VALUES (?, ?)", recipe.key, recipe.to_json())
                self.execute("REPLACE INTO extractions VALUES (?, ?)", name, recipe.key)

    def read_inputs(self, dataset_name: str, recipe: Recipe) -> dict[str, ClipInputs]:
        query = "SELECT * FROM inputs WHERE dataset = ? AND recipe = ?"
        rows = self.execute(query, dataset_name, recipe.key) if needs_inputs(recipe) else []
        return {input_key: ClipInputs(*values) for _, _, input_key, *values in rows}

    def write_inputs(
        self, dataset_name: str, recipe: Recipe, inputs: Mapping[str, ClipInputs]
    ) -> None:
        rows = ((dataset_name, recipe.key, key, *astuple(values)) for key, values in inputs.items())
        with self.transaction():
            self.execute_many("REPLACE INTO inputs VALUES (?, ?, ?, ?, ?, ?)", rows)

    def read_clip_recipes(self, dataset: Dataset, recipe: Recipe) -> list[Recipe | None]:
        """Return each clip's copy of `recipe`, or None where its inputs are unknown."""
        return make_clip_recipes(dataset, recipe, self.read_inputs(dataset.name, recipe))

    def update_clip_hash(self, clip: LabelledClip) -> None:
        query = "UPDATE clips SET content = ?, stamp = ? WHERE path = ?"
        self.execute(query, clip.content, clip.stamp, os.fsencode(clip.path))

    def read_extractions(self) -> list[tuple[str, Recipe]]:
        """Return each dataset's name with each recipe that was run on it."""
        query = "SELECT dataset, json FROM extractions JOIN recipes ON recipe = key ORDER BY 1, 2"
        try:
            return [(name, Recipe.from_json(text)) for name, text in self.execute(query)]
        except (ValueError, KeyError, TypeError) as error:
            raise sqlite3.DatabaseError("a recipe cannot be read") from error

    def read_video_info(self, content_hash: str) -> VideoInfo | None:
        rows = self.execute("SELECT * FROM videos WHERE content = ?", content_hash)
        return VideoInfo(*rows[0][1:]) if rows else None

    def read_tracks(self, content_hash: str, tracking: AnyTracking) -> Tracks | None:
        query = "SELECT * FROM tracks WHERE content = ? AND key = ?"
        rows = self.execute(query, content_hash, tracking.key)
        if not rows or not self.is_intact(rows[0][2:6], rows[0][6]):
            return None
        return Tracks(np.frombuffer(rows[0][2], ROW_DTYPE), *rows[0][3:6])

    def has_tracks(self, content_hash: str) -> bool:
        """Return True if the video has stored tracks under any settings."""
        return bool(self.execute("SELECT 1 FROM tracks WHERE content = ? LIMIT 1", content_hash))

    def read_outlines(self, content_hash: str, key: str) -> BoolArray | None:
        query = "SELECT * FROM outlines WHERE content = ? AND key = ?"
        rows = self.execute(query, content_hash, key)
        if not rows or not self.is_intact(rows[0][2:4], rows[0][4]):
            return None
        side, bits = rows[0][2:4]
        return np.unpackbits(np.frombuffer(bits, np.uint8)).view(bool).reshape(-1, side, side)

    def is_intact(
        self, values: Sequence[object], crc: int | None, dtype: str | None = None
    ) -> bool:
        """Return True if `values` match `crc`, which is None in rows from before format 3.

        With a `dtype`, the last value must be None or the bytes of a finite embedding.
        """
        blob = values[-1] if dtype else None
        is_intact = crc in (None, compute_checksum(*values)) and (
            blob is None
            or (
                isinstance(blob, bytes)
                and len(blob) % np.dtype(dtype).itemsize == 0
                and bool(np.isfinite(np.frombuffer(blob, dtype)).all())
            )
        )
        if not is_intact:
            log_once(
                f"{self.path} contains damaged values. They are ignored, and the command that "
                "stored them recomputes them; check the disk",
                logging.WARNING,
            )
        return is_intact

    def read_streams(self, content_hash: str, recipes: Sequence[Recipe]) -> dict[str, StreamOutput]:
        """Return the stored outputs of the streams of `recipes`, by stream key."""
        self.migrate_keys(recipes)
        keys = {key for recipe in recipes for key in recipe.stream_keys}
        placeholders = ", ".join("?" * len(keys))
        query = f"SELECT * FROM streams WHERE content = ? AND key IN ({placeholders})"
        return {
            key: StreamOutput(frame_count, None if blob is None else np.frombuffer(blob, "<f4"))
            for _, key, frame_count, blob, crc in self.execute(query, content_hash, *keys)
            if self.is_intact((frame_count, blob), crc, "<f4")
        }

    def read_motion(self, content_hash: str) -> dict[str, RetainedMotion]:
        rows = self.execute("SELECT key, kept, total FROM motion WHERE content = ?", content_hash)
        return {key: RetainedMotion(retained, total) for key, retained, total in rows}

    def read_timing(self, content_hash: str, key: str) -> Timing | None:
        query = "SELECT json, checksum FROM timings WHERE content = ? AND key = ?"
        rows = self.execute(query, content_hash, key)
        if not rows or not self.is_intact(rows[0][:1], rows[0][1]):
            return None
        return from_dict(Timing, json.loads(rows[0][0]))

    def read_stream_keys(self) -> dict[str, set[str]]:
        """Return the keys of the stored streams, by content hash."""
        keys: dict[str, set[str]] = {}
        for content_hash, key in self._connection.execute("SELECT content, key FROM streams"):
            keys.setdefault(content_hash, set()).add(sys.intern(key))
        return keys

    def read_results(self, content_hash: str, recipes: Sequence[Recipe]) -> ClipResults:
        results = ClipResults()
        for tracking in {recipe.tracking for recipe in recipes if recipe.tracking}:
            if tracks := self.read_tracks(content_hash, tracking):
                results.tracks[tracking.key] = tracks
        results.streams = self.read_streams(content_hash, recipes)
        results.info = self.read_video_info(content_hash)
        results.motion = self.read_motion(content_hash)
        # Outlines are aligned with the rows of the stored tracks, so they need those tracks.
        tracked_recipes = (r for r in recipes if r.tracking and r.tracking.key in results.tracks)
        for key in {recipe.outline_key for recipe in tracked_recipes}:
            if key and (outlines := self.read_outlines(content_hash, key)) is not None:
                results.outlines[key] = outlines
        return results

    def write_results(self, content_hash: str, results: ClipResults) -> None:
        """Store `results`. If their frames differ from the stored ones, delete the old results."""
        with self.transaction():
            if results.info:
                stored_info = self.read_video_info(content_hash)
                if stored_info and not stored_info.has_same_frames(results.info):
                    self.delete_results(content_hash)
                self.replace_row("videos", content_hash, *astuple(results.info))
            for key, tracks in results.tracks.items():
                values = (tracks.rows.tobytes(), tracks.width, tracks.height, tracks.backup_steps)
                self.replace_row("tracks", content_hash, key, *append_checksum(*values))
            for key, output in results.streams.items():
                embedding = output.embedding
                blob = None if embedding is None else embedding.astype("<f4").tobytes()
                row = append_checksum(output.frame_count, blob)
                self.replace_row("streams", content_hash, key, *row)
            for key, motion in results.motion.items():
                self.replace_row("motion", content_hash, key, *astuple(motion))
            for key, outlines in results.outlines.items():
                row = append_checksum(outlines.shape[1], np.packbits(outlines).tobytes())
                self.replace_row("outlines", content_hash, key, *row)
            for key, timing in results.timings.items():
                row = append_checksum(json.dumps(to_dict(timing)))
                self.replace_row("timings", content_hash, key, *row)

    def delete_results(self, content_hash: str) -> None:
        """Delete a clip's results under every recipe."""
        with self.transaction():
            for table in ("videos", "tracks", "streams", "motion", "outlines", "timings"):
                self.execute(f"DELETE FROM {table} WHERE content = ?", content_hash)

    def read_audit(self, dataset: Dataset) -> str | None:
        """Return the dataset's audit, unless its clips have changed since."""
        query = "SELECT json FROM audits WHERE dataset = ? AND clips = ?"
        rows = self.execute(query, dataset.name, dataset.fingerprint)
        return str(rows[0][0]) if rows else None

    def write_audit(self, dataset: Dataset, audit_json: str) -> None:
        query = "REPLACE INTO audits VALUES (?, ?, ?)"
        self.execute(query, dataset.name, dataset.fingerprint, audit_json)

    def _read_clips(self, dataset_name: str) -> tuple[LabelledClip, ...]:
        rows = self.execute("SELECT * FROM clips WHERE dataset = ? ORDER BY position", dataset_name)
        return tuple(_decode_clip(row) for row in rows)


def _decode_path(blob: bytes) -> Path:
    return Path(os.fsdecode(blob))


def _decode_clip(row: Sequence[Any]) -> LabelledClip:
    _, _, path, label, group, split, content_hash, stat_signature, columns_json = row
    columns = tuple((name, value) for name, value in json.loads(columns_json or "[]"))
    return LabelledClip(
        _decode_path(path), bool(label), group, split, content_hash, stat_signature, columns
    )
