import os
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from ctxviolence import Options, WeightsError, embed, export, extract
from ctxviolence.backbones import i3d, i3d_network, kinetics
from ctxviolence.backbones.i3d import NO_MOTION, crop_centre, plan_flow
from ctxviolence.backbones.robust import find_motion_region
from ctxviolence.flow import tvl1
from ctxviolence.runtime import Runtime
from ctxviolence.support.files import hash_file
from ctxviolence.video.clip import Clip, ClipTimeline
from ctxviolence.video.reader import VideoReader
from tests.footage import cosine_similarity, encode_video, make_scene


def load_chunked_i3d(directory, name, dtype, **runtime):
    path = directory / f"{name}_imagenet.pt"
    channels = 3 if name == "rgb" else 2
    return i3d.ChunkedI3D(
        path, hash_file(path), Runtime(**runtime), channel_count=channels, dtype=dtype
    )


@pytest.mark.parametrize(("name", "channels"), [("rgb", 3), ("flow", 2)])
def test_logits_match_reference_implementation(name, channels, shared, real_weights):
    network = load_chunked_i3d(real_weights, name, "float32", float32=True)
    for length in (9, 16, 23, 42):
        clip = np.random.RandomState(length).uniform(-1, 1, (channels, length, 224, 224))
        logits = network(clip.astype(np.float32).transpose(1, 2, 3, 0), length)
        expected = np.load(shared / "reference/i3d/logits.npz")[f"{name}_{length}"]
        assert np.abs(logits - expected).max() < 1e-3


@pytest.mark.parametrize(("name", "expected_logit"), [("rgb", 25.856646), ("flow", 15.957031)])
def test_published_weights_give_the_published_cricket_logits(name, expected_logit):
    """The files are too large for CI, so this test skips there too."""
    directory = Path(os.environ.get("CTXVIOLENCE_TEST_DATA", "data"))
    array_path = directory / f"cricket/v_CricketShot_g04_c01_{name}.npy"
    if not (array_path.is_file() and (directory / f"weights/{name}_imagenet.pt").is_file()):
        pytest.skip("needs the published weights and cricket arrays in $CTXVIOLENCE_TEST_DATA")
    (frames,) = np.load(array_path)
    logits = load_chunked_i3d(directory / "weights", name, "float32", float32=True)(
        frames, len(frames)
    )
    assert kinetics.get_top_classes(logits)[0][0] == "playing cricket"
    assert logits.max() == pytest.approx(expected_logit, abs=1e-3)


def test_default_precision_classifies_cricket_clip(shared, real_weights):
    capture = cv2.VideoCapture(shared / "data/actions/v_CricketShot_g04_c01.avi")
    frames = [crop_centre(cv2.resize(capture.read()[1], (341, 256)))[..., ::-1] for _ in range(79)]
    logits = load_chunked_i3d(real_weights, "rgb", "uint8")(frames, 79)
    expected = np.load(shared / "reference/i3d/logits.npz")["rgb_cricket"]
    assert cosine_similarity(logits, expected) >= 0.999
    assert kinetics.get_top_classes(logits)[0][0] == "playing cricket"
    expected_names = (shared / "reference/i3d/kinetics400_labels.txt").read_text().splitlines()
    assert kinetics.load_class_names() == expected_names


def test_two_stream_embedding_matches_eager_torch(shared, real_weights):
    path = shared / "data/originals/fi90_xvid.avi"
    frames = np.stack(list(Clip(VideoReader(path).read_frames).iter_rgb_frames()))
    flows = tvl1(np.stack([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames]))
    expected = 0
    for name, clip in {"rgb": frames / 127.5 - 1, "flow": flows.clip(-20, 20) / 20}.items():
        network = i3d_network.load_i3d(real_weights / f"{name}_imagenet.pt", clip.shape[3])
        crop = torch.tensor(clip[None, :, 16:240, 48:272], dtype=torch.float32)
        with torch.no_grad():
            expected += network(crop)[0].numpy()
    assert cosine_similarity(embed(path, options=Options(weights=real_weights)), expected) >= 0.999


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("length", [161, 162, 163, 164, 167])
def test_chunked_logits_match_single_pass(length, dtype, random_weights, monkeypatch):
    # Small frames keep this fast; only the time axis is chunked.
    network = i3d_network.load_i3d(random_weights / "rgb_imagenet.pt", 3).requires_grad_(False)
    monkeypatch.setattr(
        i3d, "_FRONT_CHUNKING", i3d._Chunking(2, i3d._FRONT_CHUNKING.receptive_radius, 40)
    )
    monkeypatch.setattr(
        i3d, "_BACK_CHUNKING", i3d._Chunking(4, i3d._BACK_CHUNKING.receptive_radius, 24)
    )

    class TorchRuntime:
        def prefers_layers(self):
            return False

        def load_network(self, spec):
            part = i3d_network._I3DPart(network, spec.arguments[2])
            return lambda x: (part(torch.from_numpy(x)).numpy(),)

    frames = np.random.default_rng(length).integers(0, 256, (length, 32, 32, 3), np.uint8)
    logits = i3d.ChunkedI3D(None, "", TorchRuntime(), channel_count=3, dtype=dtype)(frames, length)
    np.testing.assert_allclose(
        logits, network(torch.from_numpy(frames[None]))[0], rtol=1e-5, atol=2e-5
    )


