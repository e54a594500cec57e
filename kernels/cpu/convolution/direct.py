"""The direct method, for any filter, stride, padding and dilation, and for transposed convolutions.

The tables of `geometry.py` say which pixel each tap reads, and the pixels are copied into a matrix a block at a time.
"""

from torch import Tensor
from torch.nn import functional

from ...geometry import Phase
from ..simd import ROWS, VECTOR, broadcast, helper, load, pixel_numbers, store, transpose
from .job import SQUARE, Job, output_of, write


def tables(phase: Phase) -> tuple[Tensor, Tensor]:
    """A phase's reads and writes, filled up to whole rows of a product.

    A last row of reads names no pixel. It serves a phase without taps, which must still write its bias.
    """
    filling = max(ROWS - len(phase.writes), -len(phase.writes) % ROWS)
    reads = functional.pad(phase.reads, (0, filling, 0, 1), value=-1)
    return reads.flatten(), functional.pad(phase.writes, (0, filling), value=-1)


@helper
def gather(plane: int, table: int, first: int, count: int, target: int, panel_stride: int) -> None:
    """Copy the pixels that part of a table names into panels."""
    for panel in range(count // ROWS):
        for row in range(ROWS):
            pixel = pixel_numbers(table)[first + panel * ROWS + row]
            value = broadcast(0) if pixel < 0 else load(plane + pixel * VECTOR)
            store(target + panel * panel_stride + row * VECTOR, value)


@helper
def scatter(job: Job, plane: int, first: int, count: int, sums: int) -> None:
    """Write the sums of some pixels to a plane of the target."""
    output = output_of(job, plane)
    for tile in range(count):
        pixel = pixel_numbers(job.writes)[first + tile]
        if pixel >= 0:
            write(output, pixel, load(sums + tile * VECTOR))


@helper
def copy_square(target: int, source: int, transposed: int) -> None:
    if transposed:
        transpose(target, source)
    else:
        for at in range(0, SQUARE, VECTOR):
            store(target + at, load(source + at))
