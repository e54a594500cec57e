"""The maxima of 2x2 windows, and their gradient. Ties go to the first pixel, as in torch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..images import Image
from .program import Program, Rows, row_of
from .tiles import this_tile, tiling


@triton.jit
def _pool(
    fine: tl.tuple,
    coarse: tl.tuple,
    choices: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    REPLAY: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """coarse = the chosen corner of each window of a fine picture of that size"""
    columns, pixels = width // 2, height // 2 * (width // 2)
    copy, picture, pixel, channel = this_tile(pixels, TILE_PIXELS, TILE_CHANNELS)
    inside, at = pixel < pixels, (picture * pixels + pixel) * CHANNELS + channel
    window = row_of(fine, copy) + ((picture * height + pixel // columns * 2) * width + pixel % columns * 2) * CHANNELS
    best = tl.load(window + channel, inside, 0.0)
    choice = tl.load(row_of(choices, copy) + at, inside, 0) if REPLAY else tl.zeros(best.shape, tl.int8)
    for corner in tl.static_range(1, 4):
        value = tl.load(window + (corner // 2 * width + corner % 2) * CHANNELS + channel, inside, 0.0)
        if not REPLAY:
            choice = tl.where(value > best, corner, choice).to(tl.int8)
        best = tl.where(choice == corner, value, best)
    if not REPLAY:
        tl.store(row_of(choices, copy) + at, choice, inside)
    tl.store(row_of(coarse, copy) + at, best, inside)


@triton.jit
def _unpool(
    fine: tl.tuple,
    coarse: tl.tuple,
    choices: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """fine = coarse at the chosen corners, and zero elsewhere. An odd side's last pixels lie in no window."""
    copy, picture, pixel, channel = this_tile(height * width, TILE_PIXELS, TILE_CHANNELS)
    y, x = pixel // width, pixel % width
    in_window = (y // 2 < height // 2) & (x // 2 < width // 2)
    at = ((picture * (height // 2) + y // 2) * (width // 2) + x // 2) * CHANNELS + channel
    chosen = tl.load(row_of(choices, copy) + at, in_window, 0) == y % 2 * 2 + x % 2
    value = tl.load(row_of(coarse, copy) + at, in_window, 0.0)
    places = row_of(fine, copy) + (picture * height * width + pixel) * CHANNELS + channel
    tl.store(places, tl.where(chosen, value, tl.zeros_like(value)), y < height)


class Pooling:
    """Adds one layer's passes to a program. It follows the choices of `replayed`, if that is given."""

    def __init__(self, program: Program, x: Image, replayed: "Pooling | None" = None) -> None:
        self._program, self._x, self._replays = program, x, replayed is not None
        self._y = x.like((x.size[0] // 2, x.size[1] // 2))
        shapes = [(program.copies, buffer.values) for buffer in self._y]
        self._choices: list[Tensor] = (
            replayed._choices
            if replayed
            else [torch.zeros(shape, dtype=torch.int8, device=program.device) for shape in shapes]
        )

    def forward(self) -> Image:
        for fine, coarse, choices in zip(self._x, self._y, self._choices, strict=True):
            grid, tile = tiling(self._program, coarse)
            self._program.launch(_pool, grid, fine, coarse, Rows(choices), *self._x.size, REPLAY=self._replays, **tile)
        return self._y

    def backward(self, gradient: Image) -> Image:
        result = self._x.like()
        for fine, coarse, choices in zip(result, gradient, self._choices, strict=True):
            grid, tile = tiling(self._program, fine)
            self._program.launch(_unpool, grid, fine, coarse, Rows(choices), *self._x.size, **tile)
        return result
