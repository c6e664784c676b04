"""Streaming a clip of any length through a list of layers, in bounded memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from ctxviolence.runtime.layered.buffers import Shape, allocate_steps
from ctxviolence.runtime.layered.layers import Layer, Workers, get_padding
from ctxviolence.support.arrays import Array, FloatArray

# Output steps per call of a layer. Small frames need more, to amortise the reading of the weights.
_GROUP_SIZE = 7
_SMALL_FRAME_GROUP_SIZE = 14
_SMALL_FRAME_PIXELS = 16 * 16


@dataclass(frozen=True, eq=False)
class LayeredNetwork:
    """A network that ends in spatial pooling. Several threads may call it at once.

    Its first layer gets each 2 × 2 cell of a frame as one pixel, with the channels in the order
    (row, column, channel). That turns a convolution of stride 2 into one of stride 1.
    """

    layers: Sequence[Layer]
    thread_count: int = 1

    def __call__(self, frames: Iterable[Array], frame_count: int) -> FloatArray:
        """Map (H, W, C) frames with even sides to (steps, features). uint8 is scaled to [-1, 1]."""
        groups = _iter_cells(frames)
        first_group = next(groups)
        groups = chain([first_group], groups)
        shape = first_group.shape[1:4]
        step_count = frame_count
        with ThreadPoolExecutor(self.thread_count) as pool:
            workers = Workers(self.thread_count, pool.map if self.thread_count > 1 else map)
            for layer in self.layers:
                groups = _iter_outputs(layer, groups, step_count, shape, workers)
                shape = layer.get_output_shape(shape)
                step_count = math.ceil(step_count / layer.time_stride)
            return np.concatenate([group.reshape(len(group), -1).copy() for group in groups])


def _iter_cells(frames: Iterable[Array]) -> Iterator[FloatArray]:
    cells = None
    for frame in frames:
        height, width, channel_count = frame.shape
        if cells is None:
            cells = allocate_steps(1, (1, height // 2, width // 2))
            cells.fill(0)
        values = frame / np.float32(127.5) - 1 if frame.dtype == np.uint8 else frame
        rows = np.ascontiguousarray(values, np.float32).reshape(height, -1)
        # As opaque items, each pair of pixels is copied at once, which is several times faster.
        pair = np.dtype((np.void, 2 * channel_count * rows.itemsize))
        for row in range(2):
            lanes = slice(row * 2 * channel_count, (row + 1) * 2 * channel_count)
            cells[0, 0, :, :, lanes].view(pair)[..., 0] = rows[row::2].view(pair)
        yield cells


def _iter_outputs(
    layer: Layer, groups: Iterator[FloatArray], step_count: int, shape: Shape, workers: Workers
) -> Iterator[FloatArray]:
    """Yield the layer's output in groups of steps. Each is valid until the next is requested."""
    output_shape = layer.get_output_shape(shape)
    kernel = layer.time_kernel
    stride = layer.time_stride
    if kernel == stride == 1:
        output = allocate_steps(0, output_shape)
        for group in groups:
            if len(group) > len(output):
                output = allocate_steps(len(group), output_shape)
            layer.write_output(group, 0, output[: len(group)], 0, workers)
            yield output[: len(group)]
        return
    is_small = shape[1] * shape[2] <= _SMALL_FRAME_PIXELS
    output_count = math.ceil(step_count / stride)
    group_size = min(output_count, _SMALL_FRAME_GROUP_SIZE if is_small else _GROUP_SIZE)
    output = allocate_steps(group_size, output_shape)
    window = allocate_steps(min(step_count, (group_size - 1) * stride + kernel), shape)
    steps = chain.from_iterable(groups)
    window_start = 0
    window_stop = 0
    for first_output in range(0, output_count, group_size):
        group = output[: output_count - first_output]
        origin = first_output * stride - get_padding(step_count, kernel, stride)
        start = max(origin, 0)
        stop = min(origin + (len(group) - 1) * stride + kernel, step_count)
        overlap = window[start - window_start : window_stop - window_start]
        window[: len(overlap)] = overlap
        for index, step in enumerate(islice(steps, stop - window_stop), len(overlap)):
            window[index] = step
        window_start = start
        window_stop = stop
        layer.write_output(window[: stop - start], origin - start, group, 0, workers)
        yield group
