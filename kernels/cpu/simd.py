"""Vectors and raw addresses for numba.

LLVM vectorises simple loops, but it will not hold a block of sums in registers across one, which is what makes a
convolution fast. So the kernels work on explicit vectors of LANES floats, as wide as this CPU's registers. Addresses
and strides are plain integers, in bytes.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_jitable, register_model

from .. import NARROW

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = codegen.get_host_cpu_features()
# A product keeps ROWS x COLUMNS vectors of sums in registers. ROWS divides LANES.
LANES, ROWS = (16, 8) if "+avx512f" in _FEATURES else (8, 4) if "+avx" in _FEATURES else (4, 4)
if __name__.startswith(NARROW):
    LANES //= 2
COLUMNS = 3
FLOAT = 4
VECTOR = LANES * FLOAT
CACHE_LINE = 64


def named_apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """numba files compiled code under a function's file and name, which both imports of this package share."""
    function.__qualname__ += "_narrow" if __name__.startswith(NARROW) else ""
    return function


# Sums may be reordered and multiplications fused; NaN and infinity keep their meaning.
_OPTIONS = {"cache": True, "nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def serial(function: Callable[..., Any]) -> Any:
    return numba.njit(**_OPTIONS)(named_apart(function))


def parallel(function: Callable[..., Any]) -> Any:
    return numba.njit(parallel=True, **_OPTIONS)(named_apart(function))


# Code on vectors orders its own sums. A helper is compiled into the kernels that call it.
VECTOR_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}
helper: Callable[[Callable[..., Any]], Any] = register_jitable(no_cfunc_wrapper=True, **VECTOR_OPTIONS)


def follow_torch_threads() -> None:
    """Give the kernels as many threads as torch has."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # Starting numba's pool resets the OpenMP count, which torch shares.


@helper
def staggered(size: int) -> int:
    """A size rounded up to an odd number of cache lines, so that blocks of it do not compete for cache sets."""
    return (-(-size // CACHE_LINE) | 1) * CACHE_LINE


IR_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_IR_DOUBLES, _IR_MASK = ir.VectorType(ir.DoubleType(), LANES), ir.VectorType(ir.IntType(1), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, front_end_type: Any) -> None:
        super().__init__(manager, front_end_type, IR_VECTOR)


Vector = Any
_VECTOR, INTEGER = _VectorType(), types.int64


def operation(signature: Any, name: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that emits LLVM code callable from a kernel, which leaves out its first argument."""

    def register(emit: Callable[..., Any]) -> Any:
        key = name or emit
        infer_global(key, types.Function(type("Typing", (ConcreteTemplate,), {"key": key, "cases": [signature]})))
        lower_builtin(key, *signature.args)(
            lambda context, builder, _, values: emit(builder, *values) or context.get_dummy_value()
        )
        return emit

    return register


for _names, _emit in {"add iadd": ir.IRBuilder.fadd, "sub": ir.IRBuilder.fsub, "mul": ir.IRBuilder.fmul}.items():
    for _name in _names.split():
        operation(_VECTOR(_VECTOR, _VECTOR), getattr(operator, _name))(_emit)


def pointer(builder: Any, address: Any, kind: Any, offset: Any = 0) -> Any:
    offset = address.type(offset) if isinstance(offset, int) else offset
    first = builder.inttoptr(address, ir.IntType(8).as_pointer())
    return builder.bitcast(builder.gep(first, [offset]), kind.as_pointer())


def _indexable(element: Any, kind: Any) -> Any:
    """An operation that turns an address into something that can be indexed."""
    return operation(types.CPointer(element)(INTEGER))(lambda builder, address: pointer(builder, address, kind))


floats = _indexable(types.float32, ir.FloatType())
doubles = _indexable(types.float64, ir.DoubleType())
integers = _indexable(types.int64, ir.IntType(64))
pixel_numbers = _indexable(types.int32, ir.IntType(32))
shorts = _indexable(types.uint16, ir.IntType(16))


@operation(_VECTOR(INTEGER))
def load(builder: Any, address: Any, offset: Any = 0) -> Any:
    return builder.load(pointer(builder, address, IR_VECTOR, offset), align=FLOAT)


@operation(types.void(INTEGER, _VECTOR))
def store(builder: Any, address: Any, vector: Any, offset: Any = 0) -> None:
    builder.store(vector, pointer(builder, address, IR_VECTOR, offset), align=FLOAT)


@operation(types.void(INTEGER))
def prefetch(builder: Any, address: Any) -> None:
    """Start fetching a cache line. The address need not be valid."""
    line, flag = pointer(builder, address, ir.IntType(8)), ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [line.type, flag, flag, flag])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [line, flag(0), flag(3), flag(1)])  # For reading, into every level, and data.


@operation(types.void(INTEGER, _VECTOR))
def add_to_doubles(builder: Any, address: Any, vector: Any) -> None:
    """Add each lane to one of LANES sums in float64."""
    sums = pointer(builder, address, _IR_DOUBLES)
    builder.store(builder.fadd(builder.load(sums, align=8), builder.fpext(vector, _IR_DOUBLES)), sums, align=8)


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), LANES), picks))


@operation(_VECTOR(types.float32))
def broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.Constant(IR_VECTOR, None), value, ir.IntType(32)(0))
    return _shuffle(builder, vector, vector, [0] * LANES)


@operation(INTEGER(_VECTOR, _VECTOR))
def greater(builder: Any, first: Any, second: Any) -> Any:
    """An integer with a bit for each lane, set where the first vector is the greater."""
    return builder.zext(builder.bitcast(builder.fcmp_ordered(">", first, second), ir.IntType(LANES)), ir.IntType(64))


@operation(_VECTOR(INTEGER, _VECTOR, _VECTOR))
def where(builder: Any, bits: Any, first: Any, second: Any) -> Any:
    """The first vector in the lanes whose bits are set, and the second in the others."""
    return builder.select(builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), _IR_MASK), first, second)


@operation(types.void(INTEGER, INTEGER))
def transpose(builder: Any, target: Any, source: Any) -> None:
    """Write the transpose of a square of LANES vectors. Each round swaps one bit of the row with that of the lane."""
    rows = [load(builder, source, row * VECTOR) for row in range(LANES)]
    for bit in (1 << power for power in range(LANES.bit_length() - 1)):
        picks = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        rows = [
            _shuffle(builder, rows[row & ~bit], rows[row | bit], [pick + (row & bit) for pick in picks])
            for row in range(LANES)
        ]
    for row, vector in enumerate(rows):
        store(builder, target, vector, row * VECTOR)
