"""I3D's torch layers, converted to those of `runtime.layered`."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Literal

import torch
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from ctxviolence.backbones import i3d_network, snippet_network
from ctxviolence.runtime.layered.layers import (
    Branches,
    Convolution,
    Layer,
    MaxPool,
    Pointwise,
    SpatialPool,
)


@torch.no_grad()
def load_layers(
    path: Path, channel_count: int, output: Literal["logits", "pooled", "middle"]
) -> list[Layer]:
    """Return the layers up to the logits, their input, or the pooled middle layers."""
    network = i3d_network.load_i3d(path, channel_count).eval()
    stages = network.get_stages()
    if output == "middle":
        earlier, later = map(_convert_layers, network.get_middle_layers())
        pools: list[list[Layer]] = [[SpatialPool("mean")], [SpatialPool("max")]]
        head = Branches([*pools, [*later, Branches(pools)]])
        return [*_convert_layers(chain(*stages[:3])), *earlier, head]
    layers = [*_convert_layers(chain(*stages)), SpatialPool("mean")]
    if output == "logits":
        weights, bias = (value.numpy() for value in network.logits.state_dict().values())
        layers.append(Pointwise(weights[..., 0, 0, 0], bias, "none"))
    return layers


def _convert_layers(layers: Iterable[snippet_network.Layer]) -> list[Layer]:
    return [_convert_layer(layer) for layer in layers]


def _convert_layer(layer: snippet_network.Layer) -> Layer:
    if isinstance(layer, i3d_network.MaxPool):
        return MaxPool(layer.kernel, layer.stride)
    if isinstance(layer, i3d_network.MixedBlock):
        return Branches([_convert_layers(branch) for branch in layer.get_branches()])
    assert isinstance(layer, i3d_network.ConvUnit), layer
    weights, bias = fuse_conv_bn_eval(layer.conv3d, layer.bn).state_dict().values()
    if isinstance(layer, i3d_network.Stem):  # 7 × 7 taps on pixels are 4 × 4 taps on 2 × 2 cells
        cells = functional.pad(weights, (0, 1, 0, 1)).unflatten(4, (4, 2)).unflatten(3, (4, 2))
        weights = cells.permute(0, 4, 6, 1, 2, 3, 5).flatten(1, 3)
        return Convolution(weights.numpy(), bias.numpy(), time_stride=2)
    if weights.shape[2:] == (1, 1, 1):
        return Pointwise(weights.flatten(1).numpy(), bias.numpy())
    return Convolution(weights.numpy(), bias.numpy())