def test_a_short_clip_is_looped(random_weights):
    network = load_chunked_i3d(random_weights, "rgb", "uint8")
    frames = make_scene("violent", 4, size=(224, 224))
    assert (network(frames, 4) == network(frames[[0, 1, 2, 3, 0, 1, 2, 3, 0]], 9)).all()


def test_single_frame_gives_finite_two_stream_embedding(random_weights, tmp_path):
    embedding = embed(
        encode_video(tmp_path / "a.mp4", make_scene("calm", 1)),
        options=Options(weights=random_weights),
    )
    assert embedding.shape == (400,) and np.isfinite(embedding).all()


def test_legacy_checkpoint_loads_and_mismatched_checkpoints_raise(random_weights, tmp_path):
    state = torch.load(random_weights / "rgb_imagenet.pt")
    old = {f"module.{key}": value for key, value in state.items() if "num_batches" not in key}
    torch.save({"state_dict": old}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert torch.equal(
        i3d_network.load_i3d(tmp_path / "old.pt", 3).logits.conv3d.bias, state["logits.conv3d.bias"]
    )
    torch.save(state | {"extra": torch.zeros(1)}, tmp_path / "extra.pt")
    for path in (tmp_path / "extra.pt", random_weights / "flow_imagenet.pt"):
        with pytest.raises(WeightsError, match=path.name):
            i3d_network.load_i3d(path, 3)


def test_motion_region_is_found_at_edge_of_wide_frame():
    frames = np.full((12, 256, 600, 3), 90, np.uint8)
    assert find_motion_region(list(frames)) == (0, 0, 600, 256)
    frames[:, 100:196, 470:598] = make_scene("violent", 12)
    left, top, right, bottom = find_motion_region(list(frames))
    assert 400 < left < 490 and right > 580 and top < 120 and bottom > 180


def test_robust_embedding_changes_with_motion_at_frame_edge(robust, tmp_path):
    frames = np.full((12, 96, 384, 3), 90, np.uint8)
    still = embed(encode_video(tmp_path / "still.mp4", frames), options=robust)
    frames[:, :, :64] = make_scene("violent", 12, size=(64, 96))
    moving = embed(encode_video(tmp_path / "edge.mp4", frames), options=robust)
    assert cosine_similarity(moving, still) < 0.99


def test_embedding_matches_without_avx512_or_bfloat16(robust, tmp_path):
    path = encode_video(tmp_path / "calm/a.mp4", make_scene("calm", 9))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")  # the worker inherits these
        patch.setenv("NUMBA_CPU_NAME", "generic")
        extract(tmp_path, options=robust, store=tmp_path / "s.db")
    export(tmp_path / "e.npz", store=tmp_path / "s.db")
    avx2_embedding = np.load(tmp_path / "e.npz")["embedding"][0]
    assert cosine_similarity(avx2_embedding, embed(path, options=robust)) > 0.999


def test_int8_network_of_stored_models_is_close_to_float(shared, real_weights):
    clip = Clip(VideoReader(shared / "data/originals/NONVIOLENCE_1596.mp4").read_frames)
    frames = [crop_centre(frame) for frame in clip.iter_rgb_frames()]
    path = real_weights / "rgb_imagenet.pt"
    load = partial(i3d.ChunkedI3D, path, hash_file(path), Runtime(), channel_count=3, dtype="uint8")
    exact, quantized = (load(int8=int8)(frames, len(frames)) for int8 in (False, True))
    assert 0.98 < cosine_similarity(exact, quantized) < 0.99999


@pytest.mark.parametrize(
    ("source_indices", "fps", "indices", "steps", "scales"),
    [
        ([0], 25, [0], [NO_MOTION], []),
        ([0, 1, 2], 25, [0, 2], [NO_MOTION], []),
        ([0, 1, 2, 3, 4], 25, [0, 1, 3, 4], [0, 1], [1, 1]),
        ([0, 1, 3], 30, [0, 1, 2], [0, 1], [1, 1]),
        ([0, 0, 1, 1, 1, 2], 10, [0, 1, 2, 3, 4, 5], [0, 0, 0, 0, 1], [0.4, 0.4]),
        ([0, 1, 1, 1, 1], 5, [0, 1, 3, 4], [0, NO_MOTION], [0.2]),
    ],
)
def test_flow_plan_pairs_adjacent_frames_and_scales_to_25_fps(
    source_indices, fps, indices, steps, scales
):
    plan = plan_flow(
        ClipTimeline(np.array(source_indices), np.array(source_indices) / fps, None, fps),
        np.array(indices),
    )
    assert plan.pair_indices.tolist() == steps
    assert plan.scales.tolist() == pytest.approx(scales)
