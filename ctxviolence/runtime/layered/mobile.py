"""MoViNet's layers, each of which maps a whole short clip on one thread."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol

import numpy as np

from ctxviolence.runtime.layered import mobile_kernels
from ctxviolence.runtime.layered.buffers import allocate_steps, copy_aligned, pad_axis
from ctxviolence.runtime.layered.kernels import ACTIVATIONS, Activation
from ctxviolence.runtime.layered.layers import Pointwise, Workers, get_padding
from ctxviolence.support.arrays import Array, FloatArray, IntArray
from ctxviolence.support.simd import LANES, allocate_aligned

type Dense = tuple[Array, Array]  # weights of shape (outputs, inputs), and a bias


class ClipLayer(Protocol):
    @property
    def bias(self) -> Array:
        """One value for each output channel."""

    def __call__(self, x: Array, /) -> FloatArray: ...


def compute_activations(
    layers: Sequence[ClipLayer], layer_indices: Collection[int], frames: Array
) -> list[FloatArray]:
    """Return the (T, H, W, C) outputs of the layers at `layer_indices`, in the layers' order."""
    outputs = []
    x = frames
    for index, layer in enumerate(layers[: max(layer_indices) + 1]):
        x = layer(x)
        if index in layer_indices:
            channels_last = np.moveaxis(x, 1, 3).reshape(len(x), *x.shape[2:4], -1)
            outputs.append(channels_last[..., : len(layer.bias)])
    return outputs


@dataclass(frozen=True)
class _Geometry:
    """The padded plane and the outputs of a direct convolution."""

    padding: tuple[int, int]
    plane_size: tuple[int, int]
    output_size: tuple[int, int]
    corners: IntArray  # in pixels from the plane's start


@cache
def _get_geometry(height: int, width: int, side: int, stride: int) -> _Geometry:
    rows = np.arange(0, height, stride)
    columns = np.arange(0, width, stride)
    corners = (rows[:, None] * (width + side) + columns).ravel()
    return _Geometry(
        (get_padding(height, side, stride), get_padding(width, side, stride)),
        (height + side, width + side),
        (len(rows), len(columns)),
        pad_axis(corners, 0, mobile_kernels.GROUP_SIZE),
    )


def _compute_sigmoid(x: Array) -> Array:
    result: Array = 0.5 + 0.5 * np.tanh(x / 2)  # cannot overflow
    return result


def _apply_dense(layer: Dense, x: Array) -> Array:
    weights, bias = layer
    result: Array = np.matvec(weights, x[: weights.shape[1]]) + bias
    return result


def _apply_swish(x: Array) -> Array:
    result: Array = x * _compute_sigmoid(x)
    return result


def _run_pointwise(layer: Pointwise, x: FloatArray, scratch_name: str | None = None) -> FloatArray:
    output = allocate_steps(len(x), layer.get_output_shape(x.shape[1:4]), scratch_name)
    layer.write_output(x, 0, output, 0, Workers(1, map))
    return output


@dataclass(eq=False)
class Stem:
    """A spatial convolution of stride 2 and a swish, from (T, H, W, C) uint8 frames.

    `weights` has shape (at most `LANES` output channels, C, S, S).
    """

    weights: Array
    bias: Array

    def __call__(self, frames: Array) -> FloatArray:
        step_count, height, width, channel_count = frames.shape
        side = self.weights.shape[2]
        geometry = _get_geometry(height, width, side, 2)
        weights = pad_axis(self.weights, 0, LANES).transpose(2, 3, 1, 0).reshape(side, -1, LANES)
        output = allocate_steps(step_count, (1, *geometry.output_size))
        mobile_kernels.convolve_pixels(
            np.ascontiguousarray(frames).reshape(step_count, height, -1),
            copy_aligned(weights),
            copy_aligned(pad_axis(self.bias, 0, LANES)),
            ACTIVATIONS.index("swish"),
            (geometry.padding[0], geometry.padding[1] * channel_count),
            geometry.corners * channel_count,
            np.zeros((geometry.plane_size[0], geometry.plane_size[1] * channel_count), np.float32),
            output,
        )
        return output


@dataclass(eq=False)
class Depthwise:
    """A convolution of each channel, with `weights` of shape (channels, T, S, S)."""

    weights: Array
    bias: Array
    stride: int
    activation: Activation

    @cached_property
    def _blocks(self) -> tuple[FloatArray, FloatArray]:
        weights = pad_axis(self.weights, 0, LANES).reshape(-1, LANES, *self.weights.shape[1:])
        bias = pad_axis(self.bias, 0, LANES)
        return copy_aligned(np.moveaxis(weights, 1, -1)), copy_aligned(bias)

    def compute_output(self, x: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the output, valid until this thread's next call, and each channel's mean."""
        step_count, block_count, height, width, _ = x.shape
        _, length, side, _ = self.weights.shape
        geometry = _get_geometry(height, width, side, self.stride)
        planes = allocate_aligned(length, *geometry.plane_size, LANES)
        planes.fill(0)
        output = allocate_steps(step_count, (block_count, *geometry.output_size), "depthwise")
        sums = allocate_aligned(block_count * LANES)
        mobile_kernels.convolve_depthwise(
            x,
            *self._blocks,
            ACTIVATIONS.index(self.activation),
            geometry.padding,
            geometry.corners * LANES,
            planes,
            np.empty(length * side * side, np.int64),
            output,
            sums,
        )
        return output, sums / (step_count * math.prod(geometry.output_size))


@cache
def _get_summing_layer(block_count: int) -> Depthwise:
    channel_count = block_count * LANES
    return Depthwise(np.ones((channel_count, 1, 3, 3)), np.zeros(channel_count), 2, "none")


@cache
def _count_pooled_pixels(height: int, width: int) -> FloatArray:
    ones = np.ones((1, 1, height, width, LANES), np.float32)
    return _get_summing_layer(1).compute_output(ones)[0].copy()


@dataclass(eq=False, kw_only=True)
class Bottleneck:
    """An inverted bottleneck. A `shortcut` follows a 3 × 3 average pool of stride 2."""

    expand: Pointwise
    depthwise: Depthwise
    squeeze: Dense
    excite: Dense
    project: Pointwise
    shortcut: Pointwise | None

    @property
    def bias(self) -> Array:
        return self.project.bias

    def __call__(self, x: FloatArray) -> FloatArray:
        hidden, means = self.depthwise.compute_output(_run_pointwise(self.expand, x, "expanded"))
        squeezed = _apply_swish(_apply_dense(self.squeeze, means))
        gate = _compute_sigmoid(_apply_dense(self.excite, squeezed))
        # Scaling the weights has the same effect as scaling their input, which is far larger.
        output = _run_pointwise(self.project.scale_inputs(gate), hidden)
        if self.shortcut:
            pixel_counts = _count_pooled_pixels(*x.shape[2:4])
            pooled, _ = _get_summing_layer(x.shape[1]).compute_output(x)
            pooled /= pixel_counts
            x = _run_pointwise(self.shortcut, pooled)
        output += x
        return output


class ClipPointwise(Pointwise):
    def __call__(self, x: FloatArray) -> FloatArray:
        return _run_pointwise(self, x)


@dataclass(eq=False)
class PooledDense:
    """A dense layer and a swish, on the mean over time and space."""

    weights: Array
    bias: Array

    def __call__(self, x: FloatArray) -> FloatArray:
        means = x.mean(axis=0).mean(axis=(1, 2)).ravel()
        output = _apply_swish(_apply_dense((self.weights, self.bias), means))
        return output.reshape(1, -1, 1, 1, LANES)
