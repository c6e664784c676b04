"""The GPU path against the CPU's, on a fake device. `experiments/gpu.py` uses a real one."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ctxviolence import Options
from ctxviolence.flow import cpu as cpu_flow
from ctxviolence.masking import gpu as masking
from ctxviolence.masking.view import View
from ctxviolence.pipeline.embedder import Embedder
from ctxviolence.pipeline.recipes import make_recipes, make_tracking
from ctxviolence.runtime import Runtime
from ctxviolence.runtime.gpu import run_with_batch_splitting
from ctxviolence.store.database import ClipResults
from ctxviolence.support.errors import GpuMemoryError
from ctxviolence.tracking.appearance_network import crop_and_resize
from ctxviolence.tracking.tracks import ROW_DTYPE, Tracks
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import wrap_rgb_frames
from ctxviolence.video.reader import VideoReader
from ctxviolence.weights.directory import WeightsDirectory
from tests import footage
from tests.runtime.fake_gpu import FAKE_DEVICE, FakeGpu, is_on_device, mark_on_device

GPU = Runtime(FAKE_DEVICE, float32=True)
SEEDS = st.integers(0, 2**32 - 1)


def make_random_boxes(rng, count):
    return np.sort(rng.uniform(0, 1, (count, 2, 2)), axis=1).reshape(-1, 4).astype(np.float32)


def test_fake_gpu_rejects_mixed_devices_and_numpy_conversion():
    with FakeGpu():
        tensor = GPU.to_device(np.ones(3))
        for invalid_operation in (
            lambda: tensor + torch.ones(3),
            tensor[1:].numpy,
            lambda: np.stack([tensor]),
        ):
            with pytest.raises((RuntimeError, TypeError)):
                invalid_operation()


@given(SEEDS, st.booleans(), st.booleans())
def test_masking_and_grayscale_match_the_cpu_exactly(seed, inverted, grey):
    rng = np.random.default_rng(seed)
    frames = rng.integers(0, 256, (3, 30, 40, 3), np.uint8)
    boxes = [make_random_boxes(rng, rng.integers(4)) for _ in frames]
    view = View(Clip(lambda: wrap_rgb_frames(frames, 25)), boxes, inverted)
    with FakeGpu():
        actual = [frame.cpu().numpy() for frame in masking.iter_device_frames(view, GPU, gray=grey)]
    expected = [cv2.cvtColor(f, cv2.COLOR_RGB2GRAY) if grey else f for f in view.iter_rgb_frames()]
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
def test_clip_is_uploaded_again_only_if_it_exceeds_the_cache(cache_bytes, monkeypatch):
    monkeypatch.setattr(masking, "_MAX_CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(Runtime, "batch_size", 4)
    clip = Clip(lambda: wrap_rgb_frames(footage.make_scene("violent", 10), 25))
    view = View(clip, [make_random_boxes(np.random.default_rng(n), n % 3) for n in range(10)])
    with FakeGpu() as device:
        for _ in range(2):
            actual = [frame.cpu().numpy() for frame in masking.iter_device_frames(view, GPU)]
            assert np.array_equal(actual, list(view.iter_rgb_frames()))
    uploaded_count = sum(len(upload) for upload in device.uploads if upload.dim() == 4)
    assert uploaded_count == (10 if cache_bytes else 20)


@given(SEEDS)
def test_crops_match_pillow(seed):
    rng = np.random.default_rng(seed)
    frames = rng.integers(0, 256, (2, 160, 90, 3), np.uint8)
    boxes = make_random_boxes(rng, 3) * np.float32([88, 158, 88, 158]) + np.float32([0, 0, 2, 2])
    frame_indices = rng.integers(2, size=3)
    actual = crop_and_resize(*map(torch.tensor, (frames, frame_indices, boxes)), (64, 128)).numpy()
    for crop, index, box in zip(actual, frame_indices, boxes, strict=True):
        expected = Image.fromarray(frames[index]).resize((64, 128), Image.BILINEAR, tuple(box))
        assert np.abs(crop.astype(int) - expected).max() <= 1


@pytest.fixture
def cpu_flow_solver(monkeypatch):
    """Triton's interpreter is too slow for whole clips; `tests/flow` checks the kernel."""

    def solve_batch(pairs, schedule):
        assert is_on_device(pairs)
        with torch._C.DisableTorchFunction():
            return mark_on_device(
                torch.tensor(np.stack([cpu_flow.solve_pair(*p, schedule) for p in pairs.numpy()]))
            )

    monkeypatch.setattr("ctxviolence.flow.gpu.solve_batch", solve_batch)
    monkeypatch.setattr("ctxviolence.flow.gpu.check_kernel", lambda *_: None)


