"""The layers, each of which maps a few time steps. Padding is TensorFlow's "SAME"."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, override

import numpy as np

from ctxviolence.runtime.layered import kernels
from ctxviolence.runtime.layered.buffers import (
    Shape,
    allocate_steps,
    copy_aligned,
    get_scratch,
    pad_axis,
)
from ctxviolence.runtime.layered.kernels import (
    ACTIVATIONS,
    PANEL_ROWS,
    PANEL_SIZE,
    PANEL_VECTORS,
    PANEL_WIDTH,
    UNROLL_FACTOR,
    Activation,
)
from ctxviolence.support.arrays import Array, FloatArray
from ctxviolence.support.simd import LANES, allocate_aligned

type Triple = tuple[int, int, int]  # time, height and width

_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, 3 / 4, -3 / 4, 4 / 3)  # near 1, for small errors
_SMALL_TILE_SIDE = 4
_LARGE_TILE_SIDE = 7
_MIN_SIDE_FOR_LARGE_TILES = 28  # smaller frames have too few tiles to amortise the larger weights
_MAX_PRODUCT_ROWS = 56  # tiles times steps, whose products must fit the L2 cache
_MAX_UNSPLIT_TILES = 16


@dataclass(frozen=True)
class Workers:
    """The threads that share one layer's work."""

    count: int
    map: Callable[[Callable[[Any], None], Iterable[Any]], Iterable[None]]

    def run_ranges(self, function: Callable[[slice], None], size: int, min_count: int = 1) -> None:
        """Call `function` on at least `min_count` slices that partition `range(size)`."""
        length = math.ceil(size / (math.ceil(min_count / self.count) * self.count))
        slices = [slice(start, min(start + length, size)) for start in range(0, size, length)]
        list(self.map(function, slices))


def get_padding(length: int, kernel: int, stride: int) -> int:
    """Return the padding before an axis."""
    return max((math.ceil(length / stride) - 1) * stride + kernel - length, 0) // 2


class Layer(ABC):
    time_kernel = 1
    time_stride = 1

    @abstractmethod
    def get_output_shape(self, shape: Shape) -> Shape: ...

    @abstractmethod
    def write_output(
        self, x: FloatArray, origin: int, output: FloatArray, first_block: int, workers: Workers
    ) -> None:
        """Write every step of `output`, from its channel block `first_block`.

        The first step's window starts at step `origin` of `x`. Steps outside `x` are padding.
        """


@dataclass(eq=False)
class _WeightedLayer(Layer):
    weights: Array
    bias: Array

    @cached_property
    def _bias_blocks(self) -> FloatArray:
        return copy_aligned(pad_axis(self.bias, 0, LANES).reshape(-1, LANES))

    @override
    def get_output_shape(self, shape: Shape) -> Shape:
        return len(self._bias_blocks), shape[1], shape[2]


@dataclass(eq=False)
class Pointwise(_WeightedLayer):
    """A 1×1×1 convolution, with `weights` of shape (output channels, input channels)."""

    activation: Activation = "relu"

    @cached_property
    def _panels(self) -> FloatArray:
        padded = pad_axis(pad_axis(self.weights, 0, PANEL_WIDTH), 1, UNROLL_FACTOR)
        return copy_aligned(padded.reshape(-1, PANEL_WIDTH, padded.shape[1]).mT)

    def scale_inputs(self, scales: Array) -> Pointwise:
        """Return a copy that multiplies each input channel by its scale."""
        scaled = copy.copy(self)
        scaled._panels = copy_aligned(self._panels)
        scaled._panels *= pad_axis(scales, 0, UNROLL_FACTOR)[:, None]
        return scaled

    @override
    def write_output(
        self, x: FloatArray, origin: int, output: FloatArray, first_block: int, workers: Workers
    ) -> None:
        def write_steps(steps: slice) -> None:
            kernels.convolve_pointwise(
                x[origin:][steps],
                self._panels,
                self._bias_blocks,
                ACTIVATIONS.index(self.activation),
                output[steps],
                first_block,
                get_scratch("panel", PANEL_SIZE),
            )

        workers.run_ranges(write_steps, len(output))


