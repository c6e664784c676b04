"""Runs jobs that read videos: starts workers, classifies failures and reports progress."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, Protocol

from ctxviolence.execution.jobs import (
    WorkerCrashError,
    WorkerHandle,
    create_local_workers,
    run_jobs,
)
from ctxviolence.pipeline.options import Options
from ctxviolence.runtime import Runtime, create_local_runtime, plan_workers
from ctxviolence.store.recipe import Recipe
from ctxviolence.support.errors import VideoError
from ctxviolence.weights.directory import WeightsDirectory

ProgressCallback = Callable[[int, int], None]  # called as progress(done, total)

CRASH_CAUSE = "the worker crashed while reading it; re-encode the file, or check the free memory"


class VideoJob(Protocol):
    def run(self, runtime: Runtime, weights: WeightsDirectory) -> Any: ...


class JobOutcome[Job](NamedTuple):
    """A job's `result`, or the `failure` message if it could not read its video."""

    job: Job
    result: Any = None
    failure: str | None = None


class ProgressCounter:
    """Reports the number of completed jobs to `progress`, starting with 0 if `total` is not 0."""

    def __init__(self, progress: ProgressCallback | None, total: int) -> None:
        self._progress = progress
        self._total = total
        self._completed_count = 0
        if progress and total:
            progress(0, total)

    def record_completion(self) -> None:
        self._completed_count += 1
        if self._progress:
            self._progress(self._completed_count, self._total)


def run_video_jobs[Job: VideoJob](
    jobs: Iterable[Job],
    job_count: int,
    options: Options,
    recipes: Sequence[Recipe],
    *,
    in_process: bool = False,
    on_poll: Callable[[], None] = lambda: None,
    on_part: Callable[[Job, Any], None] = lambda job, part: None,
) -> closing[Generator[JobOutcome[Job]]]:
    """Return a context that iterates over the jobs' outcomes, and stops the workers on exit.

    Outcomes come in order of completion. A `VideoError` or a repeated worker crash fails only its
    own job; any other error is raised. `recipes` name the weights that a cluster's nodes need.
    `on_poll` and `on_part` are passed to `run_jobs`, so they are not called with `in_process`.
    """

    def generate_outcomes() -> Generator[JobOutcome[Job]]:
        if in_process:
            runtime = create_local_runtime(options)
            weights = WeightsDirectory.from_option(options.weights)
            for job in jobs:
                yield get_outcome(job, partial(job.run, runtime, weights))
        elif job_count:
            with (
                start_workers(options, recipes, job_count) as workers,
                closing(run_jobs(workers, jobs, on_poll, on_part)) as completed_jobs,
            ):
                for job, future in completed_jobs:
                    yield get_outcome(job, future.result)

    return closing(generate_outcomes())


def get_outcome[Job](job: Job, get_result: Callable[[], Any]) -> JobOutcome[Job]:
    try:
        return JobOutcome(job, get_result())
    except VideoError as error:
        return JobOutcome(job, failure=error.cause)
    except WorkerCrashError:
        return JobOutcome(job, failure=CRASH_CAUSE)


@contextmanager
def start_workers(
    options: Options, recipes: Sequence[Recipe], job_count: int
) -> Iterator[Sequence[WorkerHandle]]:
    """Yield workers that call each job's `run(runtime, weights)`."""
    weights = WeightsDirectory.from_option(options.weights)
    if options.ray:
        from ctxviolence.execution.cluster import open_cluster_workers

        names = {file.name for recipe in recipes for file in recipe.weights}
        files = {
            relative_path: path
            for name in names
            for relative_path, path in weights.list_files(name).items()
        }
        with open_cluster_workers(options, files, job_count) as workers:
            yield workers
    else:
        worker_count, runtime = plan_workers(options, job_count)
        yield create_local_workers(
            methodcaller("run", runtime, weights), worker_count, runtime.slot_count
        )
