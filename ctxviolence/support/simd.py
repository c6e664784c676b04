"""Sixteen float32 lanes as a numba value.

numba's auto-vectorizer fails on loops that read and write a dozen rows of one array. With
this type the kernels are vectorized explicitly, and LLVM maps it to the CPU: one AVX-512 register,
two of AVX2 or four of NEON. Loads and stores are not bounds-checked.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

from ctxviolence.support.arrays import FloatArray

LANES = 16
Vector = Any
Accumulators = Any  # a tuple of columns, each a tuple with a vector per row
*_, _CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()
HAS_AVX512 = "+avx512f" in _CPU_FEATURES.split(",")

_IR_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x16")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _IR_VECTOR)


def allocate_aligned(*shape: int) -> FloatArray:
    """Return an uninitialised array that starts on a cache line, as its vectors then do."""
    size = math.prod(shape)
    block = np.empty(size + LANES, np.float32)
    offset = -block.ctypes.data // block.itemsize % LANES
    return block[offset : offset + size].reshape(shape)


def _shuffle_lanes(builder: Any, left: Any, right: Any, lanes: Sequence[int]) -> Any:
    order = ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes))
    return builder.shuffle_vector(left, right, order)


def _broadcast_scalar(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == _vector:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    first = builder.insert_element(ir.Constant(_IR_VECTOR, None), scalar, _INT32(0))
    return _shuffle_lanes(builder, first, first, [0] * LANES)


def _get_pointer(context: Any, builder: Any, argument_types: Any, arguments: Any) -> Any:
    data = context.make_array(argument_types[0])(context, builder, arguments[0]).data
    offset = context.cast(builder, arguments[1], argument_types[1], types.intp)
    return builder.bitcast(builder.gep(data, [offset]), _IR_VECTOR.as_pointer())


def _load_float(builder: Any, pointer: Any) -> Any:
    return builder.load(builder.bitcast(pointer, ir.FloatType().as_pointer()))


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Read the lanes that start `offset` floats into a C-contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, signature.args, arguments), align=4)

    return _vector(array, offset), emit


@intrinsic
def load_scalar(_: Any, array: Any, offset: Any) -> Any:
    """Read the float at `offset` in a C-contiguous array of any shape."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load_float(builder, _get_pointer(context, builder, signature.args, arguments))

    return types.float32(array, offset), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], _get_pointer(context, builder, signature.args, arguments), align=4
        )

    return types.void(array, offset, value), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to load the cache line at `offset` into the L2 cache. Any offset is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, signature.args, arguments)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, *[_INT32] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, _INT32(0), _INT32(2), _INT32(1)])  # read, locality, data

    return types.void(array, offset), emit


@intrinsic(prefer_literal=True)
def make_accumulators(_: Any, column_count: Any, row_count: Any) -> Any:
    """Return zeros for `add_outer_product`. The counts must be compile-time constants."""
    column_type = types.UniTuple(_vector, row_count.literal_value)
    result_type = types.UniTuple(column_type, column_count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return ir.Constant(context.get_value_type(result_type), None)

    return result_type(column_count, row_count), emit


@intrinsic
def add_outer_product(
    _: Any, sums: Any, scalars: Any, scalar_offset: Any, vectors: Any, vector_offset: Any
) -> Any:
    """Add to `sums[column][row]` the product of a scalar and a vector.

    They are at `scalar_offset + row * LANES` and `vector_offset + column * LANES`.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = arguments[0]
        scalar_base = _get_pointer(context, builder, signature.args[1:3], arguments[1:3])
        vector_base = _get_pointer(context, builder, signature.args[3:], arguments[3:])
        factors = [
            builder.load(builder.gep(vector_base, [_INT32(column)]), align=4)
            for column in range(sums.count)
        ]
        for row in range(sums.dtype.count):
            scalar = _load_float(builder, builder.gep(scalar_base, [_INT32(row)]))
            broadcast = _broadcast_scalar(context, builder, scalar, types.float32)
            for column, factor in enumerate(factors):
                product = builder.fmul(broadcast, factor, flags=["contract"])
                total = builder.extract_value(result, [column, row])
                total = builder.fadd(total, product, flags=["contract"])
                result = builder.insert_value(result, total, [column, row])
        return result

    return sums(sums, scalars, scalar_offset, vectors, vector_offset), emit


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _broadcast_scalar(context, builder, arguments[0], signature.args[0])

    return _vector(scalar), emit


@intrinsic
def sum_lanes(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        summed = arguments[0]
        for half in (8, 4, 2, 1):
            low = _shuffle_lanes(builder, summed, summed, range(half))
            summed = builder.fadd(
                low, _shuffle_lanes(builder, summed, summed, range(half, 2 * half))
            )
        return builder.extract_element(summed, _INT32(0))

    return types.float32(value), emit


@intrinsic
def to_int32_bits(_: Any, value: Any) -> Any:
    """Convert to int32 and keep the bits, for reading back through `view(np.int32)`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integers = builder.fptosi(arguments[0], ir.VectorType(_INT32, LANES))
        return builder.bitcast(integers, _IR_VECTOR)

    return _vector(value), emit


def _make_binary_intrinsic(instruction: Callable[[Any, Any, Any], Any]) -> Any:
    """Make a function of two vectors, or of a vector and a scalar, from one LLVM instruction."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(arguments, signature.args, strict=True)
            return instruction(
                builder, *(_broadcast_scalar(context, builder, *pair) for pair in pairs)
            )

        return _vector(left, right), emit

    return apply


def _make_unary_intrinsic(name: str) -> Any:
    @intrinsic
    def apply(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            function_type = ir.FunctionType(_IR_VECTOR, [_IR_VECTOR])
            full_name = f"llvm.{name}.v{LANES}f32"
            function = cgutils.get_or_insert_function(builder.module, function_type, full_name)
            return builder.call(function, arguments)

        return _vector(value), emit

    return apply


def _make_shuffle(lanes: Sequence[int]) -> Any:
    return _make_binary_intrinsic(lambda builder, a, b: _shuffle_lanes(builder, a, b, lanes))


def _make_deinterleave(run_length: int, parity: int) -> Any:
    """Make a function that joins two vectors and keeps every other run of lanes."""
    return _make_shuffle([lane for lane in range(2 * LANES) if lane // run_length % 2 == parity])


def _overload_operator(function: Callable[..., Any], name: str) -> None:
    apply = _make_binary_intrinsic(
        lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"])
    )

    @overload(function, strict=False)
    def _(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if _vector in (left, right) else None


even_lanes = _make_deinterleave(1, 0)
odd_lanes = _make_deinterleave(1, 1)
even_quarters = _make_deinterleave(4, 0)
odd_quarters = _make_deinterleave(4, 1)
# Each moves the lanes of its first argument by one, and fills the free lane from its second.
shift_lanes_up = _make_shuffle([LANES, *range(LANES - 1)])
shift_lanes_down = _make_shuffle(range(1, LANES + 1))
sqrt = _make_unary_intrinsic("sqrt")
floor = _make_unary_intrinsic("floor")
minimum = _make_binary_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b)
)
maximum = _make_binary_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)
_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")
