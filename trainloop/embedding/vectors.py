"""Lets kernels compute on table rows as LLVM vectors, which stay in registers on any instruction set.

``row_at(address, dim, dtype)`` is a row whose width and type are known when the kernel is compiled. Kernels go over it
with ``for column in columns(row)``, which takes one turn unless the row is very wide. ``load(row, column)`` is a
float32 vector, and vectors take ``+ - * /`` with each other and with numbers.
"""

from __future__ import annotations

import operator
import random
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from trainloop.embedding.memory import CACHE_LINE
from trainloop.embedding.pointers import call_llvm, instruction

_MOST_LANES = 128
_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_STORED_AS = {"float32": (_F32, 4), "float16": (ir.HalfType(), 2), "bfloat16": (_I16, 2)}


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


class _Row(types.Type):
    def __init__(self, dim: int, dtype: str) -> None:
        self.dim, self.dtype = dim, dtype
        self.element, self.itemsize = _STORED_AS[dtype]
        self.lanes = min(dim, _MOST_LANES)
        super().__init__(f"Row({dim}, {dtype})")


register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, ir.VectorType(_F32, kind.lanes)))
register_model(_Row)(lambda manager, kind: models.PrimitiveModel(manager, kind, _I64))


@instruction
def row_at(_: Any, address: Any, dim: Any, dtype: Any) -> Any:
    """The row at an address. ``dim`` and ``dtype`` must be constants."""
    return _Row(dim.literal_value, dtype.literal_value)(types.int64, dim, dtype), lambda _, __, ___, args: args[0]


@instruction
def nth(_: Any, row: Any, index: Any) -> Any:
    """Row number ``index`` of the contiguous matrix that starts with ``row``."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.add(args[0], builder.mul(args[1], _I64(row.dim * row.itemsize)))

    return row(row, types.int64), emit


@instruction
def floats_at(_: Any, address: Any, like: Any) -> Any:
    """The float32 row at an address, as wide as the row ``like``."""
    return _Row(like.dim, "float32")(types.int64, like), lambda _, __, ___, args: args[0]


@instruction
def width(_: Any, row: Any) -> Any:
    """The number of elements in a row."""
    return types.int64(row), lambda *_: _I64(row.dim)


@instruction
def columns(_: Any, row: Any) -> Any:
    """The first column of each vector of a row."""

    def emit(context: Any, builder: Any, signature: Any, _: Any) -> Any:
        span = context.make_helper(builder, signature.return_type)
        span.start, span.stop, span.step = _I64(0), _I64(row.dim), _I64(row.lanes)
        return span._getvalue()

    return types.range_state64_type(row), emit


@instruction
def zeros(_: Any, row: Any) -> Any:
    """A vector of zeros that fits the row."""
    return _Vector(row.lanes)(row), lambda *_: ir.VectorType(_F32, row.lanes)(None)


@instruction
def load(_: Any, row: Any, column: Any) -> Any:
    """The vector that starts at a column. Lanes past the end of the row are zero."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        slot = cgutils.alloca_once(builder, ir.VectorType(row.element, row.lanes))

        def read(at: Any, _: int) -> None:
            builder.store(_resize(builder, builder.load(at, align=1), row.lanes), slot)

        _access(builder, row, args[0], args[1], read)
        stored, floats = builder.load(slot), ir.VectorType(_F32, row.lanes)
        if row.dtype == "bfloat16":
            bits = builder.zext(stored, ir.VectorType(_I32, row.lanes))
            return builder.bitcast(builder.shl(bits, _filled(bits, 16)), floats)
        return builder.fpext(stored, floats) if row.dtype == "float16" else stored

    return _Vector(row.lanes)(row, types.int64), emit


@instruction
def store(_: Any, row: Any, column: Any, vector: Any, seed: Any) -> Any:
    """Write a vector from a column on. A 16-bit row rounds it up or down at random, as ``seed`` decides."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        address, start, value, key = args
        if row.dtype != "float32":
            rounded = _round_to_bfloat16 if row.dtype == "bfloat16" else _round_to_float16
            value = rounded(builder, value, _noise(builder, key, start, row.lanes))
        _access(
            builder, row, address, start, lambda at, lanes: builder.store(_resize(builder, value, lanes), at, align=1)
        )

    return types.void(row, types.int64, vector, types.int64), emit


@instruction
def prefetch(_: Any, row: Any, column: Any) -> Any:
    """Start fetching each cache line of the vector at a column. This is harmless at any address."""
    size, row_size = row.lanes * row.itemsize, row.dim * row.itemsize
    straddles = row_size % CACHE_LINE and CACHE_LINE % row_size

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        start = builder.add(args[0], builder.mul(args[1], _I64(row.itemsize)))
        for offset in [*range(0, size, CACHE_LINE), *([size - 1] if straddles else [])]:
            line = builder.inttoptr(builder.add(start, _I64(offset)), cgutils.voidptr_t)
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))

    return types.void(row, types.int64), emit


@instruction
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{vector.lanes}f32"
        return call_llvm(builder, name, _F32, _F32(-0.0), args[0], fastmath=("reassoc",))

    return types.float32(vector), emit


@instruction
def sqrt(_: Any, vector: Any) -> Any:
    """The square root of each lane."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return call_llvm(builder, f"llvm.sqrt.v{vector.lanes}f32", args[0].type, args[0])

    return vector(vector), emit


