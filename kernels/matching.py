"""The two passes over memory that the matching loss needs, for every layer of every prior at once.

Gradients are rows of one (priors, entries) matrix, layer after layer. Each layer is cut into blocks, so that no block
straddles two. Blocks are summed in a fixed order and without atomics, which keeps results repeatable.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048  # Not yet tuned on a card: `benchmarks/fused.py --tune` times the alternatives.
PARTIALS = 256


@triton.jit
def _block_sums(
    gradients: tl.tensor,
    target: tl.tensor,
    blocks: tl.tensor,
    partials: tl.tensor,
    entries: tl.tensor,
    priors: tl.tensor,
    block_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """partials[p, b] = the sums of g g, g t and (g - t)^2 over block b"""
    program = tl.program_id(0).to(tl.int64)
    prior, block = program % priors, program // priors  # Neighbours share the target's block in the cache.
    index = tl.load(blocks + 3 * block) + tl.arange(0, BLOCK)
    inside = index < tl.load(blocks + 3 * block + 1)
    g = tl.load(gradients + prior * entries + index, inside, 0.0)
    t = tl.load(target + index, inside, 0.0)
    out = partials + (prior * block_count + block) * 3
    tl.store(out, tl.sum(g * g))
    tl.store(out + 1, tl.sum(g * t))
    tl.store(out + 2, tl.sum((g - t) * (g - t)))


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
    prior, layer, k = program // 3 // layers, program // 3 % layers, program % 3
    start, end = tl.load(first_blocks + layer), tl.load(first_blocks + layer + 1)
    total = tl.zeros((BLOCK,), tl.float64)
    while start < end:
        block = start + tl.arange(0, BLOCK)
        total += tl.load(partials + (prior * block_count + block) * 3 + k, block < end, 0.0).to(tl.float64)
        start += BLOCK
    tl.store(sums + program, tl.sum(total))


@triton.jit
def _combine(
    gradients: tl.tensor,
    target: tl.tensor,
    origin: tl.tensor,
    blocks: tl.tensor,
    factors: tl.tensor,
    entries: tl.tensor,
    priors: tl.tensor,
    layers: tl.tensor,
    SHIFT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """g = a g + b t, plus the origin if SHIFT, with (a, b) = factors[p, l]"""
    program = tl.program_id(0).to(tl.int64)
    prior, block = program % priors, program // priors
    index = tl.load(blocks + 3 * block) + tl.arange(0, BLOCK)
    inside = index < tl.load(blocks + 3 * block + 1)
    pair = factors + (prior * layers + tl.load(blocks + 3 * block + 2)) * 2
    g = gradients + prior * entries + index
    value = tl.load(pair) * tl.load(g, inside, 0.0) + tl.load(pair + 1) * tl.load(target + index, inside, 0.0)
    if SHIFT:
        value += tl.load(origin + index, inside, 0.0)
    tl.store(g, value, inside)


class LayerPasses:
    """Three launches in all, whatever the number of layers and priors. Tensors are contiguous float32."""

    def __init__(self, target: Tensor, sizes: Sequence[int], block: int = BLOCK, warps: int = 4) -> None:
        blocks, first_blocks, end = [], [0], 0
        for layer, size in enumerate(sizes):
            blocks += [(start, end + size, layer) for start in range(end, end + size, block)]
            first_blocks.append(len(blocks))
            end += size
        self._target, self._layers, self._shape = target, len(sizes), {"BLOCK": block, "num_warps": warps}
        self._blocks = torch.tensor(blocks, device=target.device)
        self._first_blocks = torch.tensor(first_blocks, device=target.device)

    def sums(self, gradients: Tensor) -> Tensor:
        """(priors, layers, 3) in float64: the sums of g g, g t and (g - t)^2."""
        (priors, entries), count = gradients.shape, len(self._blocks)
        partials = gradients.new_empty((priors, count, 3))
        sums = gradients.new_empty((priors, self._layers, 3), dtype=torch.float64)
        with torch.cuda.device_of(gradients):
            _block_sums[(priors * count,)](
                gradients, self._target, self._blocks, partials, entries, priors, count, **self._shape
            )
            _layer_sums[(sums.numel(),)](partials, self._first_blocks, sums, self._layers, count, BLOCK=PARTIALS)
        return sums

    def combine(self, gradients: Tensor, factors: Tensor, origin: Tensor | None) -> None:
        """Replace each g by origin + a g + b t, where `factors` is (priors, layers, 2)."""
        priors, entries = gradients.shape
        with torch.cuda.device_of(gradients):
            _combine[(priors * len(self._blocks),)](
                gradients,
                self._target,
                self._target if origin is None else origin,
                self._blocks,
                factors,
                entries,
                priors,
                self._layers,
                SHIFT=origin is not None,
                **self._shape,
            )
