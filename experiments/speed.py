"""The package's throughput against the baseline pipeline's, on the same clips and cores.

    python -m experiments.speed pipeline none|0.5 VIDEO...    end to end, then stage by stage
    python -m experiments.speed flow MIDDLEBURY_DIR VIDEO...
    python -m experiments.speed classify STORE DATASET [BASELINE_REPEATS]
    python -m experiments.speed scale STORE VIDEO_1080P VIDEO_720P DATASET_DIR...
    python -m experiments.speed duplicates STORE

Weights come from CTXVIOLENCE_WEIGHTS. Run it on an idle machine.
"""

import csv
import json
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from ctxviolence import Options
from ctxviolence.execution.jobs import create_local_workers, run_jobs
from ctxviolence.flow import tvl1
from ctxviolence.learning.groups import find_near_duplicates
from ctxviolence.pipeline.recipes import make_recipes
from ctxviolence.runtime import Runtime
from ctxviolence.store.database import open_store
from ctxviolence.store.embeddings import read_embeddings
from ctxviolence.support.processes import allocate_cores
from ctxviolence.video.clip import Clip
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory
from experiments.benchmarking import (
    compute_cosine_similarity,
    measure_seconds,
    run_command,
    run_module,
    write_distinct_copies,
    write_looped_video,
)

_COPY_COUNT = 4  # start-up dominates a short run, so the package is also timed on copies
_FLAGS_BY_SIGMA = {
    "none": ("", "--preset fast"),
    "0.5": ("--backup nano", ""),
}


def _write_manifest(videos: Iterable[str | Path], directory: Path) -> Path:
    rows = "".join(f'"{Path(video).absolute()}",1\n' for video in videos)
    (directory / "clips.csv").write_text(f"path,label\n{rows}")
    return directory / "clips.csv"


def _read_gray_frames(path: str) -> np.ndarray:
    frames = Clip(VideoReader(path).read_frames).iter_rgb_frames()
    return np.stack([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames])


def _format_ms_per_frame(seconds: Mapping[str, float], frame_counts: Mapping[str, int]) -> str:
    return ", ".join(f"{key} {1000 * seconds[key] / frame_counts[key]:.2f}" for key in seconds)


def benchmark_pipeline(scratch: Path, sigma: str, *videos: str) -> None:
    manifest = _write_manifest(videos, scratch)
    copies = write_distinct_copies(list(map(Path, videos)), _COPY_COUNT, scratch)
    weights_directory = WeightsDirectory.from_option().root
    baseline = run_module("experiments.baseline_pipeline", weights_directory, sigma, *videos)
    output = json.loads(baseline.stdout.splitlines()[-1])
    stage_seconds = output["stage_seconds"]
    stage_frame_counts = output["stage_frame_counts"]
    frame_count = stage_frame_counts["decoding"]
    print(
        f"sigma {sigma}, baseline: {baseline.seconds:.1f} s, {baseline.peak_gigabytes:.2f} GB, "
        f"{stage_frame_counts}"
    )
    print(f"  ms per frame: {_format_ms_per_frame(stage_seconds, stage_frame_counts)}")
    for index, flags in enumerate(_FLAGS_BY_SIGMA[sigma]):
        store_path = scratch / f"{sigma}-{index}.db"
        arguments = ("--sigma", sigma, *flags.split(), "--store", store_path)
        run = run_command("extract", manifest, *arguments)
        with open_store(store_path) as store:
            (embeddings,) = read_embeddings(store)
            backup_steps = store.execute("SELECT sum(backup_steps) FROM tracks")[0][0]
        similarities = [
            compute_cosine_similarity(actual, expected)
            for actual, expected in zip(embeddings.vectors, output["embeddings"], strict=True)
            if actual.any() and expected
        ]
        print(
            f"  ctxviolence {flags}: {run.seconds:.1f} s, "
            f"{baseline.seconds / run.seconds:.1f}x, {frame_count / run.seconds:.0f} frames/s, "
            f"{run.peak_gigabytes:.2f} GB, {embeddings.kept.sum()} frames kept, "
            f"{backup_steps} backup steps, "
            f"median cosine to the baseline {np.median(similarities):.4f}"
        )
        run = run_command("extract", copies, *arguments)
        seconds_per_copy = run.seconds / _COPY_COUNT
        speedup = sum(stage_seconds.values()) / seconds_per_copy
        print(
            f"    on {_COPY_COUNT} copies: {speedup:.1f}x the baseline's stages, "
            f"{frame_count / seconds_per_copy:.0f} frames/s, {run.peak_gigabytes:.2f} GB"
        )
    _benchmark_stages(videos)


