"""Choosing the device for inference, and probing whether a GPU works."""

import re
import shutil
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, replace
from functools import cache
from logging import INFO, WARNING
from typing import Any

from ctxviolence.support.errors import OptionError, get_first_line
from ctxviolence.support.logs import log_once
from ctxviolence.support.processes import start_process

# These show that ROCm is installed. /dev/kfd does not: integrated AMD graphics also create it.
_ROCM_TOOLS = ("rocm-smi", "amd-smi")


@dataclass(frozen=True)
class GpuInfo:
    model: str
    free_bytes: int
    is_exclusive: bool = False  # only one process at a time can open it


def choose_device(name: str) -> str:
    """Validate a device's name, and resolve `auto` to the best device that works."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise OptionError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        log_device("cpu", "as requested")
        return "cpu"
    # Importing torch takes seconds, so check for a driver first.
    if name == "auto" and not (any(map(shutil.which, _ROCM_TOOLS)) or _may_have_nvidia_gpu()):
        reason = f"no NVIDIA driver reports one, and no {' or '.join(_ROCM_TOOLS)} is on the PATH"
        log_device("cpu", f"no sign of a GPU: {reason}")
        return "cpu"
    return choose_gpu_or_cpu(name)


def choose_gpu_or_cpu(name: str) -> str:
    """Probe the GPU. On failure, `auto` falls back to the CPU, and any other `name` is an error."""
    device = "cuda" if name == "auto" else name
    result = probe_gpu(device)
    if isinstance(result, GpuInfo):
        log_device(device, f"{result.model}, which passed a self-test")
        return device
    if name != "auto":
        raise OptionError(f"torch cannot use {device} on this machine ({result}); use --device cpu")
    log_device("cpu", f"torch cannot use the GPU: {result}", WARNING)
    return "cpu"


def log_device(device: str, reason: str, level: int = INFO) -> None:
    log_once(f"Device: {device} ({reason})", level)


@cache
def _may_have_nvidia_gpu() -> bool:
    """Return False if NVML, the NVIDIA driver's library, is missing or counts no device."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return bool(pynvml.nvmlDeviceGetCount())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        # After any other error CUDA may still work. If it does not, `probe_gpu` reports the cause.
        return bool(error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)


@cache
def probe_gpu(device: str) -> GpuInfo | str:
    """Return the GPU's properties if it can run a network, or else the cause of the failure.

    torch reports a GPU as available even without kernels for it, so this runs a few layers. It uses
    subprocesses, because a faulty driver can crash the caller, and because no worker could open a
    GPU in exclusive mode while this process had it open.
    """
    with start_process() as first_process, start_process() as second_process:
        second_process.submit(_import_torch)  # this takes seconds, so it starts early
        gpu = _run_in_process(first_process, _measure_gpu, device)
        if not isinstance(gpu, GpuInfo):
            return str(gpu)
        # The first process still has the GPU open, so the second fails if it is in exclusive mode.
        second_result = _run_in_process(second_process, _run_layers, device)
        return replace(gpu, is_exclusive=isinstance(second_result, str))


def _run_in_process(process: Any, function: Callable[[str], Any], device: str) -> Any:
    """Return the result of `function(device)`, or the cause of its failure as a string."""
    try:
        return process.submit(_capture_error, function, device).result()
    except BrokenExecutor:
        return "the probe process crashed"


def _capture_error(function: Callable[[str], Any], device: str) -> Any:
    try:
        return function(device)
    except Exception as error:  # as text, since unpickling torch's errors would import torch
        return get_first_line(error)


def _import_torch() -> None:
    import torch  # noqa: F401


def _measure_gpu(device: str) -> GpuInfo:
    import torch

    _run_layers(device)
    return GpuInfo(torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[0])


def _run_layers(device: str) -> None:
    """Exercise torch's native kernels, cuDNN and cuBLAS, which each support different GPUs."""
    import torch

    ones = torch.ones(8, 8, 3, 3, 3, dtype=torch.float16, device=device)
    convolved = torch.conv3d(ones, ones).flatten(1)
    if not (convolved @ (convolved / convolved) == 8 * ones[0].numel()).all():
        raise RuntimeError("it gives wrong results")
