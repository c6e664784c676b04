"""Decorators that compile this package's numba kernels."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core.registry import cpu_target

from ctxviolence.support.files import get_cache_directory, hash_value

_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compile a function that kernels inline. It has no reference counting, so cannot allocate."""
    return numba.njit(forceinline=True, _nrt=False, **_OPTIONS)(function)


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, into the user's cache: the package may be read-only."""
    previous_directory = numba.config.CACHE_DIR
    # numba numbers its files without a lock. Two CPU types that share a directory, as a cluster's
    # nodes do, could write the same file, and one would then run the other's machine code.
    cpu_hash = hash_value(cpu_target.target_context.codegen().magic_tuple())[:16]
    numba.config.CACHE_DIR = str(get_cache_directory() / "kernels" / cpu_hash)
    try:
        return numba.njit(cache=True, _nrt=False, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = previous_directory
