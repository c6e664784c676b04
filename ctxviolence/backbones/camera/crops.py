"""Crop the moving regions of up to two seconds of video, at the source's resolution.

Crops are normalized so that dim, hazy and flickering video looks like well-lit video. Gray levels
run from 0 to 255 and may be fractional.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np

from ctxviolence.masking.mask import to_pixel_boxes
from ctxviolence.masking.view import MaskedFrame
from ctxviolence.support.arrays import Array, BoolArray, FloatArray, IntArray, UInt8Image
from ctxviolence.tracking.boxes import box_iou

_MAP_SIDE = 240  # the maximum short side of the frames that motion is measured on
_MAP_FRAME_STEP = 3
_NOISE_LEVELS = 8  # the noise floor after contrast normalization, in gray levels
_NOISE_STEPS = 1.5  # the noise floor in quantization steps of the source
_BAR_STEPS = 3  # a row or column that varies by at most this many steps is a letterbox bar
_MIN_BOX_SIDE = 56  # in source pixels; a smaller box shows no person

_QUANTILES = np.linspace(0.005, 0.995, 23)
_QUANTILE_SAMPLE_COUNT = 4000  # pixels per frame from which the quantiles are estimated
_MIN_JUMP_FRACTION = 0.04  # the change in brightness between frames, as a fraction of the contrast
_MIN_JUMP_COUNT = 2  # a single jump is a light being switched, or a scene cut
_USABLE_CONTRAST = 0.15  # of the best frame's contrast; a strobe's darker frames hold no detail
_WELL_LIT_CONTRAST = 0.9
_MAX_LEVELS_PER_STEP = 8  # a higher gain would only amplify the source's quantization

_NOISE_FACTOR = 5  # a difference counts as motion above this multiple of the median difference
_MAX_RESIDUAL_FRACTION = 0.75  # shift compensation is used if it leaves less than this fraction
_TRIM_FRACTION = 0.12  # of each cell's largest differences, which removes a burnt-in clock
_CELL_SIDE = 2  # pixels per side of a motion map cell
_BLUR_STD = 1.5  # in cells
_MIN_PEAK = 0.4  # the mean difference, in gray levels, that a patch needs at its peak
_EDGE_FRACTION = 0.15  # a patch ends where its motion falls to this fraction of its peak
_MIN_RELATIVE_PEAK = 0.1  # of the highest peak
_MIN_RELATIVE_MOTION = 0.05  # of the largest patch's summed motion
_MAX_PEAKS = 12
_PATCH_SCALE = 1.25  # the side of a patch's box, as a multiple of the patch's long side
_GROUP_SIDE_STDS = 4  # the side of the box around all motion, in stds of its position
_MIN_PATCH_SIDE = 0.14  # of the short side
_MIN_GROUP_SIDE = 0.25
_MAX_BOX_IOU = 0.55  # a patch with this IoU with a selected box is redundant


class MotionCropper:
    """Finds the `boxes` of the moving regions, as fractions of the frame, and crops them.

    `unique_indices` maps each resampled frame index to an index into the distinct source frames.
    """

    def __init__(self, masked_frames: Sequence[MaskedFrame], max_patches: int) -> None:
        source_indices = [frame.decoded.index for frame in masked_frames]
        _, starts, inverse = np.unique(source_indices, return_index=True, return_inverse=True)
        geometry = masked_frames[0].decoded.geometry
        self._level_step = masked_frames[0].decoded.quantization_step
        size = geometry.compute_scaled_size(min(_MAP_SIDE, *geometry.size))
        grays = [masked_frames[first].to_gray(size) for first in starts]
        rows, columns = _find_content_area(grays[:: max(1, len(grays) // 5)], self._level_step)
        grays = [gray[rows, columns] for gray in grays]
        self._has_ignored_areas = bool(geometry.ignored_polygons)
        self._flicker = _FlickerCorrector(grays)
        # A frame that is too dark is replaced by the nearest usable one.
        nearest = _find_nearest_marked(self._flicker.is_usable[inverse])
        self._frames = [masked_frames[index] for index in nearest]
        self.unique_indices = inverse[nearest]
        sampled = np.unique(self.unique_indices[::_MAP_FRAME_STEP])
        corrected = [self._flicker.correct_frame(grays[index], index) for index in sampled]
        gain, _ = self._fit_unmasked_contrast(np.stack([gray[::4, ::4] for gray in corrected]))
        noise_floor = max(_NOISE_LEVELS, _NOISE_STEPS * self._level_step * gain)
        motion = _compute_motion_map([gray * gain for gray in corrected], noise_floor)
        shape = grays[0].shape
        sides = np.tile(shape[::-1], 2)
        origin = np.tile((columns.start, rows.start), 2)
        min_side = _MIN_BOX_SIDE * min(size) / min(geometry.size) / min(shape)
        boxes = _find_motion_boxes(motion, max_patches, min_side)
        self.boxes: FloatArray = (boxes * sides + origin) / np.tile(size, 2)

    def find_well_lit_frames(self, frame_indices: IntArray) -> IntArray:
        """Return the nearest well-lit index for each of `frame_indices`, if the light flickers."""
        return _find_nearest_marked(self._flicker.is_well_lit[self.unique_indices])[frame_indices]

    def crop_regions(
        self, side: int, frame_indices: IntArray, max_boxes: int | None = None
    ) -> UInt8Image:
        """Return contrast-normalized crops of shape (box, frame, side, side, 3)."""
        contrasts = self._box_contrasts[:max_boxes]
        crops = np.empty((len(contrasts), len(frame_indices), side, side, 3), np.uint8)
        for unique_index in np.unique(self.unique_indices[frame_indices]):
            is_match = self.unique_indices[frame_indices] == unique_index
            regions = self._slice_regions(unique_index)
            for box, (gain, offset) in enumerate(contrasts):
                levels = self._to_levels(_resize_square(regions[box], side), unique_index)
                crops[box, is_match] = cv2.addWeighted(levels, gain, levels, 0, offset, dtype=0)
        return crops

    def _slice_regions(self, unique_index: int) -> list[Array]:
        pixels = self._frames[int(np.argmax(self.unique_indices == unique_index))].to_native_rgb()
        boxes = to_pixel_boxes(self.boxes, *pixels.shape[1::-1]).tolist()
        return [
            pixels[top : max(bottom, top + 1), left : max(right, left + 1)]
            for left, top, right, bottom in boxes
        ]

    def _to_levels(self, pixels: Array, unique_index: int) -> Array:
        levels = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32) / 257
        return self._flicker.correct_frame(levels, unique_index)

    def _fit_unmasked_contrast(self, levels: Array) -> tuple[float, float]:
        """Exclude ignored areas, whose black pixels would hide that the rest is dim or hazy."""
        unmasked = levels[levels > 0] if self._has_ignored_areas and levels.any() else levels
        return _fit_contrast(unmasked, self._level_step)

    @cached_property
    def _box_contrasts(self) -> list[tuple[float, float]]:
        """Each box's gain and offset. All frames share them, or the crop would flicker."""
        indices = self.unique_indices[np.linspace(0, len(self.unique_indices) - 1, 3).astype(int)]
        samples = [
            [self._to_levels(_resize_square(region, 48), i) for region in self._slice_regions(i)]
            for i in indices
        ]
        return [self._fit_unmasked_contrast(box) for box in np.swapaxes(samples, 0, 1)]


