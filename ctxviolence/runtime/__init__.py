"""Inference for networks defined in torch: through OpenVINO on a CPU, and in torch on a GPU."""

import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from logging import INFO
from pathlib import Path
from typing import Any

from ctxviolence.runtime.devices import GpuInfo, choose_device, probe_gpu
from ctxviolence.support.arrays import Batch
from ctxviolence.support.choices import RunOptions
from ctxviolence.support.files import hash_file, hash_value
from ctxviolence.support.logs import log_once
from ctxviolence.support.processes import allocate_cores

# A slot is a thread that processes one clip on a separate CUDA stream. Threads use a GPU
# concurrently, whereas processes are time-sliced; one clip's flow uses a third of a large GPU.
MAX_GPU_SLOTS = 4
_GPU_BYTES_PER_CLIP = 2 * 2**30

Network = Callable[..., tuple[Batch, ...]]


@dataclass(frozen=True)
class InputSpec:
    """A network's input, for a batch of one. The lengths of `dynamic_axes` may vary."""

    shape: tuple[int, ...]
    dtype: str = "uint8"
    dynamic_axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class NetworkSpec:
    """A description of how to build a network, so that the caller need not import torch.

    `builder` is `module:function`; called with `arguments`, it returns the loaded torch module.
    `identity` must change when the weights do. With `int8_calibration`, a CPU runs the network
    quantized: it names a function from the same arguments to a list of representative inputs.
    """

    builder: str
    arguments: tuple[Any, ...]
    identity: str
    inputs: tuple[InputSpec, ...] = ()
    compile_per_shape: bool = False  # faster if only a few shapes occur
    int8_calibration: str | None = None


@dataclass(frozen=True)
class Runtime:
    device: str = "cpu"
    thread_count: int = 1
    float32: bool = False  # otherwise 16-bit floats, if the hardware supports them
    slot_count: int = 1  # concurrent clips in one process, each with `thread_count` threads

    @property
    def batch_size(self) -> int:
        """The number of frames for each call of a network or of optical flow."""
        return 16 if self.device == "cpu" else 128

    def load_network(self, spec: NetworkSpec) -> Network:
        """Return a function from batches to batches. The items of a batch are independent."""
        if self.device == "cpu":
            from ctxviolence.runtime.cpu import load_network
        else:
            from ctxviolence.runtime.gpu import load_network
        return load_network(spec, self)

    def prefers_layers(self) -> bool:
        """Return True if `load_layers` is faster than `load_network`: on x86, in float32."""
        if self.device != "cpu":
            return False
        from ctxviolence.runtime.cpu import has_bfloat16

        # Only x86 has been benchmarked. OpenVINO has other kernels for Arm.
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        return is_x86 and (self.float32 or not has_bfloat16())

    def load_layers(self, spec: NetworkSpec) -> list[Any]:
        """Load the list of `runtime.layered` layers that `spec.builder` returns."""
        from ctxviolence.runtime.layered.loading import load_layers

        return load_layers(spec)

    def to_device(self, array: Batch) -> Batch:
        if self.device == "cpu":
            return array
        from ctxviolence.runtime.gpu import to_device

        return to_device(array, self.device)

    def synchronize(self) -> None:
        """Wait for this thread's queued GPU work, so that a timer attributes it correctly."""
        if self.device.startswith("cuda"):
            import torch

            torch.cuda.current_stream(self.device).synchronize()

    def use_slot(self) -> AbstractContextManager[None]:
        """Return a context for inference. It raises `GpuMemoryError` if GPU memory runs out."""
        if self.device == "cpu":
            return nullcontext()
        from ctxviolence.runtime.gpu import use_thread_stream

        return use_thread_stream(self.device)


def hash_source_code(function: str) -> str:
    """Hash a `module:function` name and its module's source, without importing that module."""
    module = find_spec(function.partition(":")[0])
    assert module and module.origin, f"there is no module for {function}"
    return hash_value([function, hash_file(Path(module.origin))])


def plan_workers(options: RunOptions, job_count: int) -> tuple[int, Runtime]:
    """Return the number of jobs that this machine can run concurrently, and a worker's runtime."""
    device = choose_device(options.device)
    if device == "cpu":
        concurrency, thread_count = allocate_cores(job_count, options.workers)
        return concurrency, Runtime(device, thread_count)
    gpu = probe_gpu(device)
    assert isinstance(gpu, GpuInfo)
    memory_limit = gpu.free_bytes // _GPU_BYTES_PER_CLIP
    max_concurrency = job_count if options.workers else min(job_count, memory_limit)
    if gpu.is_exclusive:
        message = f"{device} is in exclusive mode, so up to {MAX_GPU_SLOTS} clips run at a time"
        log_once(message, INFO)
        max_concurrency = min(max_concurrency, MAX_GPU_SLOTS)
    concurrency, thread_count = allocate_cores(max_concurrency, options.workers)
    return concurrency, Runtime(device, thread_count, slot_count=min(concurrency, MAX_GPU_SLOTS))


def create_local_runtime(options: RunOptions) -> Runtime:
    """Return a runtime that uses all cores, for work in this process."""
    # A cluster's driver needs no GPU.
    name = "auto" if options.ray and options.device == "cuda" else options.device
    return Runtime(choose_device(name), allocate_cores(1)[1])
