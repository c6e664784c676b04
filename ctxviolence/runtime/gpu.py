"""Inference on a GPU, in torch."""

import pkgutil
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from ctxviolence.runtime import Network, NetworkSpec, Runtime
from ctxviolence.support.arrays import Batch, get_array_module, to_numpy
from ctxviolence.support.errors import GpuMemoryError

_FLOAT16_LAYERS = (nn.Conv2d, nn.Conv3d, nn.Linear)
_load_lock = threading.Lock()
_thread_state = threading.local()


@contextmanager
def use_thread_stream(device: str) -> Iterator[None]:
    """Use a CUDA stream for each thread, so that their kernels run concurrently."""
    streams = vars(_thread_state)
    try:
        if device not in streams:
            streams[device] = torch.cuda.Stream(device) if device.startswith("cuda") else None
        with torch.cuda.stream(streams[device]):
            yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # they reference the failed call's tensors
            torch.cuda.empty_cache()
            raise GpuMemoryError("the GPU has too little free memory; use --device cpu") from None
        raise


def is_out_of_memory(error: Exception) -> bool:
    # cuDNN, cuBLAS and a new context allocate outside torch, and have different messages.
    markers = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in markers)


def to_device(array: Batch, device: str) -> Tensor:
    if isinstance(array, Tensor):
        return array
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)


def load_network(spec: NetworkSpec, runtime: Runtime) -> Network:
    """Return the process's one copy of a network. Tensor inputs give outputs on the device."""
    torch.set_num_threads(runtime.thread_count)
    with _load_lock:
        return _build_network(spec, runtime.device, runtime.float32)


@cache
def _build_network(spec: NetworkSpec, device: str, float32: bool) -> Network:
    module = pkgutil.resolve_name(spec.builder)(*spec.arguments).eval()
    for layer in () if float32 else module.modules():
        if isinstance(layer, _FLOAT16_LAYERS):
            layer.half()  # or autocast would convert it on every call
    module = module.to(device)
    forward_lock = threading.Lock()  # YOLO's head is stateful

    def run_batch(*batches: Batch) -> tuple[Batch, ...]:
        item_count = len(batches[0])
        tensors = [_pad_batch(to_device(batch, device)) for batch in batches]
        autocast = torch.autocast(torch.device(device).type, torch.float16, enabled=not float32)
        with forward_lock, torch.no_grad(), autocast:
            outputs = module(*tensors)
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        outputs = [output[:item_count].float() for output in outputs]
        return tuple(outputs if isinstance(batches[0], Tensor) else map(to_numpy, outputs))

    return partial(run_with_batch_splitting, run_batch)


def _pad_batch(batch: Tensor) -> Tensor:
    """Pad `batch` to one of a few sizes, since cuDNN replans every layer for each new size."""
    padding = -len(batch) % max(1, 2 ** (len(batch).bit_length() - 2))
    return torch.cat([batch, batch[:padding]]) if padding else batch


def run_with_batch_splitting(network: Network, *batches: Batch) -> tuple[Batch, ...]:
    """Run `network`, halving the batch recursively until it fits in GPU memory."""
    try:
        return network(*batches)
    except torch.OutOfMemoryError:
        if len(batches[0]) == 1:
            raise
    torch.cuda.empty_cache()
    middle = len(batches[0]) // 2
    outputs = [
        run_with_batch_splitting(network, *(batch[half] for batch in batches))
        for half in (slice(middle), slice(middle, None))
    ]
    return tuple(
        get_array_module(parts[0]).concatenate(parts) for parts in zip(*outputs, strict=True)
    )
