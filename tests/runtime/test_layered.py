import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from ctxviolence.backbones import i3d_layers, i3d_network
from ctxviolence.runtime.layered import layers
from ctxviolence.runtime.layered.buffers import allocate_steps
from ctxviolence.runtime.layered.network import LayeredNetwork
from ctxviolence.support.simd import LANES


def pad_same(x, kernel, stride):
    pads = []
    for length, size, step in zip(x.shape[-3:], kernel, stride, strict=True):
        total = max((math.ceil(length / step) - 1) * step + size - length, 0)
        pads = [total // 2, total - total // 2, *pads]
    return functional.pad(x, pads)


def run_layer(layer, x, range_count):
    """Run `layer` on a (C, T, H, W) tensor, and return its output in the same layout."""
    channel_count, step_count, height, width = x.shape
    shape = (math.ceil(channel_count / LANES), height, width)
    padded = functional.pad(x, (0, 0, 0, 0, 0, 0, 0, -channel_count % LANES))
    blocks = allocate_steps(step_count, shape)
    blocks[:] = padded.unflatten(0, (-1, LANES)).permute(2, 0, 3, 4, 1).numpy()
    output_count = math.ceil(step_count / layer.time_stride)
    output = allocate_steps(output_count, layer.get_output_shape(shape))
    origin = -layers.get_padding(step_count, layer.time_kernel, layer.time_stride)
    layer.write_output(blocks, origin, output, 0, layers.Workers(range_count, map))
    return torch.from_numpy(output).permute(1, 4, 0, 2, 3).flatten(0, 1)


def make_tensor(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


SHAPES = st.tuples(st.integers(1, 40), st.integers(1, 9), st.integers(1, 36), st.integers(1, 36))


@settings(max_examples=40)
@given(
    SHAPES,
    st.integers(1, 70),
    st.sampled_from([(1, 1, 1), (3, 3, 1), (7, 4, 2)]),
    st.integers(1, 3),
)
def test_convolution_matches_torch(shape, output_channels, geometry, range_count):
    time_kernel, side, time_stride = geometry
    x = make_tensor(*shape)
    weights = make_tensor(output_channels, shape[0], time_kernel, side, side)
    bias = make_tensor(output_channels)
    if side == 1:
        layer = layers.Pointwise(weights.flatten(1).numpy(), bias.numpy())
    else:
        layer = layers.Convolution(weights.numpy(), bias.numpy(), time_stride)
    stride = (time_stride, 1, 1)
    expected = torch.conv3d(pad_same(x, weights.shape[2:], stride), weights, bias, stride)
    error = run_layer(layer, x, range_count)[:output_channels] - expected.relu()
    assert error.abs().max() < 1e-3 * expected.abs().max()


@settings(max_examples=40)
@given(
    SHAPES,
    st.sampled_from([((3, 3, 3), (1, 1, 1)), ((1, 3, 3), (1, 2, 2)), ((3, 2, 2), (2, 2, 2))]),
    st.integers(1, 3),
)
def test_max_pool_matches_torch(shape, geometry, range_count):
    x = make_tensor(*shape).relu()
    expected = functional.max_pool3d(pad_same(x, *geometry), *geometry)
    assert torch.equal(run_layer(layers.MaxPool(*geometry), x, range_count)[: shape[0]], expected)


@pytest.fixture(scope="module", params=["logits", "pooled", "middle"])
def networks(request, random_weights):
    path = random_weights / "rgb_imagenet.pt"
    module = i3d_network.load_i3d(path, 3).eval().requires_grad_(False)
    references = {
        "logits": lambda x: module.back(module.front(x))[0].T,
        "pooled": lambda x: module.pool_last_layer(module.front(x))[0].flatten(1).T,
        "middle": module.pool_middle_layers,
    }
    return i3d_layers.load_layers(path, 3, request.param), references[request.param]


@pytest.mark.parametrize(("length", "thread_count"), [(9, 1), (30, 3), (115, 1), (124, 2)])
def test_streamed_i3d_matches_torch(networks, length, thread_count):
    network_layers, reference = networks
    frames = np.random.default_rng(length).integers(0, 256, (length, 32, 64, 3), np.uint8)
    expected = reference(torch.from_numpy(frames[None])).numpy()
    steps = LayeredNetwork(network_layers, thread_count)(iter(frames), length)
    result = steps if len(expected) > 1 else steps.mean(axis=0, keepdims=True)
    np.testing.assert_allclose(result, expected, atol=2e-4 * np.abs(expected).max())
