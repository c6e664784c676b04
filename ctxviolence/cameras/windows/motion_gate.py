"""The motion gate: decides from downscaled grayscale frames whether a window needs inference."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from ctxviolence.support.arrays import Array, BoolArray

SAMPLE_STRIDE = 5  # the gate samples one in this many resampled frames
MIN_FPS = 1.5
MIN_CONTRAST = 8  # in quantization steps of the source
# Skip causes. They are stored, so their spelling must not change.
TOO_SLOW = f"it has under {MIN_FPS} frames a second"
TOO_DARK = "the picture is too dark or too flat"

_LEVEL_THRESHOLD = 6  # a pixel has changed if its gray level differs by more than this
_MIN_CHANGED_PIXELS = 3
_MIN_CHANGED_FRACTION = 0.3  # of the sample pairs; a burnt-in clock changes fewer
# The adaptive gate's samples have a higher resolution, and so retain more noise.
_ADAPTIVE_LEVEL_THRESHOLD = 9
_REFERENCE_CONTRAST = 170
_NOISE_STEPS = 1.5
_CONTRAST_QUANTILES = (0.015, 0.985)  # a burnt-in clock covers less of the frame than these exclude
_MAX_CLOCK_AREA = 0.01  # as fractions of the frame
_MIN_LIGHTING_CHANGE_AREA = 0.5


class GateResult(NamedTuple):
    """`should_embed` is False for a static window, and for one that has a `skip_cause`."""

    should_embed: bool
    skip_cause: str | None = None


def detect_motion(
    samples: Sequence[Array], distinct_frame_count: int, level_threshold: float = _LEVEL_THRESHOLD
) -> bool:
    """Return True if enough consecutive `samples` differ by more than `level_threshold`."""
    pixel_counts = _count_changed_pixels(samples, level_threshold)
    changed_pair_count = sum(count >= _MIN_CHANGED_PIXELS for count in pixel_counts)
    # At a low frame rate several samples show the same frame, so fewer pairs can differ.
    pair_count = min(len(pixel_counts), distinct_frame_count - 1)
    return changed_pair_count >= _MIN_CHANGED_FRACTION * pair_count


def apply_adaptive_gate(
    samples: Sequence[Array], distinct_frame_count: int, fps: float, level_step: float
) -> GateResult:
    """Detect motion relative to the contrast of `samples`, and skip slow or dark footage.

    `level_step` is the difference between two adjacent gray levels of the source.
    """
    if fps < MIN_FPS:
        return GateResult(False, TOO_SLOW)
    contrast = max(map(_measure_contrast, samples[::3]))
    if contrast < MIN_CONTRAST * level_step:
        # A small lit region can contain motion without raising the contrast.
        has_motion = distinct_frame_count > 1 and detect_motion(samples, distinct_frame_count)
        return GateResult(True) if has_motion else GateResult(False, TOO_DARK)
    level_threshold = _get_level_threshold(contrast, level_step)
    if detect_motion(samples, distinct_frame_count, level_threshold):
        return GateResult(True)
    changed_areas = np.array(_count_changed_pixels(samples, level_threshold)) / samples[0].size
    return GateResult(False, TOO_SLOW if _has_repeated_frames(changed_areas) else None)


def find_changed_rows(
    earlier: Array, later: Array, unmasked_pixels: Array, level_step: float
) -> BoolArray:
    """Mark the rows with a change that `apply_adaptive_gate` counts, or all if contrast is too low.

    `unmasked_pixels` are the pixels of `later` outside the ignored areas.
    """
    if (contrast := _measure_contrast(unmasked_pixels)) < MIN_CONTRAST * level_step:
        return np.ones(len(later), bool)
    changed = cv2.absdiff(earlier, later) > _get_level_threshold(contrast, level_step)
    rows: BoolArray = changed.any(axis=1) & (np.count_nonzero(changed) >= _MIN_CHANGED_PIXELS)
    return rows


def _measure_contrast(sample: Array) -> float:
    return float(np.ptp(np.quantile(sample[::3, ::3], _CONTRAST_QUANTILES)))


def _get_level_threshold(contrast: float, level_step: float) -> float:
    scaled_threshold = _ADAPTIVE_LEVEL_THRESHOLD * min(1, contrast / _REFERENCE_CONTRAST)
    return max(scaled_threshold, _NOISE_STEPS * level_step)


def _has_repeated_frames(changed_areas: Array) -> bool:
    """Return True if the changed area of each sample pair indicates a slow, padded frame rate."""
    jump_indices = np.flatnonzero(changed_areas > _MAX_CLOCK_AREA)
    if len(jump_indices) == 1:
        # One jump can also be the start or end of motion, or a light being switched.
        is_interior = 1 < jump_indices[0] < len(changed_areas) - 2
        is_only_change = np.count_nonzero(changed_areas) == 1
        is_local = changed_areas.max() < _MIN_LIGHTING_CHANGE_AREA
        return bool(is_interior and is_only_change and is_local)
    return bool(len(jump_indices) and np.ptp(jump_indices) > 3)


def _count_changed_pixels(samples: Sequence[Array], level_threshold: float) -> list[int]:
    differences = (cv2.absdiff(*pair) for pair in pairwise(samples))
    return [int(np.count_nonzero(difference > level_threshold)) for difference in differences]
