"""Storing the smoothed score of every window that `scan` and `watch` have judged.

A chunk is zlib-compressed `_RECORD`s. A score is stored as its distance from the threshold that was
in force, rounded so that it stays on the same side of that threshold.
"""

import math
import sys
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.records import Footage
from ctxviolence.cameras.incidents import NO_ALARM_SCORE, Scored
from ctxviolence.cameras.model import Model
from ctxviolence.support.arrays import FloatArray, IntArray
from ctxviolence.support.errors import ArchiveError

SKIPPED_SCORE = math.nan  # of a window that `watch` skipped under overload
UNJUDGED_SCORE = -sys.float_info.max  # of one that was too dark, say, or outside the active hours
MAX_LIVE_CHUNK_SECONDS = 300  # between the starts of a chunk's first and last windows
RECENT_SCORE_SECONDS = 7 * 86400  # the period that the review replays at another threshold

# `step` is the start relative to the previous window's, or to the chunk's. Times are milliseconds.
_RECORD = np.dtype([("step", "<i4"), ("duration", "<i4"), ("level", "<i2")])
_LEVELS_PER_LOG_ODDS = 256
_MAX_LEVEL = 32765
_SPECIAL_SCORES = {
    -32768: SKIPPED_SCORE,
    -32767: UNJUDGED_SCORE,
    -32766: NO_ALARM_SCORE,
}  # by level


class ScoreScale(NamedTuple):
    """The settings, in log-odds, with which a camera's windows were scored."""

    threshold: float
    estimate_limit: float | None = None  # a score up to this may be the prefilter's estimate

    @staticmethod
    def from_model(model: Model, threshold: float) -> ScoreScale:
        if model.prefilter is None:
            return ScoreScale(threshold)
        return ScoreScale(threshold, threshold - model.prefilter.margin * model.coefficients[0])


class LiveChunk(NamedTuple):
    """Consecutive windows of one stream, in seconds from the Unix time `start`."""

    camera: str
    start: float
    offset_seconds: float | None  # stream time since the previous chunk's start, if there is one
    scale: ScoreScale
    windows: Sequence[Scored]


class StoredChunk(NamedTuple):
    """A row of `live_scores` or `footage_scores`. `offset_seconds` is as in `LiveChunk`."""

    start: float
    offset_seconds: float | None
    threshold: float
    estimate_limit: float | None
    data: bytes


@dataclass(frozen=True)
class WindowArrays:
    """The windows of several chunks. Times are seconds from the start of each window's chunk."""

    chunk_indices: IntArray
    starts: FloatArray
    stops: FloatArray
    scores: FloatArray


def encode_windows(windows: Sequence[Scored], threshold: float) -> bytes:
    starts, stops, scores = np.array(windows, float).reshape(-1, 3).T
    start_milliseconds = np.round(1000 * starts)
    max_distance = _MAX_LEVEL / _LEVELS_PER_LOG_ODDS
    levels = np.ceil((scores - threshold).clip(-max_distance, max_distance) * _LEVELS_PER_LOG_ODDS)
    for level, score in _SPECIAL_SCORES.items():
        levels[np.isnan(scores) if math.isnan(score) else scores == score] = level
    records = np.empty(len(starts), _RECORD)
    records["step"] = np.diff(start_milliseconds, prepend=0)
    records["duration"] = np.round(1000 * stops) - start_milliseconds
    records["level"] = levels
    return zlib.compress(records.tobytes())


def decode_chunks(chunks: Sequence[StoredChunk]) -> WindowArrays:
    try:
        buffers = [zlib.decompress(chunk.data) for chunk in chunks]
    except zlib.error as error:
        raise ArchiveError(f"the archive's stored scores are corrupt ({error})") from error
    records = np.frombuffer(b"".join(buffers), _RECORD)
    counts = np.array([len(buffer) for buffer in buffers], int) // _RECORD.itemsize
    totals = np.concatenate([[0], np.cumsum(records["step"], dtype=np.int64)])
    starts = totals[1:] - np.repeat(totals[np.cumsum(counts) - counts], counts)
    levels = records["level"]
    thresholds = np.repeat([chunk.threshold for chunk in chunks], counts)
    scores = thresholds + (levels - 0.5) / _LEVELS_PER_LOG_ODDS  # the middle of the level's range
    for level, score in _SPECIAL_SCORES.items():
        scores[levels == level] = score
    chunk_indices = np.repeat(np.arange(len(chunks)), counts)
    return WindowArrays(chunk_indices, starts / 1000, (starts + records["duration"]) / 1000, scores)


def put_footage_scores(
    archive: ArchiveDatabase, footage: Footage, windows: Iterable[Scored], scale: ScoreScale
) -> None:
    """Replace the scores of a scanned recording with those of the `windows` that start in it."""
    ordered = sorted(windows, key=lambda window: (window.start, -window.stop))
    data = encode_windows(ordered, scale.threshold)
    archive.replace_row("footage_scores", footage.id, *scale, data)


def put_live_chunks(archive: ArchiveDatabase, chunks: Iterable[LiveChunk]) -> None:
    """Insert `chunks`. Each replaces the row with the same camera and `start`, if any."""
    for camera, start, offset_seconds, scale, windows in chunks:
        data = encode_windows(windows, scale.threshold)
        row = archive.put_camera(camera), start, offset_seconds, *scale, data
        archive.replace_row("live_scores", *row)


def read_live_chunks(
    archive: ArchiveDatabase, camera: str, start: float, stop: float
) -> list[StoredChunk]:
    """Return, in order, the chunks that may have windows between two Unix times."""
    query = (
        "SELECT start, offset_seconds, threshold, estimate_limit, windows FROM live_scores "
        "WHERE camera = (SELECT id FROM cameras WHERE name = ?) AND start BETWEEN ? AND ? "
        "ORDER BY start"
    )
    rows = archive.execute(query, camera, start - 2 * MAX_LIVE_CHUNK_SECONDS, stop)
    return list(map(StoredChunk._make, rows))
