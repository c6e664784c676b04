import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxviolence import Options, embed
from ctxviolence.backbones import movinet_layers, movinet_network
from ctxviolence.backbones.movinet import MoViNetStream
from ctxviolence.masking.view import View
from ctxviolence.pipeline.recipes import make_recipes
from ctxviolence.runtime import Runtime
from ctxviolence.runtime.layered.mobile import compute_activations
from ctxviolence.video.clip import Clip
from ctxviolence.video.reader import VideoReader
from tests.footage import cosine_similarity

FILE_NAME = "modelA0_statedict_v3"
LAYER_INDICES = tuple(range(18))


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    torch.manual_seed(0)
    network = movinet_network.MoViNet()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm3d):
            torch.nn.init.normal_(layer.bias)
            torch.nn.init.uniform_(layer.running_var, 0.2, 1)
        elif isinstance(layer, movinet_network.Block):
            torch.nn.init.normal_(layer.alpha)
    path = tmp_path_factory.mktemp("movinet") / FILE_NAME
    torch.save(network.state_dict(), path)
    reference = movinet_network.ActivationNetwork(path, LAYER_INDICES).requires_grad_(False)
    return movinet_layers.load_layers(path), reference


@settings(max_examples=12)
@given(st.integers(1, 7), st.integers(1, 70), st.integers(1, 70))
def test_layers_match_torch_at_any_size(networks, length, height, width):
    layers, reference = networks
    clip = np.random.default_rng(0).integers(0, 256, (length, height, width, 3), np.uint8)
    outputs = compute_activations(layers, LAYER_INDICES, clip)
    for output, (expected,) in zip(outputs, reference(torch.from_numpy(clip[None])), strict=True):
        np.testing.assert_allclose(output, expected, atol=1e-4 * float(expected.abs().max()))


def test_published_weights_give_the_reference_implementation_logits(shared):
    """The expected values are from Atze00/MoViNet-pytorch, on the same input."""
    network = movinet_network.load_movinet(shared / "published" / FILE_NAME).requires_grad_(False)
    clip = np.random.RandomState(0).uniform(0, 1, (1, 3, 5, 86, 86)).astype(np.float32)
    expected = [1.7775, -1.675, -2.8029, 1.4796, 0.9877]
    assert network(torch.from_numpy(clip))[0, :5].tolist() == pytest.approx(expected, abs=1e-3)


def test_embedding_matches_openvino(shared, monkeypatch):
    path = shared / "data/originals/fi90_xvid.avi"
    options = Options(backbone="movinet", weights=shared / "published", device="cpu")
    embedding = embed(path, options=options)
    monkeypatch.setattr(Runtime, "prefers_layers", lambda _: False)
    ((stream,),) = (recipe.streams for recipe in make_recipes(options, [None]))
    network = MoViNetStream(stream, shared / "published" / FILE_NAME, Runtime())
    assert embedding.shape == (2048,)
    assert cosine_similarity(embedding, network(View(Clip(VideoReader(path).read_frames)))) > 0.999
