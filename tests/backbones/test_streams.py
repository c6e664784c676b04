import pkgutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models import get_model_weights

from ctxviolence import Options, embed
from ctxviolence.backbones import kinetics_networks
from ctxviolence.backbones.snippet_network import SnippetNormalizer
from ctxviolence.backbones.streams import compute_snippet_indices, iter_snippets
from ctxviolence.backbones.table import BACKBONES, SnippetFormat
from ctxviolence.masking.view import View
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import wrap_rgb_frames
from ctxviolence.video.reader import VideoReader
from tests import footage

TORCHVISION = {"r3d": "r3d_18", "r2plus1d": "r2plus1d_18", "swin3d": "swin3d_t"}


@given(st.integers(1, 500), st.integers(4, 33), st.sampled_from([1, 25 / 15, 2]))
def test_snippet_indices_keep_step_and_span_the_clip(count, length, step):
    indices = compute_snippet_indices(count, length, step)
    assert indices.shape[1] == length and indices.min() >= 0 and indices.max() < count
    assert np.abs(np.diff(indices)).max() <= np.ceil(step)
    assert len(indices) == 1 or (indices.min(), indices.max()) == (0, count - 1)
    assert len(compute_snippet_indices(count, length, step, max_snippets=2)) <= 2


def test_frame_differences_are_zero_across_dropped_frames():
    frames = np.stack([np.full((32, 32, 3), level, np.uint8) for level in (0, 10, 20, 30, 25, 250)])
    boxes = [np.array([[0, 0, 1, 1]])[: int(index != 2)] for index in range(6)]
    view = View(Clip(lambda: wrap_rgb_frames(frames, 25)), boxes)
    snippet = SnippetFormat((0,) * 3, (1,) * 3, frame_count=5, fps=25, side=16)
    (differences,) = iter_snippets(view, snippet, differences=True)
    assert differences[:, 8, 8, 0].tolist() == [
        10,
        0,
        -5,
        127,
        -127,
    ]  # the last is the reversed playback


@pytest.mark.parametrize(
    ("name", "library"), [*TORCHVISION.items(), ("convlstm", "alexnet"), ("biconvlstm", "vgg13_bn")]
)
def test_urls_and_preprocessing_match_torchvision(name, library):
    snippet = BACKBONES[name].snippet
    weights = get_model_weights(library).DEFAULT
    source = BACKBONES[name].weights
    transforms = weights.transforms()
    assert source.url == weights.url and f"-{source.sha256}.pth" in weights.url
    assert (list(snippet.mean), list(snippet.std)) == (transforms.mean, transforms.std)
    assert (snippet.side, snippet.crop_side / 256) == (
        transforms.crop_size[0],
        snippet.side / transforms.resize_size[0],
    )
    if name in TORCHVISION:
        assert f"frame_rate={snippet.fps}" in weights.meta["_docs"]
        assert f"clip_len={snippet.frame_count}" in weights.meta["_docs"]
        assert weights.meta["categories"] == get_model_weights("r3d_18").DEFAULT.meta["categories"]


def test_slowfast_url_matches_pytorchvideo():
    kinetics_networks.build_slowfast()
    from pytorchvideo.models.hub.slowfast import checkpoint_paths

    assert BACKBONES["slowfast"].weights.url == checkpoint_paths["slowfast_r50"]


@pytest.mark.parametrize("name", [*TORCHVISION, "slowfast"])
def test_snippet_stream_matches_library_logits(name, tmp_path, monkeypatch):
    backbone = BACKBONES[name]
    snippet = backbone.snippet
    if name != "slowfast":  # its head has a fixed input size; the others are shrunk for speed
        snippet = replace(snippet, frame_count=8, side=64)
        monkeypatch.setitem(BACKBONES, name, replace(backbone, snippet=snippet))
    torch.manual_seed(0)
    network = pkgutil.resolve_name(backbone.network)().eval()
    state = network.state_dict()
    torch.save(
        {"model_state": state} if name == "slowfast" else state, tmp_path / backbone.weights.name
    )
    video = footage.encode_video(tmp_path / "a.mp4", footage.make_scene("violent", 26))
    embedding = embed(video, options=Options(backbone=name, weights=tmp_path, device="cpu"))
    snippets = np.stack(list(iter_snippets(View(Clip(VideoReader(video).read_frames)), snippet)))
    pixels = SnippetNormalizer(snippet)(torch.tensor(snippets))
    with torch.no_grad():
        expected = network(pixels).mean(dim=0).numpy()
    assert embedding.shape == (400,) and footage.cosine_similarity(embedding, expected) > 0.9995
