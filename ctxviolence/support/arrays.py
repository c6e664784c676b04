"""Array type aliases, and functions that accept both numpy arrays and torch tensors."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
UInt8Image = NDArray[np.uint8]
FloatArray = NDArray[np.floating[Any]]
IntArray = NDArray[np.integer[Any]]
BoolArray = NDArray[np.bool_]
Batch = Any  # a numpy array or, on a GPU, a torch tensor


def get_array_module(array: Batch) -> Any:
    """Return the module, numpy or torch, that `array` belongs to."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def to_numpy(array: Batch) -> Array:
    """Return a numpy array in host memory, copying from the GPU if necessary."""
    return array if isinstance(array, np.ndarray) else np.asarray(array.cpu().numpy())


def stack_arrays(arrays: Sequence[Batch]) -> Batch:
    return get_array_module(arrays[0]).stack(arrays)
