"""Choosing a device. The GPU is mocked by functions that run in the probe's subprocesses."""

import logging
import os
import signal
import subprocess
import sys
from unittest.mock import Mock

import pynvml
import pytest
import torch
from filelock import FileLock

from ctxviolence import OptionError, Options
from ctxviolence.runtime import MAX_GPU_SLOTS, devices, plan_workers
from ctxviolence.runtime.devices import choose_device

NO_KERNEL_ERROR = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def rocm_tool(tmp_path, monkeypatch):
    (tmp_path / "rocm-smi").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def mock_gpu(rocm_tool, monkeypatch):
    def install_mock(run_layers, free_bytes=2**40):
        def measure_gpu(device):
            run_layers(device)
            return devices.GpuInfo("Mock", free_bytes)

        monkeypatch.setattr(devices, "_import_torch", lambda: None)
        monkeypatch.setattr(devices, "_run_layers", run_layers)
        monkeypatch.setattr(devices, "_measure_gpu", measure_gpu)

    monkeypatch.setattr("ctxviolence.support.processes.cpu_count", lambda: 16)
    monkeypatch.setattr("ctxviolence.support.processes.WORKER_MEMORY_BYTES", 1)
    devices.probe_gpu.cache_clear()
    yield install_mock
    devices.probe_gpu.cache_clear()


@pytest.fixture
def mock_nvml(monkeypatch, tmp_path):
    """Hide ROCm's tools, and return a function that sets NVML's device count or error."""

    def install_mock(device_count=0, init_error=None):
        monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=init_error))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: device_count)
        monkeypatch.setattr(pynvml, "nvmlShutdown", Mock())

    monkeypatch.setenv("PATH", str(tmp_path))
    devices._may_have_nvidia_gpu.cache_clear()
    yield install_mock
    devices._may_have_nvidia_gpu.cache_clear()


@pytest.mark.parametrize("init_error", [None, pynvml.NVMLError_LibRmVersionMismatch()])
def test_gpu_is_probed_if_nvml_counts_a_device_or_fails(init_error, mock_nvml, monkeypatch):
    mock_nvml(1, init_error)
    monkeypatch.setattr(devices, "probe_gpu", lambda device: devices.GpuInfo("Mock", 2**30))
    assert choose_device("auto") == "cuda"
    assert pynvml.nvmlShutdown.call_count == (0 if init_error else 1)


@pytest.mark.parametrize("init_error", [None, pynvml.NVMLError_LibraryNotFound()])
def test_gpu_is_not_probed_without_a_driver(init_error, mock_nvml, notices, monkeypatch):
    mock_nvml(0, init_error)
    monkeypatch.setattr(devices, "start_process", None)
    assert [choose_device(name) for name in ("auto", "auto", "cpu")] == ["cpu"] * 3
    assert notices.messages[0].startswith("Device: cpu (no sign of a GPU")
    assert notices.messages[1:] == ["Device: cpu (as requested)"]


def test_probe_failure_is_reported_without_importing_torch(rocm_tool):
    code = (
        "import sys; from ctxviolence import Options, runtime; "
        "print(runtime.plan_workers(Options(), 9)[1].device, 'torch' in sys.modules)"
    )
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.stdout.split() == ["cpu", "False"]
    assert "Device: cpu (torch cannot use the GPU: " in result.stderr


@pytest.mark.parametrize("cause", [NO_KERNEL_ERROR, "the probe process crashed"])
def test_failed_probe_falls_back_to_cpu_only_for_auto(cause, mock_gpu, notices):
    def run_layers(device):
        if cause == NO_KERNEL_ERROR:
            raise RuntimeError(f"{cause}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")
        os.kill(os.getpid(), signal.SIGKILL)

    mock_gpu(run_layers)
    assert choose_device("auto") == "cpu"
    expected = f"Device: cpu (torch cannot use the GPU: {cause})"
    assert notices.record_tuples == [("ctxviolence", logging.WARNING, expected)]
    with pytest.raises(OptionError, match=f"{cause}.*--device cpu"):
        choose_device("cuda")


@pytest.mark.parametrize(("free_gib", "expected_count"), [(80, 16), (11, 5), (1, 1)])
def test_concurrency_is_limited_by_free_gpu_memory(free_gib, expected_count, mock_gpu, notices):
    mock_gpu(lambda device: None, free_gib * 2**30)
    concurrency, runtime = plan_workers(Options(), 100)
    assert (concurrency, runtime.device) == (expected_count, "cuda")
    assert notices.messages == ["Device: cuda (Mock, which passed a self-test)"]


@pytest.mark.parametrize("workers", [None, 12])
def test_exclusive_gpu_gets_one_process_and_is_released_by_the_probe(workers, mock_gpu, tmp_path):
    path = tmp_path / "gpu.lock"

    def open_until_exit(device):
        sys.open_gpu = FileLock(path).acquire(timeout=0)

    mock_gpu(open_until_exit)
    concurrency, runtime = plan_workers(Options(workers=workers), 100)
    assert concurrency == runtime.slot_count == MAX_GPU_SLOTS
    with FileLock(path, timeout=0) as lock:
        assert lock.is_locked


def test_probe_detects_incorrect_results(monkeypatch):
    devices._run_layers("cpu")
    monkeypatch.setattr(torch, "conv3d", lambda ones, _: ones[..., :1, :1, :1])
    with pytest.raises(RuntimeError, match="wrong results"):
        devices._run_layers("cpu")
