"""A masked view of a clip, which is a backbone's input."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from ctxviolence.masking.fills import FillFunction
from ctxviolence.masking.mask import composite_boxes, to_pixel_boxes
from ctxviolence.support.arrays import Array, BoolArray, FloatArray, IntArray, UInt8Image
from ctxviolence.support.timing import measure_iterator
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import DecodedFrame, Size


@dataclass(frozen=True)
class MaskedFrame:
    """One frame of a view, for a backbone that scales the source frames itself."""

    decoded: DecodedFrame
    mask: Callable[[Array], Array] = np.asarray

    def to_gray(self, size: Size) -> FloatArray:
        return self.mask(self.decoded.to_gray(size))

    def to_native_rgb(self) -> Array:
        return self.mask(self.decoded.to_native_rgb())


@dataclass(frozen=True)
class View:
    """A clip's frames: unmasked, with only `boxes` visible, or (`is_inverted`) with them removed.

    `outlines` restricts each box to a square bitmap that is resized to fit it. The removed part is
    black unless there is a `fill`. With `is_white`, the visible part is white. `crop_windows` has a
    box for each frame, which may extend beyond it; that part is scaled to the frame's size.
    """

    clip: Clip
    boxes: list[FloatArray] | None = None
    is_inverted: bool = False
    outlines: list[BoolArray] | None = None
    fill: FillFunction | None = None
    is_white: bool = False
    crop_windows: FloatArray | None = None

    @property
    def frame_indices(self) -> IntArray:
        """The resampled indices of the frames that are not dropped."""
        if self.boxes is None or self.is_inverted:
            return np.arange(len(self.clip.timeline))
        return np.flatnonzero([len(boxes) for boxes in self.boxes])

    @property
    def cache_key(self) -> object:
        """Equal for two views of one clip that have the same mask and fill."""
        arrays = [*(self.boxes or ()), *(self.outlines or ())]
        if self.crop_windows is not None:
            arrays.append(self.crop_windows)
        settings = (self.is_inverted, self.fill, self.is_white)
        return self.boxes and (*settings, *(array.tobytes() for array in arrays))

    @property
    def is_box_mask(self) -> bool:
        """Whether the view does no more than black out the inside or the outside of boxes."""
        return not (self.fill or self.outlines or self.is_white) and self.crop_windows is None

    def iter_rgb_frames(self) -> Iterator[UInt8Image]:
        frames = (mask(frame) for frame, mask in self._zip_with_masks(self.clip.iter_rgb_frames()))
        return measure_iterator("masking", frames)

    def iter_masked_frames(self) -> Iterator[MaskedFrame]:
        return (
            MaskedFrame(*pair) for pair in self._zip_with_masks(self.clip.iter_decoded_frames())
        )

    def iter_source_size_frames(self) -> Iterator[UInt8Image]:
        """Yield the masked RGB frames at the source's short side, in square pixels."""
        geometry = self.clip.timeline.geometry
        size = geometry.compute_scaled_size(min(geometry.size))
        return (frame.mask(frame.decoded.to_rgb(size)) for frame in self.iter_masked_frames())

    def apply_mask(self, frame_index: int, image: Array) -> Array:
        """Apply the mask of frame `frame_index` to `image`, which may have any size."""
        return self._get_mask_function(frame_index)(image)

    def _get_mask_function(self, index: int) -> Callable[[Array], Array]:
        if self.boxes is None:
            return np.asarray
        outlines = self.outlines[index] if self.outlines else None
        mask = partial(_mask_image, self.boxes[index], outlines, self.is_inverted, self.fill)
        if self.is_white:
            return lambda image: mask(_make_white_image(image))
        if self.crop_windows is not None:
            window = self.crop_windows[index]
            return lambda image: _scale_window(mask(image), window)
        return mask

    def _zip_with_masks[Frame: (UInt8Image, DecodedFrame)](
        self, frames: Iterable[Frame]
    ) -> Iterator[tuple[Frame, Callable[[Array], Array]]]:
        if self.boxes is None:
            yield from ((frame, np.asarray) for frame in frames)
            return
        for index, (frame, boxes) in enumerate(zip(frames, self.boxes, strict=True)):
            if self.is_inverted or len(boxes):
                yield frame, self._get_mask_function(index)


def _mask_image(
    boxes: FloatArray,
    outlines: BoolArray | None,
    is_inverted: bool,
    fill: FillFunction | None,
    image: Array,
) -> Array:
    fill_image = fill(image) if fill else np.zeros_like(image)
    inside, outside = (fill_image, image) if is_inverted else (image, fill_image)
    if outlines is None:
        return composite_boxes(inside, outside, boxes)
    mask = _rasterize_outlines(outlines, boxes, *image.shape[1::-1])
    result: Array = cv2.copyTo(inside, mask, outside.copy())
    return result


def _make_white_image(image: Array) -> Array:
    return np.full_like(image, 65535 if image.dtype == np.uint16 else 255)


def _scale_window(image: Array, window: FloatArray) -> Array:
    """Scale the part of `image` in the box `window` to the image's size. Outside it is black."""
    size = image.shape[1::-1]
    steps = window[2:] - window[:2]  # input pixels per output pixel
    origin = window[:2] * size + (steps - 1) / 2  # OpenCV's coordinates are of pixel centers
    matrix = np.column_stack([np.diag(steps), origin])
    scaled: Array = cv2.warpAffine(
        image, matrix, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    )
    return scaled


def _rasterize_outlines(
    outlines: BoolArray, boxes: FloatArray, width: int, height: int
) -> UInt8Image:
    """Return an (H, W) image that is 1 inside the outlines, and 0 elsewhere."""
    mask = np.zeros((height, width), np.uint8)
    for outline, box in zip(outlines, to_pixel_boxes(boxes, width, height).tolist(), strict=True):
        left, top, right, bottom = box
        if right > left and bottom > top:
            resized = cv2.resize(outline * np.uint8(255), (right - left, bottom - top)) > 127
            region = mask[max(top, 0) : bottom, max(left, 0) : right]
            region |= resized[max(-top, 0) :, max(-left, 0) :][: len(region), : region.shape[1]]
    return mask


def dilate_outlines(outlines: BoolArray, pad_fraction: float) -> BoolArray:
    """Dilate `outlines` to match boxes that `pad_boxes` enlarged by `pad_fraction`."""
    margin = round(pad_fraction * outlines.shape[1])
    if not margin:
        return outlines
    padded = np.pad(outlines, ((0, 0), (margin, margin), (margin, margin)))
    for outline in padded:
        outline[:] = cv2.distanceTransform(np.uint8(~outline), cv2.DIST_L2, 5) <= margin
    return padded
