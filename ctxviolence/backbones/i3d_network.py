"""I3D (Carreira and Zisserman), with its layers named as in the published checkpoints."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ctxviolence.backbones.i3d import CROP_SIDE, MAX_FLOW_PIXELS
from ctxviolence.backbones.snippet_network import AveragingHead, Layer, NetworkSplit
from ctxviolence.runtime.checkpoints import load_checkpoint
from ctxviolence.support.arrays import Array

# Input channels, then the output channels of b0, b1a, b1b, b2a, b2b and b3b.
_MIXED_CHANNELS = {
    "Mixed_3b": (192, 64, 96, 128, 16, 32, 32),
    "Mixed_3c": (256, 128, 128, 192, 32, 96, 64),
    "Mixed_4b": (480, 192, 96, 208, 16, 48, 64),
    "Mixed_4c": (512, 160, 112, 224, 24, 64, 64),
    "Mixed_4d": (512, 128, 128, 256, 24, 64, 64),
    "Mixed_4e": (512, 112, 144, 288, 32, 64, 64),
    "Mixed_4f": (528, 256, 160, 320, 32, 128, 128),
    "Mixed_5b": (832, 256, 160, 320, 32, 128, 128),
    "Mixed_5c": (832, 384, 192, 384, 48, 128, 128),
}

# The synthetic clips that calibrate int8 quantization.
_CLIP_COUNT = 4
_FRAME_COUNT = 10
_SHAPE_COUNT = 200
_VELOCITY_STD = 4  # in pixels per frame
_MOVING_FRACTION = 0.4


def _odd(length: int) -> int:
    """Return `length % 2`, an operator that OpenVINO cannot convert."""
    return length - length // 2 * 2


class ConvUnit(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 1) -> None:
        super().__init__()
        self.conv3d = nn.Conv3d(
            in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False
        )
        self.bn = nn.BatchNorm3d(out_channels, eps=1e-3)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.bn(self.conv3d(x)))


class Stem(ConvUnit):
    """The 7×7×7 convolution of stride 2, on (B, T, H, W, C) with even sides."""

    def forward(self, x: Tensor) -> Tensor:
        # With only two or three channels, a CPU's vector units are mostly idle. Treating two
        # neighbouring pixels as one with twice the channels gives the same result faster.
        batch, length, height, width, channels = x.shape
        x = x.reshape(batch, length, height, width // 2, 2 * channels).permute(0, 4, 1, 2, 3)
        weight = functional.pad(self.conv3d.weight, (0, 1)).unflatten(4, (4, 2))
        weight = weight.permute(0, 5, 1, 2, 3, 4).flatten(1, 2)
        x = functional.pad(x, (0, 0, 0, 0, _odd(length), 0))
        x = functional.conv3d(functional.pad(x, (1, 2, 2, 3, 2, 3)), weight, stride=(2, 2, 1))
        return functional.relu(self.bn(x))


@dataclass(frozen=True)
class MaxPool:
    """Max pooling after a ReLU, where a window past the edge equals one padded with zeros."""

    kernel: tuple[int, int, int]
    stride: tuple[int, int, int]

    def __call__(self, x: Tensor) -> Tensor:
        if self.stride == (1, 1, 1):
            return functional.max_pool3d(x, self.kernel, self.stride, padding=1)
        if self.kernel[0] == 3:
            x = functional.pad(x, (0, 0, 0, 0, _odd(x.shape[2]), 1))
            return functional.max_pool3d(x, self.kernel, self.stride)
        return functional.max_pool3d(x, self.kernel, self.stride, ceil_mode=True)


class MixedBlock(nn.Module):
    def __init__(self, in_channels: int, *widths: int) -> None:
        super().__init__()
        self.b0 = ConvUnit(in_channels, widths[0])
        self.b1a = ConvUnit(in_channels, widths[1])
        self.b1b = ConvUnit(widths[1], widths[2], 3)
        self.b2a = ConvUnit(in_channels, widths[3])
        self.b2b = ConvUnit(widths[3], widths[4], 3)
        self.b3b = ConvUnit(in_channels, widths[5])

    def get_branches(self) -> list[list[Layer]]:
        pool = MaxPool((3, 3, 3), (1, 1, 1))
        return [[self.b0], [self.b1a, self.b1b], [self.b2a, self.b2b], [pool, self.b3b]]

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([_run_layers(branch, x) for branch in self.get_branches()], dim=1)


def _run_layers(layers: Iterable[Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


class I3D(nn.Module):
    """Inflated Inception-v1, in two halves so that a long clip can pass through both in chunks.

    TensorFlow's "SAME" padding is written as arithmetic on the length, so it survives export.
    """

    def __init__(self, channel_count: int, class_count: int = 400) -> None:
        super().__init__()
        self.Conv3d_1a_7x7 = Stem(channel_count, 64, 7)
        self.Conv3d_2b_1x1 = ConvUnit(64, 64)
        self.Conv3d_2c_3x3 = ConvUnit(64, 192, 3)
        for name, widths in _MIXED_CHANNELS.items():
            self.add_module(name, MixedBlock(*widths))
        self.logits = nn.ModuleDict({"conv3d": nn.Conv3d(1024, class_count, 1)})

    def front(self, frames: Tensor) -> Tensor:
        """Map (B, T, H, W, C), uint8 or already in [-1, 1], to (B, 480, T/2, H/16, W/16)."""
        if frames.dtype == torch.uint8:
            # Flattened, since OpenVINO is slow where the last axis has only three values.
            frames = (frames.flatten(2).float() / 127.5 - 1).reshape(frames.shape)
        return _run_layers(chain(*self.get_stages()[:3]), frames)

    def get_stages(self) -> list[list[Layer]]:
        """Return the layers up to the head in five stages, each but the last ending in pooling."""
        spatial_pool = MaxPool((1, 3, 3), (1, 2, 2))
        time_pool = MaxPool((3, 1, 1), (2, 1, 1))
        return [
            [self.Conv3d_1a_7x7, spatial_pool],
            [self.Conv3d_2b_1x1, self.Conv3d_2c_3x3, spatial_pool],
            [*self._get_mixed_blocks("Mixed_3"), spatial_pool],
            [time_pool, *self._get_mixed_blocks("Mixed_4"), MaxPool((2, 2, 2), (2, 2, 2))],
            self._get_mixed_blocks("Mixed_5"),
        ]

    def get_middle_layers(self) -> tuple[list[Layer], list[Layer]]:
        """Return the layers after the front up to Mixed_4d, and those from there up to Mixed_4f."""
        layers = self.get_stages()[3]
        return layers[:4], layers[4:-1]

    def pool_middle_layers(self, frames: Tensor) -> Tensor:
        """Return the mean and the maximum over space of Mixed_4d and 4f, averaged over time."""
        x = self.front(frames)
        pools = []
        for layers in self.get_middle_layers():
            x = _run_layers(layers, x)
            pools += [x.mean(dim=(3, 4)), x.amax(dim=(3, 4))]
        return torch.cat(pools, dim=1).mean(dim=2)

    def pool_last_layer(self, x: Tensor) -> Tensor:
        """Map the front's output to the classifier's input, (B, 1024, T/8, 1, 1)."""
        return _run_layers(chain(*self.get_stages()[3:]), x).mean(dim=(3, 4), keepdim=True)

    def back(self, x: Tensor) -> Tensor:
        """Map the front's output to logits (B, classes, T/8), before any averaging over time."""
        return self.logits["conv3d"](self.pool_last_layer(x)).flatten(2)

    def forward(self, frames: Tensor) -> Tensor:
        steps = self.back(self.front(frames))
        return functional.avg_pool1d(steps, 2, stride=1).mean(dim=2)

    def _get_mixed_blocks(self, stage: str) -> list[Layer]:
        return [self.get_submodule(name) for name in _MIXED_CHANNELS if name.startswith(stage)]


