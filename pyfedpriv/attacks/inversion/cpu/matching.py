"""The matching loss's sums and its derivative on a CPU. `kernels/matching.py` does the same on a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .simd import parallel, serial

_BLOCK = 2048  # Entries summed in float32 before the sum moves to float64.


@serial
def _block_sums(g: np.ndarray, t: np.ndarray, sums: np.ndarray) -> None:
    gg = gt = dd = np.float32(0)
    for i in range(len(g)):
        gg += g[i] * g[i]
        gt += g[i] * t[i]
        dd += (g[i] - t[i]) * (g[i] - t[i])
    sums[0] += gg
    sums[1] += gt
    sums[2] += dd


@parallel
def _sums(gradients: np.ndarray, target: np.ndarray, edges: np.ndarray, sums: np.ndarray) -> None:
    for p in prange(len(gradients)):
        for layer in range(len(edges) - 1):
            for start in range(edges[layer], edges[layer + 1], _BLOCK):
                end = min(start + _BLOCK, edges[layer + 1])
                _block_sums(gradients[p, start:end], target[start:end], sums[p, layer])


@serial
def _combine_layer(g: np.ndarray, t: np.ndarray, origin: np.ndarray, a: float, b: float) -> None:
    for i in range(len(g)):
        g[i] = a * g[i] + b * t[i]
    # Apart from the loop above, or the compiler may round the small terms into the origin one by one.
    for i in range(len(origin)):
        g[i] += origin[i]


@parallel
def _combine(
    gradients: np.ndarray, target: np.ndarray, edges: np.ndarray, factors: np.ndarray, origin: np.ndarray
) -> None:
    for p in prange(len(gradients)):
        for layer in range(len(edges) - 1):
            a, b = factors[p, layer, 0], factors[p, layer, 1]
            for start in range(edges[layer], edges[layer + 1], _BLOCK):
                end = min(start + _BLOCK, edges[layer + 1])
                _combine_layer(gradients[p, start:end], target[start:end], origin[start:end], a, b)


class LayerPasses:
    def __init__(self, target: Tensor, sizes: Sequence[int]) -> None:
        self._target, self._edges = target.numpy(), np.cumsum([0, *sizes])

    def sums(self, gradients: Tensor) -> Tensor:
        sums = np.zeros((len(gradients), len(self._edges) - 1, 3))
        _sums(gradients.numpy(), self._target, self._edges, sums)
        return torch.from_numpy(sums)

    def combine(self, gradients: Tensor, factors: Tensor, origin: Tensor | None) -> None:
        shift = self._target[:0] if origin is None else origin.numpy()
        _combine(gradients.numpy(), self._target, self._edges, factors.numpy(), shift)
