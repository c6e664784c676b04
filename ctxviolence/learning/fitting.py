"""Parallel fitting of estimators, with a disk cache of their test scores.

joblib's `Parallel` and `Memory` are no faster, and have these drawbacks:

- `Parallel` aborts when one worker dies, whereas `run_jobs` retries the job. It also retains its
  workers, and their memory, for five minutes after the call.
- `Memory` would still need `_compute_cache_key`, since it does not detect changes to an estimator's
  code. It logs a traceback for a corrupt entry, and it loads pickles, which can execute code, from
  a results directory that may be untrusted.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import joblib
import numpy as np
from sklearn import config_context
from sklearn.base import clone
from threadpoolctl import threadpool_limits

from ctxviolence.execution.jobs import create_local_workers, run_jobs
from ctxviolence.learning.classifiers import Estimator
from ctxviolence.support.arrays import BoolArray, FloatArray, IntArray
from ctxviolence.support.files import atomic_write
from ctxviolence.support.processes import allocate_cores

TrainTestSplit = tuple[IntArray, IntArray]  # training rows, test rows
# Below this number of feature values over all fits, worker startup takes longer than fitting.
_MIN_VALUES_FOR_WORKERS = 5_000_000


@dataclass(frozen=True, eq=False)
class FitJob:
    """An estimator that is cloned and fitted for each of `splits`."""

    estimator: Estimator
    features: FloatArray
    labels: BoolArray
    splits: Sequence[TrainTestSplit]

    def run(self) -> FloatArray:
        """Return the scores of each split's test rows, concatenated."""
        with config_context(assume_finite=True), warnings.catch_warnings(action="ignore"):
            scores = [self._score_split(train, test) for train, test in self.splits]
        return np.concatenate(scores, dtype=np.float32)

    def _score_split(self, train: IntArray, test: IntArray) -> FloatArray:
        model = clone(self.estimator).fit(self.features[train], self.labels[train].astype(int))
        return compute_decision_scores(model, self.features[test]) if len(test) else np.zeros(0)


def compute_decision_scores(model: Estimator, features: FloatArray) -> FloatArray:
    """Return scores that are above zero exactly where `model` predicts the positive class."""
    if hasattr(model, "decision_function"):
        return np.asarray(model.decision_function(features))
    if hasattr(model, "predict_proba"):
        return np.asarray(model.predict_proba(features))[:, 1] - 0.5
    return np.asarray(model.predict(features)) - 0.5


def run_fit_jobs(
    jobs: Sequence[FitJob],
    cache_directory: Path | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> dict[FitJob, FloatArray]:
    """Return each job's scores, running only the jobs that are not in `cache_directory`."""
    features_by_id = {id(job.features): job.features for job in jobs}
    feature_hashes = {key: joblib.hash(features) for key, features in features_by_id.items()}
    cache_paths = {
        job: cache_directory / f"{key}.npy"
        for job in jobs
        if cache_directory and (key := _compute_cache_key(job, feature_hashes[id(job.features)]))
    }
    scores = {
        job: cached_scores
        for job, path in cache_paths.items()
        if (cached_scores := _load_cached_scores(path)) is not None
    }
    pending = [job for job in jobs if job not in scores]
    if sum(job.features.size * len(job.splits) for job in pending) < _MIN_VALUES_FOR_WORKERS:
        with threadpool_limits(1):  # as in a worker, so that rounding is identical
            completed: Iterable[tuple[FitJob, FloatArray]] = [(job, job.run()) for job in pending]
    else:
        workers = create_local_workers(FitJob.run, allocate_cores(len(pending))[0])
        completed = ((job, future.result()) for job, future in run_jobs(workers, pending))
    fit_count = sum(len(job.splits) for job in pending)
    completed_count = 0
    for job, job_scores in completed:
        scores[job] = job_scores
        if job in cache_paths:
            with atomic_write(cache_paths[job]) as temporary_path:
                np.save(temporary_path, job_scores)
        completed_count += len(job.splits)
        if progress:
            progress(completed_count, fit_count)
    return scores


def _compute_cache_key(job: FitJob, features_hash: str) -> str | None:
    """Hash everything that determines the scores of `job`, or return None if it is not cacheable.

    Custom estimators are not cached, because their code may change without a new version number.
    """
    components = [job.estimator, *job.estimator.get_params().values()]
    modules = sorted({(item if callable(item) else type(item)).__module__ for item in components})
    packages = {name.split(".")[0] for name in modules}
    if not packages <= {"builtins", "numpy", "sklearn", "xgboost", "ctxviolence"}:
        return None
    split_rows = np.concatenate([rows for split in job.splits for rows in (*split, [-1])])
    versions = [getattr(sys.modules[name], "__version__", "") for name in sorted(packages)]
    versions += [inspect.getsource(sys.modules[name]) for name in modules if "ctxviolence" in name]
    return str(joblib.hash((versions, clone(job.estimator), features_hash, job.labels, split_rows)))


def _load_cached_scores(path: Path) -> FloatArray | None:
    try:
        return np.asarray(np.load(path))
    except OSError, ValueError, EOFError:
        return None
