"""Resampling to 25 fps, and a resampled clip that can be read repeatedly in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import cast

import numpy as np

from ctxviolence.support.arrays import FloatArray, IntArray, UInt8Image
from ctxviolence.video.frames import DecodedFrame, Geometry

FPS = 25
SHORT_SIDE = 256
_MAX_CACHE_BYTES = 64 * 2**20  # a clip whose scaled frames exceed this is decoded for each pass
_MAX_PAUSE_SECONDS = 1.0
_TIMESTAMP_PRECISION_SECONDS = 1e-3  # containers round timestamps to milliseconds


def is_gap(earlier: DecodedFrame, later: DecodedFrame) -> bool:
    """Return True if two consecutive frames are too far apart to be continuous footage."""
    return later.timestamp - earlier.timestamp > max(_MAX_PAUSE_SECONDS, 2.5 * earlier.duration)


def close_gaps(frames: Iterable[DecodedFrame]) -> Iterator[DecodedFrame]:
    """Remove gaps from the timestamps, so that resampling does not repeat a frame for minutes."""
    previous = None
    gap_seconds = 0.0
    for frame in frames:
        if previous is not None and is_gap(previous, frame):
            gap_seconds += frame.timestamp - previous.timestamp - previous.duration
        previous = frame
        yield replace(frame, timestamp=frame.timestamp - gap_seconds) if gap_seconds else frame


def resample_frames(
    frames: Iterable[DecodedFrame], fps: float = FPS, origin: float | None = None
) -> Iterator[DecodedFrame]:
    """Yield the frame nearest to each time `origin + index / fps`; on a tie, the earlier one.

    `origin` defaults to the first frame's timestamp. Input shorter than `1 / fps` yields one frame.
    """
    previous = None
    output_index = 0
    for frame in frames:
        origin = frame.timestamp if origin is None else origin
        if previous is not None:
            midpoint = (previous.timestamp + frame.timestamp) / 2
            while origin + output_index / fps <= midpoint + _TIMESTAMP_PRECISION_SECONDS:
                yield previous
                output_index += 1
        previous = frame
    if previous is not None and origin is not None:
        duration = previous.timestamp + previous.duration - origin
        output_count = max(1, round(duration * fps + _TIMESTAMP_PRECISION_SECONDS))
        yield from [previous] * (output_count - output_index)


def to_scaled_rgb(frame: DecodedFrame) -> UInt8Image:
    return frame.to_rgb(frame.geometry.compute_scaled_size(SHORT_SIDE))


@dataclass(frozen=True)
class ClipTimeline:
    """The source index and timestamp of each resampled frame."""

    source_indices: IntArray
    timestamps: FloatArray
    geometry: Geometry
    source_fps: float

    def __len__(self) -> int:
        return len(self.source_indices)


class Clip:
    """A video at `FPS`. Each uncached pass calls `read_frames`, which decodes from the start."""

    def __init__(self, read_frames: Callable[[], Iterable[DecodedFrame]]) -> None:
        self._read_resampled = lambda: resample_frames(close_gaps(read_frames()))
        self._timeline: ClipTimeline | None = None
        self._cached_frames: list[UInt8Image] | None = None
        self._caches: dict[type, object] = {}

    @staticmethod
    def from_resampled(
        decoded_frames: Sequence[DecodedFrame], rgb_frames: list[UInt8Image] | None
    ) -> Clip:
        """Wrap frames that are already at `FPS`, and optionally their `to_scaled_rgb` results."""
        clip = Clip(lambda: decoded_frames)
        clip._read_resampled = lambda: iter(decoded_frames)
        clip._cached_frames = rgb_frames
        source_indices, timestamps = zip(
            *((frame.index, frame.timestamp) for frame in decoded_frames), strict=True
        )
        clip._set_timeline(source_indices, timestamps, decoded_frames[0])
        return clip

    @property
    def timeline(self) -> ClipTimeline:
        if self._timeline is None:
            for _ in self.iter_decoded_frames():
                pass
        assert self._timeline is not None
        return self._timeline

    def get_cache[Cache](self, cache_type: type[Cache]) -> Cache:
        """Return this clip's one instance of `cache_type`, in which its streams share results."""
        return cast(Cache, self._caches.setdefault(cache_type, cache_type()))

    def iter_decoded_frames(self) -> Iterator[DecodedFrame]:
        """Yield the resampled frames. The first full pass caches the timeline and the pixels."""
        frames = self._read_resampled()
        yield from frames if self._timeline else self._cache_frames(frames)

    def iter_rgb_frames(self) -> Iterator[UInt8Image]:
        """Yield the resampled frames as RGB arrays at `SHORT_SIDE`."""
        if self.timeline and self._cached_frames is not None:
            yield from self._cached_frames
            return
        for frame in self.iter_decoded_frames():
            yield to_scaled_rgb(frame)

    def read_frame(self, index: int) -> DecodedFrame | None:
        """Return resampled frame `index` without scaling earlier ones, or None if out of range."""
        return next(islice(self._read_resampled(), index, None), None)

    def _cache_frames(self, frames: Iterator[DecodedFrame]) -> Iterator[DecodedFrame]:
        source_indices: list[int] = []
        timestamps: list[float] = []
        rgb_frames: list[UInt8Image] | None = []
        for frame in frames:
            if rgb_frames and len(rgb_frames) * rgb_frames[0].nbytes > _MAX_CACHE_BYTES:
                rgb_frames = None
            if rgb_frames is not None:
                is_repeated = source_indices[-1:] == [frame.index]
                rgb_frames.append(rgb_frames[-1] if is_repeated else to_scaled_rgb(frame))
            source_indices.append(frame.index)
            timestamps.append(frame.timestamp)
            yield frame
        self._cached_frames = rgb_frames
        self._set_timeline(source_indices, timestamps, frame)

    def _set_timeline(
        self, source_indices: Sequence[int], timestamps: Sequence[float], frame: DecodedFrame
    ) -> None:
        self._timeline = ClipTimeline(
            np.array(source_indices), np.array(timestamps), frame.geometry, 1 / frame.duration
        )
