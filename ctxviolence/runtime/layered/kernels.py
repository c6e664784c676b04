"""Convolution and pooling kernels, on activations of shape (T, channel blocks, H, W, LANES).

Winograd's method splits a frame into tiles. A tile and a filter are each transformed to the values
of a polynomial at a few points, where convolution over space is an elementwise product. At each
point, the sum over channels and time taps is a matrix product.
"""

import math
from typing import Literal

from numpy.polynomial import Chebyshev, Polynomial

from ctxviolence.support.arrays import FloatArray, IntArray
from ctxviolence.support.jit import jit_inline, jit_kernel
from ctxviolence.support.simd import (
    HAS_AVX512,
    LANES,
    Accumulators,
    Vector,
    add_outer_product,
    floor,
    load,
    make_accumulators,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    to_int32_bits,
)

type Activation = Literal["none", "relu", "swish"]

ACTIVATIONS: tuple[Activation, ...] = ("none", "relu", "swish")  # kernels take an index into this
# The coefficients of 2^x from 0 to 1, lowest first. The relative error is under 4e-6.
_EXP2 = tuple(Chebyshev.interpolate(lambda x: 2**x, 4, (0, 1)).convert(kind=Polynomial).coef)
_MAX_EXPONENT = 40.0
_LOG2_E = math.log2(math.e)

# The block of a matrix product that stays in registers: 28 of AVX-512's 32, or 12 of AVX2's 16.
PANEL_ROWS, PANEL_VECTORS = (14, 2) if HAS_AVX512 else (6, 1)
PANEL_WIDTH = PANEL_VECTORS * LANES
PANEL_SIZE = PANEL_ROWS * PANEL_WIDTH
UNROLL_FACTOR = 4  # input channels per iteration of the innermost loop
_INPUT_TRANSFORM_ROWS, _OUTPUT_TRANSFORM_ROWS = (10, 7) if HAS_AVX512 else (5, 4)


@jit_inline
def apply_activation(value: Vector, activation: int) -> Vector:
    if activation < 2:
        return maximum(0.0, value) if activation else value
    exponent = minimum(maximum(value * -_LOG2_E, -_MAX_EXPONENT), _MAX_EXPONENT)
    whole = floor(exponent)
    x = exponent - whole
    mantissa = (((x * _EXP2[4] + _EXP2[3]) * x + _EXP2[2]) * x + _EXP2[1]) * x + _EXP2[0]
    power = to_int32_bits(whole * 2.0**23 + 127 * 2.0**23)  # the bits of the float 2^whole
    return value / (mantissa * power + 1.0)


@jit_inline
def _add_channels(
    sums: Accumulators,
    inputs: FloatArray,
    input_index: int,
    weights: FloatArray,
    weight_index: int,
) -> Accumulators:
    for lane in range(UNROLL_FACTOR):
        sums = add_outer_product(
            sums, inputs, input_index + lane, weights, weight_index + lane * PANEL_WIDTH
        )
    return sums


@jit_inline
def _store_panel(array: FloatArray, index: int, sums: Accumulators) -> None:
    for vector in range(PANEL_VECTORS):
        for row in range(PANEL_ROWS):
            store(array, index + (vector * PANEL_ROWS + row) * LANES, sums[vector][row])


@jit_kernel
def convolve_pointwise(
    x: FloatArray,
    weights: FloatArray,
    bias: FloatArray,
    activation: int,
    output: FloatArray,
    first_block: int,
    scratch: FloatArray,
) -> None:
    """Write a 1×1×1 convolution to `output`, from channel block `first_block`.

    `weights` has shape (panels, input channels, PANEL_WIDTH). This reads up to `PANEL_ROWS`
    vectors past the end of `x`.
    """
    block_count, plane_size = x.shape[1], x.shape[2] * x.shape[3] * LANES
    for step in range(len(x)):
        for offset in range(0, plane_size, PANEL_ROWS * LANES):
            for panel in range(len(weights)):
                sums = make_accumulators(PANEL_VECTORS, PANEL_ROWS)
                weight_index = panel * weights.shape[1] * PANEL_WIDTH
                for block in range(block_count):
                    index = (step * block_count + block) * plane_size + offset
                    lane_count = min(LANES, weights.shape[1] - block * LANES)
                    for lane in range(0, lane_count, UNROLL_FACTOR):
                        sums = _add_channels(sums, x, index + lane, weights, weight_index)
                        weight_index += UNROLL_FACTOR * PANEL_WIDTH
                _store_panel(scratch, 0, sums)
                for vector in range(min(PANEL_VECTORS, len(bias) - panel * PANEL_VECTORS)):
                    block = panel * PANEL_VECTORS + vector
                    index = (step * output.shape[1] + first_block + block) * plane_size + offset
                    shift = load(bias, block * LANES)
                    for row in range(0, min(PANEL_ROWS * LANES, plane_size - offset), LANES):
                        value = load(scratch, vector * PANEL_ROWS * LANES + row) + shift
                        store(output, index + row, apply_activation(value, activation))


