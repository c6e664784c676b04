"""Dispatch of jobs to worker processes, with recovery from crashes and from GPU memory errors.

`run_jobs` runs in the driver, and controls each worker through a `WorkerHandle`. A `JobRunner` runs
in each worker. `LocalWorker` is the handle for a process on this machine.
"""

import math
import queue
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from logging import LogRecord
from logging.handlers import QueueHandler
from multiprocessing import resource_tracker
from typing import Any, Protocol, cast

from loky import BrokenProcessPool

from ctxviolence.support.errors import CtxViolenceError, GpuMemoryError
from ctxviolence.support.logs import add_log_handler, log_once
from ctxviolence.support.processes import start_process

_MAX_QUEUED_EVENTS = 64  # backpressure: above this, jobs block until the driver polls
_POLL_INTERVAL_SECONDS = 1
_MAX_START_ATTEMPTS = 3
_CRASH_MESSAGE = (
    "a worker died twice on the same job; check the available memory, and run again to resume"
)

_process_runner: JobRunner  # assigned only in the process of a `LocalWorker`


class WorkerCrashError(CtxViolenceError):
    """Two consecutive workers died while running the same job."""


@dataclass(frozen=True)
class JobEvent:
    """A job's result or error or, unless `is_final`, one value that a running job yielded."""

    job_id: int
    value: Any = None
    error: BaseException | None = None
    is_final: bool = True
    log_messages: tuple[tuple[str, int], ...] = ()  # (message, level) pairs for the driver to log


class WorkerHandle(Protocol):
    """The driver's handle on a `JobRunner` in another process.

    If that process dies, the future from `start` or `submit_and_poll` fails with `BrokenExecutor`.
    """

    @property
    def slot_count(self) -> int: ...

    def start(self) -> Future[Any]: ...

    def submit_and_poll(self, jobs: Mapping[int, Any]) -> Future[list[JobEvent]]: ...

    def stop(self) -> None: ...


def run_jobs[Job](
    workers: Sequence[WorkerHandle],
    jobs: Iterable[Job],
    on_poll: Callable[[], None] = lambda: None,
    on_yield: Callable[[Job, Any], None] = lambda job, value: None,
) -> Generator[tuple[Job, Future[Any]]]:
    """Run `jobs`, and yield each one with a completed future that holds its result or error.

    `jobs` is consumed lazily, as slots become free. If a job is a generator, each value that it
    yields is passed to `on_yield(job, value)`. `on_poll` is called about once a second.
    """
    with ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.stop)
        dispatcher = _Dispatcher(workers, jobs, on_yield)
        next_poll_time = 0.0
        while dispatcher.has_unfinished_jobs:
            if time.monotonic() > next_poll_time:
                on_poll()
                next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
            yield from dispatcher.handle_next_reply()


@dataclass(frozen=True)
class _Task[Job]:
    job_id: int
    job: Job
    # Set after a crash or a GPU memory error. A retry runs alone on its worker, so that a second
    # failure can be attributed to this job.
    is_retry: bool = False


@dataclass(eq=False)
class _WorkerState[Job]:
    worker: WorkerHandle
    slot_count: int
    start_attempts: int = 0  # since the worker's last reply
    running_tasks: dict[int, _Task[Job]] = field(default_factory=dict)


type _Reply[Job] = tuple[_WorkerState[Job], Future[Any]]