@instruction
def clamp(_: Any, vector: Any, limit: Any) -> Any:
    """Each lane held within ``limit`` of zero. NaN stays NaN."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        value = args[0]
        for beyond, bound in ((">", args[1]), ("<", builder.fneg(args[1]))):
            bounds = _broadcast(builder, bound, vector.lanes)
            value = builder.select(builder.fcmp_ordered(beyond, value, bounds), bounds, value)
        return value

    return vector(vector, types.float32), emit


def _define_arithmetic(operation: Callable[..., Any], opcode: str) -> None:
    def result_type(left: Any, right: Any) -> Any:
        return next((kind for kind in (left, right) if isinstance(kind, _Vector)), None)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = signature.return_type.lanes
        operands = [
            arg
            if isinstance(kind, _Vector)
            else _broadcast(builder, context.cast(builder, arg, kind, types.float32), lanes)
            for arg, kind in zip(args, signature.args, strict=True)
        ]
        return getattr(builder, opcode)(*operands, flags=("contract",))

    type_callable(operation)(lambda _: result_type)
    for kinds in ((_Vector, _Vector), (_Vector, types.Float), (types.Float, _Vector)):
        lower_builtin(operation, *kinds)(emit)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.iadd, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")


def _access(builder: Any, row: _Row, address: Any, column: Any, touch: Callable[[Any, int], object]) -> None:
    """Emit ``touch(pointer, lanes)`` for the vector at a column, which is shorter if it is the last of a wide row."""
    start = builder.add(address, builder.mul(column, _I64(row.itemsize)))

    def touch_lanes(lanes: int) -> None:
        touch(builder.inttoptr(start, ir.VectorType(row.element, lanes).as_pointer()), lanes)

    rest = row.dim % row.lanes
    if not rest:
        touch_lanes(row.lanes)
        return
    with builder.if_else(builder.icmp_signed("<", column, _I64(row.dim - rest))) as (whole, last):
        with whole:
            touch_lanes(row.lanes)
        with last:
            touch_lanes(rest)


def _resize(builder: Any, vector: Any, lanes: int) -> Any:
    have = vector.type.count
    picks = ir.VectorType(_I32, lanes)([min(lane, have) for lane in range(lanes)])
    return vector if lanes == have else builder.shuffle_vector(vector, vector.type(None), picks)


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_I32, lanes)(None))


def _filled(like: Any, number: float) -> Any:
    return like.type([number] * like.type.count)


def _noise(builder: Any, key: Any, column: Any, lanes: int) -> Any:
    """Random high bits for each lane: a random key times an odd number that is the column's own."""
    bits = _broadcast(builder, builder.trunc(builder.mul(key, builder.or_(column, _I64(1))), _I32), lanes)
    draw = random.Random(0).getrandbits
    return builder.mul(bits, bits.type([draw(31) | 1 for _ in range(lanes)]))


def _drop_bits(builder: Any, value: Any, noise: Any, dropped: int) -> Any:
    """Clear the low bits of floats, with a carry whose chance is their share: on average nothing is lost."""
    bits = builder.add(builder.bitcast(value, noise.type), builder.lshr(noise, _filled(noise, 32 - dropped)))
    rounded = builder.bitcast(builder.and_(bits, _filled(bits, -1 << dropped)), value.type)
    return builder.select(builder.fcmp_unordered("uno", value, value), value, rounded)


def _round_to_bfloat16(builder: Any, value: Any, noise: Any) -> Any:
    bits = builder.bitcast(_drop_bits(builder, value, noise, 16), noise.type)
    return builder.trunc(builder.lshr(bits, _filled(bits, 16)), ir.VectorType(_I16, value.type.count))


def _round_to_float16(builder: Any, value: Any, noise: Any) -> Any:
    # Below its smallest normal number, float16 is spaced as it is just above. So such values are rounded up there.
    lanes, normal = value.type.count, _filled(value, 2.0**-14)
    small = builder.fcmp_ordered("<", call_llvm(builder, f"llvm.fabs.v{lanes}f32", value.type, value), normal)
    signed_normal = call_llvm(builder, f"llvm.copysign.v{lanes}f32", value.type, normal, value)
    lift = builder.select(small, signed_normal, value.type(None))
    rounded = builder.fsub(_drop_bits(builder, builder.fadd(value, lift), noise, 13), lift)
    return builder.fptrunc(rounded, ir.VectorType(ir.HalfType(), lanes))
