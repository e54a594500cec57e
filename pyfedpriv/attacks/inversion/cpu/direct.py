"""The direct method, for any filter, stride, padding and dilation, and for transposed convolutions.

Tables say which pixel each tap reads, and the pixels are copied into a matrix a block at a time. Towards the finer of
its two images, a strided convolution falls into phases: sets of target pixels that use the same taps.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .convolution_job import SQUARE, Job, output_of, write
from .simd import ROWS, VECTOR, broadcast, helper, integers, load, store, transpose


class Axis(NamedTuple):
    """A convolution's geometry along one axis."""

    kernel: int
    stride: int
    padding: int
    dilation: int


class Phase(NamedTuple):
    """The tables of a `Job`."""

    tap_numbers: Tensor
    reads: Tensor
    writes: Tensor


def _axis_phases(axis: Axis, source: int, target: int, up: bool) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    result, taps = [], np.arange(axis.kernel)
    reach = taps * axis.dilation - axis.padding
    for phase in range(axis.stride if up else 1):
        writes = np.arange(phase, target, axis.stride if up else 1)
        used = taps[(phase - reach) % axis.stride == 0] if up else taps
        reads = (writes - reach[used, None]) // axis.stride if up else writes * axis.stride + reach[:, None]
        result.append((used, np.where(reads < source, reads, -1), writes))
    return result


@lru_cache(maxsize=256)
def phases(axes: tuple[Axis, Axis], source: tuple[int, int], target: tuple[int, int], up: bool) -> list[Phase]:
    """The phases of a convolution between images of these sizes. `up` transposes it."""
    result = []
    for (taps_y, reads_y, writes_y), (taps_x, reads_x, writes_x) in product(
        *(_axis_phases(*each, up) for each in zip(axes, source, target, strict=True))
    ):
        taps, writes = np.add.outer(taps_y * axes[1].kernel, taps_x), np.add.outer(writes_y * target[1], writes_x)
        y, x = reads_y[:, None, :, None], reads_x[None, :, None, :]
        reads = np.where((y < 0) | (x < 0), -1, y * source[1] + x).reshape(taps.size, writes.size)
        filling = max(ROWS - writes.size, -writes.size % ROWS)
        pixels = np.pad(np.vstack([writes.ravel(), reads]), ((0, 1), (0, filling)), constant_values=-1)
        # The last row reads nothing. It serves a phase without taps, which must still write its bias.
        result.append(Phase(*(torch.from_numpy(table.ravel()) for table in (taps, pixels[1:], pixels[0]))))
    return result


@helper
def gather(plane: int, table: int, first: int, count: int, target: int, panel_stride: int) -> None:
    """Copy the pixels that part of a table names into panels."""
    for panel in range(count // ROWS):
        for row in range(ROWS):
            pixel = integers(table)[first + panel * ROWS + row]
            value = broadcast(0) if pixel < 0 else load(plane + pixel * VECTOR)
            store(target + panel * panel_stride + row * VECTOR, value)


@helper
def scatter(job: Job, plane: int, first: int, count: int, sums: int) -> None:
    """Write the sums of some pixels to a plane of the target."""
    output = output_of(job, plane)
    for tile in range(count):
        pixel = integers(job.writes)[first + tile]
        if pixel >= 0:
            write(output, pixel, load(sums + tile * VECTOR))


@helper
def copy_square(target: int, source: int, transposed: int) -> None:
    if transposed:
        transpose(target, source)
    else:
        for at in range(0, SQUARE, VECTOR):
            store(target + at, load(source + at))
