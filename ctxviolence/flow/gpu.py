"""TV-L1 optical flow for a batch of frame pairs on a GPU, coarse to fine.

One Triton launch solves a scale, and each program iterates on one pair until it converges. A pair's
`state` is ten consecutive H × W planes: the flow, its dual variables along x and y, the warped
gradient, the residual and a scratch plane.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ctxviolence.flow import cpu
from ctxviolence.flow.schedule import LAMBDA, TAU, THETA, SolverSchedule
from ctxviolence.runtime.gpu import run_with_batch_splitting, to_device
from ctxviolence.support.arrays import Batch, to_numpy

U, V, PUX, PUY, PVX, PVY, GX, GY, RESIDUAL, SCRATCH = map(tl.constexpr, range(10))
PLANES = tl.constexpr(10)
_STEP = tl.constexpr(LAMBDA * THETA)
_THETA = tl.constexpr(THETA)
_RATE = tl.constexpr(TAU / THETA)

_THREADS = 1024  # the maximum per program on NVIDIA and AMD GPUs
_UNROLL = 4
_TOLERANCE_PIXELS = 0.02


def solve_pairs(
    first_frames: Batch, second_frames: Batch, schedule: SolverSchedule, device: str
) -> Batch:
    def solve_frames(*frames: Batch) -> tuple[Batch]:
        pairs = torch.stack([to_device(batch, device) for batch in frames], dim=1)
        flows = solve_batch(pairs, schedule)
        return (flows if isinstance(first_frames, Tensor) else to_numpy(flows),)

    return run_with_batch_splitting(solve_frames, first_frames, second_frames)[0]


def solve_batch(pairs: Tensor, schedule: SolverSchedule) -> Tensor:
    """Return the (N, H, W, 2) flow of (N, 2, H, W) grayscale `pairs`, on their device."""
    # Given the scale as well as the size, this samples the same positions as OpenCV's resize.
    resize = partial(torch.ops.aten.upsample_bilinear2d.default, align_corners=False)
    step = schedule.scale_step
    pyramid = [pairs.float()]
    for size in schedule.compute_pyramid_sizes(*pairs.shape[2:])[1:]:
        pyramid.append(resize(pyramid[-1], size, scales_h=step, scales_w=step))
    taps = to_device(np.array(schedule.taps, np.float32), str(pairs.device))
    flow = torch.zeros_like(pyramid[-1])
    warp_size = torch.cuda.get_device_properties(pairs.device).warp_size if pairs.is_cuda else 32
    for frames, warps in reversed(list(zip(pyramid, schedule.warps, strict=False))):
        count, _, height, width = frames.shape
        state = frames.new_zeros(count, PLANES.value, height, width)
        state[:, :2] = resize(flow, (height, width)) / step
        padded = functional.pad(frames[:, 1:], (1, 1, 1, 1), mode="replicate") / 2
        gradient_x = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
        gradient_y = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
        images = torch.cat([frames, gradient_x, gradient_y], dim=1)
        schedule_arguments = (
            warps,
            schedule.rounds,
            schedule.iterations,
            schedule.tolerance**2,
            schedule.median_size,
        )
        with torch.cuda.device(pairs.device) if pairs.is_cuda else nullcontext():
            solve_scale[(count,)](
                state,
                images.contiguous(),
                taps,
                height,
                width,
                *schedule_arguments,
                **get_launch_settings(warp_size),
            )
        flow = state[:, :2]
    return flow.permute(0, 2, 3, 1).contiguous()


def get_launch_settings(warp_size: int) -> dict[str, int]:
    """Return Triton's launch arguments. A warp has 32 threads on NVIDIA, and often 64 on AMD."""
    options = {"num_warps": _THREADS // warp_size, "enable_fp_fusion": True}
    return {"THREADS": _THREADS, "UNROLL": _UNROLL, **options}


def check_kernel(schedule: SolverSchedule, device: str) -> None:
    """Raise if the kernel disagrees with the CPU on a small pair; drivers and compilers differ."""
    # The number of iterations is fixed, as a rounding error could change when the solver stops.
    schedule = replace(schedule, rounds=1, tolerance=0.0)
    y, x = np.mgrid[:50, :70]
    pair = np.array(
        [128 + 100 * np.sin((x + shift) / 4) * np.cos((y - shift) / 5) for shift in (0, 1)],
        np.uint8,
    )
    gpu_flow = to_numpy(solve_batch(to_device(pair[None], device), schedule)[0])
    error = np.linalg.norm(gpu_flow - cpu.solve_pair(pair[0], pair[1], schedule), axis=2).mean()
    if not error < _TOLERANCE_PIXELS:
        raise ArithmeticError(f"its result is {error:.3f} px from the CPU's")


@triton.jit
def _update_primal(
    state: tl.tensor, index: tl.tensor, width: tl.tensor, size: tl.tensor
) -> tl.tensor:
    inside = index < size
    pixel = state + index
    has_left = inside & (index > 0)
    has_above = inside & (index >= width)
    u, v = tl.load(pixel + U * size, inside, 0), tl.load(pixel + V * size, inside, 0)
    gx, gy = tl.load(pixel + GX * size, inside, 0), tl.load(pixel + GY * size, inside, 0)
    residual = tl.load(pixel + RESIDUAL * size, inside, 0) + gx * u + gy * v
    step = tl.minimum(tl.maximum(-residual / (gx * gx + gy * gy + 1e-20), -_STEP), _STEP)
    # The dual along x is zero in the last column, so it may wrap round to the next row's first.
    pux_dx = tl.load(pixel + PUX * size, inside, 0) - tl.load(pixel + PUX * size - 1, has_left, 0)
    puy_dy = tl.load(pixel + PUY * size, inside, 0) - tl.load(
        pixel + PUY * size - width, has_above, 0
    )
    pvx_dx = tl.load(pixel + PVX * size, inside, 0) - tl.load(pixel + PVX * size - 1, has_left, 0)
    pvy_dy = tl.load(pixel + PVY * size, inside, 0) - tl.load(
        pixel + PVY * size - width, has_above, 0
    )
    du, dv = step * gx + (pux_dx + puy_dy) * _THETA, step * gy + (pvx_dx + pvy_dy) * _THETA
    tl.store(pixel + U * size, u + du, inside)
    tl.store(pixel + V * size, v + dv, inside)
    return du * du + dv * dv


@triton.jit
def _ascend_dual(
    flow: tl.tensor, dual_x: tl.tensor, dual_y: tl.tensor, right: tl.tensor, below: tl.tensor
) -> tl.tuple:
    dx, dy = right - flow, below - flow
    scale = 1 / (1 + _RATE * tl.sqrt(dx * dx + dy * dy))
    return (dual_x + _RATE * dx) * scale, (dual_y + _RATE * dy) * scale


@triton.jit
def _update_dual(state: tl.tensor, index: tl.tensor, width: tl.tensor, size: tl.tensor) -> None:
    inside = (index >= 0) & (index < size)
    pixel = state + index
    right = pixel + (index % width < width - 1)
    below = pixel + tl.where(index + width < size, width, 0)
    # Every load comes before any store, so that they are all in flight together.
    pux, puy = _ascend_dual(
        tl.load(pixel, inside),
        tl.load(pixel + PUX * size, inside),
        tl.load(pixel + PUY * size, inside),
        tl.load(right, inside),
        tl.load(below, inside),
    )
    pvx, pvy = _ascend_dual(
        tl.load(pixel + V * size, inside),
        tl.load(pixel + PVX * size, inside),
        tl.load(pixel + PVY * size, inside),
        tl.load(right + V * size, inside),
        tl.load(below + V * size, inside),
    )
    tl.store(pixel + PUX * size, pux, inside)
    tl.store(pixel + PUY * size, puy, inside)
    tl.store(pixel + PVX * size, pvx, inside)
    tl.store(pixel + PVY * size, pvy, inside)


@triton.jit
def _run_iteration(
    state: tl.tensor, width: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Run one sweep, with the duals a row behind the flow. Return the mean squared change."""
    change = tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < size + width:
        index = start + tl.arange(0, BLOCK)
        change += _update_primal(state, index, width, size)
        tl.debug_barrier()
        _update_dual(state, index - width, width, size)
        start += BLOCK
    tl.debug_barrier()
    return tl.sum(change) / size


@triton.jit
def _apply_median_filter(
    state: tl.tensor,
    plane: tl.constexpr,
    height: tl.tensor,
    width: tl.tensor,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    size = height * width
    start = 0
    while start < size:
        index = start + tl.arange(0, BLOCK)
        # Keep the lowest half of the window in order; the last of those is the median.
        lowest = ()
        for tap in tl.static_range(SIDE * SIDE):
            y = tl.minimum(tl.maximum(index // width + (tap // SIDE - SIDE // 2), 0), height - 1)
            x = tl.minimum(tl.maximum(index % width + (tap % SIDE - SIDE // 2), 0), width - 1)
            lowest = _insert_sorted(
                lowest, tl.load(state + plane * size + y * width + x), tap, SIDE * SIDE // 2 + 1
            )
        tl.store(state + SCRATCH * size + index, lowest[SIDE * SIDE // 2], index < size)
        start += BLOCK
    tl.debug_barrier()
    start = 0
    while start < size:
        copy_index = start + tl.arange(0, 4 * BLOCK)
        tl.store(
            state + plane * size + copy_index,
            tl.load(state + SCRATCH * size + copy_index, copy_index < size),
            copy_index < size,
        )
        start += 4 * BLOCK
    tl.debug_barrier()


@triton.jit
def _insert_sorted(
    sorted_values: tl.tuple, value: tl.tensor, count: tl.constexpr, capacity: tl.constexpr
) -> tl.tuple:
    result = ()
    for rank in tl.static_range(count if count < capacity else capacity):
        result = result + (tl.minimum(sorted_values[rank], value),)  # type: ignore[assignment]
        value = tl.maximum(sorted_values[rank], value)
    if count < capacity:
        result = result + (value,)  # type: ignore[assignment]
    return result


@triton.jit
def _compute_tap_weight(taps: tl.tensor, tap: tl.constexpr, t: tl.tensor) -> tl.tensor:
    cubic = tl.load(taps + 12 + tap) * t + tl.load(taps + 8 + tap)
    return (cubic * t + tl.load(taps + 4 + tap)) * t + tl.load(taps + tap)


@triton.jit
def _warp_image(
    state: tl.tensor,
    images: tl.tensor,
    taps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`images` holds the first frame, the second, and the second's two gradients."""
    size = height * width
    start = 0
    while start < size:
        index = start + tl.arange(0, BLOCK)
        inside = index < size
        u, v = tl.load(state + index, inside, 0), tl.load(state + V * size + index, inside, 0)
        target_x, target_y = index % width + u, index // width + v
        left, top = tl.floor(target_x), tl.floor(target_y)
        value = tl.zeros_like(u)
        gx = tl.zeros_like(u)
        gy = tl.zeros_like(u)
        for tap in tl.static_range(16):
            x, y = left.to(tl.int32) + (tap % 4 - 1), top.to(tl.int32) + (tap // 4 - 1)
            tap_pixel = images + y * width + x
            is_valid = (x >= 0) & (x < width) & (y >= 0) & (y < height)
            weight = _compute_tap_weight(taps, tap % 4, target_x - left) * _compute_tap_weight(
                taps, tap // 4, target_y - top
            )
            value += weight * tl.load(tap_pixel + size, is_valid, 0)
            gx += weight * tl.load(tap_pixel + 2 * size, is_valid, 0)
            gy += weight * tl.load(tap_pixel + 3 * size, is_valid, 0)
        residual = value - tl.load(images + index, inside, 0) - (gx * u + gy * v)
        tl.store(state + GX * size + index, gx, inside)
        tl.store(state + GY * size + index, gy, inside)
        tl.store(state + RESIDUAL * size + index, residual, inside)
        start += BLOCK
    tl.debug_barrier()


@triton.jit(do_not_specialize=["height", "width", "warps", "rounds", "iterations"])
def solve_scale(
    states: tl.tensor,
    all_images: tl.tensor,
    taps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    warps: tl.tensor,
    rounds: tl.tensor,
    iterations: tl.tensor,
    threshold: tl.tensor,
    MEDIAN_SIZE: tl.constexpr,
    THREADS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    size = height * width
    pair = tl.program_id(0).to(tl.int64)
    state = states + pair * PLANES * size
    images = all_images + pair * 4 * size
    warp = 0
    while warp < warps:
        _warp_image(state, images, taps, height, width, THREADS)
        change = threshold + 1
        iteration_count = 0
        while (iteration_count < rounds * iterations) & (change > threshold):
            if iteration_count % iterations == 0:
                _apply_median_filter(state, U, height, width, MEDIAN_SIZE, THREADS)
                _apply_median_filter(state, V, height, width, MEDIAN_SIZE, THREADS)
            change = _run_iteration(state, width, size, UNROLL * THREADS)
            iteration_count += 1
        warp += 1
