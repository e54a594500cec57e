"""Where the maxima of 2x2 windows lie. torch's own kernel is slow unless channels come last."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .simd import parallel, serial


@serial
def _row_maxima(top: np.ndarray, bottom: np.ndarray, first: int, out: np.ndarray) -> None:
    width = len(top)
    for i in range(len(out)):
        a, b, c, d = top[2 * i], top[2 * i + 1], bottom[2 * i], bottom[2 * i + 1]
        # Ties go to the first, as in torch.
        out[i] = first + 2 * i + (width + (d > c) if max(c, d) > max(a, b) else np.int64(b > a))


@parallel
def _maxima(planes: np.ndarray, out: np.ndarray) -> None:
    for plane in prange(len(planes)):
        for y in range(out.shape[1]):
            _row_maxima(planes[plane, 2 * y], planes[plane, 2 * y + 1], 2 * y * planes.shape[2], out[plane, y])


def maxima_2x2(x: Tensor) -> Tensor:
    """The indices that `max_pool2d(x, 2, return_indices=True)` gives."""
    out = torch.empty((*x.shape[:2], x.shape[2] // 2, x.shape[3] // 2), dtype=torch.int64)
    _maxima(x.detach().contiguous().flatten(0, 1).numpy(), out.flatten(0, 1).numpy())
    return out
