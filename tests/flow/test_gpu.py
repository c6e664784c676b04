"""The GPU code, as far as it can be checked without a GPU. `experiments/gpu.py` does the rest."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from ctxviolence.flow import methods
from ctxviolence.flow.schedule import EXACT_SCHEDULE, FAST_SCHEDULE
from ctxviolence.runtime import Runtime
from ctxviolence.support.errors import GpuMemoryError
from ctxviolence.support.files import get_cache_directory
from tests.runtime.fake_gpu import FAKE_DEVICE, FakeGpu, is_on_device

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton comes with torch on Linux")

INTERPRETER_SCRIPT = """
from dataclasses import replace
from ctxviolence.flow import gpu, schedule
gpu._TOLERANCE_PIXELS = 0.001
gpu.check_kernel(replace(schedule.EXACT_SCHEDULE, warps=(1, 1), iterations=6), "cpu")
gpu.check_kernel(replace(schedule.FAST_SCHEDULE, warps=(1, 2)), "cpu")
"""


def test_kernel_matches_cpu_in_triton_interpreter():
    subprocess.run(
        [sys.executable, "-c", INTERPRETER_SCRIPT],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        check=True,
    )


@pytest.mark.parametrize("schedule", [EXACT_SCHEDULE, FAST_SCHEDULE], ids=["exact", "fast"])
@pytest.mark.parametrize(
    ("backend", "architecture", "warp_size", "binary"),
    [("cuda", 75, 32, "cubin"), ("cuda", 90, 32, "cubin"), ("hip", "gfx90a", 64, "hsaco")],
)
def test_kernel_compiles_for_nvidia_and_amd_targets(
    backend, architecture, warp_size, binary, schedule, monkeypatch
):
    import triton
    from triton.backends.compiler import GPUTarget

    from ctxviolence.flow import gpu

    monkeypatch.setenv("TRITON_CACHE_DIR", str(get_cache_directory() / "triton"))
    constants = gpu.get_launch_settings(warp_size) | {"MEDIAN_SIZE": schedule.median_size}
    options = {name: constants.pop(name) for name in ("num_warps", "enable_fp_fusion")}
    kernel = gpu.solve_scale
    types = ["*fp32"] * 3 + ["i32"] * 5 + ["fp32"] + ["constexpr"] * 3
    signature = dict(zip(kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget(backend, architecture, warp_size), options)
    assert compiled.asm[binary].startswith(b"\x7fELF")
    # Triton checks these two limits only at launch.
    assert compiled.metadata.num_warps * compiled.metadata.warp_size <= 1024
    assert compiled.metadata.shared <= 48 * 2**10


@pytest.fixture
def solve_with_kernel(monkeypatch):
    """Return a function that solves a pair on the fake GPU with `kernel`, and on the CPU."""
    frames = np.random.default_rng(0).integers(0, 256, (2, 1, 32, 32), np.uint8)

    def solve_pair(kernel):
        monkeypatch.setattr("ctxviolence.flow.gpu.solve_batch", kernel)
        runtime = Runtime(FAKE_DEVICE)
        with FakeGpu(), runtime.use_slot():
            flows = methods.solve_pairs(*map(runtime.to_device, frames), "tvl1-fast", runtime)
            assert is_on_device(flows)
            return flows.cpu().numpy(), methods.solve_pairs(*frames, "tvl1-fast", Runtime())

    methods._is_kernel_usable.cache_clear()
    yield solve_pair
    methods._is_kernel_usable.cache_clear()


def make_failing_kernel(error):
    def raise_error(*_):
        raise error

    return raise_error


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda pairs, _: torch.zeros(1, *pairs.shape[2:], 2), "px from the CPU's"),
        (make_failing_kernel(RuntimeError("Failed to find C compiler.")), "C compiler"),
        (make_failing_kernel(subprocess.CalledProcessError(1, ["gcc"])), "Python's headers"),
        (make_failing_kernel(ModuleNotFoundError("No module named 'triton'")), "triton"),
    ],
)
def test_flow_falls_back_to_cpu_when_kernel_fails(kernel, cause, solve_with_kernel, notices):
    assert np.array_equal(*solve_with_kernel(kernel))
    (notice,) = notices.messages
    assert "TV-L1 runs on the CPU" in notice and cause in notice


def test_out_of_memory_raises_instead_of_falling_back(solve_with_kernel, notices):
    with pytest.raises(GpuMemoryError):
        solve_with_kernel(make_failing_kernel(torch.OutOfMemoryError()))
    assert not notices.messages