def _find_nearest_marked(is_marked: BoolArray) -> IntArray:
    """Return, for each index, the nearest index at which `is_marked` is true."""
    indices = np.flatnonzero(is_marked)
    return indices[np.abs(np.arange(len(is_marked))[:, None] - indices).argmin(axis=1)]


def _find_content_area(grays: Sequence[FloatArray], step: float) -> tuple[slice, slice]:
    """Return the rows and columns inside the letterbox and pillarbox bars."""

    def find_range(axis: int) -> slice:
        contrast = np.max([np.ptp(gray, axis=axis) for gray in grays], axis=0)
        indices = np.flatnonzero(contrast > _BAR_STEPS * step)
        return slice(indices[0], indices[-1] + 1) if len(indices) >= 16 else slice(0, len(contrast))

    return find_range(1), find_range(0)


def _resize_square(pixels: Array, side: int) -> Array:
    """Resize by repeated halving, which prevents aliasing and is far faster than a wide filter."""
    while min(pixels.shape[:2]) >= 2 * side - side // 2:
        height, width = (length // 2 for length in pixels.shape[:2])
        even_pixels = pixels[: 2 * height, : 2 * width]
        pixels = cv2.resize(even_pixels, (width, height), interpolation=cv2.INTER_AREA)
    resized: Array = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_LINEAR)
    return resized