class _Dispatcher[Job]:
    def __init__(
        self,
        workers: Sequence[WorkerHandle],
        jobs: Iterable[Job],
        on_yield: Callable[[Job, Any], None],
    ) -> None:
        self._new_tasks = (_Task(job_id, job) for job_id, job in enumerate(jobs))
        self._queued_tasks: deque[_Task[Job]] = deque()
        self._on_yield = on_yield
        self._replies: queue.SimpleQueue[_Reply[Job]] = queue.SimpleQueue()
        self._states = [_WorkerState[Job](worker, worker.slot_count) for worker in workers]
        for state in self._states:
            self._start_worker(state)

    @property
    def has_unfinished_jobs(self) -> bool:
        """Whether any job is running or queued. A worker that is still starting does not count."""
        return any(state.running_tasks for state in self._states) or self._peek_task() is not None

    def handle_next_reply(self) -> Iterator[tuple[Job, Future[Any]]]:
        """Wait up to one poll interval for a worker's reply, and yield the jobs it finished."""
        try:
            state, reply = self._replies.get(timeout=_POLL_INTERVAL_SECONDS)
        except queue.Empty:
            return
        if isinstance(error := reply.exception(), BrokenExecutor):
            yield from self._restart_worker(state, error)
            return
        events: list[JobEvent] = reply.result() or []
        state.start_attempts = 0
        finished = []
        for event in events:
            for message, level in event.log_messages:
                log_once(message, level)
            if not event.is_final:
                self._on_yield(state.running_tasks[event.job_id].job, event.value)
                continue
            task = state.running_tasks.pop(event.job_id)
            if not self._requeue_on_gpu_memory_error(state, task, event):
                finished.append((task.job, _to_future(event)))
        self._assign_jobs(state)  # first, so that the worker is busy while the results are handled
        yield from finished

    def _peek_task(self) -> _Task[Job] | None:
        if not self._queued_tasks and (task := next(self._new_tasks, None)):
            self._queued_tasks.append(task)
        return self._queued_tasks[0] if self._queued_tasks else None

    def _assign_jobs(self, state: _WorkerState[Job]) -> None:
        """Fill the worker's free slots, or stop the worker if it would be idle."""
        running_tasks = state.running_tasks
        new_jobs = {}
        while len(running_tasks) < state.slot_count and (task := self._peek_task()):
            if running_tasks and any(other.is_retry for other in (task, *running_tasks.values())):
                break
            running_tasks[task.job_id] = self._queued_tasks.popleft()
            new_jobs[task.job_id] = task.job
        if running_tasks:
            self._enqueue_when_done(state, state.worker.submit_and_poll(new_jobs))
        else:
            self._states.remove(state)
            state.worker.stop()

    def _requeue_on_gpu_memory_error(
        self, state: _WorkerState[Job], task: _Task[Job], event: JobEvent
    ) -> bool:
        """Requeue `task` if it ran out of GPU memory, and return whether it was requeued.

        The first failure removes one of the worker's slots. After a second, the worker gets no
        more jobs, unless it is the only one running.
        """
        if not isinstance(event.error, GpuMemoryError):
            return False
        if not task.is_retry:
            state.slot_count = max(state.slot_count - 1, 1)
        elif any(other is not state and not other.start_attempts for other in self._states):
            state.slot_count = 0
        else:
            return False
        self._queued_tasks.appendleft(replace(task, is_retry=True))
        return True

    def _restart_worker(
        self, state: _WorkerState[Job], cause: BaseException
    ) -> Iterator[tuple[Job, Future[Any]]]:
        """Restart a dead worker and requeue its jobs. Yield, as failed, those already retried."""
        if state.start_attempts >= _MAX_START_ATTEMPTS:
            raise CtxViolenceError(
                f"a worker failed to start in {_MAX_START_ATTEMPTS} attempts: {cause}"
            )
        state.worker.stop()
        self._start_worker(state)
        lost_tasks = list(state.running_tasks.values())
        state.running_tasks.clear()
        for task in lost_tasks:
            if task.is_retry:
                error = WorkerCrashError(_CRASH_MESSAGE)
                yield task.job, _to_future(JobEvent(task.job_id, error=error))
            else:
                self._queued_tasks.appendleft(replace(task, is_retry=True))

    def _start_worker(self, state: _WorkerState[Job]) -> None:
        state.start_attempts += 1
        self._enqueue_when_done(state, state.worker.start())

    def _enqueue_when_done(self, state: _WorkerState[Job], reply: Future[Any]) -> None:
        reply.add_done_callback(lambda _: self._replies.put((state, reply)))