@jit_inline
def _transform_vectors(
    zeros: Accumulators,
    matrix: FloatArray,
    row_count: int,
    columns: tuple[int, int],
    source: FloatArray,
    source_index: int,
    source_stride: int,
    target: FloatArray,
    target_index: int,
    target_stride: int,
) -> None:
    """Multiply `matrix` by strided vectors, of which those outside the range `columns` are zero."""
    for first_row in range(0, row_count, len(zeros[0])):
        sums = zeros
        for column in range(columns[0], columns[1]):
            index = source_index + column * source_stride
            sums = add_outer_product(sums, matrix, first_row * LANES + column, source, index)
        for row in range(len(zeros[0])):
            if first_row + row < row_count:
                store(target, target_index + (first_row + row) * target_stride, sums[0][row])


@jit_kernel
def transform_inputs(
    x: FloatArray,
    steps: IntArray,
    corners: IntArray,
    matrix: FloatArray,
    points: int,
    tiles: FloatArray,
    scratch: FloatArray,
) -> None:
    """Fill `tiles`, of shape (points², channel blocks, rows, LANES), with a row per step and tile.

    `corners` has each tile's top and left in `x`. Pixels and `steps` outside `x` count as zeros.
    """
    step_count, block_count, height, width, _ = x.shape
    zeros = make_accumulators(1, _INPUT_TRANSFORM_ROWS)
    point_stride = block_count * tiles.shape[2] * LANES
    for block in range(block_count):
        target = block * tiles.shape[2] * LANES
        for step in steps:
            for tile in range(len(corners)):
                top, left = corners[tile, 0], corners[tile, 1]
                rows = (max(0, -top), min(points, height - top))
                column_stop = min(points, width - left) if 0 <= step < step_count else 0
                columns = (max(0, -left), column_stop)
                corner = (((step * block_count + block) * height + top) * width + left) * LANES
                for column in range(columns[0], columns[1]):
                    _transform_vectors(
                        zeros, matrix, points, rows,
                        x, corner + column * LANES, width * LANES,
                        scratch, column * LANES, points * LANES,
                    )  # fmt: skip
                for row in range(points):
                    _transform_vectors(
                        zeros, matrix, points, columns,
                        scratch, row * points * LANES, LANES,
                        tiles, target + row * points * point_stride, point_stride,
                    )  # fmt: skip
                target += LANES


