"""The small matrix products in which convolutions spend their time.

The left matrix lies in panels of ROWS x LANES floats, and is read one float at a time. The right matrix and the result
have up to COLUMNS columns, each a run of vectors. ROWS rows of the result stay in registers until they are complete.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..simd import (
    COLUMNS,
    FLOAT,
    INTEGER,
    IR_VECTOR,
    LANES,
    ROWS,
    VECTOR,
    broadcast,
    helper,
    load,
    operation,
    pointer,
    store,
)

PANEL = ROWS * VECTOR
_TERMS = 4  # Of a panel's sum over lanes, so many are taken at a time. Those that are only padding are left out.


def _product(depth: int, row_stride: int, depth_stride: int, padded: bool) -> Any:
    """The product for panels that have `depth` terms of each row's sum, at these distances in floats."""

    def emit(builder: Any, columns: int, *arguments: Any) -> None:
        result, result_stride, left, right, right_stride, panels, widths, adding = arguments
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(IR_VECTOR, [IR_VECTOR] * 3), f"llvm.fmuladd.v{LANES}f32"
        )

        def step(address: Any, count: Any, stride: Any) -> Any:
            return builder.add(address, builder.mul(count, address.type(stride) if isinstance(stride, int) else stride))

        places = list(product(range(ROWS), range(columns)))
        sums = {place: cgutils.alloca_once_value(builder, ir.Constant(IR_VECTOR, None)) for place in places}

        def add_terms(panel: Any, first: Any, count: int) -> None:
            for k in range(count):
                vectors = [load(builder, step(first, right_stride, column), k * VECTOR) for column in range(columns)]
                for row in range(ROWS):
                    at = pointer(builder, panel, ir.FloatType(), (row * row_stride + k * depth_stride) * FLOAT)
                    factor = broadcast(builder, builder.load(at))
                    for column, vector in enumerate(vectors):
                        total = sums[row, column]
                        builder.store(builder.call(fused, [factor, vector, builder.load(total)]), total)

        with cgutils.for_range(builder, panels) as loop:
            panel, first = step(left, loop.index, PANEL), step(right, loop.index, depth * VECTOR)
            if padded:
                width = builder.load(pointer(builder, step(widths, loop.index, 8), ir.IntType(64)))
                with cgutils.for_range_slice(builder, width.type(0), width, width.type(_TERMS)) as (lane, _):
                    add_terms(step(panel, lane, depth_stride * FLOAT), step(first, lane, VECTOR), _TERMS)
            else:
                add_terms(panel, first, depth)
        starts = [step(result, result_stride, column) for column in range(columns)]
        with builder.if_then(adding):
            for (row, column), total in sums.items():
                builder.store(builder.fadd(builder.load(total), load(builder, starts[column], row * VECTOR)), total)
        for (row, column), total in sums.items():
            store(builder, starts[column], builder.load(total), row * VECTOR)

    @operation(types.void(*[INTEGER] * 8, types.boolean))
    def multiply(builder: Any, columns: Any, *arguments: Any) -> None:
        for count in range(1, COLUMNS + 1):
            with builder.if_then(builder.icmp_signed("==", columns, columns.type(count))):
                emit(builder, count, *arguments)

    return multiply


# Both take the columns, the result, its column stride, left, right, its column stride, the panels, the address of their
# widths, and whether to add to the result.
sum_over_lanes = _product(LANES, LANES, 1, padded=True)
"""A panel is ROWS vectors. Each is a row, and the sum runs along them, as far as the panel's width."""
sum_over_vectors = _product(ROWS, 1, LANES, padded=False)
"""The transpose: ROWS neighbouring lanes are the rows, and the sum runs from vector to vector. It reads no widths."""


@helper
def next_columns(remaining: int) -> int:
    """How many columns to take at once. A single one is slow, so none is left over."""
    return COLUMNS - 1 if remaining == COLUMNS + 1 else min(COLUMNS, remaining)
