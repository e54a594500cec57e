"""Moving values between torch's tensors and the kernels' layouts. torch's own strided copies are slower."""

import numpy as np
from torch import Tensor

from .simd import FLOAT, LANES, broadcast, floats, serial, store


@serial
def _gather(source: np.ndarray, places: np.ndarray, result: np.ndarray) -> None:
    for index in range(len(places)):
        result[index] = source[np.uint32(places[index])]


def gather(source: Tensor, places: Tensor, result: Tensor) -> Tensor:
    """result = source[places], for vectors. The places are not checked."""
    _gather(source.numpy(), places.numpy(), result.numpy())
    return result


@serial
def _to_planes(values: np.ndarray, first: int, copy_stride: int, plane_stride: int) -> None:
    copies, batch, channels, height, width = values.shape
    for copy in range(copies):
        for start in range(0, channels, LANES):
            at = first + (copy * copy_stride + start // LANES * plane_stride) * FLOAT
            for picture, y in np.ndindex(batch, height):
                for x in range(width):
                    store(at + x * LANES * FLOAT, broadcast(0))
                for lane in range(min(LANES, channels - start)):
                    for x in range(width):
                        floats(at)[x * LANES + lane] = values[copy, picture, start + lane, y, x]
                at += width * LANES * FLOAT


@serial
def _from_planes(values: np.ndarray, first: int, copy_stride: int, plane_stride: int) -> None:
    copies, batch, channels, height, width = values.shape
    for copy in range(copies):
        for start in range(0, channels, LANES):
            at = first + (copy * copy_stride + start // LANES * plane_stride) * FLOAT
            for picture, y in np.ndindex(batch, height):
                for lane in range(min(LANES, channels - start)):
                    for x in range(width):
                        values[copy, picture, start + lane, y, x] = floats(at)[x * LANES + lane]
                at += width * LANES * FLOAT


def copy_planes(memory: Tensor, values: Tensor, reading: bool) -> None:
    """Between a buffer's `memory` and (copies, batch, channels, height, width)."""
    if values.shape[:2] + values.shape[3:] != memory.shape[:4] or values.shape[2] > memory.shape[4:].numel():
        raise ValueError(f"Values of shape {tuple(values.shape)} do not fit the image that was planned.")
    copy = _from_planes if reading else _to_planes
    copy(values.detach().numpy(), memory.data_ptr(), memory.stride(0), memory.stride(4))
