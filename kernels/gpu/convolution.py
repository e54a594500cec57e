"""Convolutions in which every copy has weights of its own, and their two gradients, as implicit matrix products.

Rows are pixels, which the tables of `geometry.py` name, and the sum runs over taps and channels. The input gradient is
the same kernel with the weights transposed. The weight gradient sums over pixels. The products run on tensor cores.
The block sizes and stages have not been tuned on a card.
"""

from functools import cache, partial
from itertools import product
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..geometry import Axis, Phase, phases
from ..images import Buffer, Image
from ..operands import Address, resolved
from .program import Program, Rows, channel_block, row_of, store_saturated

_ROWS = 128  # Of a block of the result. Hopper's and Blackwell's instructions need 64 or more.
_SUMMED_PIXELS = 64  # In one step of the weight gradient.
_ENOUGH_PROGRAMS = 512  # With fewer, a weight gradient's pixels are cut into segments, which are added up afterwards.
_LEAST_SEGMENT = 1024  # Pixels.


@triton.jit
def _convolve(
    sources: tl.tuple,
    target: tl.tuple,
    addend: tl.tuple,
    weights: tl.tuple,
    bias: tl.tuple,
    taps: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    pixels: tl.tensor,
    SOURCES: tl.constexpr,
    DEPTHS: tl.constexpr,
    OFFSETS: tl.constexpr,
    TARGETS: tl.constexpr,
    FIRST_TARGET: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """target[writes[p], o] = bias[o] + addend + the sum over t and i of source[reads[t, p], i] weights[taps[t], i, o]

    For each source buffer, SOURCES has its channels, DEPTHS how many are taken at once, and OFFSETS its first one.
    """
    copy = tl.program_id(2)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    filters = row_of(weights, copy) + (FIRST_TARGET + column[None, :]) * TARGET_STRIDE
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in tl.static_range(len(sources)):
        source = row_of(sources[index], copy)
        for step in range(TAPS * (SOURCES[index] // DEPTHS[index])):
            tap = step // (SOURCES[index] // DEPTHS[index])
            channel = step % (SOURCES[index] // DEPTHS[index]) * DEPTHS[index] + tl.arange(0, DEPTHS[index])
            read = tl.load(reads + tap * pixels + row, row < pixels, -1)[:, None]
            left = tl.load(source + read * SOURCES[index] + channel[None, :], read >= 0, 0.0)
            right = tl.load(
                filters + tl.load(taps + tap) * TAP_STRIDE + (OFFSETS[index] + channel[:, None]) * SOURCE_STRIDE
            )
            total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(row_of(bias, copy) + FIRST_TARGET + column)[None, :]
    inside = row[:, None] < pixels
    at = tl.load(writes + row, row < pixels, 0)[:, None] * TARGETS + column[None, :]
    if addend is not None:
        total += tl.load(row_of(addend, copy) + at, inside, 0.0).to(tl.float32)
    store_saturated(row_of(target, copy) + at, total, inside)


@triton.jit
def _weight_gradient(
    source: tl.tuple,
    gradient: tl.tuple,
    result: tl.tuple,
    unscale: tl.tensor,
    taps: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    pixels: tl.tensor,
    SEGMENT: tl.constexpr,
    SEGMENT_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    FIRST_WEIGHT: tl.constexpr,
    SOURCES: tl.constexpr,
    SOURCE_PITCH: tl.constexpr,
    TARGETS: tl.constexpr,
    TARGET_PITCH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """result[segment, taps[t], i, o] = the sum over the segment's p of source[reads[t, p], i] gradient[writes[p], o]

    A row is a tap and a source channel, so that narrow layers still fill a block.
    """
    copy, segment = tl.program_id(2), tl.program_id(1)
    row = tl.program_id(0) // (TARGETS // COLUMNS) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % (TARGETS // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    tap, channel = row // SOURCES, row % SOURCES
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, SEGMENT, DEPTH):
        pixel = segment * SEGMENT + start + tl.arange(0, DEPTH)
        inside = (start + tl.arange(0, DEPTH) < SEGMENT) & (pixel < pixels)
        read = tl.load(reads + tap[:, None] * pixels + pixel[None, :], (tap[:, None] < TAPS) & inside[None, :], -1)
        left = tl.load(row_of(source, copy) + read * SOURCE_PITCH + channel[:, None], read >= 0, 0.0)
        written = tl.load(writes + pixel, inside, 0)[:, None]
        right = tl.load(row_of(gradient, copy) + written * TARGET_PITCH + column[None, :], inside[:, None], 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    at = FIRST_WEIGHT + tl.load(taps + tap, tap < TAPS, 0) * TAP_STRIDE + channel * SOURCE_STRIDE
    places = row_of(result, copy) + segment.to(tl.int64) * SEGMENT_STRIDE + at[:, None] + column[None, :]
    tl.store(places, total * tl.load(unscale + copy), tap[:, None] < TAPS)


def _launch_shape(columns: int, stages: int) -> dict[str, int]:
    """Eight warps keep a wide block's sums in registers. Some of the `stages` go to reading the tables ahead."""
    return {"ROWS": _ROWS, "COLUMNS": columns, "num_warps": 8 if columns > 32 else 4, "num_stages": stages}


def _pitch(buffer: Buffer) -> int:
    return (buffer.whole or buffer).padded_channels


def _tables(phase: Phase) -> tuple[Any, ...]:
    """A phase without taps reads no table, but a kernel's argument must still point to memory."""
    taps, reads = (phase.taps, phase.reads) if len(phase.taps) else (phase.writes, phase.writes)
    return taps, reads, phase.writes, len(phase.writes)


class Convolution:
    """Adds the three products of one layer, from the image x to the image y, to a program."""

    def __init__(self, program: Program, x: Image, y: Image, axes: tuple[Axis, Axis], transposed: bool) -> None:
        self._program, self._x, self._y, self._axes, self._transposed = program, x, y, axes, transposed
        self._tap_stride = x.padded_channels * y.padded_channels
        self._narrow_weights: Address = None

    def laid_out(self, weights: Tensor) -> Tensor:
        """torch's weights as (taps, x's padded channels, y's padded channels)."""
        weights = weights.transpose(0, 1) if self._transposed else weights
        return self._x.padded(self._y.padded(weights.flatten(2)), 1).permute(2, 1, 0)

    def forward(self, weights: Address, bias: Address) -> None:
        """It first rounds the weights to the images' precision, for the input gradient too."""
        wide = cache(partial(resolved, weights))
        narrow = self._narrow_weights = cache(lambda: torch.empty_like(wide(), dtype=self._program.dtype))
        self._program.call(lambda: narrow().copy_(wide()))
        self._product(self._x, self._y, None, bias, backwards=False)

    def input_gradient(self, gradient: Image, weights: Address, addend: Image | None = None) -> Image:
        result = self._x.like()
        self._product(gradient, result, addend, None, backwards=True)
        return result

    def _product(self, source: Image, target: Image, addend: Image | None, bias: Address, backwards: bool) -> None:
        strides = (1, self._y.padded_channels) if backwards else (self._y.padded_channels, 1)
        constants = {
            "SOURCES": tuple(buffer.padded_channels for buffer in source),
            "DEPTHS": tuple(channel_block(buffer.padded_channels, 64) for buffer in source),
            "OFFSETS": tuple(offset for _, offset in source.with_offsets()),
            "TAP_STRIDE": self._tap_stride,
            "SOURCE_STRIDE": strides[0],
            "TARGET_STRIDE": strides[1],
        }
        for phase in phases(self._axes, source.batch, source.size, target.size, self._transposed != backwards):
            for index, (buffer, first) in enumerate(target.with_offsets() if len(phase.writes) else ()):
                columns = channel_block(buffer.padded_channels, 128)
                grid = (triton.cdiv(len(phase.writes), _ROWS), buffer.padded_channels // columns, self._program.copies)
                operands = (source, buffer, addend and addend[index], Rows(self._narrow_weights), Rows(bias))
                shape = {"TARGETS": buffer.padded_channels, "FIRST_TARGET": first, "TAPS": len(phase.taps)}
                self._program.launch(
                    _convolve, grid, *operands, *_tables(phase), **constants, **shape, **_launch_shape(columns, 5)
                )

    def weight_gradient(self, gradient: Image, result: Address, per_sample: bool = False) -> None:
        """With `per_sample`, a row of the result holds one picture's gradient after another."""
        program, size = self._program, self._axes[0].kernel * self._axes[1].kernel * self._tap_stride
        used = [
            phase
            for phase in phases(self._axes, gradient.batch, self._x.size, gradient.size, self._transposed)
            if len(phase.taps)
        ]
        wanted = triton.cdiv(_ENOUGH_PROGRAMS, program.copies * triton.cdiv(size // len(used), _ROWS * 128))
        segments = gradient.batch if per_sample else max(1, min(wanted, len(used[0].writes) // _LEAST_SEGMENT))
        parts = None if per_sample or segments == 1 else program.floats(program.copies, segments * size)
        for phase, (source, first_source), (target, first_target) in product(
            used, self._x.with_offsets(), gradient.with_offsets()
        ):
            columns = channel_block(target.padded_channels, 128)
            blocks = triton.cdiv(len(phase.taps) * source.padded_channels, _ROWS) * (target.padded_channels // columns)
            program.launch(
                _weight_gradient,
                (blocks, segments, program.copies),
                *(source, target, Rows(result if parts is None else parts), program.unscale, *_tables(phase)),
                SEGMENT=triton.cdiv(len(phase.writes), segments),
                SEGMENT_STRIDE=size,
                TAPS=len(phase.taps),
                TAP_STRIDE=self._tap_stride,
                SOURCE_STRIDE=gradient.padded_channels,
                FIRST_WEIGHT=first_source * gradient.padded_channels + first_target,
                SOURCES=source.padded_channels,
                SOURCE_PITCH=_pitch(source),
                TARGETS=target.padded_channels,
                TARGET_PITCH=_pitch(target),
                DEPTH=_SUMMED_PIXELS,
                **_launch_shape(columns, 3),
            )
        if parts is not None:
            by_segment = parts.unflatten(1, (segments, size))
            program.call(lambda: torch.sum(by_segment, 1, out=resolved(result)))
