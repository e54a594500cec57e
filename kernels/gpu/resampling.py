"""Resampling, in which each channel's rows and columns are mixed by sparse matrices."""

import triton
import triton.language as tl
from torch import Tensor

from ..geometry import sparse
from ..images import Image
from .program import Program, row_of, store_saturated
from .tiles import this_tile, tiling


@triton.jit
def _resample(
    source: tl.tuple,
    target: tl.tuple,
    source_height: tl.tensor,
    source_width: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    Y_TERMS: tl.constexpr,
    y_places: tl.tensor,
    y_weights: tl.tensor,
    X_TERMS: tl.constexpr,
    x_places: tl.tensor,
    x_weights: tl.tensor,
    CHANNELS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """target[y, x] = the sum over i, j of y_weights[y, i] x_weights[x, j] source[y_places[y, i], x_places[x, j]]"""
    copy, picture, pixel, channel = this_tile(height * width, TILE_PIXELS, TILE_CHANNELS)
    inside = pixel < height * width
    total = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    for term in range(Y_TERMS * X_TERMS):
        i, j = pixel // width * Y_TERMS + term // X_TERMS, pixel % width * X_TERMS + term % X_TERMS
        at = (picture * source_height + tl.load(y_places + i, inside, 0)) * source_width + tl.load(
            x_places + j, inside, 0
        )
        weight = tl.load(y_weights + i, inside, 0.0) * tl.load(x_weights + j, inside, 0.0)
        total += weight * tl.load(row_of(source, copy) + at * CHANNELS + channel, inside, 0.0).to(tl.float32)
    store_saturated(row_of(target, copy) + (picture * height * width + pixel) * CHANNELS + channel, total, inside)


def resample(program: Program, source: Image, vertical: Tensor, horizontal: Tensor) -> Image:
    """The image with `vertical @ channel @ horizontal.T` in place of each channel."""
    target = source.like((len(vertical), len(horizontal)))
    for buffers in zip(source, target, strict=True):
        grid, tile = tiling(program, buffers[1])
        program.launch(
            _resample, grid, *buffers, *source.size, *target.size, *sparse(vertical), *sparse(horizontal), **tile
        )
    return target
