"""TV-L1 optical flow on the CPU: Zach, Pock and Bischof's primal-dual scheme, coarse to fine.

A row is cut into `LANES` strips, one for each lane, so that a vector's horizontal neighbour is the
next vector. At each scale all fields are in one array, `state[1 + y, column, field, lane]`, where
x = lane * column_count + column. Row 0 and the pixels past the image's width stay zero, which is
the boundary condition.
"""

import math
from functools import cache

import cv2
import numpy as np

from ctxviolence.flow.schedule import LAMBDA, TAU, THETA, SolverSchedule, Taps
from ctxviolence.support.arrays import FloatArray, UInt8Image
from ctxviolence.support.jit import jit_inline, jit_kernel
from ctxviolence.support.simd import (
    LANES,
    Vector,
    allocate_aligned,
    even_lanes,
    even_quarters,
    floor,
    load,
    maximum,
    minimum,
    odd_lanes,
    odd_quarters,
    prefetch,
    shift_lanes_down,
    shift_lanes_up,
    splat,
    sqrt,
    store,
    sum_lanes,
    to_int32_bits,
)

FIELD_COUNT = 10
COLUMN_STRIDE = FIELD_COUNT * LANES
# The offsets of the flow, its duals along x and y, the warped gradient, -1/|gradient|², and the
# residual at zero flow.
U, V, PUX, PUY, PVX, PVY, GX, GY, GAIN, RESIDUAL = range(0, COLUMN_STRIDE, LANES)
FLOW_STRIDE = 2 * LANES  # of a column in the median filter's rows, which hold only U and V
BORDER = 4  # zero pixels around the sampled image, enough for any clamped tap
MAX_DEPTH = 10  # iterations per sweep; their rows must fit the L2 cache
DUAL_RATE = TAU / THETA
EPSILON = 1e-20  # keeps squares of vanishing flow out of the slow denormal range
FLUSH_OFFSET = 1e-5  # adding and subtracting it rounds vanishing flow to zero, for the same reason

type VectorPair = tuple[Vector, Vector]
type FiveVectors = tuple[Vector, Vector, Vector, Vector, Vector]
type DualUpdate = tuple[Vector, Vector, Vector, Vector, Vector, Vector]


def solve_pair(first: UInt8Image, second: UInt8Image, schedule: SolverSchedule) -> FloatArray:
    """Return the (H, W, 2) flow from `first` to `second`."""
    pyramid = [(first.astype(np.float32), second.astype(np.float32))]
    for _ in schedule.compute_pyramid_sizes(*first.shape)[1:]:
        earlier, later = pyramid[-1]
        pyramid.append((_downscale_image(earlier, schedule), _downscale_image(later, schedule)))
    flow: list[FloatArray] = []
    for (earlier, later), warps in reversed(list(zip(pyramid, schedule.warps, strict=False))):
        flow = [
            cv2.resize(component, earlier.shape[::-1]) / schedule.scale_step for component in flow
        ]
        flow = _refine_flow(earlier, later, flow, warps, schedule)
    return cv2.merge(flow)


def _downscale_image(image: FloatArray, schedule: SolverSchedule) -> FloatArray:
    return cv2.resize(image, None, fx=schedule.scale_step, fy=schedule.scale_step)


def _refine_flow(
    first: FloatArray,
    second: FloatArray,
    initial_flow: list[FloatArray],
    warps: int,
    schedule: SolverSchedule,
) -> list[FloatArray]:
    height, width = first.shape
    column_count = math.ceil(width / LANES)
    state = _allocate_zeros(height + 1, column_count, FIELD_COUNT, LANES)
    for field, component in enumerate(initial_flow):
        state[1:, :, field] = _split_into_strips(component)
    x = np.arange(LANES * column_count, dtype=np.float32).reshape(LANES, -1).T
    _solve_scale(
        state,
        np.ascontiguousarray(_split_into_strips(first)),
        second,
        _allocate_zeros(height + 2 * BORDER, width + 2 * BORDER, 4),
        _allocate_zeros(10, (column_count + 4) * FLOW_STRIDE),
        np.array([x, x < width, x < width - 1], np.float32, order="C"),
        _build_tap_table(schedule.taps),
        warps,
        schedule.rounds,
        schedule.iterations,
        schedule.median_size,
        schedule.tolerance,
    )
    return [state[1:, :, field].mT.reshape(height, -1)[:, :width] for field in range(2)]


