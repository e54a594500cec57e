"""Vectors of eight channels for numba, which can be added, subtracted and multiplied by a number.

Addresses are plain integers, in bytes. The inversion's vectors are as wide as the CPU's registers, as it pads its
images to fit. Here the images are torch's own, and eight divides the width of nearly any layer.
"""

import operator
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from ...inversion.cpu.simd import operation, pointer

WIDTH = 8
BYTES = 4 * WIDTH
SUMS = 10  # Vectors that a loop adds to at once: enough to hide an addition's latency, and they fit 16 registers.

_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_FUSED = ("contract",)  # A multiplication may fuse with an addition.


class _Channels(types.Type):
    def __init__(self) -> None:
        super().__init__(name="channels")


@register_model(_Channels)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, front_end_type: Any) -> None:
        super().__init__(manager, front_end_type, _FLOATS)


_VECTOR = _Channels()
_SUMS = types.UniTuple(_VECTOR, SUMS)


def _repeated(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.Constant(_FLOATS, None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), None))


@operation(_VECTOR())
def zero(builder: Any) -> Any:
    return ir.Constant(_FLOATS, None)


@operation(_VECTOR(types.int64))
def load(builder: Any, address: Any) -> Any:
    return builder.load(pointer(builder, address, _FLOATS), align=4)


@intrinsic
def store(_: Any, address: Any, step: Any, vectors: Any) -> Any:
    """Write a tuple of vectors, each `step` bytes after the one before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for index, vector in enumerate(cgutils.unpack_tuple(builder, args[2])):
            builder.store(
                vector, pointer(builder, args[0], _FLOATS, builder.mul(args[1], args[1].type(index))), align=4
            )

    return types.void(types.int64, types.int64, vectors), emit


@intrinsic
def zero_sums(_: Any) -> Any:
    return _SUMS(), lambda context, builder, *_: cgutils.pack_array(builder, [ir.Constant(_FLOATS, None)] * SUMS)


@intrinsic
def add_multiples(_: Any, sums: Any, address: Any, offsets: Any, vectors: Any) -> Any:
    """The sums, plus each of the vectors in turn times each of the floats at address + offsets."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        totals, places, rights = (cgutils.unpack_tuple(builder, args[index]) for index in (0, 2, 3))
        for k, offset in enumerate(places):
            factor = _repeated(builder, builder.load(pointer(builder, args[1], ir.FloatType(), offset)))
            for at, right in zip(range(k, SUMS, len(places)), rights, strict=True):
                totals[at] = builder.fadd(totals[at], builder.fmul(factor, right, flags=_FUSED), flags=_FUSED)
        return cgutils.pack_array(builder, totals)

    return _SUMS(_SUMS, types.int64, types.UniTuple(types.int64, SUMS // len(vectors)), vectors), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start fetching this address into the second-level cache. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        given = [pointer(builder, args[0], ir.IntType(8)), *map(ir.IntType(32), (0, 2, 1))]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in given])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), given)

    return types.void(types.int64), emit


operation(_VECTOR(_VECTOR, _VECTOR), operator.add)(partial(ir.IRBuilder.fadd, flags=_FUSED))
operation(_VECTOR(_VECTOR, _VECTOR), operator.sub)(partial(ir.IRBuilder.fsub, flags=_FUSED))


@operation(_VECTOR(types.float64, _VECTOR), operator.mul)
def _scaled(builder: Any, number: Any, vector: Any) -> Any:
    return builder.fmul(_repeated(builder, builder.fptrunc(number, ir.FloatType())), vector, flags=_FUSED)