def test_both_streams_match_the_cpu_with_one_upload(random_weights, cpu_flow_solver):
    options = Options(weights=random_weights, backup="none", flow="tvl1-fast")
    recipes = make_recipes(options, [None, 0])
    weights = WeightsDirectory.from_option(random_weights)
    rows = np.array([(n, 1, (0.1, 0.2, 0.8, 0.9), 1, False) for n in (0, 1, 2, 5, 6)], ROW_DTYPE)
    tracks = {recipes[1].tracking.key: Tracks(rows, 128, 96)}
    clip = Clip(lambda: wrap_rgb_frames(footage.make_scene("violent", 10), 25))

    def compute_streams(runtime):
        embedder = Embedder(weights, runtime)
        return embedder.compute_results(clip, recipes, ClipResults(tracks=tracks)).streams

    expected = compute_streams(Runtime())
    with FakeGpu() as device:
        actual = compute_streams(GPU)
    assert len(actual) == 4
    for key, output in actual.items():
        assert footage.cosine_similarity(output.embedding, expected[key].embedding) > 0.9995
    assert [len(upload) for upload in device.uploads if upload.dtype == torch.uint8] == [10]
    assert all(download.shape[-1] == 400 for download in device.downloads)


@pytest.mark.parametrize("float32", [True, False])
def test_tracks_match_the_cpu(float32, shared, real_weights):
    frames = VideoReader(shared / "data/mot15/TUD-Campus/video.mp4").read_frames()
    frames = list(islice(frames, 11 if float32 else 3))
    tracking = make_tracking(Options(weights=real_weights))
    weights = WeightsDirectory.from_option(real_weights)
    expected = Embedder(weights, Runtime(float32=True)).get_tracker(tracking)(frames)
    with FakeGpu() as device:
        embedder = Embedder(weights, Runtime(FAKE_DEVICE, float32=float32))
        actual = embedder.get_tracker(tracking)(frames)
    assert actual.backup_steps == expected.backup_steps and (actual.backup_steps or not float32)
    detected = [tracks.pixel_boxes[~tracks.rows["backup"]] for tracks in (actual, expected)]
    assert len(detected[0]) > 9 and np.abs(np.subtract(*detected)).max() < (0.1 if float32 else 3)
    uploads = [upload for upload in device.uploads if upload.shape[1:3] == (480, 640)]
    assert sum(map(len, uploads)) == len(frames[::2])


def test_concurrent_slots_can_share_an_embedder(random_weights):
    recipes = make_recipes(Options(preset="robust", weights=random_weights), [None])
    embedder = Embedder(WeightsDirectory.from_option(random_weights), Runtime())

    def embed_clip(seed):
        clip = Clip(lambda: wrap_rgb_frames(footage.make_scene("violent", 9, seed), 25))
        embedder.load_networks(recipes)
        return [
            output.embedding
            for output in embedder.compute_results(clip, recipes, ClipResults()).streams.values()
        ]

    with ThreadPoolExecutor(3) as pool:
        assert np.array_equal(list(pool.map(embed_clip, range(3))), list(map(embed_clip, range(3))))


@pytest.mark.parametrize("numbers", [np.arange(11), torch.arange(11)])
def test_batch_is_split_until_it_fits_in_memory(numbers):
    def run_network(first, second):
        if len(first) > max_batch_size:
            raise torch.OutOfMemoryError
        return first + second, first

    max_batch_size = 2
    assert np.array_equal(
        run_with_batch_splitting(run_network, numbers, numbers), [2 * numbers, numbers]
    )
    max_batch_size = 0
    with pytest.raises(GpuMemoryError, match="memory"), GPU.use_slot():
        run_with_batch_splitting(run_network, numbers, numbers)
    with pytest.raises(RuntimeError, match="other"), GPU.use_slot():
        raise RuntimeError("other")
