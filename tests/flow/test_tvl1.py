import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from ctxviolence import OptionError
from ctxviolence.flow import cpu, tvl1
from ctxviolence.support.jit import jit_kernel
from ctxviolence.video.clip import Clip
from ctxviolence.video.reader import VideoReader
from tests.conftest import require_prerequisite
from tests.footage import make_texture


@pytest.fixture
def solve_with_opencv():
    create = require_prerequisite(
        getattr(getattr(cv2, "optflow", None), "DualTVL1OpticalFlow_create", None),
        "opencv-contrib-python",
    )
    return lambda first, second: create().calc(first, second, None)


def compute_endpoint_error(first, second):
    return np.linalg.norm(first - second, axis=-1).mean()


def make_shifted_pair(height=70, width=93):
    image = make_texture(0, height + 10, width + 10, 6)[..., 0]
    return np.stack([image[5:-5, 5:-5], image[6:-4, 3:-7]])


@pytest.mark.parametrize("fast", [False, True])
def test_flow_recovers_a_translation(fast):
    flow = tvl1(make_shifted_pair(), fast=fast)
    assert flow.shape == (1, 70, 93, 2) and flow.dtype == np.float32
    assert compute_endpoint_error(flow[0, 8:-8, 8:-8], [2, -1]) < 0.05


@given(st.integers(1, 40), st.integers(1, 70), st.booleans())
def test_flow_is_finite_at_any_size_and_zero_for_equal_frames(height, width, fast):
    frames = np.random.default_rng(0).integers(0, 256, (2, height, width), np.uint8)[[0, 0, 1]]
    flow = tvl1(frames, fast=fast)
    assert np.isfinite(flow).all() and np.abs(flow[0]).max() < 1e-3


def test_single_frame_gives_empty_flow_and_float_frames_raise():
    assert tvl1(np.zeros((1, 8, 8), np.uint8)).shape == (0, 8, 8, 2)
    with pytest.raises(OptionError, match="uint8"):
        tvl1(np.zeros((2, 8, 8)))


@jit_kernel
def filter_median(state, width, image_mask, size, scratch):
    cpu._apply_median_filter(state, width, image_mask, size, scratch)


@given(st.integers(1, 12), st.integers(1, 70), st.sampled_from([3, 5]))
def test_median_filter_matches_scipy(height, width, size):
    flow = np.random.default_rng(0).normal(size=(2, height, width)).astype(np.float32)
    image_mask = np.ascontiguousarray(cpu._split_into_strips(np.ones((1, width), np.float32)))
    state = np.zeros((height + 1, image_mask.shape[1], cpu.FIELD_COUNT, 16), np.float32)
    for field, component in enumerate(flow):
        state[1:, :, field] = cpu._split_into_strips(component)
    scratch = np.zeros((10, (state.shape[1] + 4) * cpu.FLOW_STRIDE), np.float32)
    filter_median(state, width, image_mask, size, scratch)
    for field, component in enumerate(flow):
        expected = cpu._split_into_strips(ndimage.median_filter(component, size, mode="nearest"))
        np.testing.assert_allclose(state[1:, :, field], expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(70, 93), (64, 96), (19, 33)])
def test_matches_opencv(shape, solve_with_opencv):
    pair = make_shifted_pair(*shape)
    assert compute_endpoint_error(tvl1(pair)[0], solve_with_opencv(*pair)) < 0.02


@pytest.mark.parametrize("name", ["fi90_xvid.avi", "VIOLENCE_946.mp4", "fi077.mp4"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_matches_opencv_on_real_clips(name, is_masked, shared, solve_with_opencv):
    clip = Clip(VideoReader(shared / "data/originals" / name).read_frames)
    frames = list(clip.iter_rgb_frames())[20:22]
    pair = np.stack([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames])
    if is_masked:
        pair[:, :40] = pair[0, :, :100] = pair[1, :, :104] = pair[:, :, 250:] = 0
    assert compute_endpoint_error(tvl1(pair)[0], solve_with_opencv(*pair)) < 0.02


def test_fast_schedule_is_as_accurate_as_exact_on_middlebury(shared):
    errors = []
    for directory in (shared / "data/middlebury").iterdir():
        pair = np.stack(
            [cv2.imread(directory / f"frame{n}.png", cv2.IMREAD_GRAYSCALE) for n in (10, 11)]
        )
        truth = cv2.readOpticalFlow(str(directory / "flow10.flo"))
        is_valid = np.abs(truth).max(axis=2) < 1e3
        flows = (tvl1(pair, fast=fast)[0] for fast in (True, False))
        errors.append([compute_endpoint_error(flow[is_valid], truth[is_valid]) for flow in flows])
    fast_error, exact_error = np.mean(errors, axis=0)
    assert len(errors) == 4 and fast_error <= exact_error < 1.1  # OpenCV's error is 1.05


def test_flow_matches_when_compiled_for_generic_cpu(tmp_path):
    np.save(tmp_path / "pair.npy", pair := make_shifted_pair(200, 300))
    code = (
        "import numpy as n, ctxviolence as c; n.save('flow.npy', c.flow.tvl1(n.load('pair.npy')))"
    )
    env = os.environ | {"NUMBA_CPU_NAME": "generic"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)
    assert compute_endpoint_error(np.load(tmp_path / "flow.npy"), tvl1(pair)) < 0.02
