"""Total variation and its gradient in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, 0.0) - tl.where(x < 0, 1.0, 0.0)


@triton.jit
def _total_variation(
    images: tl.tensor,
    gradient: tl.tensor,
    partials: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """partials = scale * sum of |x - right| + |x - below|, and gradient += its derivative"""
    program = tl.program_id(0)
    index = program % blocks * BLOCK + tl.arange(0, BLOCK)
    offset = (program // blocks).to(tl.int64) * pixels + index
    inside, row, column = index < pixels, index // width % height, index % width
    x = tl.load(images + offset, inside, 0.0)
    # A missing neighbour reads as x itself, which adds nothing.
    right = x - tl.load(images + offset + 1, inside & (column < width - 1), x)
    below = x - tl.load(images + offset + width, inside & (row < height - 1), x)
    left = x - tl.load(images + offset - 1, inside & (column > 0), x)
    above = x - tl.load(images + offset - width, inside & (row > 0), x)
    slope = _sign(right) + _sign(below) + _sign(left) + _sign(above)
    tl.store(gradient + offset, tl.load(gradient + offset, inside, 0.0) + scale * slope, inside)
    tl.store(partials + program, scale * tl.sum(tl.abs(right) + tl.abs(below)))


def add_total_variation(images: Tensor, gradient: Tensor, weight: float) -> Tensor:
    """Each image's total variation per pixel, times the weight. Its derivative is added to `gradient`."""
    copies, channels, height, width = images.shape
    pixels = channels * height * width
    partials = images.new_empty((copies, triton.cdiv(pixels, BLOCK)))
    with torch.cuda.device_of(images):
        _total_variation[(partials.numel(),)](
            images, gradient, partials, pixels, height, width, partials.shape[1], weight / pixels, BLOCK=BLOCK
        )
    return partials.sum(1)
