"""The two passes over memory that the matching loss needs, for every layer of every copy at once.

Gradients are rows of one (copies, entries) matrix, layer after layer. Each layer is cut into blocks, so that no block
straddles two. Blocks are summed in a fixed order and without atomics, which keeps results repeatable.

A GPU reaches its memory's speed only by loading four floats at once, from an address that is a multiple of 16 bytes.
Layers start anywhere, so a block is read as a body of such vectors, and up to three single floats at each end.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048  # Not yet tuned on a card: `benchmarks/fused.py --tune` times the alternatives.
PARTIALS = 256


@triton.jit
def _places(blocks: tl.tensor, block: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The indices of a block's body, which of them count, and the same for its ends."""
    start, end = tl.load(blocks + 3 * block), tl.load(blocks + 3 * block + 1)
    first, last = (start + 3) // 4 * 4, end // 4 * 4  # The products tell the compiler of the alignment.
    body, k = first + tl.arange(0, BLOCK), tl.arange(0, 8)
    ends = tl.where(k < 4, start + k, last + k - 4)
    return body, body < last, ends, (ends < end) & ((k < 4) == (ends < first))


@triton.jit
def _sums(row: tl.tensor, target: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, ...]:
    g, t = tl.load(row + index, inside, 0.0), tl.load(target + index, inside, 0.0)
    return tl.sum(g * g), tl.sum(g * t), tl.sum((g - t) * (g - t))


@triton.jit
def _block_sums(
    gradients: tl.tensor,
    target: tl.tensor,
    blocks: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    copies: tl.tensor,
    block_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """partials[p, b] = the sums of g g, g t and (g - t)^2 over block b"""
    program = tl.program_id(0).to(tl.int64)
    copy, block = program % copies, program // copies  # Neighbours share the target's block in the cache.
    body, in_body, ends, in_ends = _places(blocks, block, BLOCK)
    gg, gt, dd = _sums(gradients + copy * stride, target, body, in_body)
    end_gg, end_gt, end_dd = _sums(gradients + copy * stride, target, ends, in_ends)
    out = partials + (copy * block_count + block) * 3
    tl.store(out, gg + end_gg)
    tl.store(out + 1, gt + end_gt)
    tl.store(out + 2, dd + end_dd)


@triton.jit
def _layer_sums(
    partials: tl.tensor,
    first_blocks: tl.tensor,
    sums: tl.tensor,
    layers: tl.tensor,
    block_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """sums[p, l, k] = the sum of partials[p, b, k] over the blocks b of layer l"""
    program = tl.program_id(0).to(tl.int64)
    copy, layer, k = program // 3 // layers, program // 3 % layers, program % 3
    start, end = tl.load(first_blocks + layer), tl.load(first_blocks + layer + 1)
    total = tl.zeros((BLOCK,), tl.float64)
    while start < end:
        block = start + tl.arange(0, BLOCK)
        total += tl.load(partials + (copy * block_count + block) * 3 + k, block < end, 0.0).to(tl.float64)
        start += BLOCK
    tl.store(sums + program, tl.sum(total))


@triton.jit
def _blend(
    row: tl.tensor,
    target: tl.tensor,
    origin: tl.tensor,
    pair: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    SHIFT: tl.constexpr,
) -> None:
    value = tl.load(pair) * tl.load(row + index, inside, 0.0) + tl.load(pair + 1) * tl.load(target + index, inside, 0.0)
    if SHIFT:
        value += tl.load(origin + index, inside, 0.0)
    tl.store(row + index, value, inside)


@triton.jit
def _combine(
    gradients: tl.tensor,
    target: tl.tensor,
    origin: tl.tensor,
    blocks: tl.tensor,
    factors: tl.tensor,
    stride: tl.tensor,
    copies: tl.tensor,
    layers: tl.tensor,
    SHIFT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """g = a g + b t, plus the origin if SHIFT, with (a, b) = factors[p, l]"""
    program = tl.program_id(0).to(tl.int64)
    copy, block = program % copies, program // copies
    body, in_body, ends, in_ends = _places(blocks, block, BLOCK)
    pair = factors + (copy * layers + tl.load(blocks + 3 * block + 2)) * 2
    _blend(gradients + copy * stride, target, origin, pair, body, in_body, SHIFT)
    _blend(gradients + copy * stride, target, origin, pair, ends, in_ends, SHIFT)


class LayerPasses:
    """Three launches in all, whatever the number of layers and copies. Tensors are float32 with contiguous rows."""

    row_multiple = 16  # Triton takes rows for aligned only if this divides their stride. Others load single floats.

    def __init__(self, target: Tensor, sizes: Sequence[int], block: int = BLOCK, warps: int = 4) -> None:
        blocks, first_blocks, end = [], [0], 0
        for layer, size in enumerate(sizes):
            cuts = [end, *range((end // block + 1) * block, end + size, block), end + size]
            blocks += [(*ends, layer) for ends in pairwise(cuts)]
            first_blocks.append(len(blocks))
            end += size
        self._target, self._layers, self._shape = target, len(sizes), {"BLOCK": block, "num_warps": warps}
        self._blocks = torch.tensor(blocks, device=target.device)
        self._first_blocks = torch.tensor(first_blocks, device=target.device)

    def sums(self, gradients: Tensor) -> Tensor:
        """(copies, layers, 3) in float64: the sums of g g, g t and (g - t)^2."""
        copies, count = len(gradients), len(self._blocks)
        partials = gradients.new_empty((copies, count, 3))
        sums = gradients.new_empty((copies, self._layers, 3), dtype=torch.float64)
        with torch.cuda.device_of(gradients):
            _block_sums[(copies * count,)](
                gradients, self._target, self._blocks, partials, gradients.stride(0), copies, count, **self._shape
            )
            _layer_sums[(sums.numel(),)](partials, self._first_blocks, sums, self._layers, count, BLOCK=PARTIALS)
        return sums

    def combine(self, gradients: Tensor, factors: Tensor, origin: Tensor | None) -> None:
        """Replace each g by origin + a g + b t, where `factors` is (copies, layers, 2)."""
        copies = len(gradients)
        with torch.cuda.device_of(gradients):
            _combine[(copies * len(self._blocks),)](
                gradients,
                self._target,
                self._target if origin is None else origin,
                self._blocks,
                factors,
                gradients.stride(0),
                copies,
                self._layers,
                SHIFT=origin is not None,
                **self._shape,
            )
