import os

import numpy as np
import pytest
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression

from ctxviolence import CtxViolenceError
from ctxviolence.learning import fitting


def test_job_that_crashes_two_workers_raises_user_error(monkeypatch):
    class CrashingEstimator(BaseEstimator):
        def fit(self, features, labels):
            os._exit(1)

    monkeypatch.setattr(fitting, "_MIN_VALUES_FOR_WORKERS", 0)
    rows = np.arange(2)
    with pytest.raises(CtxViolenceError, match=r"died twice.*memory"):
        fitting.run_fit_jobs(
            [fitting.FitJob(CrashingEstimator(), np.eye(2), rows > 0, [(rows, rows)])]
        )


def test_corrupt_cache_entry_is_recomputed(tmp_path):
    rows = np.arange(2)
    job = fitting.FitJob(LogisticRegression(), np.eye(2), rows > 0, [(rows, rows)])
    scores = fitting.run_fit_jobs([job], tmp_path)[job]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (fitting.run_fit_jobs([job], tmp_path)[job] == scores).all()
    assert (np.load(entry) == scores).all()
