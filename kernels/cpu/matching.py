"""The matching loss's sums and its derivative on a CPU. `gpu/matching.py` does the same on a GPU."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .simd import follow_torch_threads, parallel, serial

_BLOCK = 2048  # Entries summed in float32 before the sum moves to float64.
_PIECE = 32 * _BLOCK  # Layers are cut into pieces of this size, so that threads can share a copy.


@serial
def _piece_sums(gradient: np.ndarray, target: np.ndarray, sums: np.ndarray) -> None:
    for start in range(0, len(target), _BLOCK):
        g, t = gradient[start : start + _BLOCK], target[start : start + _BLOCK]
        gg = gt = dd = np.float32(0)
        for i in range(len(g)):
            gg += g[i] * g[i]
            gt += g[i] * t[i]
            dd += (g[i] - t[i]) * (g[i] - t[i])
        sums[0] += gg
        sums[1] += gt
        sums[2] += dd


@parallel
def _sums(gradients: np.ndarray, target: np.ndarray, pieces: np.ndarray, sums: np.ndarray) -> None:
    for part in prange(len(gradients) * len(pieces)):
        p, piece = divmod(np.int64(part), len(pieces))
        start, end = pieces[piece, 0], pieces[piece, 1]
        _piece_sums(gradients[p, start:end], target[start:end], sums[p, piece])


@serial
def _combine_layer(g: np.ndarray, t: np.ndarray, origin: np.ndarray, a: float, b: float) -> None:
    for i in range(len(g)):
        g[i] = a * g[i] + b * t[i]
    # Apart from the loop above, or the compiler may round the small terms into the origin one by one.
    for i in range(len(origin)):
        g[i] += origin[i]


@parallel
def _combine(
    gradients: np.ndarray, target: np.ndarray, pieces: np.ndarray, factors: np.ndarray, origin: np.ndarray
) -> None:
    for part in prange(len(gradients) * len(pieces)):
        p, piece = divmod(np.int64(part), len(pieces))
        a, b = factors[p, pieces[piece, 2], 0], factors[p, pieces[piece, 2], 1]
        for start in range(pieces[piece, 0], pieces[piece, 1], _BLOCK):
            end = min(start + _BLOCK, pieces[piece, 1])
            _combine_layer(gradients[p, start:end], target[start:end], origin[start:end], a, b)


class LayerPasses:
    def __init__(self, target: Tensor, sizes: Sequence[int]) -> None:
        follow_torch_threads()
        self._target = target.numpy()
        self._pieces = np.array(
            [
                (start, min(start + _PIECE, end), layer)
                for layer, (first, end) in enumerate(pairwise(np.cumsum([0, *sizes])))
                for start in range(first, max(end, first + 1), _PIECE)
            ]
        )
        self._first_pieces = np.searchsorted(self._pieces[:, 2], range(len(sizes)))

    def sums(self, gradients: Tensor) -> Tensor:
        sums = np.zeros((len(gradients), len(self._pieces), 3))
        _sums(gradients.numpy(), self._target, self._pieces, sums)
        return torch.from_numpy(np.add.reduceat(sums, self._first_pieces, axis=1))

    def combine(self, gradients: Tensor, factors: Tensor, origin: Tensor | None) -> None:
        shift = self._target[:0] if origin is None else origin.numpy()
        _combine(gradients.numpy(), self._target, self._pieces, factors.numpy(), shift)
