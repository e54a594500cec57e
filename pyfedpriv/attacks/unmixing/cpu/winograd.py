"""3x3 convolutions with a quarter of the multiplications: Winograd's F(4x4, 3x3), as in Lavin and Gray (2016).

Each tile of 4x4 outputs depends on 6x6 inputs d. With g a filter, the tile is A' [(G g G') * (B' d B)] A, where * is
elementwise. Summed over the input channels, that is one matrix product for each of the 36 places. Unmixing never
changes the weights, so G g G' is computed once. The inversion's kernels, whose weights differ by prior, cannot.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...inversion.cpu.simd import helper, serial
from .vectors import BYTES, SUMS, WIDTH, add_multiples, load, prefetch, store, zero, zero_sums

GROWTH = 8  # How much larger the transformed weights are: 36 places for 9, and once for each direction.
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_CACHED_WEIGHTS = 2**21  # Bytes. Larger weights come from memory, so more tiles share each reading of them.
_RUNS_FROM_MEMORY = 4
_RUN = SUMS * BYTES  # Scratch memory holds runs of SUMS tiles, as [place][run][channel // 8][tile][channel % 8].
_TILES = tuple(range(0, _RUN, BYTES))
_HALF, _HALF_TILES, _PAIR = SUMS // 2, _TILES[: SUMS // 2], 2 * WIDTH


@helper
def _spread(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> Any:
    """B' d"""
    a, b, c, e = d4 - 4.0 * d2, d3 - 4.0 * d1, d4 - d2, d3 - d1
    return 4.0 * d0 + (a - d2), a + b, a - b, c + 2.0 * e, c - 2.0 * e, (d5 - d3) - 4.0 * e


@helper
def _gathered(at: int, step: int) -> Any:
    """A' m, for six vectors in memory."""
    m1, m2, m3, m4 = load(at + step), load(at + 2 * step), load(at + 3 * step), load(at + 4 * step)
    a, b, c, e = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return load(at) + a + c, b + 2.0 * e, a + 4.0 * c, load(at + 5 * step) + b + 8.0 * e


@helper
def _read_tile(
    corner: int, pixel: int, line: int, y: int, x: int, height: int, width: int, to: int, place: int, spare: int
) -> None:
    """B' d B for all channels of the 6x6 pixels from (y, x) on, which lies at `corner`. Beyond the image lies 0."""
    for channel in range(0, pixel, BYTES):
        for j in range(6):
            at, end = corner + j * pixel + channel, height - y if 0 <= x + j < width else 0
            column = _spread(
                load(at) if end > 0 and y >= 0 else zero(),
                load(at + line) if end > 1 else zero(),
                load(at + 2 * line) if end > 2 else zero(),
                load(at + 3 * line) if end > 3 else zero(),
                load(at + 4 * line) if end > 4 else zero(),
                load(at + 5 * line) if end > 5 else zero(),
            )
            store(spare + j * BYTES, 6 * BYTES, column)
        for i in range(6):
            at = spare + 6 * i * BYTES
            row = _spread(
                load(at),
                load(at + BYTES),
                load(at + 2 * BYTES),
                load(at + 3 * BYTES),
                load(at + 4 * BYTES),
                load(at + 5 * BYTES),
            )
            store(to + 6 * i * place + channel * SUMS, place, row)


@helper
def _write_tile(corner: int, pixel: int, line: int, rows: int, columns: int, of: int, place: int, spare: int) -> None:
    """A' m A for all channels, as far as the image has rows and columns left."""
    for channel in range(0, pixel, BYTES):
        for j in range(6):
            store(spare + j * BYTES, 6 * BYTES, _gathered(of + j * place + channel * SUMS, 6 * place))
        for i in range(min(4, rows)):
            row, at = _gathered(spare + 6 * i * BYTES, BYTES), corner + i * line + channel
            if columns >= 4:
                store(at, pixel, row)
            else:
                for j in range(columns):
                    store(at + j * pixel, 0, (row[j],))


