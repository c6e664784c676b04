"""Allocating cores to workers, and starting subprocesses that exit with their parent."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
from loky import BrokenProcessPool, ProcessPoolExecutor, cpu_count

from ctxviolence.support.errors import CtxViolenceError

WORKER_MEMORY_BYTES = int(1.2 * 2**30)  # the budget for each worker

WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # loky would mistake the loaded networks for a memory leak, and restart the worker.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e12",
    # By default, glibc retains hundreds of megabytes of freed frames.
    "MALLOC_MMAP_THRESHOLD_": str(8 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(32 * 2**20),
    # Huge pages make a network's large buffers cheaper to allocate. The user's value overrides it.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:" + os.environ.get("GLIBC_TUNABLES", ""),
}


def allocate_cores(job_count: int, worker_count: int | None = None) -> tuple[int, int]:
    """Return the number of concurrent jobs, and the number of threads for each."""
    core_count = cpu_count()  # respects affinity masks and container quotas
    memory_limit = psutil.virtual_memory().available // WORKER_MEMORY_BYTES
    concurrency = max(1, min(job_count, worker_count or min(core_count, memory_limit)))
    return concurrency, max(1, core_count // concurrency)


def start_process() -> ProcessPoolExecutor:
    """Return a pool of one process, which is limited to one thread and exits with this one."""
    return ProcessPoolExecutor(
        1, initializer=_initialize_worker, initargs=(os.getpid(),), env=WORKER_ENVIRONMENT
    )


def call_in_process(function: Callable[..., None], *arguments: Any) -> None:
    """Call `function` in a new process, so that all the memory it uses is freed afterwards."""
    process = start_process()
    try:
        process.submit(function, *arguments).result()
    except BrokenProcessPool as error:
        raise CtxViolenceError("a subprocess died; check the free memory") from error
    finally:
        process.shutdown(kill_workers=True)  # with torch loaded, a normal exit takes seconds


def _initialize_worker(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Poll the parent with psutil: on Windows, `os.getppid` still returns a dead parent's id."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent_pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
