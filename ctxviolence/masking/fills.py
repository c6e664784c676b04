"""The fills that replace the removed part of a frame.

A `FillFunction` takes a frame and returns an image of the same shape and dtype. The frame may be
8- or 16-bit RGB, or gray floats from 0 to 255, at any size.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import cv2
import numpy as np
from PIL import Image

from ctxviolence.masking.mask import pad_boxes, remove_context, select_visible_rows
from ctxviolence.support.arrays import Array, BoolArray, FloatArray, UInt8Image
from ctxviolence.tracking.tracks import Tracks
from ctxviolence.video.clip import SHORT_SIDE, Clip
from ctxviolence.video.frames import Size

FillFunction = Callable[[Array], Array]

MAX_INPAINTED_FRACTION = 0.5  # the direct test excludes a background with more

_BLUR_SIDE = 32  # a frame is downscaled to this short side, blurred and upscaled again
_BLUR_STD = 2  # in pixels at that size, so 1/16 of the short side

_SAMPLE_COUNT = 15  # frames per background, spaced evenly over the clip
_PAD_FRACTION = 0.1  # of each box's size, to cover limbs and shadows
_HOLD_FRAMES = 10  # a person is often visible shortly before and after their track
_BAND_ROWS = 64  # rows that are sorted at a time, to bound the memory


def blur_frame(frame: Array) -> Array:
    height, width = frame.shape[:2]
    scale = _BLUR_SIDE / min(height, width)
    small = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    large: Array = cv2.resize(cv2.GaussianBlur(small, (0, 0), _BLUR_STD), (width, height))
    return large


def make_mean_fill(clip: Clip) -> FillFunction:
    def compute_mean_image(short_side: int) -> UInt8Image:
        color = np.mean([cv2.mean(frame)[:3] for frame in clip.iter_rgb_frames()], axis=0)
        return color.round().astype(np.uint8).reshape(1, 1, 3)

    return _StaticFill(compute_mean_image, 1)


def make_background_fill(clip: Clip, background: Background) -> FillFunction:
    return _StaticFill(background.get_image, clip.timeline.geometry.aspect_ratio)


@dataclass(eq=False)
class _StaticFill:
    """One image for all frames. `get_image` takes the required short side and returns RGB."""

    get_image: Callable[[int], UInt8Image]
    aspect_ratio: float  # of the clip that is filled; the image is cropped to it
    _cache: dict[object, Array] = field(default_factory=dict)

    def __call__(self, frame: Array) -> Array:
        key = (frame.shape, frame.dtype)
        if key not in self._cache:
            self._cache[key] = _match_pixel_format(
                self._crop_and_resize(*frame.shape[1::-1]), frame
            )
        return self._cache[key]

    def _crop_and_resize(self, width: int, height: int) -> UInt8Image:
        image = Image.fromarray(self.get_image(min(width, height)))
        if image.size == (width, height):
            return np.asarray(image)
        left = max(image.width - image.height * self.aspect_ratio, 0) / 2
        top = max(image.height - image.width / self.aspect_ratio, 0) / 2
        box = (left, top, image.width - left, image.height - top)
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, box))


def _match_pixel_format(image: UInt8Image, frame: Array) -> Array:
    levels = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if frame.ndim == 2 else image
    return levels.astype(frame.dtype) * frame.dtype.type(257 if frame.dtype == np.uint16 else 1)


class Background:
    """A still image of a clip's scene, without its people.

    Each pixel is its median over the frames in which no tracked person covers it. A pixel that is
    always covered is inpainted from its surroundings.
    """

    def __init__(self, clip: Clip, tracks: Tracks) -> None:
        self.clip = clip
        self.tracks = tracks
        self._images_by_side: dict[int, UInt8Image] = {}

    def get_image(self, short_side: int) -> UInt8Image:
        """Return the image at `short_side`, capped at the source's and at least `SHORT_SIDE`."""
        side = max(SHORT_SIDE, min(short_side, *self.clip.timeline.geometry.size))
        if side not in self._images_by_side:
            frames, is_covered = self._sample_frames(side)
            median = _compute_masked_median(frames, is_covered)
            self._images_by_side[side] = _inpaint_holes(median, np.asarray(is_covered.all(axis=0)))
        return self._images_by_side[side]

    def _sample_frames(self, side: int) -> tuple[UInt8Image, BoolArray]:
        clip = self.clip
        frame_count = len(clip.timeline)
        indices = _select_sample_indices(frame_count)
        size = clip.timeline.geometry.compute_scaled_size(side)
        if side == SHORT_SIDE:
            frames = [frame for i, frame in enumerate(clip.iter_rgb_frames()) if i in indices]
        else:
            decoded = enumerate(clip.iter_decoded_frames())
            frames = [frame.to_rgb(size) for i, frame in decoded if i in indices]
        return np.stack(frames), _mark_covered_pixels(self.tracks, frame_count, size)