@jit_kernel
def multiply_tiles(
    tiles: FloatArray, tap_rows: IntArray, weights: FloatArray, products: FloatArray
) -> None:
    """Fill `products`, of shape (row panels, points², PANEL_VECTORS, PANEL_ROWS, LANES).

    `weights` has shape (points², time taps, channel blocks, lanes, PANEL_WIDTH). For the first row
    of the products, time tap i reads the row `tap_rows[i]` of `tiles`.
    """
    point_count, _, block_count, lane_count, _ = weights.shape
    block_stride = tiles.shape[2] * LANES
    point_stride = block_count * block_stride
    weight_stride = weights.size // point_count
    # Each point's arithmetic hides the prefetching of the next point's weights and tiles.
    iteration_count = len(products) * weight_stride // (UNROLL_FACTOR * PANEL_WIDTH)
    weight_step = -(-weight_stride // iteration_count)
    tile_step = -(-point_stride // iteration_count)
    for point in range(point_count):
        next_tiles = (point + 1) * point_stride
        next_weights = (point + 1) * weight_stride
        for row_panel in range(len(products)):
            sums = make_accumulators(PANEL_VECTORS, PANEL_ROWS)
            weight_index = point * weight_stride
            for tap_row in tap_rows:
                index = point * point_stride + (tap_row + row_panel * PANEL_ROWS) * LANES
                for _ in range(block_count):
                    for lane in range(0, lane_count, UNROLL_FACTOR):
                        sums = _add_channels(sums, tiles, index + lane, weights, weight_index)
                        weight_index += UNROLL_FACTOR * PANEL_WIDTH
                        prefetch(weights, next_weights)
                        prefetch(weights, next_weights + weight_step // 2)
                        prefetch(tiles, next_tiles)
                        next_weights += weight_step
                        next_tiles += tile_step
                    index += block_stride
            _store_panel(products, (row_panel * point_count + point) * PANEL_SIZE, sums)


@jit_kernel
def transform_outputs(
    products: FloatArray,
    corners: IntArray,
    matrix: FloatArray,
    points: int,
    tile_side: int,
    bias: FloatArray,
    output: FloatArray,
    first_block: int,
    scratch: FloatArray,
) -> None:
    """Write `products`, with a bias and a ReLU, to the tiles of `output` at `corners`."""
    step_count, block_count, height, width, _ = output.shape
    zeros = make_accumulators(1, _OUTPUT_TRANSFORM_ROWS)
    results = points * tile_side * LANES  # an index in `scratch`, after the first pass's output
    for block in range(len(bias)):
        shift = load(bias, block * LANES)
        for row in range(step_count * len(corners)):
            step, tile = divmod(row, len(corners))
            top, left = corners[tile, 0], corners[tile, 1]
            source = row // PANEL_ROWS * points * points * PANEL_SIZE
            source += (block * PANEL_ROWS + row % PANEL_ROWS) * LANES
            for column in range(points):
                _transform_vectors(
                    zeros, matrix, tile_side, (0, points),
                    products, source + column * PANEL_SIZE, points * PANEL_SIZE,
                    scratch, column * LANES, points * LANES,
                )  # fmt: skip
            target = ((step * block_count + first_block + block) * height + top) * width + left
            for y in range(min(tile_side, height - top)):
                _transform_vectors(
                    zeros, matrix, tile_side, (0, points),
                    scratch, y * points * LANES, LANES,
                    scratch, results, LANES,
                )  # fmt: skip
                for x in range(min(tile_side, width - left)):
                    value = load(scratch, results + x * LANES) + shift
                    store(output, (target + y * width + x) * LANES, maximum(0.0, value))


@jit_kernel
def pool_maximum(
    x: FloatArray,
    kernel: tuple[int, int, int],
    stride: tuple[int, int, int],
    origin: tuple[int, int, int],
    output: FloatArray,
    first_block: int,
    scratch: FloatArray,
) -> None:
    """Write the maxima of non-negative `x` to `output`. The first window starts at `origin`."""
    step_count, block_count, height, width, _ = x.shape
    row_size = width * LANES
    for block in range(block_count):
        for step in range(len(output)):
            start = origin[0] + step * stride[0]
            for y in range(output.shape[2]):
                top = origin[1] + y * stride[1]
                for index in range(0, row_size + kernel[2] * LANES, LANES):
                    store(scratch, index, splat(0.0))
                for source_step in range(max(start, 0), min(start + kernel[0], step_count)):
                    for row in range(max(top, 0), min(top + kernel[1], height)):
                        source = ((source_step * block_count + block) * height + row) * row_size
                        for index in range(0, row_size, LANES):
                            target = index - origin[2] * LANES
                            value = maximum(load(scratch, target), load(x, source + index))
                            store(scratch, target, value)
                target = (step * output.shape[1] + first_block + block) * output.shape[2] + y
                for column in range(output.shape[3]):
                    index = column * stride[2] * LANES
                    value = load(scratch, index)
                    for tap in range(1, kernel[2]):
                        value = maximum(value, load(scratch, index + tap * LANES))
                    store(output, (target * output.shape[3] + column) * LANES, value)
