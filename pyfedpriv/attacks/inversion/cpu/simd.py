"""Raw addresses and register tiles for numba.

LLVM vectorises simple loops, but it will not hold a block of sums in registers across one, which is what makes a
convolution fast. A tile is such a block: ROWS x COLUMNS vectors of LANES floats, sized to this CPU's register file.
Addresses are plain integers, in bytes; offsets and strides count floats.
"""

from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, register_model

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = codegen.get_host_cpu_features()
LANES, ROWS = (16, 8) if "+avx512f" in _FEATURES else (8, 4) if "+avx" in _FEATURES else (4, 4)
COLUMNS = 3
SPAN = COLUMNS * LANES
FLOAT = 4

# Sums may be reordered and multiplications fused; NaN and infinity keep their meaning.
_OPTIONS = {"cache": True, "nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
serial: Callable[[Callable[..., Any]], Any] = numba.njit(**_OPTIONS)
parallel: Callable[[Callable[..., Any]], Any] = numba.njit(parallel=True, **_OPTIONS)


def follow_torch_threads() -> None:
    """Give the kernels as many threads as torch has."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # Starting numba's pool resets the OpenMP count, which torch shares.


_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, front_end_type: Any) -> None:
        super().__init__(manager, front_end_type, _VECTOR)


_TILE = types.UniTuple(_VectorType(), ROWS * COLUMNS)


def _pointer(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    offset = ir.Constant(address.type, offset) if isinstance(offset, int) else offset
    first = builder.inttoptr(address, ir.FloatType().as_pointer())
    return builder.bitcast(builder.gep(first, [offset]), kind.as_pointer())


def _load(builder: Any, address: Any, offset: Any) -> Any:
    return builder.load(_pointer(builder, address, offset, _VECTOR), align=FLOAT)


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, LANES), picks))


def _broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.Constant(_VECTOR, None), value, _INDEX(0))
    return _shuffle(builder, vector, vector, [0] * LANES)


def _multiply_add(builder: Any, tile: Any, row: Callable[[int], Any], columns: list[Any]) -> Any:
    signature = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    fused = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fmuladd.v{LANES}f32")
    for r in range(ROWS):
        left = row(r)
        for c, right in enumerate(columns):
            total = builder.call(fused, [left, right, builder.extract_value(tile, r * COLUMNS + c)])
            tile = builder.insert_value(tile, total, r * COLUMNS + c)
    return tile


@intrinsic
def floats(_: Any, address: Any) -> Any:
    """The address as something that can be indexed."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.int64), emit


@intrinsic
def copy_vector(_: Any, target: Any, source: Any, addend: Any) -> Any:
    """target[:LANES] = source[:LANES] + addend"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = builder.fadd(_load(builder, args[1], 0), _broadcast(builder, args[2]))
        builder.store(value, _pointer(builder, args[0], 0, _VECTOR), align=FLOAT)

    return types.void(types.int64, types.int64, types.float32), emit


@intrinsic
def zero_tile(_: Any) -> Any:
    """A tile of zeros."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(builder, [ir.Constant(_VECTOR, None)] * (ROWS * COLUMNS))

    return _TILE(), emit


@intrinsic
def row_offsets(_: Any, first: Any, limit: Any, stride: Any) -> Any:
    """(first + r) * stride for each row r of a tile. Rows that reach the limit repeat the last valid one."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, limit, stride = args
        last = builder.sub(limit, first.type(1))
        rows = [builder.add(first, first.type(r)) for r in range(ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, limit), row, last) for row in rows]
        return cgutils.pack_array(builder, [builder.mul(row, stride) for row in rows])

    return types.UniTuple(types.int64, ROWS)(types.int64, types.int64, types.int64), emit


@intrinsic
def add_outer(_: Any, tile: Any, left: Any, rows: Any, right: Any) -> Any:
    """tile[r, :] + left[rows[r]] * right[:SPAN]"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile, left, rows, right = args

        def row(r: int) -> Any:
            scalar = builder.load(_pointer(builder, left, builder.extract_value(rows, r), ir.FloatType()))
            return _broadcast(builder, scalar)

        return _multiply_add(builder, tile, row, [_load(builder, right, c * LANES) for c in range(COLUMNS)])

    return _TILE(_TILE, types.int64, rows, types.int64), emit


@intrinsic
def add_products(_: Any, tile: Any, left: Any, rows: Any, right: Any, columns: Any) -> Any:
    """tile[r, c] + left[rows[r]:][:LANES] * right[columns[c]:][:LANES]"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile, left, rows, right, columns = args
        vectors = [_load(builder, right, builder.extract_value(columns, c)) for c in range(COLUMNS)]
        return _multiply_add(builder, tile, lambda r: _load(builder, left, builder.extract_value(rows, r)), vectors)

    return _TILE(_TILE, types.int64, rows, types.int64, columns), emit


@intrinsic
def store_tile(_: Any, tile: Any, target: Any, rows: Any) -> Any:
    """target[rows[r]:][:SPAN] = tile[r, :]"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        tile, target, rows = args
        for r in range(ROWS):
            for c in range(COLUMNS):
                offset = builder.add(builder.extract_value(rows, r), target.type(c * LANES))
                vector = builder.extract_value(tile, r * COLUMNS + c)
                builder.store(vector, _pointer(builder, target, offset, _VECTOR), align=FLOAT)

    return types.void(_TILE, types.int64, rows), emit


@intrinsic
def store_sums(_: Any, tile: Any, target: Any) -> Any:
    """target[r * COLUMNS + c] = sum of the lanes of tile[r, c]. Writes whole vectors, so leave LANES to spare."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vectors = [builder.extract_value(args[0], i) for i in range(ROWS * COLUMNS)]
        even, odd = list(range(0, 2 * LANES, 2)), list(range(1, 2 * LANES, 2))
        for _ in range(LANES.bit_length() - 1):
            vectors += vectors[-1:] * (len(vectors) % 2)
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [builder.fadd(_shuffle(builder, a, b, even), _shuffle(builder, a, b, odd)) for a, b in pairs]
        for i, vector in enumerate(vectors):
            builder.store(vector, _pointer(builder, args[1], i * LANES, _VECTOR), align=FLOAT)

    return types.void(_TILE, types.int64), emit