@helper
def _multiply(to: int, of: int, weights: int, inputs: int) -> None:
    """Eight output channels of one run of tiles, at one place."""
    sums = zero_sums()
    for at in range(of, of + inputs // WIDTH * _RUN, _RUN):
        for k in range(WIDTH):
            sums = add_multiples(sums, at + 4 * k, _TILES, (load(weights + k * BYTES),))
        weights += WIDTH * BYTES
    store(to, BYTES, sums)


@helper
def _multiply_pair(to: int, of: int, weights: int, inputs: int) -> None:
    """Sixteen output channels, which need fewer loads for each product. Meanwhile the next weights are fetched."""
    ahead = weights + inputs * 2 * BYTES
    for half in range(0, _RUN, _HALF * BYTES):
        sums, own = zero_sums(), weights
        for at in range(of + half, of + inputs // WIDTH * _RUN, _RUN):
            for line in range(0, WIDTH * BYTES, 64):
                prefetch(ahead + line)
            for k in range(WIDTH):
                pair = load(own + 2 * k * BYTES), load(own + (2 * k + 1) * BYTES)
                sums = add_multiples(sums, at + 4 * k, _HALF_TILES, pair)
            own, ahead = own + 2 * WIDTH * BYTES, ahead + WIDTH * BYTES
        store(to + half, BYTES, sums[:_HALF])
        store(to + half + _RUN, BYTES, sums[_HALF:])


@serial
def _convolve(
    target: int, source: int, weights: int, count: int, height: int, width: int, inputs: int, outputs: int, runs: int
) -> None:
    down, across, run_in, run_out = (height + 3) // 4, (width + 3) // 4, inputs * 4 * SUMS, outputs * 4 * SUMS
    place_in, place_out = runs * run_in + 64, runs * run_out + 64  # A cache line more keeps places in different sets.
    scratch = np.zeros(36 * (place_in + place_out + BYTES) + 64, np.uint8)
    before = (np.int64(scratch.ctypes.data) + 63) // 64 * 64
    after = before + 36 * place_in
    spare = after + 36 * place_out
    for first in range(0, count * down * across, runs * SUMS):
        tiles = min(runs * SUMS, count * down * across - first)
        for t in range(tiles):
            image, y, x = (
                (first + t) // across // down,
                (first + t) // across % down * 4 - 1,
                (first + t) % across * 4 - 1,
            )
            corner, to = (
                source + ((image * height + y) * width + x) * inputs * 4,
                before + t // SUMS * run_in + t % SUMS * BYTES,
            )
            _read_tile(corner, inputs * 4, width * inputs * 4, y, x, height, width, to, place_in, spare)
        for place in range(36):
            for channel in range(0, outputs, WIDTH if outputs % _PAIR else _PAIR):
                own = weights + (place * outputs + channel) * inputs * 4
                for run in range((tiles + SUMS - 1) // SUMS):
                    to = after + place * place_out + run * run_out + channel * 4 * SUMS
                    if outputs % _PAIR:
                        _multiply(to, before + place * place_in + run * run_in, own, inputs)
                    else:
                        _multiply_pair(to, before + place * place_in + run * run_in, own, inputs)
        for t in range(tiles):
            image, y, x = (first + t) // across // down, (first + t) // across % down * 4, (first + t) % across * 4
            corner, of = (
                target + ((image * height + y) * width + x) * outputs * 4,
                after + t // SUMS * run_out + t % SUMS * BYTES,
            )
            _write_tile(corner, outputs * 4, width * outputs * 4, height - y, width - x, of, place_out, spare)
    scratch[0] = 0  # Keeps it alive until here.


def transformed(weight: Tensor) -> tuple[Tensor, Tensor]:
    """G g G' for the forward and the backward pass, each as [place][output // n][input][output % n], n = 8 or 16."""

    def one(filters: Tensor, g: np.ndarray) -> Tensor:
        packed = (
            filters.unflatten(0, (-1, WIDTH if len(filters) % _PAIR else _PAIR))
            .permute(3, 4, 0, 2, 1)
            .flatten(0, 1)
            .contiguous()
        )
        # NumPy asks for huge pages, which make fresh memory several times cheaper.
        result = torch.from_numpy(np.empty((36, *packed.shape[1:]), np.float32))
        torch.mm(torch.from_numpy(np.kron(g, g)).float(), packed.flatten(1), out=result.flatten(1))
        return result

    return one(weight, _G), one(weight.transpose(0, 1), _G[:, ::-1])


def _convolved(x: Tensor, weights: Tensor) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    (count, inputs, height, width), outputs = x.shape, weights.shape[1] * weights.shape[3]
    result = torch.empty((count, outputs, height, width), dtype=x.dtype, memory_format=torch.channels_last)
    runs = 1 if weights.nbytes <= _CACHED_WEIGHTS else _RUNS_FROM_MEMORY
    _convolve(result.data_ptr(), x.data_ptr(), weights.data_ptr(), count, height, width, inputs, outputs, runs)
    return result


class Winograd(torch.autograd.Function):
    """`conv2d(x, weight, padding=1)` for float32 images, from `transformed(weight)`. Only x has a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: tuple[Tensor, Tensor]) -> Tensor:
        ctx.weights = weights[1]
        return _convolved(x, weights[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _convolved(gradient, ctx.weights), None
