"""Frame differencing: changed pixels, and shot boundaries."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby

import av
import cv2
import numpy as np

from ctxviolence.support.arrays import Array, FloatArray
from ctxviolence.video.clip import is_gap
from ctxviolence.video.frames import DecodedFrame

_NOISE_THRESHOLD = 11  # sensor noise and compression change a pixel by up to this many gray levels
_GRID_SIDE = 32
_MIN_SHOT_FRAMES = 10  # also the number of recent differences that a new one is compared with
_CUT_THRESHOLD = 6  # a cut's mean absolute difference exceeds this, out of 255,
_CUT_FACTOR = 2.5  # and this multiple of the largest recent difference
_MAX_FRAME_INTERVAL_SECONDS = 1.3
_DUPLICATE_THRESHOLD = 0.5


def compute_frame_difference(earlier: Array, later: Array) -> Array:
    """Return the absolute difference of two gray frames, with 0 where it could be noise."""
    difference: Array = cv2.threshold(
        cv2.absdiff(earlier, later), _NOISE_THRESHOLD, 0, cv2.THRESH_TOZERO
    )[1]
    return difference


def split_shots(frames: Iterable[DecodedFrame]) -> Iterator[Iterator[DecodedFrame]]:
    """Split `frames` at gaps in time and at cuts.

    Recorders that switch cameras or record only on motion produce cuts, which a network mistakes
    for sudden, violent motion.
    """
    history: deque[float] = deque(maxlen=_MIN_SHOT_FRAMES)
    previous: tuple[DecodedFrame, FloatArray] | None = None
    shot_index = 0
    last_jump_seconds = -math.inf

    def assign_shot_index(frame: DecodedFrame) -> int:
        nonlocal previous, shot_index, last_jump_seconds
        is_masked = frame.geometry.ignored_polygons
        sample = _sample_unmasked_grid(frame) if is_masked else _sample_grid(frame.av_frame)
        if previous:
            difference = float(np.abs(sample - previous[1]).mean()) if sample.size else 0
            is_full = len(history) == _MIN_SHOT_FRAMES
            is_cut = is_full and difference > max(_CUT_THRESHOLD, _CUT_FACTOR * max(history))
            if is_cut:
                # Jumps separated only by duplicates are a low frame rate, stored at a higher one.
                is_soon = frame.timestamp - last_jump_seconds <= _MAX_FRAME_INTERVAL_SECONDS
                is_cut = not is_soon or max(history) > _DUPLICATE_THRESHOLD
                last_jump_seconds = frame.timestamp
            history.append(difference)
            if is_cut or is_gap(previous[0], frame):
                shot_index += 1
                history.clear()
        previous = frame, sample
        return shot_index

    return (shot for _, shot in groupby(frames, assign_shot_index))


def _sample_unmasked_grid(frame: DecodedFrame) -> FloatArray:
    """Exclude the ignored polygons, since a cut on a television is not a cut in the footage."""
    pixel_format = frame.av_frame.format
    value_bits = 16 if pixel_format.components[0].bits > 8 else 8
    values_per_pixel = (
        1 if pixel_format.is_planar else max(1, pixel_format.padded_bits_per_pixel // value_bits)
    )
    grid = _sample_grid(frame.av_frame, values_per_pixel)
    unmasked: FloatArray = grid[~frame.geometry.compute_ignored_cells(_GRID_SIDE)]
    return unmasked


def _sample_grid(frame: av.VideoFrame, values_per_pixel: int = 1) -> FloatArray:
    """Sample a grid of values from the first plane, which is much cheaper than scaling."""
    plane = frame.planes[0]
    bit_depth = frame.format.components[0].bits
    values = np.frombuffer(plane, "u2" if bit_depth > 8 else "u1").reshape(plane.height, -1)
    centers = (np.arange(_GRID_SIDE) + 0.5) / _GRID_SIDE
    rows, columns = ((centers * side).astype(int) for side in (plane.height, plane.width))
    grid: FloatArray = values[np.ix_(rows, columns * values_per_pixel)] * 2.0 ** (8 - bit_depth)
    return grid
