"""In-process scanning, with a stub embedder that measures frame differences."""

import csv
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from operator import methodcaller

import numpy as np
import pytest

from ctxviolence import Model, load_model, scan
from ctxviolence.cameras.windows.embedder import WindowEmbedder
from ctxviolence.execution.jobs import JobRunner
from ctxviolence.runtime import Runtime
from ctxviolence.store.recordings import EmbeddedWindow
from tests.conftest import ROOT
from tests.stores import UNMASKED_RECIPE


class ThreadWorker:
    slot_count = 1

    def __init__(self, weights=None):
        self._runner = JobRunner(methodcaller("run", Runtime(), weights), 1)
        self._executor = ThreadPoolExecutor(1)

    def start(self):
        return self._executor.submit(list)

    def submit_and_poll(self, jobs):
        return self._executor.submit(self._runner.submit_and_poll, jobs)

    def stop(self):
        self._executor.shutdown(wait=False)


class Scanner:
    """A window alarms if over half of its frames shake, so part of a short fight does not."""

    def __init__(self, directory):
        self.store = directory / "store.db"
        self.out = directory / "out"
        self.embedded_starts = []  # the start of each window that was embedded
        self.on_window = lambda: None
        frozen_model = load_model(ROOT / "tests/store/frozen/model-1.json")
        self.model = replace(
            frozen_model,
            recipe=UNMASKED_RECIPE,
            coefficients=(1, 0),
            intercept=-25.5,
            threshold=0,
            cameras={},
        )

    def __call__(self, videos, **overrides):
        self.embedded_starts.clear()
        return scan(self.model, videos, **{"store": self.store, "out": self.out} | overrides)

    def embed(self, start, stop, clip, early_exit=None):
        if clip is None:
            return EmbeddedWindow(start, stop, None)
        self.embedded_starts.append(start)
        self.on_window()
        frames = np.array([frame[30::3, ::3] for frame in clip.iter_rgb_frames()], int)
        differences = np.abs(np.diff(frames, axis=0)).mean(axis=(1, 2, 3))
        embedding = np.array([(differences > 9.5).sum(), math.pi], np.float16)
        return EmbeddedWindow(start, stop, embedding)

    def read_rows(self, out=None):
        text = ((out or self.out) / "incidents.csv").read_text(encoding="utf-8-sig")
        return list(csv.DictReader(text.splitlines()))


@pytest.fixture
def scanner(tmp_path, monkeypatch):
    scanner = Scanner(tmp_path)
    monkeypatch.setattr(WindowEmbedder, "embed", scanner.embed)
    for name in ("load", "warm_up"):
        monkeypatch.setattr(WindowEmbedder, name, lambda _: None)
    monkeypatch.setattr(Model, "check_weights", lambda *_: None)
    monkeypatch.setattr("ctxviolence.cameras.scan.scan.create_person_detector", lambda *_: None)
    for name in ("video.clip.SHORT_SIDE", "cameras.archive.clips._CLIP_SHORT_SIDE"):
        monkeypatch.setattr(f"ctxviolence.{name}", 96)  # avoids slow upscaling
    start_workers = contextmanager(lambda *_: (yield [ThreadWorker()]))
    monkeypatch.setattr("ctxviolence.pipeline.workers.start_workers", start_workers)
    return scanner
