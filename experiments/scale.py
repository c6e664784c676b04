"""The driver's maximum throughput, and the speed of the store and `classify` at 100,000 clips.

Run as: python -m experiments.scale SCRATCH_DIR [CLIP_COUNT]

The workers return random results of the real size immediately, so only the timings are meaningful.
"""

import shutil
import sys
import time
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path
from unittest import mock

import numpy as np

from ctxviolence import Options, extract
from ctxviolence.pipeline.clip_job import ClipJob, ClipRunner
from ctxviolence.runtime import Runtime
from ctxviolence.store.database import (
    FINGERPRINT_SIDE,
    THUMBNAIL_SIDE,
    ClipResults,
    StreamOutput,
    VideoInfo,
)
from ctxviolence.tracking.tracks import ROW_DTYPE, Tracks
from ctxviolence.weights.directory import WeightsDirectory
from experiments.benchmarking import run_command

_FRAME_COUNT = 50
_PERSON_COUNT = 5
_SHARD_COUNT = 4


@dataclass(frozen=True)
class StubJob(ClipJob):
    def run(self, runtime: Runtime, weights: WeightsDirectory) -> ClipResults:
        rng = np.random.default_rng(int(self.content_hash, 16))
        random_walk = rng.normal(128, 2, (_FRAME_COUNT, FINGERPRINT_SIDE**2)).cumsum(axis=0) % 256
        fingerprint = random_walk.astype("<f2").tobytes()
        thumbnail = bytes(3 * THUMBNAIL_SIDE**2)
        info = VideoInfo(640, 360, 25, _FRAME_COUNT, False, None, thumbnail, fingerprint)
        results = ClipResults(info)
        class_offset = 0.1 if self.videos[0].path.parent.name == "violent" else 0
        for recipe in self.recipes:
            if recipe.tracking:
                rows = np.zeros(_FRAME_COUNT * _PERSON_COUNT, ROW_DTYPE)
                results.tracks[recipe.tracking.key] = Tracks(rows, 640, 360)
            for key in recipe.stream_keys:
                embedding = rng.normal(size=400) + class_offset
                results.streams[key] = StreamOutput(_FRAME_COUNT, embedding.astype(np.float32))
        return results


def write_stub_dataset(directory: Path, clip_count: int) -> Path:
    if not directory.exists():
        for index in range(clip_count):
            path = directory / ("calm" if index % 2 else "violent") / f"{index}.mp4"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(index))
    return directory


def benchmark_driver(dataset: Path, store_path: Path, ray: str | None, shard: str) -> None:
    samples: list[tuple[float, float]] = []  # the wall and CPU times of each progress report
    start_time = time.perf_counter()
    store_path.unlink(missing_ok=True)
    run_stubs = partialmethod(ClipRunner.run_clips, make_job=lambda job: StubJob(**vars(job)))
    with mock.patch.object(ClipRunner, "run_clips", run_stubs):
        extract(
            dataset,
            sigma=0.5,
            options=Options(device="cpu", ray=ray),
            store=store_path,
            shard=shard,
            progress=lambda *_: samples.append((time.perf_counter(), time.process_time())),
        )
    wall_seconds, cpu_seconds = np.subtract(samples[-1], samples[1]) / (len(samples) - 2)
    print(
        f"{'Ray' if ray else 'local'} workers, {len(samples) - 1} clips: "
        f"{1 / wall_seconds:.0f} clips/s, {1000 * cpu_seconds:.2f} ms of driver CPU time per clip; "
        f"{time.perf_counter() - start_time:.0f} s in total",
        flush=True,
    )


def benchmark_command(title: str, *arguments: object) -> None:
    run = run_command(*arguments)
    print(f"{title}: {run.seconds:.0f} s, {run.peak_gigabytes:.1f} GB", flush=True)


def main(scratch: Path, clip_count: int) -> None:
    dataset = write_stub_dataset(scratch / f"clips-{clip_count}", clip_count)
    shard_stores = [scratch / f"{number}.db" for number in range(1, _SHARD_COUNT + 1)]
    for number, path in enumerate(shard_stores, 1):
        benchmark_driver(dataset, path, "local" if number % 2 else None, f"{number}/{_SHARD_COUNT}")
    store = scratch / "merged.db"
    store.unlink(missing_ok=True)
    benchmark_command(f"merge of {_SHARD_COUNT} shards", "merge", *shard_stores, "--store", store)
    print(f"store size: {store.stat().st_size / 1e9:.2f} GB")
    benchmark_command("extract, all cached", "extract", dataset, "--sigma", 0.5, "--store", store)
    benchmark_command("export", "export", "--store", store, "--out", scratch / "all.npz")
    for classifiers in ("logreg", "dt,rf,xgboost,svm,logreg"):
        shutil.rmtree(scratch / "results", ignore_errors=True)
        arguments = ("--repeats", 1, "--classifiers", classifiers, "--out", scratch / "results")
        title = f"classify --repeats 1, {classifiers}"
        benchmark_command(title, "classify", "--store", store, *arguments)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]) if sys.argv[2:] else 100_000)
