"""MoViNet's torch layers, converted to those of `runtime.layered`."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from ctxviolence.backbones.movinet_network import load_movinet
from ctxviolence.runtime.layered import mobile
from ctxviolence.runtime.layered.layers import Pointwise
from ctxviolence.support.arrays import Array


@torch.no_grad()
def load_layers(path: Path) -> list[mobile.ClipLayer]:
    """Return a layer for each output of `MoViNet.compute_activations`, from uint8 frames."""
    network = load_movinet(path)
    weights, bias = _fuse_unit(network.conv1)
    return [
        mobile.Stem(weights[:, :, 0] / 255, bias),
        *map(_convert_block, network.blocks.values()),
        mobile.ClipPointwise(*_fuse_pointwise(network.conv7), "swish"),
        mobile.PooledDense(*_fuse_pointwise(network.classifier["0"])),
    ]


def _convert_block(block: Any) -> mobile.Bottleneck:
    weights, bias = _fuse_unit(block.deep)
    alpha = block.alpha.item()
    project_weights, project_bias = _fuse_pointwise(block.project)
    return mobile.Bottleneck(
        expand=Pointwise(*_fuse_pointwise(block.expand), "swish"),
        depthwise=mobile.Depthwise(weights[:, 0], bias, block.deep.stride, "swish"),
        squeeze=_fuse_pointwise(block.se["fc1"]),
        excite=_fuse_pointwise(block.se["fc2"]),
        project=Pointwise(alpha * project_weights, alpha * project_bias, "none"),
        shortcut=Pointwise(*_fuse_pointwise(block.res[1]), "none") if len(block.res) else None,
    )


def _fuse_unit(unit: Any) -> tuple[Array, Array]:
    """Return the weights and the bias of a `ConvUnit`, with its normalization folded in."""
    convolution, norm = unit.conv_1
    if isinstance(norm, nn.BatchNorm3d):
        convolution = fuse_conv_bn_eval(convolution, norm)
    weights, bias = convolution.state_dict().values()
    return weights.numpy(), bias.numpy()


def _fuse_pointwise(unit: Any) -> tuple[Array, Array]:
    weights, bias = _fuse_unit(unit)
    return weights[..., 0, 0, 0], bias