def _benchmark_stages(videos: Sequence[str]) -> None:
    worker_count = allocate_cores(len(videos))[0]
    wall_seconds = Counter()
    frame_counts = Counter()
    for _, future in run_jobs(create_local_workers(_time_stages, worker_count), videos):
        stage_seconds, frame_count = future.result()
        for stage, seconds in stage_seconds.items():
            wall_seconds[stage] += seconds / worker_count
            frame_counts[stage] += frame_count
    print(f"ctxviolence, ms per frame: {_format_ms_per_frame(wall_seconds, frame_counts)}")


def _time_stages(path: str) -> tuple[dict[str, float], int]:
    """Return the seconds that each stage takes on one core, and the video's frame count."""
    from ctxviolence.pipeline.clip_job import get_shared_embedder
    from ctxviolence.store.database import ClipResults

    clip = Clip(VideoReader(path).read_frames)
    weights = WeightsDirectory.from_option()
    stage_seconds = {"decoding": measure_seconds(lambda: clip.timeline)}
    frames = list(clip.iter_decoded_frames())
    gray_frames = _read_gray_frames(path)
    unmasked, masked = make_recipes(Options(backbone="i3d-rgb", backup="nano"), [None, 0.5])
    stages = {
        "detection and tracking": lambda embedder: embedder.get_tracker(masked.tracking)(frames),
        "TV-L1": lambda _: tvl1(gray_frames, threads=1),
        "tvl1-fast": lambda _: tvl1(gray_frames, fast=True, threads=1),
        "I3D rgb": lambda embedder: embedder.compute_results(clip, [unmasked], ClipResults()),
    }
    stages["I3D rgb, float32"] = stages["I3D rgb"]
    for name, run_stage in stages.items():
        embedder = get_shared_embedder(weights, Runtime(float32="float32" in name))
        run_stage(embedder)  # warm-up, which loads and compiles
        stage_seconds[name] = measure_seconds(partial(run_stage, embedder))
    return stage_seconds, len(frames)


def benchmark_flow(scratch: Path, middlebury_directory: str, *videos: str) -> None:
    def run_opencv(pair: np.ndarray) -> np.ndarray:
        return cv2.optflow.DualTVL1OpticalFlow_create().calc(*pair, None)

    clips = map(_read_gray_frames, videos)
    pairs = [frames[start : start + 2] for frames in clips for start in (5, 21)]
    differences = [
        np.linalg.norm(tvl1(pair)[0] - run_opencv(pair), axis=2).mean() for pair in pairs
    ]
    print(
        f"difference from OpenCV over {len(pairs)} pairs: mean {np.mean(differences):.4f} px, "
        f"max {max(differences):.4f}"
    )
    errors = []
    for directory in Path(middlebury_directory).iterdir():
        pair = np.stack(
            [cv2.imread(f"{directory}/frame{n}.png", cv2.IMREAD_GRAYSCALE) for n in (10, 11)]
        )
        expected = cv2.readOpticalFlow(f"{directory}/flow10.flo")
        is_valid = np.abs(expected).max(axis=2) < 1e3
        flows = (run_opencv(pair), tvl1(pair)[0], tvl1(pair, fast=True)[0])
        errors.append([np.linalg.norm((f - expected)[is_valid], axis=1).mean() for f in flows])
    print("Middlebury endpoint error, OpenCV / tvl1 / tvl1-fast:", np.mean(errors, axis=0).round(3))