def _build_vandermonde(point_count: int, coefficient_count: int) -> Array:
    """Return the matrix from a polynomial's coefficients to its values. The last is at infinity."""
    finite_rows = np.vander(_POINTS[: point_count - 1], coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


def _pad_matrix(matrix: Array) -> FloatArray:
    return copy_aligned(pad_axis(pad_axis(matrix, 0, LANES), 1, LANES))


@cache
def _list_corners(height: int, width: int, tile_side: int) -> Array:
    corners = np.mgrid[0:height:tile_side, 0:width:tile_side]
    return np.ascontiguousarray(corners.reshape(2, -1).T)


class _WinogradPlan:
    """The transforms and the transformed weights of a convolution, for one tile size."""

    def __init__(self, weights: Array, tile_side: int) -> None:
        _, channel_count, time_kernel, side, _ = weights.shape
        self.points = points = tile_side + side - 1
        self.input_matrix = _pad_matrix(np.linalg.inv(_build_vandermonde(points, points)).T)
        self.output_matrix = _pad_matrix(_build_vandermonde(points, tile_side).T)
        lane_count = min(LANES, math.ceil(channel_count / UNROLL_FACTOR) * UNROLL_FACTOR)
        padded = pad_axis(pad_axis(weights, 0, PANEL_WIDTH), 1, lane_count)
        taps = padded.reshape(-1, PANEL_WIDTH, padded.shape[1], time_kernel, side * side)
        taps = taps.transpose(0, 4, 3, 2, 1).reshape(len(taps), side * side, -1)
        matrix = _build_vandermonde(points, side)
        panels = allocate_aligned(len(taps), points**2, taps.shape[2])
        np.matmul(np.kron(matrix, matrix).astype(np.float32), taps, out=panels)
        self.panels = panels.reshape(len(taps), points**2, time_kernel, -1, lane_count, PANEL_WIDTH)


@dataclass(eq=False)
class Convolution(_WeightedLayer):
    """A convolution of spatial stride 1 and a ReLU, by Winograd's method.

    `weights` has shape (output channels, input channels, T, S, S), where S is at most 4.
    """

    time_stride: int = 1

    def __post_init__(self) -> None:
        self.time_kernel = self.weights.shape[2]
        self._plans: dict[int, _WinogradPlan] = {}

    @override
    def write_output(
        self, x: FloatArray, origin: int, output: FloatArray, first_block: int, workers: Workers
    ) -> None:
        _, block_count, height, width, _ = x.shape
        is_large = min(height, width) >= _MIN_SIDE_FOR_LARGE_TILES
        tile_side = _LARGE_TILE_SIDE if is_large else _SMALL_TILE_SIDE
        if tile_side not in self._plans:
            self._plans[tile_side] = _WinogradPlan(self.weights, tile_side)
        plan = self._plans[tile_side]
        points = plan.points
        padding = get_padding(height, self.weights.shape[3], 1)
        all_corners = _list_corners(height, width, tile_side)
        # The input steps are sorted by their phase in the stride, so that the steps which one
        # time tap reads are consecutive.
        offsets = np.arange((len(output) - 1) * self.time_stride + self.time_kernel)
        order = np.argsort(offsets % self.time_stride, kind="stable")
        tap_positions = np.argsort(order)[: self.time_kernel]

        def write_tiles(tile_range: slice) -> None:
            corners = all_corners[tile_range]
            row_count = (len(order) * len(corners) + PANEL_ROWS) | 1  # odd, against cache aliasing
            row_panel_count = math.ceil(len(output) * len(corners) / PANEL_ROWS)
            tiles = get_scratch("tiles", points**2, block_count, row_count, LANES)
            products = get_scratch("products", row_panel_count, points**2, PANEL_SIZE)
            scratch = get_scratch("transform", points**2 * LANES)
            kernels.transform_inputs(
                x, origin + order, corners - padding, plan.input_matrix, points, tiles, scratch
            )
            for panel_index, panel in enumerate(plan.panels):
                block = panel_index * PANEL_VECTORS
                kernels.multiply_tiles(tiles, tap_positions * len(corners), panel, products)
                kernels.transform_outputs(
                    products,
                    corners,
                    plan.output_matrix,
                    points,
                    tile_side,
                    self._bias_blocks[block : block + PANEL_VECTORS],
                    output,
                    first_block + block,
                    scratch,
                )

        range_count = 1
        if len(all_corners) > _MAX_UNSPLIT_TILES:
            range_count = math.ceil(len(all_corners) * len(output) / _MAX_PRODUCT_ROWS)
        workers.run_ranges(write_tiles, len(all_corners), range_count)


class SpatialPool(Layer):
    """The mean or the maximum of each step."""

    def __init__(self, reduction: Literal["mean", "max"]) -> None:
        self._reduction = reduction

    @override
    def get_output_shape(self, shape: Shape) -> Shape:
        return shape[0], 1, 1

    @override
    def write_output(
        self, x: FloatArray, origin: int, output: FloatArray, first_block: int, workers: Workers
    ) -> None:
        target = output[:, first_block : first_block + x.shape[1], 0, 0]
        getattr(x[origin : origin + len(output)], self._reduction)(axis=(2, 3), out=target)


class MaxPool(Layer):
    """Max pooling of non-negative activations."""

    def __init__(self, kernel: Triple, stride: Triple) -> None:
        self._kernel = kernel
        self._stride = stride
        self.time_kernel = kernel[0]
        self.time_stride = stride[0]

    @override
    def get_output_shape(self, shape: Shape) -> Shape:
        block_count, height, width = shape
        return block_count, math.ceil(height / self._stride[1]), math.ceil(width / self._stride[2])

    @override
    def write_output(
        self, x: FloatArray, origin: int, output: FloatArray, first_block: int, workers: Workers
    ) -> None:
        top, left = map(get_padding, x.shape[2:4], self._kernel[1:], self._stride[1:], strict=True)

        def write_steps(steps: slice) -> None:
            kernels.pool_maximum(
                x,
                self._kernel,
                self._stride,
                (origin + steps.start * self.time_stride, -top, -left),
                output[steps],
                first_block,
                get_scratch("row", (x.shape[3] + self._kernel[2]) * LANES),
            )

        workers.run_ranges(write_steps, len(output))


class Branches(Layer):
    """Sequences of layers on one input, concatenated. Their time kernels are odd, of stride 1."""

    def __init__(self, branches: Sequence[Sequence[Layer]]) -> None:
        self._branches = branches
        self.time_kernel = 2 * max(map(_get_time_radius, branches)) + 1

    @override
    def get_output_shape(self, shape: Shape) -> Shape:
        shapes = [_get_final_shape(branch, shape) for branch in self._branches]
        return sum(block_count for block_count, _, _ in shapes), *shapes[0][1:]

    @override
    def write_output(
        self, x: FloatArray, origin: int, output: FloatArray, first_block: int, workers: Workers
    ) -> None:
        for branch in self._branches:
            steps = x
            centre = origin + self.time_kernel // 2  # the step of `steps` at the first output
            for index, layer in enumerate(branch[:-1]):
                radius = _get_time_radius(branch[index + 1 :])
                start = max(centre - radius, 0)
                stop = min(centre + len(output) + radius, len(steps))
                result = allocate_steps(stop - start, layer.get_output_shape(steps.shape[1:4]))
                layer.write_output(steps, start - layer.time_kernel // 2, result, 0, workers)
                steps = result
                centre -= start
            last = branch[-1]
            last.write_output(steps, centre - last.time_kernel // 2, output, first_block, workers)
            first_block += last.get_output_shape(steps.shape[1:4])[0]


def _get_time_radius(layers: Sequence[Layer]) -> int:
    return sum(layer.time_kernel // 2 for layer in layers)


def _get_final_shape(layers: Sequence[Layer], shape: Shape) -> Shape:
    for layer in layers:
        shape = layer.get_output_shape(shape)
    return shape
