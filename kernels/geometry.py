"""Tables of which pixels a convolution or a resampling reads. They hold all of its geometry, so one kernel serves any.

Towards the finer of its two images, a strided convolution falls into phases: sets of target pixels that use the same
taps of the filter.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Size = tuple[int, int]


class Axis(NamedTuple):
    """A convolution's geometry along one axis."""

    kernel: int
    stride: int
    padding: int
    dilation: int


class Phase(NamedTuple):
    """The numbers of the taps, the source pixel that each reads for each target pixel, and those target pixels.

    Pixels are numbered through the whole batch, picture after picture. A pixel of -1 lies outside the picture.
    """

    taps: Tensor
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
def phases(axes: tuple[Axis, Axis], batch: int, source: Size, target: Size, up: bool) -> list[Phase]:
    """The phases of a convolution between pictures of these sizes. `up` transposes it."""
    result, pictures = [], np.arange(batch)[:, None, None]
    by_axis = (_axis_phases(*sides, up) for sides in zip(axes, source, target, strict=True))
    for (taps_y, reads_y, writes_y), (taps_x, reads_x, writes_x) in product(*by_axis):
        taps = np.add.outer(taps_y * axes[1].kernel, taps_x).ravel()
        writes = ((pictures * target[0] + writes_y[:, None]) * target[1] + writes_x).ravel()
        y, x = reads_y[:, None, None, :, None], reads_x[None, :, None, None, :]
        reads = np.where((y < 0) | (x < 0), -1, (pictures * source[0] + y) * source[1] + x)
        tables = (taps, reads.reshape(taps.size, writes.size), writes)
        result.append(Phase(*(torch.from_numpy(table.astype(np.int32)) for table in tables)))
    return result


class Terms(NamedTuple):
    """A sparse matrix: how many terms each row has, their columns, and their weights."""

    width: int
    places: Tensor
    weights: Tensor


def sparse(matrix: Tensor) -> Terms:
    width = int(matrix.count_nonzero(1).max())
    places = matrix.abs().topk(width).indices
    return Terms(width, places.flatten(), matrix.gather(1, places).flatten())
