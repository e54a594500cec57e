"""The sum of two images."""

from typing import Any, NamedTuple

from ..images import Image
from .launches import Pointer, kernel, share_of
from .program import Program
from .simd import VECTOR, integers, load, store


class _Job(NamedTuple):
    first: Pointer
    second: Pointer
    result: Pointer
    planes: int
    pixels: int


@kernel(_Job)
def _add(jobs: Any, share: int, shares: int, scratch: int) -> None:
    job = jobs[0]
    for plane in range(job.planes):
        first, second, result = integers(job.first)[plane], integers(job.second)[plane], integers(job.result)[plane]
        for pixel in range(*share_of(job.pixels, share, shares)):
            store(result + pixel * VECTOR, load(first + pixel * VECTOR) + load(second + pixel * VECTOR))


def add(program: Program, first: Image, second: Image) -> Image:
    """The images' channels must lie alike."""
    result = first.like()
    program.launch(_add, _Job(first, second, result, first.planes, first.batch * first.pixels))
    return result
