"""Total variation and its derivative on a CPU. `gpu/total_variation.py` does the same on a GPU."""

import numpy as np
from torch import Tensor

from .simd import serial


@serial
def _add_differences(
    first: np.ndarray, second: np.ndarray, to_first: np.ndarray, to_second: np.ndarray, scale: float
) -> float:
    total = np.float32(0)
    for i in range(len(second)):
        total += abs(first[i] - second[i])
        to_first[i] += scale * np.sign(first[i] - second[i])
    for i in range(len(second)):
        to_second[i] -= scale * np.sign(first[i] - second[i])
    return float(total * scale)


@serial
def _total_variation(images: np.ndarray, gradient: np.ndarray, scale: float, values: np.ndarray) -> None:
    for p, channel, y in np.ndindex(images.shape[:3]):
        x, g = images[p, channel], gradient[p, channel]
        values[p] += _add_differences(x[y], x[y, 1:], g[y], g[y, 1:], scale)
        if y:
            values[p] += _add_differences(x[y - 1], x[y], g[y - 1], g[y], scale)


def add_total_variation(images: Tensor, gradient: Tensor, weight: float) -> Tensor:
    values = images.new_zeros(len(images))
    _total_variation(images.numpy(), gradient.numpy(), np.float32(weight / images[0].numel()), values.numpy())
    return values
