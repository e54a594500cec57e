"""Each image's gradient in chosen entries of a convolution's weight, without computing the others.

An entry is the inner product of a channel of the coarse image with a shifted channel of the fine one. Eight coarse
channels are computed as one vector, and a vector that holds no chosen entry is skipped.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...inversion.cpu.simd import floats, serial
from .vectors import BYTES, SUMS, WIDTH, add_multiples, load, store, zero_sums

Pair = tuple[int, int]


@serial
def _products(
    out: np.ndarray,
    fine: np.ndarray,
    coarse: np.ndarray,
    groups: np.ndarray,
    runs: np.ndarray,
    padded: np.ndarray,
    pad: Pair,
    stride: Pair,
) -> None:
    """A row of `groups` is the first of eight coarse channels, and then SUMS offsets into the padded fine image.

    That holds only the runs of eight channels that start at `runs`, or all channels if there are fewer than eight.
    """
    (count, height, width, outputs), kept = coarse.shape, padded.shape[2]
    packed = np.empty((height, width, WIDTH), np.float32)  # Eight channels without the gaps between them.
    own, base = np.int64(packed.ctypes.data), np.int64(padded.ctypes.data)
    for image in range(count):
        for y in range(fine.shape[1]):
            to, of = base + (y + pad[0]) * padded.strides[0] + pad[1] * kept * 4, np.int64(fine[image, y].ctypes.data)
            for _ in range(fine.shape[2]):
                for k in range(len(runs)):
                    store(to + k * BYTES, 0, (load(of + 4 * runs[k]),))
                for k in range(len(runs) * WIDTH, kept):
                    floats(to)[k] = floats(of)[k]
                to, of = to + kept * 4, of + fine.strides[2]
        for index in range(len(groups)):
            g = groups[index]
            if index == 0 or g[0] != groups[index - 1, 0]:
                of = np.int64(coarse[image].ctypes.data) + 4 * g[0]
                for pixel in range(height * width):
                    store(own + pixel * BYTES, 0, (load(of + pixel * outputs * 4),))
            sums, offsets = zero_sums(), (g[1], g[2], g[3], g[4], g[5], g[6], g[7], g[8], g[9], g[10])
            for y in range(height):
                at, line = base + y * stride[0] * padded.strides[0], own + y * width * BYTES
                for vector in range(line, line + width * BYTES, BYTES):
                    sums = add_multiples(sums, at, offsets, (load(vector),))
                    at += stride[1] * kept * 4
            store(np.int64(out[image, index].ctypes.data), BYTES, sums)
    packed[0, 0, 0] = 0  # Keeps it alive until here.


class Entries:
    """For the entries at `places`, which are indices into the weight by axis, and fine images of that `size`.

    The weight's first axis must be a multiple of eight.
    """

    def __init__(
        self, places: list[np.ndarray], size: Sequence[int], stride: Pair, padding: Pair, dilation: Pair
    ) -> None:
        output, channel, y, x = places
        (channels, height, width), self._runs = size, np.empty(0, np.int64)
        if channels >= WIDTH:
            starts = np.minimum(channel // WIDTH * WIDTH, channels - WIDTH)
            self._runs, run = np.unique(starts, return_inverse=True)
            channel, channels = run * WIDTH + channel - starts, len(self._runs) * WIDTH
        self._shape = (height + 2 * padding[0], width + 2 * padding[1], channels)
        self._geometry = padding, stride
        offsets = 4 * np.ravel_multi_index((y * dilation[0], x * dilation[1], channel), self._shape)
        groups: list[list[int]] = []
        self._columns = np.empty_like(offsets)
        for first in np.unique(output // WIDTH * WIDTH):
            own = output // WIDTH * WIDTH == first
            needed, ranks = np.unique(offsets[own], return_inverse=True)
            self._columns[own] = (len(groups) * SUMS + ranks) * WIDTH + output[own] % WIDTH
            groups += [[first, *some] for some in np.pad(needed, (0, -len(needed) % SUMS)).reshape(-1, SUMS)]
        self._groups = np.array(groups)

    def __call__(self, fine: Tensor, coarse: Tensor) -> Tensor:
        """(images, entries)"""
        images = (np.ascontiguousarray(each.numpy().transpose(0, 2, 3, 1)) for each in (fine, coarse))
        out = np.empty((len(fine), len(self._groups), SUMS * WIDTH), np.float32)
        _products(out, *images, self._groups, self._runs, np.zeros(self._shape, np.float32), *self._geometry)
        return torch.from_numpy(out.reshape(len(fine), -1).take(self._columns, 1))