def benchmark_classify(
    scratch: Path, store_path: str, dataset: str, baseline_repeats: str = "100"
) -> None:
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
    from sklearn.tree import DecisionTreeClassifier
    from xgboost import XGBClassifier

    from ctxviolence.learning.classifiers import make_classifiers

    copy_path = scratch / "copy.db"
    with closing(sqlite3.connect(store_path)) as connection:
        connection.execute("VACUUM INTO ?", (str(copy_path),))
    with open_store(copy_path, create=True) as store:
        embeddings = next(e for e in read_embeddings(store, "i3d-rgb") if e.dataset.name == dataset)
        statement = "DELETE FROM extractions WHERE (dataset, recipe) != (?, ?)"
        store.execute(statement, dataset, embeddings.recipe.key)
    arguments = ("classify", "--store", copy_path, "--out", scratch)
    first_run = run_command(*arguments)
    cached_run = run_command(*arguments)
    rows = csv.DictReader((scratch / "results.csv").read_text("utf-8-sig").splitlines())
    accuracies = {
        row["classifier"]: float(row["accuracy"]) for row in rows if row["protocol"] == "cv"
    }
    linear_models = make_classifiers({"svm": "svm", "logreg": "logreg"}, 0, 400)
    estimators = {
        "dt": DecisionTreeClassifier(),
        "rf": RandomForestClassifier(),
        "xgboost": XGBClassifier(),
        **{name: candidates.estimator for name, candidates in linear_models.items()},
    }
    folds = RepeatedStratifiedKFold(n_splits=4, n_repeats=int(baseline_repeats), random_state=0)
    labels = embeddings.labels.astype(int)
    start_time = time.perf_counter()
    baseline_accuracies = {
        name: cross_val_score(estimator, embeddings.vectors, labels, cv=folds).mean()
        for name, estimator in estimators.items()
    }
    baseline_seconds = (time.perf_counter() - start_time) * 100 / int(baseline_repeats)
    print(
        f"baseline {baseline_seconds:.0f} s; ctxviolence {first_run.seconds:.0f} s, "
        f"{baseline_seconds / first_run.seconds:.1f}x; cached {cached_run.seconds:.1f} s"
    )
    for name, accuracy in accuracies.items():
        print(f"{name}: {100 * (accuracy - baseline_accuracies[name]):+.2f} points from baseline")


def benchmark_scale(
    scratch: Path, store_path: str, video_1080p: str, video_720p: str, *datasets: str
) -> None:
    print(f"--help: {min(run_command('--help').seconds for _ in range(3)):.2f} s")
    run = run_command("extract", *datasets, "--backbone", "i3d-rgb", "--store", store_path)
    print(f"extract, all cached: {run.seconds:.1f} s")
    manifest = _write_manifest([next(Path(datasets[0]).rglob("*.mp4"))], scratch)
    run = run_command("extract", manifest, "--store", scratch / "first.db")
    print(f"one short clip, end to end: {run.seconds:.1f} s")
    clip_720p = write_looped_video([Path(video_720p)], 2, scratch / "720p.mp4")
    dataset = write_distinct_copies([clip_720p], 40, scratch)
    run = run_command("extract", dataset, "--preset", "robust", "--store", scratch / "robust.db")
    frame_count = 40 * len(list(VideoReader(clip_720p).read_frames()))
    print(f"robust preset: {frame_count / run.seconds:.0f} source frames/s of 720p")
    for video_count, minutes, flags in (
        (1, 1, "--backbone i3d-rgb"),
        (1, 10, "--backbone i3d-rgb"),
        (2, 0.5, "--sigma 0"),
    ):
        videos = [
            write_looped_video([Path(video_1080p)], minutes * 60 + index, scratch / f"{index}.mp4")
            for index in range(video_count)
        ]
        manifest = _write_manifest(videos, scratch)
        run = run_command("extract", manifest, *flags.split(), "--store", scratch / "long.db")
        print(
            f"{video_count} × {minutes} min, {flags}: {run.seconds:.0f} s, "
            f"{run.peak_gigabytes:.2f} GB"
        )


def benchmark_duplicates(scratch: Path, store_path: str) -> None:
    with open_store(store_path) as store:
        rows = store.execute("SELECT sketch FROM videos ORDER BY content")
    fingerprints = [row[0] for row in rows]
    for subset in (fingerprints[::10], fingerprints):
        seconds = measure_seconds(partial(find_near_duplicates, subset))
        print(f"{len(subset)} clips: {seconds:.2f} s")


_BENCHMARKS = {
    "pipeline": benchmark_pipeline,
    "flow": benchmark_flow,
    "classify": benchmark_classify,
    "scale": benchmark_scale,
    "duplicates": benchmark_duplicates,
}

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in _BENCHMARKS:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch_directory:
        _BENCHMARKS[sys.argv[1]](Path(scratch_directory), *sys.argv[2:])
