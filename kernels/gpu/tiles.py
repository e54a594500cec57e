"""Cutting a buffer into tiles of pixels by channels, for the kernels that treat every channel alone."""

from typing import Any

import triton
import triton.language as tl

from ..images import Buffer
from .program import Program, channel_block

_TILE = 2048  # Values. Each of 128 threads then moves two vectors of 16 bytes.


def tiling(program: Program, buffer: Buffer) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """The grid, by blocks of pixels, blocks of channels and copies, and the constants that describe a tile."""
    channels = channel_block(buffer.padded_channels, 64)
    pixels = _TILE // channels
    blocks = buffer.batch * triton.cdiv(buffer.height * buffer.width, pixels)
    grid = (blocks, buffer.padded_channels // channels, program.copies)
    return grid, {"CHANNELS": buffer.padded_channels, "TILE_PIXELS": pixels, "TILE_CHANNELS": channels}


@triton.jit
def this_tile(pixels: tl.tensor, TILE_PIXELS: tl.constexpr, TILE_CHANNELS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The copy, the picture, a column of pixels within that picture, and a row of channels."""
    blocks = tl.cdiv(pixels, TILE_PIXELS)
    pixel = tl.program_id(0) % blocks * TILE_PIXELS + tl.arange(0, TILE_PIXELS)
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    return tl.program_id(2), tl.program_id(0) // blocks, pixel[:, None], channel[None, :]