def _split_into_strips(image: FloatArray) -> FloatArray:
    """Return `image`, padded with zeros, with the shape (H, columns, LANES)."""
    padded = cv2.copyMakeBorder(image, 0, 0, 0, -image.shape[1] % LANES, cv2.BORDER_CONSTANT)
    return padded.reshape(len(image), LANES, -1).mT


@cache
def _build_tap_table(taps: Taps) -> FloatArray:
    """Repeat each interpolation tap for a sample's four channels."""
    return np.repeat(taps, 4, axis=1).astype(np.float32)


def _allocate_zeros(*shape: int) -> FloatArray:
    array = allocate_aligned(*shape)
    array.fill(0)
    return array


@jit_inline
def _update_primal(state: FloatArray, index: int, above: int, left_duals: VectorPair) -> Vector:
    """Update the flow at one vector of pixels; return its squared change."""
    u, v = load(state, index + U), load(state, index + V)
    gx, gy = load(state, index + GX), load(state, index + GY)
    step = (load(state, index + RESIDUAL) + gx * u + gy * v) * load(state, index + GAIN)
    step = minimum(maximum(step, -LAMBDA * THETA), LAMBDA * THETA)
    pux_dx = load(state, index + PUX) - left_duals[0]
    puy_dy = load(state, index + PUY) - load(state, above + PUY)
    pvx_dx = load(state, index + PVX) - left_duals[1]
    pvy_dy = load(state, index + PVY) - load(state, above + PVY)
    du = step * gx + (pux_dx + puy_dy) * THETA
    dv = step * gy + (pvx_dx + pvy_dy) * THETA
    store(state, index + U, u + du)
    store(state, index + V, v + dv)
    return du * du + (dv * dv + EPSILON)


@jit_inline
def _start_dual(
    state: FloatArray, index: int, below: int, right_flow: VectorPair, x_mask: Vector
) -> DualUpdate:
    """Return the duals after a gradient step, and the lengths of the gradients of u and v."""
    u, v = load(state, index + U), load(state, index + V)
    ux, uy = (right_flow[0] - u) * x_mask, load(state, below + U) - u
    vx, vy = (right_flow[1] - v) * x_mask, load(state, below + V) - v
    return (
        load(state, index + PUX) + ux * DUAL_RATE,
        load(state, index + PUY) + uy * DUAL_RATE,
        load(state, index + PVX) + vx * DUAL_RATE,
        load(state, index + PVY) + vy * DUAL_RATE,
        sqrt(ux * ux + (uy * uy + EPSILON)),
        sqrt(vx * vx + (vy * vy + EPSILON)),
    )


@jit_inline
def _finish_dual(state: FloatArray, index: int, update: DualUpdate) -> None:
    pux, puy, pvx, pvy, u_length, v_length = update
    u_norm, v_norm = u_length * DUAL_RATE + 1.0, v_length * DUAL_RATE + 1.0
    reciprocal = 1.0 / (u_norm * v_norm)  # one division gives both reciprocals
    u_scale, v_scale = reciprocal * v_norm, reciprocal * u_norm
    store(state, index + PUX, pux * u_scale)
    store(state, index + PUY, puy * u_scale)
    store(state, index + PVX, pvx * v_scale)
    store(state, index + PVY, pvy * v_scale)


@jit_inline
def _iterate_row(state: FloatArray, y: int, x_mask: FloatArray) -> float:
    """Update the flow of row y and the duals of row y - 1; return the summed squared change."""
    has_primal, has_dual = y < len(state) - 1, y > 0
    last = (state.shape[1] - 1) * COLUMN_STRIDE
    above = y * (last + COLUMN_STRIDE)
    row = above + last + COLUMN_STRIDE if has_primal else above
    change = splat(0.0)
    update = (change, change, change, change, change, change)
    if has_primal:
        left_duals = (
            shift_lanes_up(load(state, row + last + PUX), 0.0),
            shift_lanes_up(load(state, row + last + PVX), 0.0),
        )
        change = _update_primal(state, row, above, left_duals)
    # The next column's flow is updated while this column's square roots are being computed.
    for column in range(state.shape[1] - 1):
        index, below = above + column * COLUMN_STRIDE, row + column * COLUMN_STRIDE
        right = index + COLUMN_STRIDE
        if has_dual:
            right_flow = (load(state, right + U), load(state, right + V))
            update = _start_dual(state, index, below, right_flow, load(x_mask, column * LANES))
        if has_primal:
            left_duals = (load(state, below + PUX), load(state, below + PVX))
            change = change + _update_primal(state, below + COLUMN_STRIDE, right, left_duals)
        if has_dual:
            _finish_dual(state, index, update)
    if has_dual:
        right_flow = (
            shift_lanes_down(load(state, above + U), 0.0),
            shift_lanes_down(load(state, above + V), 0.0),
        )
        mask = load(x_mask, x_mask.size - LANES)
        update = _start_dual(state, above + last, row + last, right_flow, mask)
        _finish_dual(state, above + last, update)
    return sum_lanes(change)


