"""Parity and throughput on a GPU, in under five minutes: python -m experiments.gpu VIDEO...

Pass a few MP4 files of one or two seconds. Weights come from CTXVIOLENCE_WEIGHTS or the cache.
Without a GPU it reports only how much rounding error changes an embedding.
"""

import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch

from ctxviolence import Options, extract
from ctxviolence.flow import cpu, gpu, tvl1
from ctxviolence.flow.schedule import EXACT_SCHEDULE, FAST_SCHEDULE, SolverSchedule
from ctxviolence.pipeline.recipes import make_recipes
from ctxviolence.pipeline.single_video import get_local_embedder
from ctxviolence.store.database import ClipResults, combine_streams
from ctxviolence.store.recipe import Recipe
from ctxviolence.support.arrays import FloatArray
from ctxviolence.video.clip import Clip
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory
from experiments.benchmarking import (
    compute_cosine_similarity,
    measure_seconds,
    write_distinct_copies,
)

_FLOW_PAIR_COUNT = 2048
_CLIP_COUNT = 1200
_EXTRACT_TIMEOUT_SECONDS = 45
_BASELINE_TIMEOUT_SECONDS = 10


def _open_clip(path: Path) -> Clip:
    return Clip(VideoReader(path).read_frames)


def _solve_and_synchronize(batch: torch.Tensor, schedule: SolverSchedule) -> float:
    return gpu.solve_batch(batch, schedule).sum().item()


def benchmark_flow(video_paths: list[Path]) -> None:
    rgb_clips = [_open_clip(path).iter_rgb_frames() for path in video_paths]
    clips = [np.stack([cv2.cvtColor(f, cv2.COLOR_RGB2GRAY) for f in clip]) for clip in rgb_clips]
    width = min(341, *(frames.shape[2] for frames in clips))
    clips = [np.ascontiguousarray(frames[:, :256, :width]) for frames in clips]
    pairs = np.concatenate([np.stack([frames[:-1], frames[1:]], axis=1) for frames in clips])
    batch = torch.tensor(pairs[np.arange(_FLOW_PAIR_COUNT) % len(pairs)], device="cuda")
    for method, schedule in (("tvl1", EXACT_SCHEDULE), ("tvl1-fast", FAST_SCHEDULE)):
        compute_flow = partial(tvl1, fast=schedule is FAST_SCHEDULE)
        differences = (
            compute_flow(clip, device="cpu") - compute_flow(clip, device="cuda") for clip in clips
        )
        errors = [np.linalg.norm(difference, axis=3).mean() for difference in differences]
        _solve_and_synchronize(batch, schedule)  # warm-up
        seconds = measure_seconds(partial(_solve_and_synchronize, batch, schedule))
        print(
            f"{method} at 256 × {width}: {_FLOW_PAIR_COUNT / seconds:.0f} pairs/s on the device; "
            f"{np.mean(errors):.4f} px from the CPU, {max(errors):.4f} in the worst clip"
        )


def _embed_clip(
    options: Options, recipe: Recipe, clip: Clip, cache: ClipResults
) -> FloatArray | None:
    """Recompute the embedding. Only the tracks are read from, and added to, `cache`."""
    embedder = get_local_embedder(options)
    results = embedder.compute_results(clip, [recipe], ClipResults(tracks=cache.tracks))
    return combine_streams(recipe, results.streams)


def measure_parity(video_paths: list[Path]) -> None:
    configurations = [Options(), Options(backbone="i3d-rgb")]
    configurations += [Options(preset=preset) for preset in ("fast", "robust", "camera")]
    inputs = [(_open_clip(path), ClipResults()) for path in video_paths]
    for options, sigma in product(configurations, (None, 0.0)):
        (recipe,) = make_recipes(options, [sigma])
        similarities = []
        for clip, cache in inputs:
            gpu_embedding = _embed_clip(replace(options, device="cuda"), recipe, clip, cache)
            cpu_embedding = _embed_clip(replace(options, device="cpu"), recipe, clip, cache)
            if gpu_embedding is not None:
                similarities.append(compute_cosine_similarity(gpu_embedding, cpu_embedding))
        print(f"{recipe.backbone}, sigma {sigma}: min cosine to the CPU {min(similarities):.5f}")


def measure_rounding_error(video_paths: list[Path]) -> None:
    """Perturb the last bit of TV-L1's input on the CPU, as another summation order would."""
    options = Options(device="cpu", backup="nano")
    rng = np.random.default_rng(0)
    solve_pair = cpu.solve_pair

    def solve_perturbed(
        first: FloatArray, second: FloatArray, schedule: SolverSchedule
    ) -> FloatArray:
        return solve_pair(*(x * rng.normal(1, 1e-7, x.shape) for x in (first, second)), schedule)

    for sigma in (None, 0.0):
        (recipe,) = make_recipes(options, [sigma])
        similarities = []
        for path in video_paths:
            embed = partial(_embed_clip, options, recipe, _open_clip(path), ClipResults())
            if (expected := embed()) is not None:
                with mock.patch.object(cpu, "solve_pair", solve_perturbed):
                    similarities.append(compute_cosine_similarity(expected, embed()))
        print(f"CPU with rounding noise, sigma {sigma}: min cosine {min(similarities):.5f}")


def benchmark_throughput(video_paths: list[Path]) -> None:
    mean_frame_count = np.mean([len(_open_clip(path).timeline) for path in video_paths])
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as scratch:
        dataset = write_distinct_copies(video_paths, _CLIP_COUNT // len(video_paths), Path(scratch))
        for sigma in (None, 0.5):
            times = _time_extraction(dataset, sigma, Path(scratch, f"{sigma}.db"))
            clip_count = len(times) - 1
            middle = clip_count // 2
            fps = mean_frame_count * (clip_count - middle) / (times[-1] - times[middle])
            print(
                f"extract, sigma {sigma}: first clip after {times[1] - times[0]:.0f} s, "
                f"{fps:.0f} frames/s in the second half of {clip_count}; "
                f"{_compare_with_baseline(video_paths, sigma, fps)}"
            )


def _time_extraction(dataset: Path, sigma: float | None, store_path: Path) -> list[float]:
    """Return the start time, and the time at which each clip finished before the timeout."""
    times: list[float] = []

    def record_time(completed: int, total: int) -> None:
        times.append(time.perf_counter())
        if times[-1] - times[0] > _EXTRACT_TIMEOUT_SECONDS:
            raise TimeoutError

    options = Options(device="cuda")
    with suppress(TimeoutError):
        result = extract(
            dataset, sigma=sigma, options=options, store=store_path, progress=record_time
        )
        assert not result.failures, result.failures
    return times


def _compare_with_baseline(video_paths: list[Path], sigma: float | None, fps: float) -> str:
    from experiments.baseline_pipeline import BaselinePipeline

    if not hasattr(cv2, "optflow"):
        return "the baseline pipeline needs opencv-contrib-python"
    baseline = BaselinePipeline(WeightsDirectory.from_option().root, "cuda")
    for path in video_paths:
        if baseline.stage_seconds.total() < _BASELINE_TIMEOUT_SECONDS:
            baseline.embed_video(path, sigma)
    baseline_fps = baseline.stage_frame_counts["decoding"] / baseline.stage_seconds.total()
    return f"{fps / baseline_fps:.0f}× the baseline pipeline"


def main(video_paths: list[Path]) -> None:
    if not torch.cuda.is_available():
        print("No GPU is available.")
        measure_rounding_error(video_paths)
        return
    print(torch.cuda.get_device_name())
    for run in (benchmark_flow, measure_parity, measure_rounding_error, benchmark_throughput):
        run(video_paths)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