def compute_inpainted_fraction(tracks: Tracks, frame_count: int) -> float:
    """Return the fraction of a clip's `Background` that is inpainted. It reads no frame."""
    is_covered = _mark_covered_pixels(tracks, frame_count, Size(SHORT_SIDE, SHORT_SIDE))
    return float(is_covered.all(axis=0).mean())


def _select_sample_indices(frame_count: int) -> list[int]:
    return sorted(set(np.linspace(0, frame_count - 1, _SAMPLE_COUNT).round().astype(int).tolist()))


def _mark_covered_pixels(tracks: Tracks, frame_count: int, size: Size) -> BoolArray:
    """Return a (samples, H, W) mask that is true where a person covers the background."""
    visible_rows = select_visible_rows(tracks, frame_count, 0, _HOLD_FRAMES)
    boxes = pad_boxes(tracks.rows["box"], _PAD_FRACTION)
    ones = np.ones(size[::-1], np.uint8)
    indices = _select_sample_indices(frame_count)
    return np.array([remove_context(ones, boxes[visible_rows[i]]) for i in indices], bool)


def _compute_masked_median(frames: UInt8Image, is_covered: BoolArray) -> UInt8Image:
    median = np.empty_like(frames[0])
    for top in range(0, len(median), _BAND_ROWS):
        band = slice(top, top + _BAND_ROWS)
        is_hidden = is_covered[:, band, :, None]
        ordered = _sort_pixelwise(
            frames[:, band] | is_hidden * np.uint8(255)
        )  # covered samples sort last
        middle = np.maximum((~is_hidden).sum(axis=0, keepdims=True) - 1, 0) // 2
        median[band] = np.take_along_axis(ordered, middle, axis=0)[0]
    return median


def _sort_pixelwise(images: UInt8Image) -> UInt8Image:
    """Insertion-sort along the first axis in place. For so few images, `np.sort` is slower."""
    for last in range(1, len(images)):
        for index in range(last, 0, -1):
            first = images[index - 1]
            second = images[index]
            first[:], second[:] = np.minimum(first, second), np.maximum(first, second)
    return images


def _inpaint_holes(image: UInt8Image, is_hole: BoolArray) -> UInt8Image:
    if is_hole.all():
        return np.full_like(image, 128)
    weights = np.repeat(~is_hole[..., None], 3, axis=2).astype(np.float32)
    return _inpaint_from_pyramid(image * weights, weights).round().clip(0, 255).astype(np.uint8)


def _inpaint_from_pyramid(weighted: FloatArray, weights: FloatArray) -> FloatArray:
    """Fill the pixels without weight from a half-size copy, in which the holes are smaller."""
    if weights.min() > 0:
        return weighted / weights
    coarse = _inpaint_from_pyramid(cv2.pyrDown(weighted), cv2.pyrDown(weights))
    filled: FloatArray = weighted + (1 - weights) * cv2.pyrUp(coarse, dstsize=weights.shape[1::-1])
    return filled
