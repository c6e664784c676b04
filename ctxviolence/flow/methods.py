"""Optical flow for many frame pairs, by any method that a recipe can name."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from logging import WARNING
from subprocess import CalledProcessError

import cv2
import numpy as np
from loky import cpu_count

from ctxviolence.flow import cpu
from ctxviolence.flow.schedule import EXACT_SCHEDULE, FAST_SCHEDULE, SolverSchedule
from ctxviolence.runtime import Runtime
from ctxviolence.runtime.devices import choose_device
from ctxviolence.support.arrays import Batch, FloatArray, UInt8Image, to_numpy
from ctxviolence.support.choices import FlowMethod
from ctxviolence.support.errors import OptionError, get_first_line
from ctxviolence.support.logs import log_once

MAX_PIXELS = 12_000_000  # the kernel counts pixels in float32, which is exact up to 2^24
_compile_lock = threading.Lock()


def tvl1(
    frames: UInt8Image, *, fast: bool = False, device: str = "cpu", threads: int | None = None
) -> FloatArray:
    """Compute TV-L1 optical flow from each frame to the next.

    Parameters
    ----------
    frames : uint8 ndarray of shape (T, H, W)
        Grayscale frames, of at most 12 million pixels.
    fast : bool, default False
        Use fewer scales, warps and iterations. Otherwise the parameters are the defaults of
        OpenCV's ``DualTVL1OpticalFlow``.
    device : str, default "cpu"
        ``"cpu"``, ``"cuda"``, ``"cuda:N"``, or ``"auto"`` to use a GPU if one works.
    threads : int or None, default None
        How many frame pairs a CPU solves at once. None means one per core.

    Returns
    -------
    float32 ndarray of shape (T - 1, H, W, 2)
        Each pixel's displacement in pixels: first to the right, then downwards.

    Raises
    ------
    OptionError
        If the frames have the wrong type, shape or size, or the device cannot be used.

    Examples
    --------
    >>> import ctxviolence as cv
    >>> import numpy as np
    >>> frames = np.random.default_rng(0).integers(0, 256, (3, 48, 64), np.uint8)
    >>> cv.flow.tvl1(frames, fast=True).shape
    (2, 48, 64, 2)
    """
    frames = np.asarray(frames)
    if frames.dtype != np.uint8 or frames.ndim != 3 or frames.size == 0:
        raise OptionError(f"frames must be uint8 (T, H, W), not {frames.dtype} {frames.shape}")
    if frames[0].size > MAX_PIXELS:
        raise OptionError(f"frames must have at most {MAX_PIXELS} pixels, not {frames.shape[1:]}")
    method: FlowMethod = "tvl1-fast" if fast else "tvl1"
    runtime = Runtime(choose_device(device), threads or cpu_count())
    with runtime.use_slot():
        flows: FloatArray = solve_pairs(frames[:-1], frames[1:], method, runtime)
    return flows


def solve_pairs(
    first_frames: Batch, second_frames: Batch, method: FlowMethod, runtime: Runtime
) -> Batch:
    """Return the flow from each `first_frames[i]` to `second_frames[i]`, on their device."""
    schedule = FAST_SCHEDULE if method == "tvl1-fast" else EXACT_SCHEDULE
    if runtime.device != "cpu" and method != "opencv" and len(first_frames):
        with _compile_lock:
            is_usable = _is_kernel_usable(schedule, runtime.device)
        if is_usable:
            from ctxviolence.flow import gpu

            return gpu.solve_pairs(first_frames, second_frames, schedule, runtime.device)
    solve = _solve_with_opencv if method == "opencv" else partial(cpu.solve_pair, schedule=schedule)
    pairs = (to_numpy(first_frames), to_numpy(second_frames))
    flows = np.empty((*first_frames.shape, 2), np.float32)

    def solve_index(index: int) -> None:
        flows[index] = solve(pairs[0][index], pairs[1][index])

    with ThreadPoolExecutor(runtime.thread_count) as pool:
        list(pool.map(solve_index, range(len(flows))))
    return flows if isinstance(first_frames, np.ndarray) else runtime.to_device(flows)


@cache
def _is_kernel_usable(schedule: SolverSchedule, device: str) -> bool:
    from ctxviolence.runtime.gpu import is_out_of_memory

    try:
        from ctxviolence.flow import gpu

        gpu.check_kernel(schedule, device)
    except Exception as error:  # Triton, a C compiler and the driver raise different types
        if is_out_of_memory(error):
            raise
        log_once(f"TV-L1 runs on the CPU, not on {device}: {_describe_failure(error)}", WARNING)
        return False
    return True


def _describe_failure(error: Exception) -> str:
    if isinstance(error, CalledProcessError):  # its text is a command, with temporary file names
        return "Triton could not compile its C helper; install Python's headers (python3-dev)"
    return f"the Triton kernel failed ({get_first_line(error)})"


def require_opencv_contrib() -> None:
    if not hasattr(getattr(cv2, "optflow", None), "DualTVL1OpticalFlow"):
        raise OptionError(
            "--flow opencv needs OpenCV's contrib build. Run "
            "'pip install --force-reinstall --no-deps opencv-contrib-python', or use --flow tvl1"
        )


def _solve_with_opencv(first: UInt8Image, second: UInt8Image) -> FloatArray:
    flow: FloatArray = cv2.optflow.DualTVL1OpticalFlow.create().calc(first, second, None)
    return flow
