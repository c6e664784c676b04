"""Direct convolution kernels, for layers with too few input channels for a matrix product.

Each copies its input into zero-padded planes, and computes `GROUP_SIZE` outputs at a time.
`corners` has the index in a plane of each output's first tap, padded to a multiple of that size.
"""

from ctxviolence.runtime.layered.kernels import apply_activation
from ctxviolence.support.arrays import FloatArray, IntArray, UInt8Image
from ctxviolence.support.jit import jit_inline, jit_kernel
from ctxviolence.support.simd import LANES, Vector, load, load_scalar, splat, store

GROUP_SIZE = 4


@jit_inline
def _store_group(
    output: FloatArray,
    index: int,
    count: int,
    values: tuple[Vector, Vector, Vector, Vector],
    activation: int,
) -> Vector:
    """Store the first `count` of the activated `values`, and return their sum."""
    total = splat(0.0)
    for position in range(GROUP_SIZE):
        if position < count:
            value = apply_activation(values[position], activation)
            store(output, index + position * LANES, value)
            total = total + value
    return total


@jit_kernel
def convolve_pixels(
    frames: UInt8Image,
    weights: FloatArray,
    bias: FloatArray,
    activation: int,
    padding: tuple[int, int],
    corners: IntArray,
    plane: FloatArray,
    output: FloatArray,
) -> None:
    """Convolve (T, H, W * C) frames with (rows, columns * C, LANES) `weights`, to one block."""
    pixel_count = output.shape[2] * output.shape[3]
    for step in range(len(frames)):
        for y in range(frames.shape[1]):
            source, target = frames[step, y], plane[padding[0] + y, padding[1] :]
            for x in range(len(source)):
                target[x] = source[x]
        for pixel in range(0, pixel_count, GROUP_SIZE):
            a = b = c = d = load(bias, 0)
            i, j, k, m = corners[pixel], corners[pixel + 1], corners[pixel + 2], corners[pixel + 3]
            for row in range(len(weights)):
                for column in range(weights.shape[1]):
                    weight = load(weights, (row * weights.shape[1] + column) * LANES)
                    offset = row * plane.shape[1] + column
                    a = a + weight * load_scalar(plane, i + offset)
                    b = b + weight * load_scalar(plane, j + offset)
                    c = c + weight * load_scalar(plane, k + offset)
                    d = d + weight * load_scalar(plane, m + offset)
            index = (step * pixel_count + pixel) * LANES
            _store_group(output, index, pixel_count - pixel, (a, b, c, d), activation)


@jit_kernel
def convolve_depthwise(
    x: FloatArray,
    weights: FloatArray,
    bias: FloatArray,
    activation: int,
    padding: tuple[int, int],
    corners: IntArray,
    planes: FloatArray,
    offsets: IntArray,
    output: FloatArray,
    sums: FloatArray,
) -> None:
    """Convolve each channel with `weights`, of shape (blocks, time taps, rows, columns, LANES).

    `planes` is a ring buffer with one plane per time tap, and `offsets` is scratch space with one
    item per tap. `sums` gets each channel's summed output.
    """
    step_count, block_count, height, width, _ = x.shape
    _, length, side, _, _ = weights.shape
    pixel_count = output.shape[2] * output.shape[3]
    pitch = planes.shape[2] * LANES
    plane_size = planes.shape[1] * pitch
    radius = length // 2
    for block in range(block_count):
        total = splat(0.0)
        for step in range(-radius, step_count):
            newest = step + radius
            if newest < step_count:
                for y in range(height):
                    source = ((newest * block_count + block) * height + y) * width * LANES
                    target = newest % length * plane_size + (padding[0] + y) * pitch
                    for index in range(0, width * LANES, LANES):
                        store(planes, target + padding[1] * LANES + index, load(x, source + index))
            if step < 0:
                continue
            tap_count = 0
            for tap_step in range(max(step - radius, 0), min(step + radius + 1, step_count)):
                for row in range(side):
                    for column in range(side):
                        offset = tap_step % length * plane_size + row * pitch + column * LANES
                        offsets[tap_count] = offset
                        tap_count += 1
            first_tap = (block * length + max(radius - step, 0)) * side * side
            for pixel in range(0, pixel_count, GROUP_SIZE):
                a = b = c = d = load(bias, block * LANES)
                i, j = corners[pixel], corners[pixel + 1]
                k, m = corners[pixel + 2], corners[pixel + 3]
                for tap in range(tap_count):
                    weight = load(weights, (first_tap + tap) * LANES)
                    offset = offsets[tap]
                    a = a + weight * load(planes, i + offset)
                    b = b + weight * load(planes, j + offset)
                    c = c + weight * load(planes, k + offset)
                    d = d + weight * load(planes, m + offset)
                index = ((step * block_count + block) * pixel_count + pixel) * LANES
                values = (a, b, c, d)
                total = total + _store_group(output, index, pixel_count - pixel, values, activation)
        store(sums, block * LANES, total)
