"""Job dispatch, on real worker processes and on fake workers."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, Future

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence.execution.jobs import JobEvent, WorkerCrashError, create_local_workers, run_jobs
from ctxviolence.support.errors import CtxViolenceError, GpuMemoryError
from ctxviolence.support.logs import log_once
from ctxviolence.support.processes import call_in_process

# The worker's `os.getppid` keeps returning the dead parent's ID, as it does on Windows.
PARENT_SCRIPT = """
import os, sys
from ctxviolence.support.processes import start_process
def freeze_parent_pid(parent_pid=os.getpid()):
    os.getppid = lambda: parent_pid
    return os.getpid()
pool = start_process()
print(pool.submit(freeze_parent_pid).result(), flush=True)
sys.stdin.read()
"""


def collect_results(workers, jobs, **callbacks):
    """Return each job's result or error, and check that no job is reported twice."""
    results = {}
    for job, future in run_jobs(workers, jobs, **callbacks):
        assert job not in results
        results[job] = future.exception() or future.result()
    return results


@pytest.mark.parametrize("slots_per_worker", [1, 3])
def test_worker_crash_fails_only_the_job_that_caused_it(slots_per_worker):
    def run_job(job):
        if job == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)
        return job

    results = collect_results(create_local_workers(run_job, 3, slots_per_worker), range(6))
    assert isinstance(results.pop(2), WorkerCrashError)
    assert results == {job: job for job in (0, 1, 3, 4, 5)}


def test_call_in_process_raises_package_error_when_process_dies():
    with pytest.raises(CtxViolenceError, match="memory"):
        call_in_process(os._exit, 1)


@pytest.mark.parametrize("is_parent_reaped", [True, False])
def test_worker_exits_with_parent_even_if_parent_pid_is_unchanged(is_parent_reaped):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT], **pipes) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        if is_parent_reaped:
            parent.wait()
        _, alive = psutil.wait_procs([worker], 3)
        orphans = [process for process in alive if process.status() != "zombie"]
        for process in orphans:
            process.kill()
        assert not orphans


def test_slots_run_concurrently_in_one_process():
    def run_job(job):
        vars(threading).setdefault("test_barrier", threading.Barrier(3)).wait(30)
        return os.getpid()

    assert len(set(collect_results(create_local_workers(run_job, 3, 4), range(6)).values())) == 1
    assert [worker.slot_count for worker in create_local_workers(run_job, 9, 4)] == [3, 3, 3]


def test_yielded_values_arrive_in_order_before_the_error():
    def run_job(job):
        yield from range(200)
        raise KeyError(job)

    yielded = []
    workers = create_local_workers(run_job, 1)
    results = collect_results(workers, ["a"], on_yield=lambda *pair: yielded.append(pair))
    assert yielded == [("a", value) for value in range(200)]
    assert results["a"].args == ("a",)


def test_driver_logs_a_message_once_for_all_workers(notices, capfd):
    workers = create_local_workers(lambda job: log_once("slow", logging.WARNING), 2)
    collect_results(workers, range(4))
    assert notices.record_tuples == [("ctxviolence", logging.WARNING, "slow")]
    assert "slow" not in capfd.readouterr().err


def call_as_future(function):
    future = Future()
    try:
        future.set_result(function())
    except BrokenExecutor as error:
        future.set_exception(error)
    return future


class FakeWorker:
    """Each poll finishes its oldest job. `get_error` receives the job count of all workers."""

    def __init__(self, slot_count, get_error, all_workers):
        self.slot_count = slot_count
        self.get_error = get_error
        self.all_workers = all_workers
        self.running_jobs = {}

    def start(self):
        return call_as_future(lambda: None)

    def submit_and_poll(self, jobs):
        self.running_jobs |= jobs
        assert len(self.running_jobs) <= self.slot_count
        return call_as_future(self._finish_oldest_job)

    def stop(self):
        self.running_jobs = {}

    def _finish_oldest_job(self):
        error = self.get_error(sum(len(worker.running_jobs) for worker in self.all_workers))
        job_id = next(iter(self.running_jobs))
        return [JobEvent(job_id, self.running_jobs.pop(job_id), error)]


def create_fake_workers(slot_counts, get_error=lambda running_count: None):
    workers = []
    workers += [FakeWorker(slot_count, get_error, workers) for slot_count in slot_counts]
    return workers


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 30), st.randoms())
def test_random_crashes_finish_each_job_once_with_bounded_read_ahead(slot_counts, job_count, rng):
    def crash_randomly(running_count):
        if rng.random() < 0.2:
            raise BrokenExecutor

    consumed_jobs = []
    finished_jobs = []
    jobs = (consumed_jobs.append(job) or job for job in range(job_count))
    for job, future in run_jobs(create_fake_workers(slot_counts, crash_randomly), jobs):
        finished_jobs.append(job)
        assert len(consumed_jobs) - len(finished_jobs) <= 2 * sum(slot_counts) + 1
        assert isinstance(future.exception(), WorkerCrashError) or future.result() == job
    assert sorted(finished_jobs) == list(range(job_count))


@pytest.mark.parametrize("gpu_capacity", [0, 1, 3])
def test_gpu_memory_error_reduces_concurrency(gpu_capacity):
    def get_error(running_count):
        return GpuMemoryError() if running_count > gpu_capacity else None

    results = collect_results(create_fake_workers([4, 4, 4], get_error), range(40))
    if gpu_capacity:
        assert results == {job: job for job in range(40)}
    else:
        assert all(isinstance(result, GpuMemoryError) for result in results.values())


def test_worker_with_pending_start_does_not_block_jobs():
    workers = create_fake_workers([1, 1])
    workers[0].start = Future
    assert collect_results(workers, range(3)) == {0: 0, 1: 1, 2: 2}


def test_worker_that_fails_to_start_raises_with_the_cause():
    def raise_start_error():
        raise BrokenExecutor("no such module")

    (worker,) = create_fake_workers([1])
    worker.start = lambda: call_as_future(raise_start_error)
    with pytest.raises(CtxViolenceError, match="no such module"):
        collect_results([worker], range(3))