class _I3DPart(nn.Module):
    """One part of I3D as a module that the runtime can load.

    It is "front", "back", "pooled" (the back without its classifier) or "middle".
    """

    def __init__(self, network: I3D, part: str) -> None:
        super().__init__()
        self.network = network
        self.part = part

    def forward(self, x: Tensor) -> Tensor:
        """Time is the second axis of the input and, except for "middle", of the output."""
        if self.part == "middle":
            return self.network.pool_middle_layers(x)
        if self.part == "front":
            return self.network.front(x).permute(0, 2, 3, 4, 1)
        run_back = self.network.pool_last_layer if self.part == "pooled" else self.network.back
        return run_back(x.permute(0, 4, 1, 2, 3)).flatten(2).transpose(1, 2)


def build_rgb_network() -> I3D:
    return I3D(3)


def split_i3d(network: I3D, side: int) -> NetworkSplit:
    stem, *later = network.get_stages()
    first = [lambda x: x.permute(0, 2, 3, 4, 1), *stem]  # the stem takes channels last
    return NetworkSplit([first, *later], partial(AveragingHead, 1024))


def load_i3d(path: Path, channel_count: int) -> I3D:
    network = I3D(channel_count)
    load_checkpoint(network, path)
    return network


def load_part(path: Path, channel_count: int, part: str) -> nn.Module:
    return _I3DPart(load_i3d(path, channel_count), part)


def generate_calibration_inputs(path: Path, channel_count: int, part: str) -> list[Array]:
    """Return int8 calibration inputs for the network that `load_part` builds from these arguments.

    They are overlapping ellipses of all sizes, whose edges and contrasts resemble a natural
    image's. No video is needed, and every machine gets the same quantization ranges.
    """
    clips = [_generate_clip(seed, is_flow=channel_count == 2)[None] for seed in range(_CLIP_COUNT)]
    if part == "front":
        return clips
    front = load_part(path, channel_count, "front").eval()
    return [front(torch.from_numpy(clip)).numpy() for clip in clips]


def _generate_clip(seed: int, *, is_flow: bool) -> Array:
    random = np.random.RandomState(seed)  # unlike a `Generator`, it is stable across numpy releases
    lengths = np.sort(0.06 * CROP_SIDE / np.sqrt(random.uniform(0.003, 1, _SHAPE_COUNT)))[::-1]
    sides = np.column_stack([lengths, lengths * random.uniform(0.2, 1, _SHAPE_COUNT)])
    centres = random.uniform(0, CROP_SIDE, (_SHAPE_COUNT, 2))
    angles = random.uniform(0, 180, _SHAPE_COUNT)
    velocities = random.normal(0, _VELOCITY_STD, (_SHAPE_COUNT, 2)) * (
        random.rand(_SHAPE_COUNT, 1) < _MOVING_FRACTION
    )
    colors = random.uniform(0, 255, (_SHAPE_COUNT, 1)) + random.normal(0, 40, (_SHAPE_COUNT, 3))
    clip = np.zeros((_FRAME_COUNT, CROP_SIDE, CROP_SIDE, 2), np.float32)
    if not is_flow:
        clip = np.full((_FRAME_COUNT, CROP_SIDE, CROP_SIDE, 3), 128, np.uint8)
    values = velocities / MAX_FLOW_PIXELS if is_flow else colors
    for index, frame in enumerate(clip):
        shapes = zip((centres + index * velocities).tolist(), sides.tolist(), angles, strict=True)
        for shape, value in zip(shapes, values, strict=True):
            cv2.ellipse(frame, shape, value.tolist(), cv2.FILLED, cv2.LINE_AA)
    return clip