@jit_inline
def _run_sweep(state: FloatArray, width: int, x_mask: FloatArray, depth: int) -> float:
    """Run `depth` iterations, each a row behind the one before, so that memory is read once.

    Returns the mean squared change of the last. `x_mask` is 0 from the last pixel of a row onwards.
    """
    height = len(state) - 1
    last_change = 0.0
    for front in range(height + depth):
        for lag in range(max(0, front - height), min(depth, front + 1)):
            change = _iterate_row(state, front - lag, x_mask)
            if lag == depth - 1:
                last_change += change
    return last_change / (height * width)


@jit_inline
def _sort_pair(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    return minimum(a, b), maximum(a, b)


@jit_inline
def _select_median_of_3(a: Vector, b: Vector, c: Vector) -> Vector:
    return maximum(minimum(a, b), minimum(maximum(a, b), c))


@jit_inline
def _sort_five(a: Vector, b: Vector, c: Vector, d: Vector, e: Vector) -> FiveVectors:
    a, b = _sort_pair(a, b)
    d, e = _sort_pair(d, e)
    c, e = _sort_pair(c, e)
    c, d = _sort_pair(c, d)
    b, e = _sort_pair(b, e)
    a, d = _sort_pair(a, d)
    a, c = _sort_pair(a, c)
    b, d = _sort_pair(b, d)
    b, c = _sort_pair(b, c)
    return a, b, c, d, e


@jit_inline
def _sort_strided(array: FloatArray, index: int, step: int) -> FiveVectors:
    a, b, c = load(array, index - 2 * step), load(array, index - step), load(array, index)
    return _sort_five(a, b, c, load(array, index + step), load(array, index + 2 * step))


@jit_inline
def _select_median_of_25(ranks: FloatArray, index: int, pitch: int) -> Vector:
    """With columns and then rows sorted, the median is on one of three anti-diagonals."""
    a = _sort_strided(ranks, index, FLOW_STRIDE)
    b = _sort_strided(ranks, index + pitch, FLOW_STRIDE)
    c = _sort_strided(ranks, index + 2 * pitch, FLOW_STRIDE)
    d = _sort_strided(ranks, index + 3 * pitch, FLOW_STRIDE)
    e = _sort_strided(ranks, index + 4 * pitch, FLOW_STRIDE)
    low = maximum(maximum(a[3], b[2]), maximum(c[1], d[0]))
    high = minimum(minimum(b[4], c[3]), minimum(d[2], e[1]))
    return _select_median_of_3(low, _sort_five(a[4], b[3], c[2], d[1], e[0])[2], high)


@jit_inline
def _select_median_of_9(rows: FloatArray, index: int, pitch: int) -> Vector:
    low, high = splat(-np.inf), splat(np.inf)
    first = second = third = low
    for offset in range(-1, 2):
        column = index + offset * FLOW_STRIDE
        a, b = _sort_pair(load(rows, column), load(rows, column + pitch))
        c = load(rows, column + 2 * pitch)
        low, high = maximum(low, minimum(a, c)), minimum(high, maximum(b, c))
        first = second
        second = third
        third = maximum(a, minimum(b, c))
    return _select_median_of_3(low, _select_median_of_3(first, second, third), high)


@jit_inline
def _copy_padded_row(state: FloatArray, y: int, width: int, row: FloatArray) -> None:
    """Copy the flow of row y, with two more columns on each side. Edge pixels are replicated."""
    column_count = state.shape[1]
    length = column_count * FLOW_STRIDE
    last_lane, last_column = divmod(width - 1, column_count)
    for field in range(2):
        start = 2 * FLOW_STRIDE + field * LANES
        for column in range(column_count):
            index = ((1 + y) * column_count + column) * COLUMN_STRIDE + field * LANES
            store(row, start + column * FLOW_STRIDE, load(state, index))
            prefetch(state, index + column_count * COLUMN_STRIDE)
        first_value = state[1 + y, 0, field, 0]
        last_value = state[1 + y, last_column, field, last_lane]
        for x in range(width, min(width + 2, column_count * LANES)):
            row[start + x % column_count * FLOW_STRIDE + x // column_count] = last_value
        for offset in range(0, 2 * FLOW_STRIDE, FLOW_STRIDE):
            left, right = start - FLOW_STRIDE - offset, start + offset
            store(row, left, shift_lanes_up(load(row, left + length), first_value))
            store(row, right + length, shift_lanes_down(load(row, right), last_value))


@jit_inline
def _apply_median_filter(
    state: FloatArray, width: int, image_mask: FloatArray, size: int, scratch: FloatArray
) -> None:
    """Filter the flow in place. Scratch rows 0-4 are a ring buffer, and 5-9 its sorted columns."""
    height, column_count = len(state) - 1, state.shape[1]
    pitch = scratch.shape[1]
    radius = size // 2
    for y in range(-2 * radius, height):
        source = min(max(y + radius, 0), height - 1)
        _copy_padded_row(state, source, width, scratch[(y + 2 * radius) % size])
        if y < 0:
            continue
        for index in range(0, pitch if size == 5 else 0, LANES):
            ranks = _sort_strided(scratch, 2 * pitch + index, pitch)
            for rank in range(5):
                store(scratch, (5 + rank) * pitch + index, ranks[rank])
        for column in range(column_count):
            for field in range(0, FLOW_STRIDE, LANES):
                index = (2 + column) * FLOW_STRIDE + field
                if size == 5:
                    median = _select_median_of_25(scratch, 5 * pitch + index, pitch)
                else:
                    median = _select_median_of_9(scratch, index, pitch)
                target = ((1 + y) * column_count + column) * COLUMN_STRIDE + field
                median = median + FLUSH_OFFSET - FLUSH_OFFSET
                store(state, target, median * load(image_mask, column * LANES))


@jit_inline
def _interleave_gradient(image: FloatArray, samples: FloatArray) -> None:
    """Interleave intensity and central differences, so that one load holds four taps of each."""
    height, width = image.shape
    for y in range(height):
        up, down = max(y - 1, 0), min(y + 1, height - 1)
        for x in range(width):
            left, right = max(x - 1, 0), min(x + 1, width - 1)
            samples[BORDER + y, BORDER + x, 0] = image[y, x]
            samples[BORDER + y, BORDER + x, 1] = (image[y, right] - image[y, left]) * 0.5
            samples[BORDER + y, BORDER + x, 2] = (image[down, x] - image[up, x]) * 0.5


@jit_inline
def _compute_tap_weights(taps: FloatArray, fraction: Vector) -> Vector:
    cubic = load(taps, 3 * LANES) * fraction + load(taps, 2 * LANES)
    return (cubic * fraction + load(taps, LANES)) * fraction + load(taps, 0)


@jit_inline
def _sample_pixel(samples: FloatArray, taps: FloatArray, scratch: FloatArray, x: int) -> Vector:
    """Return one pixel's four weighted taps along x, each with its four channels."""
    i = np.uint64(x)  # unsigned indices skip numba's test for negative ones
    row_stride = samples.shape[1] * 4
    index = np.float32(scratch[0, i]).view(np.int32) * 4
    upper = load(samples, index) * scratch[3, i] + load(samples, index + row_stride) * scratch[4, i]
    lower = load(samples, index + 2 * row_stride) * scratch[5, i]
    lower = lower + load(samples, index + 3 * row_stride) * scratch[6, i]
    return (upper + lower) * _compute_tap_weights(taps, splat(scratch[2, i]))


@jit_inline
def _sample_four_pixels(
    samples: FloatArray, taps: FloatArray, scratch: FloatArray, x: int
) -> Vector:
    a = _sample_pixel(samples, taps, scratch, x)
    b = _sample_pixel(samples, taps, scratch, x + 1)
    c = _sample_pixel(samples, taps, scratch, x + 2)
    d = _sample_pixel(samples, taps, scratch, x + 3)
    ab = even_quarters(a, b) + odd_quarters(a, b)
    cd = even_quarters(c, d) + odd_quarters(c, d)
    return even_quarters(ab, cd) + odd_quarters(ab, cd)


@jit_inline
def _warp_image(
    state: FloatArray,
    first: FloatArray,
    samples: FloatArray,
    x_table: FloatArray,
    taps: FloatArray,
    scratch: FloatArray,
) -> None:
    """Linearise the brightness difference around the current flow."""
    height, width = samples.shape[0] - 2 * BORDER, samples.shape[1] - 2 * BORDER
    row_size = state.shape[1] * LANES
    pitch = scratch.shape[1]
    for y in range(height):
        row = (1 + y) * row_size * FIELD_COUNT
        for x in range(0, row_size, LANES):
            # Scratch rows: 0 the first tap, 2 the fraction along x, 3-6 the taps' weights along y.
            index = row + x * FIELD_COUNT
            target_x = minimum(maximum(load(x_table, x) + load(state, index + U), -3.0), width + 1)
            target_y = minimum(maximum(load(state, index + V) + y, -3.0), height + 1)
            left, top = floor(target_x), floor(target_y)
            corner = (top + (BORDER - 1)) * samples.shape[1] + left + (BORDER - 1)
            store(scratch, x, to_int32_bits(corner))
            store(scratch, 2 * pitch + x, target_x - left)
            t = target_y - top
            for tap in range(4):
                weight = (t * taps[3, 4 * tap] + taps[2, 4 * tap]) * t + taps[1, 4 * tap]
                store(scratch, (3 + tap) * pitch + x, weight * t + taps[0, 4 * tap])
        for x in range(0, row_size, LANES):
            for lane in range(0, LANES, 4):
                pixels = _sample_four_pixels(samples, taps, scratch, x + lane)
                store(scratch, 7 * pitch + 4 * lane, pixels)
            a = load(scratch, 7 * pitch)
            b = load(scratch, 7 * pitch + LANES)
            c = load(scratch, 7 * pitch + 2 * LANES)
            d = load(scratch, 7 * pitch + 3 * LANES)
            even = even_lanes(a, b)
            later_even = even_lanes(c, d)
            image_mask = load(x_table, row_size + x)
            gx = even_lanes(odd_lanes(a, b), odd_lanes(c, d)) * image_mask
            gy = odd_lanes(even, later_even) * image_mask
            change = even_lanes(even, later_even) - load(first, y * row_size + x)
            index = row + x * FIELD_COUNT
            for field in (U, V, GX, GY, GAIN, RESIDUAL):
                prefetch(state, index + row_size * FIELD_COUNT + field)
            linear_term = gx * load(state, index + U) + gy * load(state, index + V)
            store(state, index + GX, gx)
            store(state, index + GY, gy)
            store(state, index + RESIDUAL, change - linear_term)
            store(state, index + GAIN, -1.0 / (gx * gx + (gy * gy + EPSILON)))


@jit_inline
def _run_round(
    state: FloatArray, width: int, x_mask: FloatArray, iterations: int, threshold: float
) -> bool:
    """Run up to `iterations`. Return True once the mean squared change is at most `threshold`."""
    iteration_count = 0
    depth = 1
    while iteration_count < iterations:
        change = _run_sweep(state, width, x_mask, depth)
        if change <= threshold:
            return True
        iteration_count += depth
        # Running past convergence would alter the result, so a sweep runs only the iterations that
        # are certain to be needed. The change falls no faster than about 1/iteration_count³.
        min_remaining = int(iteration_count * ((change / threshold) ** (1 / 3) - 1))
        depth = max(1, min(min_remaining, MAX_DEPTH, iterations - iteration_count))
    return False


@jit_kernel
def _solve_scale(
    state: FloatArray,
    first: FloatArray,
    second: FloatArray,
    samples: FloatArray,
    scratch: FloatArray,
    x_table: FloatArray,
    taps: FloatArray,
    warps: int,
    rounds: int,
    iterations: int,
    median_size: int,
    tolerance: float,
) -> None:
    """Refine the flow in `state`, from `first` (in strips) to `second`.

    `x_table` has each pixel's x, whether it is in the image, and whether its right neighbour is.
    """
    width = second.shape[1]
    _interleave_gradient(second, samples)
    for _ in range(warps):
        _warp_image(state, first, samples, x_table, taps, scratch)
        for _ in range(rounds):
            _apply_median_filter(state, width, x_table[1], median_size, scratch)
            if _run_round(state, width, x_table[2], iterations, tolerance * tolerance):
                break
