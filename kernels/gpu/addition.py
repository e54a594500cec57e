"""The sum of two images."""

import triton
import triton.language as tl

from ..images import Image
from .program import Program, row_of, store_saturated

_BLOCK = 2048


@triton.jit
def _add(first: tl.tuple, second: tl.tuple, result: tl.tuple, values: tl.tensor, BLOCK: tl.constexpr) -> None:
    copy = tl.program_id(1)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < values
    total = tl.load(row_of(first, copy) + index, inside, 0.0).to(tl.float32)
    total += tl.load(row_of(second, copy) + index, inside, 0.0).to(tl.float32)
    store_saturated(row_of(result, copy) + index, total, inside)


def add(program: Program, first: Image, second: Image) -> Image:
    """The images' channels must lie alike."""
    result = first.like()
    for *terms, total in zip(first, second, result, strict=True):
        grid = (triton.cdiv(total.values, _BLOCK), program.copies)
        program.launch(_add, grid, *terms, total, total.values, BLOCK=_BLOCK)
    return result