class _FlickerCorrector:
    """Matches each frame's histogram to the highest-contrast frame's, if the light flickers."""

    def __init__(self, grays: Sequence[FloatArray]) -> None:
        self._levels = _compute_quantiles(grays)
        contrasts = self._levels.std(axis=1)
        self._reference = self._levels[contrasts.argmax()]
        is_jump = np.abs(np.diff(self._levels.mean(axis=1))) > _MIN_JUMP_FRACTION * np.ptp(
            self._reference
        )
        self._has_flicker = bool(is_jump.sum() >= _MIN_JUMP_COUNT)
        max_contrast = contrasts.max()
        is_stable = not self._has_flicker
        self.is_usable: BoolArray = (contrasts >= _USABLE_CONTRAST * max_contrast) | is_stable
        self.is_well_lit: BoolArray = (contrasts >= _WELL_LIT_CONTRAST * max_contrast) | is_stable

    def correct_frame(self, pixels: Array, unique_index: int) -> Array:
        """Return `pixels`, which are from frame `unique_index`, with the flicker removed."""
        if not self._has_flicker:
            return pixels
        source, starts = np.unique(self._levels[unique_index], return_index=True)
        # Quantiles with equal levels are clipped, so they map to the mean of their targets.
        target = np.add.reduceat(self._reference, starts) / np.diff([*starts, len(self._reference)])
        # Saturated colors lie outside the gray range, so the curve is extrapolated at both ends.
        slope = np.ptp(target) / max(np.ptp(source), 1)
        excess = pixels - np.clip(pixels, source[0], source[-1])
        corrected: Array = (np.interp(pixels, source, target) + slope * excess).astype(np.float32)
        return corrected


def _compute_quantiles(grays: Sequence[FloatArray]) -> FloatArray:
    """Return the gray levels at `_QUANTILES` for each frame."""
    stride = max(1, round((grays[0].size / _QUANTILE_SAMPLE_COUNT) ** 0.5))
    levels = np.sort([gray[::stride, ::stride].ravel() for gray in grays], axis=1)
    return levels[:, (_QUANTILES * levels.shape[1]).astype(int)]


def _fit_contrast(levels: Array, step: float) -> tuple[float, float]:
    """Return the gain and offset that map all but the extremes of `levels` to the range 0 to 255.

    `step` is the source's quantization step, in gray levels.
    """
    low, high = np.quantile(levels, _QUANTILES[[0, -1]]).tolist()
    gain = 255 / max(high - low, 255 * step / _MAX_LEVELS_PER_STEP)
    return gain, 127.5 - gain * (low + high) / 2


