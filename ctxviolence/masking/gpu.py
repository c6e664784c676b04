"""A view's frames on a GPU. They are uploaded once, and masked there for every σ and stream."""

from collections.abc import Iterator, Sequence
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ctxviolence.masking.mask import to_pixel_boxes
from ctxviolence.masking.view import View
from ctxviolence.runtime import Runtime
from ctxviolence.support.arrays import FloatArray
from ctxviolence.video.clip import Clip

_MAX_CACHE_BYTES = 512 * 2**20  # over a minute of frames; a longer clip is uploaded on each use
_frame_cache: WeakKeyDictionary[Clip, tuple[str, list[Tensor]]] = WeakKeyDictionary()


def iter_device_frames(view: View, runtime: Runtime, *, gray: bool = False) -> Iterator[Tensor]:
    """Yield exactly the pixels of `view.iter_rgb_frames()`, or OpenCV's grayscale of them."""
    if not view.is_box_mask:  # OpenCV draws the others, so they are applied before the upload
        frames = view.iter_rgb_frames()
        while masked := list(islice(frames, runtime.batch_size)):
            batch = runtime.to_device(np.stack(masked))
            yield from _to_gray(batch) if gray else batch
        return
    start = 0
    for batch in _iter_uploaded_batches(view.clip, runtime):
        boxes = view.boxes and view.boxes[start : start + len(batch)]
        start += len(batch)
        if boxes:
            batch = batch * (_rasterize_boxes(batch, boxes, runtime) != view.is_inverted)[..., None]
        for index, frame in enumerate(_to_gray(batch) if gray else batch):
            if not boxes or view.is_inverted or len(boxes[index]):
                yield frame


def _iter_uploaded_batches(clip: Clip, runtime: Runtime) -> Iterator[Tensor]:
    device, batches = _frame_cache.get(clip, ("", []))
    if device == runtime.device:
        yield from batches
        return
    frames = clip.iter_rgb_frames()
    batches = []
    remaining = len(clip.timeline)
    while remaining:
        pixels = np.stack(list(islice(frames, runtime.batch_size)))
        batch = runtime.to_device(pixels)
        remaining = remaining - len(pixels)
        if len(clip.timeline) * pixels[0].nbytes <= _MAX_CACHE_BYTES:
            batches.append(batch)
        if batches and not remaining:  # before the yield, after which the caller may not resume
            _frame_cache[clip] = runtime.device, batches
        yield batch


def _rasterize_boxes(frames: Tensor, boxes: Sequence[FloatArray], runtime: Runtime) -> Tensor:
    """Return a (B, H, W) mask that is true inside any of a frame's boxes."""
    _, height, width, _ = frames.shape
    table = np.zeros((len(boxes), max(1, *map(len, boxes)), 4), int)
    for row, frame_boxes in zip(table, boxes, strict=True):
        row[: len(frame_boxes)] = to_pixel_boxes(frame_boxes, width, height)
    left, top, right, bottom = runtime.to_device(table)[..., None].unbind(2)
    y, x = (torch.arange(side, device=frames.device) for side in (height, width))
    rows = (top <= y) & (y < bottom)
    columns = (left <= x) & (x < right)
    return rows.mT.float() @ columns.float() > 0


def _to_gray(frames: Tensor) -> Tensor:
    red, green, blue = frames.int().unbind(3)
    return ((9798 * red + 19235 * green + 3735 * blue + 2**14) >> 15).byte()
