"""MoViNet-A0 (Kondratyuk et al.), with its layers named as in the published PyTorch checkpoint."""

import math
from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctxviolence.runtime.checkpoints import load_checkpoint

type Kernel = tuple[int, int]  # its length in time, and its side
# The output channels, the spatial stride, and each block's expanded channels and kernel.
type Stage = tuple[int, int, list[tuple[int, Kernel]]]

_STEM_CHANNELS = 8
_STAGES: list[Stage] = [
    (8, 2, [(24, (1, 5))]),
    (32, 2, [(80, (3, 3))] * 3),
    (56, 2, [(184, (5, 3)), (112, (3, 3)), (184, (3, 3))]),
    (56, 1, [(184, (5, 3))] + [(184, (3, 3))] * 3),
    (104, 2, [(384, (5, 3)), (280, (1, 5)), (280, (1, 5)), (344, (1, 5))]),
]
_LAST_CHANNELS = 480
_HIDDEN_SIZE = 2048
_CLASS_COUNT = 600


def _get_same_padding(x: Tensor, side: int, stride: int) -> list[int]:
    """Return TensorFlow's "SAME" padding of the width and then the height."""
    totals = [(math.ceil(size / stride) - 1) * stride + side - size for size in x.shape[:2:-1]]
    return [pad for total in totals for pad in (total // 2, total - total // 2)]


class ConvUnit(nn.Module):
    """A convolution with batch normalization or else a bias, and no activation."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Kernel = (1, 1),
        stride: int = 1,
        *,
        groups: int = 1,
        has_norm: bool = True,
    ) -> None:
        super().__init__()
        self.stride = stride
        length, self._side = kernel
        convolution = nn.Conv3d(
            in_channels,
            out_channels,
            (length, self._side, self._side),
            stride=(1, stride, stride),
            padding=(length // 2, 0, 0),
            groups=groups,
            bias=not has_norm,
        )
        norm = nn.BatchNorm3d(out_channels, eps=1e-3) if has_norm else nn.Identity()
        self.conv_1 = nn.Sequential(OrderedDict(conv3d=convolution, norm=norm))

    def forward(self, x: Tensor) -> Tensor:
        if self._side > 1:
            x = functional.pad(x, _get_same_padding(x, self._side, self.stride))
        output: Tensor = self.conv_1(x)
        return output


class _AveragePool(nn.Module):
    """The mean of 3 × 3 pixels at stride 2, excluding the padding."""

    def forward(self, x: Tensor) -> Tensor:
        padding = _get_same_padding(x, 3, 2)
        sums, counts = (
            functional.avg_pool3d(functional.pad(values, padding), (1, 3, 3), (1, 2, 2))
            for values in (x, torch.ones_like(x[:1, :1, :1]))
        )
        return sums / counts


class Block(nn.Module):
    """An inverted bottleneck, with squeeze-and-excitation over the whole clip."""

    def __init__(
        self, in_channels: int, out_channels: int, width: int, kernel: Kernel, stride: int
    ) -> None:
        super().__init__()
        squeezed = math.ceil(width / 32) * 8
        self.expand = ConvUnit(in_channels, width)
        self.deep = ConvUnit(width, width, kernel, stride, groups=width)
        self.se = nn.ModuleDict(
            {
                "fc1": ConvUnit(width, squeezed, has_norm=False),
                "fc2": ConvUnit(squeezed, width, has_norm=False),
            }
        )
        self.project = ConvUnit(width, out_channels)
        shortcut = [_AveragePool(), ConvUnit(in_channels, out_channels)] if stride > 1 else []
        self.res = nn.Sequential(*shortcut)
        self.alpha = nn.Parameter(torch.tensor(1.0))

    def forward(self, x: Tensor) -> Tensor:
        hidden = functional.silu(self.deep(functional.silu(self.expand(x))))
        squeezed = functional.silu(self.se["fc1"](hidden.mean(dim=(2, 3, 4), keepdim=True)))
        gate = torch.sigmoid(self.se["fc2"](squeezed))
        output: Tensor = self.res(x) + self.alpha * self.project(hidden * gate)
        return output


class MoViNet(nn.Module):
    """Maps (B, 3, T, H, W) RGB, from 0 to 1, to the logits of Kinetics-600."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = ConvUnit(3, _STEM_CHANNELS, (1, 3), 2)
        self.blocks = nn.ModuleDict()
        in_channels = _STEM_CHANNELS
        for stage_index, (out_channels, stride, blocks) in enumerate(_STAGES):
            for index, (width, kernel) in enumerate(blocks):
                block = Block(in_channels, out_channels, width, kernel, 1 if index else stride)
                self.blocks[f"b{stage_index}_l{index}"] = block
                in_channels = out_channels
        self.conv7 = ConvUnit(in_channels, _LAST_CHANNELS)
        self.classifier = nn.ModuleDict(
            {
                "0": ConvUnit(_LAST_CHANNELS, _HIDDEN_SIZE, has_norm=False),
                "3": ConvUnit(_HIDDEN_SIZE, _CLASS_COUNT, has_norm=False),
            }
        )

    def compute_activations(self, x: Tensor) -> list[Tensor]:
        """Return the outputs of the stem, each block, the last convolution and the hidden layer."""
        outputs = [functional.silu(self.conv1(x))]
        for block in self.blocks.values():
            outputs.append(block(outputs[-1]))
        outputs.append(functional.silu(self.conv7(outputs[-1])))
        pooled = outputs[-1].mean(dim=(2, 3, 4), keepdim=True)
        return [*outputs, functional.silu(self.classifier["0"](pooled))]

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier["3"](self.compute_activations(x)[-1])
        return logits.flatten(1)


def load_movinet(path: Path) -> MoViNet:
    network = MoViNet()
    load_checkpoint(network, path)
    return network


class ActivationNetwork(nn.Module):
    """Maps (B, T, H, W, 3) uint8 to the (B, T, H, W, C) activations at `layer_indices`."""

    def __init__(self, path: Path, layer_indices: tuple[int, ...]) -> None:
        super().__init__()
        self.network = load_movinet(path)
        self._layer_indices = layer_indices

    def forward(self, clips: Tensor) -> tuple[Tensor, ...]:
        outputs = self.network.compute_activations(clips.permute(0, 4, 1, 2, 3) / 255)
        return tuple(outputs[index].permute(0, 2, 3, 4, 1) for index in self._layer_indices)