def _compute_motion_map(grays: Sequence[FloatArray], noise_floor: float) -> FloatArray:
    """Return each cell's trimmed mean frame difference, less `noise_floor` and camera motion."""
    height, width = grays[0].shape
    size = (max(1, width // _CELL_SIDE), max(1, height // _CELL_SIDE))
    cells = [np.zeros(size[::-1], np.float32)] if len(grays) < 2 else []
    for earlier, later in pairwise(grays):
        difference = _compute_difference(earlier, later)
        difference -= max(
            noise_floor, _NOISE_FACTOR * float(np.median(difference[::4, ::4])) - noise_floor
        )
        downscaled = cv2.resize(np.maximum(difference, 0), size, interpolation=cv2.INTER_AREA)
        cells.append(cv2.GaussianBlur(downscaled, (0, 0), _BLUR_STD))
    trimmed_count = len(cells) - round(_TRIM_FRACTION * len(cells))
    motion: FloatArray = np.sort(np.stack(cells, axis=-1))[..., :trimmed_count].mean(axis=-1)
    return motion


def _compute_difference(earlier: FloatArray, later: FloatArray) -> FloatArray:
    """Return the absolute difference, after compensating for a shift of the camera if any."""
    difference: FloatArray = cv2.absdiff(earlier, later)
    if np.median(difference[::4, ::4]) < 1 or min(difference.shape) < 2 * _CELL_SIDE:
        return difference
    (shift_x, shift_y), _ = cv2.phaseCorrelate(earlier[::2, ::2].copy(), later[::2, ::2].copy())
    transform = np.array([[1, 0, 2 * shift_x], [0, 1, 2 * shift_y]])
    aligned = cv2.warpAffine(
        earlier, transform, difference.shape[::-1], later.copy(), borderMode=cv2.BORDER_TRANSPARENT
    )
    residual: FloatArray = cv2.absdiff(aligned, later)
    return residual if residual.mean() < _MAX_RESIDUAL_FRACTION * difference.mean() else difference


def _find_motion_boxes(motion: FloatArray, max_patches: int, min_side: float) -> FloatArray:
    """Return a box around all the motion, then up to `max_patches` around separate patches of it.

    Boxes are fractions of the map, and their sides are at least `min_side` of its short side. If
    nothing moves, the only box is the whole map.
    """
    size = np.array(motion.shape[::-1])
    if motion.max() < _MIN_PEAK:
        return np.array([[0.0, 0, 1, 1]])
    boxes = [_enclose_motion(motion, max(min_side, _MIN_GROUP_SIDE) * size.min())]
    for patch in _find_patches(motion, max(min_side, _MIN_PATCH_SIDE) * size.min()):
        if len(boxes) <= max_patches and box_iou(patch[None], np.array(boxes)).max() < _MAX_BOX_IOU:
            boxes.append(patch)
    return np.array(boxes) / np.tile(size, 2)


def _enclose_motion(motion: FloatArray, min_side: float) -> FloatArray:
    moments = cv2.moments(np.square(motion, dtype=float))
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
    std = (max(moments["mu20"], moments["mu02"]) / moments["m00"]) ** 0.5
    return _fit_square(centre, max(_GROUP_SIDE_STDS * std, min_side), motion)


def _find_patches(motion: FloatArray, min_side: float) -> list[FloatArray]:
    """Return a box around each peak of `motion`, in descending order of summed motion."""
    remaining = motion.copy()
    patches = list[tuple[float, FloatArray]]()
    min_peak = max(_MIN_PEAK, _MIN_RELATIVE_PEAK * float(motion.max()))
    while (peak := remaining.max()) >= min_peak and len(patches) < _MAX_PEAKS:
        peak_index = np.unravel_index(remaining.argmax(), remaining.shape)
        above_edge = (remaining > _EDGE_FRACTION * peak).astype(np.uint8)
        _, labels, stats, _ = cv2.connectedComponentsWithStats(above_edge)
        start = stats[labels[peak_index], :2]
        sides = stats[labels[peak_index], 2:4]
        box = _fit_square(start + sides / 2, max(_PATCH_SCALE * sides.max(), min_side), motion)
        patches.append((float(remaining[labels == labels[peak_index]].sum()), box))
        x, y = np.floor(box[:2]).astype(int)
        right, bottom = np.ceil(box[2:]).astype(int)
        remaining[y:bottom, x:right] = 0
    patches.sort(key=lambda patch: -patch[0])
    return [box for total, box in patches if total >= _MIN_RELATIVE_MOTION * patches[0][0]]


def _fit_square(centre: FloatArray, side: float, motion: FloatArray) -> FloatArray:
    """Return a square box, shifted into the map and clipped if it is still too large."""
    size = np.array(motion.shape[::-1])
    sides = np.minimum(side, size)
    start = np.clip(centre - sides / 2, 0, size - sides)
    return np.concatenate([start, start + sides])
