"""Allocating the aligned arrays that the kernels take."""

import math
import threading
from functools import partial

import numpy as np

from ctxviolence.runtime.layered.kernels import PANEL_ROWS
from ctxviolence.support.arrays import Array, FloatArray
from ctxviolence.support.simd import LANES, allocate_aligned

type Shape = tuple[int, int, int]  # channel blocks, height and width

_thread_state = threading.local()


def allocate_steps(step_count: int, shape: Shape, scratch_name: str | None = None) -> FloatArray:
    """Return uninitialised activations, followed by the zeros that a kernel may read past them.

    With `scratch_name`, they reuse that buffer of this thread, which avoids page faults.
    """
    size = step_count * math.prod(shape) * LANES
    allocate = partial(get_scratch, scratch_name) if scratch_name else allocate_aligned
    buffer = allocate(size + PANEL_ROWS * LANES)
    buffer[size:] = 0
    return buffer[:size].reshape(step_count, *shape, LANES)


def get_scratch(name: str, *shape: int) -> FloatArray:
    """Return one of this thread's buffers. It holds only zeros and earlier results."""
    buffers = vars(_thread_state)
    size = math.prod(shape)
    if name not in buffers or buffers[name].size < size:
        buffers[name] = allocate_aligned(size)
        buffers[name].fill(0)
    buffer: FloatArray = buffers[name][:size].reshape(shape)
    return buffer


def pad_axis(array: Array, axis: int, multiple: int) -> Array:
    """Append zeros until the length of `axis` is a multiple of `multiple`."""
    shape = list(array.shape)
    shape[axis] = -shape[axis] % multiple
    return np.concatenate([array, np.zeros(shape, array.dtype)], axis)


def copy_aligned(array: Array) -> FloatArray:
    copy = allocate_aligned(*array.shape)
    copy[:] = array
    return copy