def _to_future(event: JobEvent) -> Future[Any]:
    future: Future[Any] = Future()
    if event.error:
        future.set_exception(event.error)
    else:
        future.set_result(event.value)
    return future


class JobRunner:
    """Calls `function` on each submitted job, in a pool of `slot_count` threads."""

    def __init__(self, function: Callable[[Any], Any], slot_count: int) -> None:
        self._function = function
        self._executor = ThreadPoolExecutor(slot_count)
        self._events: queue.Queue[JobEvent] = queue.Queue(_MAX_QUEUED_EVENTS)
        self._log_records: queue.Queue[LogRecord] = queue.Queue()
        add_log_handler(QueueHandler(self._log_records))

    def submit_and_poll(self, jobs: Mapping[int, Any]) -> list[JobEvent]:
        """Start `jobs`, keyed by ID, then block until any running job has an event to return."""
        for job_id, job in jobs.items():
            self._executor.submit(self._run_job, job_id, job)
        first_event = self._events.get()
        other_events = _drain_queue(self._events)
        records = _drain_queue(self._log_records)
        log_messages = tuple((record.getMessage(), record.levelno) for record in records)
        return [replace(first_event, log_messages=log_messages), *other_events]

    def _run_job(self, job_id: int, job: Any) -> None:
        try:
            result = self._function(job)
            if isinstance(result, Generator):
                for value in result:
                    self._events.put(JobEvent(job_id, value, is_final=False))
                result = None
            self._events.put(JobEvent(job_id, result))
        except BaseException as error:  # without a final event, the driver would block forever
            # Pickling drops the traceback, so send it as text.
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
            self._events.put(JobEvent(job_id, error=error.with_traceback(None)))


def _drain_queue[Item](items: queue.Queue[Item]) -> list[Item]:
    return [items.get() for _ in range(items.qsize())]


def create_local_workers(
    function: Callable[[Any], Any], concurrency: int, slots_per_worker: int = 1
) -> list[LocalWorker]:
    """Return workers with `concurrency` slots in total, and at most `slots_per_worker` each."""
    worker_count = math.ceil(concurrency / slots_per_worker)
    return [
        LocalWorker(function, len(range(index, concurrency, worker_count)))
        for index in range(worker_count)
    ]


class LocalWorker:
    """A worker process on this machine. Each has a separate pool, as a crash breaks its pool."""

    def __init__(self, function: Callable[[Any], Any], slot_count: int) -> None:
        self.slot_count = slot_count
        self._function = function
        self._pool: Any = None

    def start(self) -> Future[Any]:
        """Start the process with SIGINT blocked.

        It inherits the signal mask, so Ctrl-C during its imports does not print a traceback.
        """
        self._pool = start_process()
        if not hasattr(signal, "pthread_sigmask"):
            return self._submit_call(_create_process_runner, self._function, self.slot_count)
        resource_tracker.ensure_running()  # if it started later, it would unblock SIGINT
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            return self._submit_call(_create_process_runner, self._function, self.slot_count)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def submit_and_poll(self, jobs: Mapping[int, Any]) -> Future[list[JobEvent]]:
        return self._submit_call(_submit_to_process_runner, jobs)

    def stop(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)
            self._pool = None

    def _submit_call(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        try:
            return cast("Future[Any]", self._pool.submit(function, *arguments))
        except BrokenProcessPool as error:  # the process died between two calls
            future: Future[Any] = Future()
            future.set_exception(error)
            return future


def _create_process_runner(function: Callable[[Any], Any], slot_count: int) -> None:
    global _process_runner
    _process_runner = JobRunner(function, slot_count)


def _submit_to_process_runner(jobs: Mapping[int, Any]) -> list[JobEvent]:
    return _process_runner.submit_and_poll(jobs)
