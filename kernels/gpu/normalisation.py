"""Normalisation, a residual sum and the ReLU behind them, with a scale and shift for each copy.

Each direction takes three launches: sums over tiles, the totals of those sums, and a pass that applies them. There are
no atomics, so results repeat. A pool is the pictures that share their statistics: the batch, or a single one.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..images import Buffer, Image
from ..operands import Address, NormGradients, NormOperands, resolved
from .program import Program, Rows, row_of, store_saturated
from .tiles import this_tile, tiling

_PARTIALS = 512  # Tiles' sums that are added up at once.


@triton.jit
def _gated(
    gradient: tl.tuple, gates: tl.tuple, slope: tl.tensor, copy: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    values = tl.load(row_of(gradient, copy) + at, inside, 0.0).to(tl.float32)
    if gates is not None:
        values = tl.where(tl.load(row_of(gates, copy) + at, inside, 0) != 0, values, values * slope)
    return values


@triton.jit
def _tile_sums(
    x: tl.tuple,
    gradient: tl.tuple,
    gates: tl.tuple,
    statistics: tl.tuple,
    partials: tl.tuple,
    slope: tl.tensor,
    pixels: tl.tensor,
    POOL: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """partials[tile] = the sums of x and x x or, with a gradient g, those of g and g (x - mean) inverse"""
    copy, picture, pixel, channel = this_tile(pixels, TILE_PIXELS, TILE_CHANNELS)
    inside, at = pixel < pixels, (picture * pixels + pixel) * CHANNELS + channel
    first = tl.load(row_of(x, copy) + at, inside, 0.0).to(tl.float32)
    second = first
    if gradient is not None:
        means = row_of(statistics, copy) + picture // POOL * 2 * CHANNELS + channel
        second = (first - tl.load(means)) * tl.load(means + CHANNELS)
        first = _gated(gradient, gates, slope, copy, at, inside)
    places = row_of(partials, copy) + tl.program_id(0) * 2 * CHANNELS + channel
    tl.store(places, tl.sum(first, 0, keep_dims=True))
    tl.store(places + CHANNELS, tl.sum(first * second, 0, keep_dims=True))


@triton.jit
def _totals(
    partials: tl.tensor,
    tiles: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each channel's two sums over so many tiles."""
    first, second = tl.zeros((STEP, channel.shape[0]), tl.float32), tl.zeros((STEP, channel.shape[0]), tl.float32)
    start = 0
    while start < tiles:
        tile = start + tl.arange(0, STEP)[:, None]
        places, present = partials + tile * 2 * CHANNELS + channel[None, :], (tile < tiles) & inside[None, :]
        first += tl.load(places, present, 0.0)
        second += tl.load(places + CHANNELS, present, 0.0)
        start += STEP
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit
def _group_mean(values: tl.tensor, count: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """A program has one whole group, or else channels that are groups of their own."""
    if GROUP > 1:
        values = tl.sum(values) + tl.zeros_like(values)
    return values / count


@triton.jit
def _these_channels(CHANNELS: tl.constexpr, SPAN: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, ...]:
    channel = tl.program_id(0) * SPAN + tl.arange(0, LANES)
    return tl.program_id(1), channel, (tl.arange(0, LANES) < SPAN) & (channel < CHANNELS)


@triton.jit
def _take_statistics(
    partials: tl.tuple,
    statistics: tl.tuple,
    running_mean: tl.tuple,
    running_variance: tl.tuple,
    momentum: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """statistics[pool] = the mean and inverse deviation of `count` values, or the running ones for a GROUP of 0"""
    copy, channel, inside = _these_channels(CHANNELS, SPAN, LANES)
    pool = tl.program_id(2)
    stored_mean, stored_variance = row_of(running_mean, copy) + channel, row_of(running_variance, copy) + channel
    if GROUP == 0:
        mean, variance = tl.load(stored_mean, inside, 0.0), tl.load(stored_variance, inside, 1.0)
    else:
        total, squares = _totals(
            row_of(partials, copy) + pool * tiles * 2 * CHANNELS, tiles, channel, inside, CHANNELS, STEP
        )
        mean = _group_mean(total, count, GROUP)
        variance = tl.maximum(_group_mean(squares, count, GROUP) - mean * mean, 0.0, tl.PropagateNan.ALL)
        if momentum is not None:
            old_mean, old_variance = tl.load(stored_mean, inside, 0.0), tl.load(stored_variance, inside, 0.0)
            tl.debug_barrier()  # Several threads may hold a channel, and all must read it before one writes it.
            tl.store(stored_mean, old_mean + momentum * (mean - old_mean), inside)
            tl.store(stored_variance, old_variance + momentum * (variance * count / (count - 1) - old_variance), inside)
    places = row_of(statistics, copy) + pool * 2 * CHANNELS + channel
    tl.store(places, mean, inside)
    tl.store(places + CHANNELS, 1 / tl.sqrt(variance + eps), inside)


@triton.jit
def _normalise(
    x: tl.tuple,
    y: tl.tuple,
    addend: tl.tuple,
    gates: tl.tuple,
    statistics: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    slope: tl.tensor,
    pixels: tl.tensor,
    REPLAY: tl.constexpr,
    POOL: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """y = (x - mean) inverse weight + bias + addend, rectified if there are gates"""
    copy, picture, pixel, channel = this_tile(pixels, TILE_PIXELS, TILE_CHANNELS)
    inside, at = pixel < pixels, (picture * pixels + pixel) * CHANNELS + channel
    means = row_of(statistics, copy) + picture // POOL * 2 * CHANNELS + channel
    scale = tl.load(means + CHANNELS) * tl.load(row_of(weight, copy) + channel)
    values = (tl.load(row_of(x, copy) + at, inside, 0.0).to(tl.float32) - tl.load(means)) * scale
    values += tl.load(row_of(bias, copy) + channel)
    if addend is not None:
        values += tl.load(row_of(addend, copy) + at, inside, 0.0).to(tl.float32)
    if gates is not None:
        if REPLAY:
            is_open = tl.load(row_of(gates, copy) + at, inside, 0) != 0
        else:
            is_open = values > 0
            tl.store(row_of(gates, copy) + at, is_open.to(tl.int8), inside)
        values = tl.where(is_open, values, values * slope)
    store_saturated(row_of(y, copy) + at, values, inside)


@triton.jit
def _total_gradients(
    partials: tl.tuple,
    corrections: tl.tuple,
    weight: tl.tuple,
    to_weight: tl.tuple,
    to_bias: tl.tuple,
    unscale: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    POOLS: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The gradients of the weight and bias, and corrections[pool] = the group's means of g weight and g weight z"""
    copy, channel, inside = _these_channels(CHANNELS, SPAN, LANES)
    scale = tl.load(row_of(weight, copy) + channel, inside, 0.0)
    of_bias, of_weight = tl.zeros_like(scale), tl.zeros_like(scale)
    for pool in range(POOLS):
        plain, tilted = _totals(
            row_of(partials, copy) + pool * tiles * 2 * CHANNELS, tiles, channel, inside, CHANNELS, STEP
        )
        of_bias += plain
        of_weight += tilted
        places = row_of(corrections, copy) + pool * 2 * CHANNELS + channel
        tl.store(places, _group_mean(plain * scale, count, GROUP), inside)
        tl.store(places + CHANNELS, _group_mean(tilted * scale, count, GROUP), inside)
    if to_weight is not None:
        tl.store(row_of(to_weight, copy) + channel, of_weight * tl.load(unscale + copy), inside)
    if to_bias is not None:
        tl.store(row_of(to_bias, copy) + channel, of_bias * tl.load(unscale + copy), inside)


@triton.jit
def _differentiate(
    x: tl.tuple,
    gradient: tl.tuple,
    to_x: tl.tuple,
    to_addend: tl.tuple,
    gates: tl.tuple,
    statistics: tl.tuple,
    corrections: tl.tuple,
    weight: tl.tuple,
    slope: tl.tensor,
    pixels: tl.tensor,
    POOL: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """to_x = inverse (g weight - shift - z tilt), with z the normalised x. Stored statistics need no correction."""
    copy, picture, pixel, channel = this_tile(pixels, TILE_PIXELS, TILE_CHANNELS)
    inside, at = pixel < pixels, (picture * pixels + pixel) * CHANNELS + channel
    of_pool = picture // POOL * 2 * CHANNELS + channel
    inverse = tl.load(row_of(statistics, copy) + of_pool + CHANNELS)
    values = _gated(gradient, gates, slope, copy, at, inside)
    if to_addend is not None:
        store_saturated(row_of(to_addend, copy) + at, values, inside)
    values *= tl.load(row_of(weight, copy) + channel)
    if x is not None:
        z = (
            tl.load(row_of(x, copy) + at, inside, 0.0).to(tl.float32) - tl.load(row_of(statistics, copy) + of_pool)
        ) * inverse
        values -= tl.load(row_of(corrections, copy) + of_pool) + z * tl.load(
            row_of(corrections, copy) + of_pool + CHANNELS
        )
    store_saturated(row_of(to_x, copy) + at, values * inverse, inside)


class _Part(NamedTuple):
    """One buffer of the layer, with its memory."""

    channels: slice
    gates: Tensor | None
    statistics: Tensor
    partials: Tensor
    """(copies, batch, tiles of a picture, 2, channels)"""

    def of(self, address: Address) -> Rows:
        return Rows(None if address is None else lambda: resolved(address)[..., self.channels])


class Normalisation:
    """Adds one layer's passes to a program. Its ReLU follows the choices of `replayed`, if that is given."""

    def __init__(
        self, program: Program, like: Image, operands: NormOperands, replayed: "Normalisation | None" = None
    ) -> None:
        self._program, self._like, self._operands, self._replays = program, like, operands, replayed is not None
        self._pool = like.batch if operands.pooled or not operands.group else 1
        self._slope = float(operands.slope or 0)
        self._parts: list[_Part] = []
        for index, (buffer, first) in enumerate(like.with_offsets()):
            gates, channels = None, buffer.padded_channels
            if operands.slope is not None and replayed:
                gates = replayed._parts[index].gates
            elif operands.slope is not None:
                gates = torch.zeros((program.copies, buffer.values), dtype=torch.int8, device=program.device)
            tiles = tiling(program, buffer)[0][0]
            statistics = program.floats(program.copies, like.batch // self._pool * 2 * channels)
            partials = program.floats(program.copies, tiles * 2 * channels).unflatten(1, (like.batch, -1, 2, channels))
            self._parts.append(_Part(slice(first, first + channels), gates, statistics, partials))

    def _by_buffer(self, *images: Image | None) -> Iterator[tuple[Any, ...]]:
        return zip(self._parts, *(image or [None] * len(self._parts) for image in images), strict=True)

    def _launch_on_tiles(self, kernel: Any, like: Buffer, *arguments: Any, **constants: Any) -> None:
        grid, tile = tiling(self._program, like)
        self._program.launch(
            kernel, grid, *arguments, self._slope, self._like.pixels, POOL=self._pool, **constants, **tile
        )

    def _launch_on_totals(self, kernel: Any, part: _Part, pools: int, *arguments: Any, **constants: Any) -> None:
        group, channels = self._operands.group, part.partials.shape[-1]
        span = group if group > 1 else self._program.lanes
        lanes = triton.next_power_of_2(span)
        count, tiles = float(max(1, group) * self._pool * self._like.pixels), self._pool * part.partials.shape[2]
        constants |= {
            "CHANNELS": channels,
            "GROUP": group,
            "SPAN": span,
            "LANES": lanes,
            "STEP": max(1, _PARTIALS // lanes),
        }
        grid = (triton.cdiv(channels, span), self._program.copies, pools)
        self._program.launch(kernel, grid, Rows(part.partials), *arguments, count, tiles, **constants)

    def forward(self, x: Image, addend: Image | None = None, moments: Tensor | None = None) -> Image:
        """`moments` gets each picture's mean and variance, as (copies, batch, 2, padded channels)."""
        y, operands = x.like(), self._operands
        for part, source, target, term in self._by_buffer(x, y, addend):
            statistics = Rows(part.statistics)
            if operands.group:
                self._launch_on_tiles(_tile_sums, source, source, None, None, None, Rows(part.partials))
            if moments is not None:
                self._program.call(partial(self._write_moments, part, moments))
            running = (part.of(operands.running_mean), part.of(operands.running_variance), operands.momentum)
            self._launch_on_totals(
                _take_statistics, part, x.batch // self._pool, statistics, *running, float(operands.eps)
            )
            affine = (statistics, part.of(operands.weight), part.of(operands.bias))
            self._launch_on_tiles(
                _normalise, source, source, target, term, Rows(part.gates), *affine, REPLAY=self._replays
            )
        return y

    def _write_moments(self, part: _Part, moments: Tensor) -> None:
        mean, square = (part.partials.sum(2) / self._like.pixels).unbind(2)
        moments[..., part.channels] = torch.stack([mean, square - mean * mean], 2)

    def _write_per_sample(self, part: _Part, results: NormGradients) -> None:
        sums = part.partials.sum(2) * self._program.unscale.view(-1, 1, 1, 1)
        for address, values in zip((results.bias, results.weight), sums.unbind(2), strict=True):
            if address is not None:
                resolved(address).unflatten(1, (self._like.batch, -1))[..., part.channels] = values

    def backward(
        self, x: Image, gradient: Image, results: NormGradients, to_x: Image | None, to_addend: Image | None = None
    ) -> None:
        """Write the gradients that have a place to go. The addend's needs one for x's too."""
        operands, totalled = self._operands, NormGradients() if results.per_sample else results
        for part, source, slopes, *targets in self._by_buffer(x, gradient, to_x, to_addend):
            saved, weight = (Rows(part.gates), Rows(part.statistics)), part.of(operands.weight)
            corrections = Rows(torch.zeros_like(part.statistics))
            if operands.group or results.weight is not None or results.bias is not None:
                self._launch_on_tiles(_tile_sums, source, source, slopes, *saved, Rows(part.partials))
                totals = (corrections, weight, part.of(totalled.weight), part.of(totalled.bias), self._program.unscale)
                self._launch_on_totals(_total_gradients, part, 1, *totals, POOLS=x.batch // self._pool)
                if results.per_sample:
                    self._program.call(partial(self._write_per_sample, part, results))
            if to_x:
                images = (source if operands.group else None, slopes, *targets)
                self._launch_on_tiles(_differentiate, source, *images, *saved, corrections, weight)
