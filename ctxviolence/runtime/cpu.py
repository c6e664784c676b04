"""Inference on a CPU. A network is converted for OpenVINO once, then loaded without torch."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ctxviolence.runtime import Network, NetworkSpec, Runtime, hash_source_code
from ctxviolence.runtime.cache import load_converted
from ctxviolence.runtime.openvino import ov
from ctxviolence.support.arrays import Array
from ctxviolence.support.errors import WeightsError

_SHAPE_CACHE_SIZE = 6
_LARGE_INPUT_BYTES = 4 * 2**20
_network_cache: WeakValueDictionary[object, Network] = WeakValueDictionary()


def load_network(spec: NetworkSpec, runtime: Runtime) -> Network:
    """Load a network. Callers with equal arguments share it, and so one copy of its weights."""
    if network := _network_cache.get((spec, runtime)):
        return network
    network = _build_network(
        _load_converted_model(spec), runtime, compile_per_shape=spec.compile_per_shape
    )
    return _network_cache.setdefault((spec, runtime), network)


def load_onnx(path: Path, runtime: Runtime) -> Network:
    """Load a network that is published only as ONNX. It is compiled for each input shape."""
    try:
        model = _get_core().read_model(path)
    except RuntimeError as error:
        raise WeightsError.for_invalid_file(path, "it is not an ONNX model") from error
    return _build_network(model, runtime, compile_per_shape=True)


def _build_network(model: Any, runtime: Runtime, *, compile_per_shape: bool) -> Network:
    uses_bfloat16 = not runtime.float32 and has_bfloat16()
    config = {
        "INFERENCE_NUM_THREADS": runtime.thread_count * runtime.slot_count,
        "NUM_STREAMS": runtime.slot_count,
        "ENABLE_CPU_PINNING": False,  # every worker would pin itself to the first core
        "INFERENCE_PRECISION_HINT": "bf16" if uses_bfloat16 else "f32",
    }
    compile_lock = threading.Lock()

    @lru_cache(_SHAPE_CACHE_SIZE)
    def get_request_pool(shapes: tuple[tuple[int, ...], ...]) -> SimpleQueue[Any]:
        """Return the idle inference requests for `shapes`. Each serves one slot at a time."""
        reshaped = model.clone()
        if shapes:
            reshaped.reshape({index: list(shape) for index, shape in enumerate(shapes)})
        compiled = _get_core().compile_model(reshaped, "CPU", config)
        pool = SimpleQueue[Any]()
        for _ in range(runtime.slot_count):
            pool.put(compiled.create_infer_request())
        return pool

    def run_item(*inputs: Array) -> tuple[Array, ...]:
        shapes = tuple(array.shape for array in inputs) if compile_per_shape else ()
        with compile_lock:
            pool = get_request_pool(shapes)
        request = pool.get()
        try:
            request.start_async(list(inputs), share_inputs=True)
            request.wait()
            outputs = tuple(tensor.data.copy() for tensor in request.output_tensors)
            if sum(array.nbytes for array in inputs) > _LARGE_INPUT_BYTES:
                # OpenVINO otherwise retains its largest buffers.
                with suppress(RuntimeError):  # raised while another slot is running
                    request.get_compiled_model().release_memory()
            return outputs
        finally:
            pool.put(request)

    return _map_over_batch(run_item)


def _map_over_batch(run_item: Callable[..., tuple[Array, ...]]) -> Network:
    """Run a batch one item at a time, which is faster because an item fits the CPU's cache."""

    def run_batch(*batches: Array) -> tuple[Array, ...]:
        items = zip(*(np.ascontiguousarray(batch)[:, None] for batch in batches), strict=True)
        outputs = [run_item(*item) for item in items]
        if len(outputs) == 1:
            return outputs[0]
        return tuple(np.concatenate(parts) for parts in zip(*outputs, strict=True))

    return run_batch


@cache
def _get_core() -> Any:
    return ov.Core()


@cache
def has_bfloat16() -> bool:
    # OpenVINO queries the hardware, and so ignores the user's limit on its instruction set.
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    if not any(name in max_isa for name in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10")):
        return False
    return _get_core().get_property("CPU", "INFERENCE_PRECISION_HINT") == ov.Type.bf16


def _load_converted_model(spec: NetworkSpec) -> Any:
    code_hashes = [hash_source_code(name) for name in (spec.builder, spec.int8_calibration) if name]
    key_parts = [*code_hashes, spec.identity, repr(spec.inputs), ov.__version__]
    return load_converted(spec, key_parts, _convert_network, _read_model)


def _read_model(directory: Path) -> Any:
    return _get_core().read_model(directory / "model.xml")


def _convert_network(spec: NetworkSpec, directory: Path) -> None:
    from ctxviolence.runtime.conversion import convert_network

    convert_network(spec, directory / "model.xml")
