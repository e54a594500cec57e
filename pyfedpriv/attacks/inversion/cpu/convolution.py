"""Convolutions in which every prior has weights of its own.

A convolution joins a fine image (its input) and a coarse one (its output; the two change places when it is
transposed). Both are copied into flat, zero-padded planes with one row pitch, the fine one split into a plane per
stride phase. Every tap of the filter is then a constant offset, whatever the stride, padding and dilation, and all
three products (towards coarse, towards fine, towards the weights) run on whole vectors of pixels. Libraries
vectorise over channels instead, which wastes most of a vector on narrow layers.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .simd import (
    COLUMNS,
    FLOAT,
    LANES,
    ROWS,
    SPAN,
    add_outer,
    add_products,
    copy_vector,
    floats,
    parallel,
    row_offsets,
    serial,
    store_sums,
    store_tile,
    zero_tile,
)

Pair = tuple[int, int]

_BAND_FLOATS = 64 * 1024  # Source pixels visited between two passes over the weights: a quarter of a 1 MB L2 cache.
_RUN = 512  # Pixels of one partial weight gradient: ROWS such runs stay in a 32 KB L1 cache.


class _Planes(NamedTuple):
    """How an image lies in scratch memory: `plane` floats per channel and phase, the first `margin` of them zero."""

    channels: int
    height: int
    width: int
    stride_y: int
    stride_x: int
    pad_y: int
    pad_x: int
    pitch: int
    plane: int
    margin: int

    @property
    def size(self) -> int:
        return self.channels * self.stride_y * self.stride_x * self.plane


@serial
def _move(image: int, packed: int, planes: np.ndarray, pack: bool, bias: int) -> None:
    """Copy an image into its planes, or back out of them with a bias (an address, or 0) added."""
    channels, height, width, stride_y, stride_x, pad_y, pad_x, pitch, plane, margin = planes
    for channel in range(channels):
        addend = floats(bias)[channel] if bias else np.float32(0)
        for phase in range(stride_y * stride_x):
            start = packed + (channel * stride_y * stride_x + phase) * plane * FLOAT
            if pack:
                for i in range(plane):
                    floats(start)[i] = 0
            top, left = (phase // stride_x - pad_y) % stride_y, (phase % stride_x - pad_x) % stride_x
            count = (width - left + stride_x - 1) // stride_x
            whole = count // LANES * LANES if stride_x == 1 else 0
            line = start + (margin + (top + pad_y) // stride_y * pitch + (left + pad_x) // stride_x) * FLOAT
            for y in range(top, height, stride_y):
                row = image + ((channel * height + y) * width + left) * FLOAT
                target, source = (line, row) if pack else (row, line)
                target_step, source_step = (1, stride_x) if pack else (stride_x, 1)
                for i in range(0, whole, LANES):
                    copy_vector(target + i * FLOAT, source + i * FLOAT, addend)
                for i in range(whole, count):
                    floats(target)[i * target_step] = floats(source)[i * source_step] + addend
                line += pitch * FLOAT


@serial
def _multiply(
    target: int,
    to: np.ndarray,
    source: int,
    weights: int,
    row_stride: int,
    taps: np.ndarray,
    phases: np.ndarray,
    band: int,
) -> None:
    """target[channel, phase, n] = sum over the phase's taps (w, s) of weights[channel, w] * source[s + n]"""
    channels, plane, margin = to[0], to[8], to[9]
    for phase in range(len(phases)):
        first_tap, first, end = phases[phase]
        for begin in range(first, end, band):
            for channel in range(0, channels, ROWS):
                weight_rows = row_offsets(channel, channels, row_stride)
                target_rows = row_offsets(channel, channels, len(phases) * plane)
                for n in range(begin, min(begin + band, end), SPAN):
                    tile = zero_tile()
                    pixels = source + n * FLOAT
                    k = np.uint64(first_tap)
                    while taps[k, 0] >= 0:  # LLVM would unroll a counted loop, and spill the tile to memory.
                        tile = add_outer(tile, weights + taps[k, 0], weight_rows, pixels + taps[k, 1])
                        k += np.uint64(1)
                    store_tile(tile, target + (phase * plane + margin + n) * FLOAT, target_rows)


@parallel
def _correlate(
    priors: int,
    workers: int,
    scratch: int,
    target: int,
    to: np.ndarray,
    source: int,
    of: np.ndarray,
    weights: int,
    weight_stride: int,
    bias: int,
    bias_stride: int,
    row_stride: int,
    taps: np.ndarray,
    phases: np.ndarray,
    band: int,
) -> None:
    source_size, target_size = of[0] * of[3] * of[4] * of[8], to[0] * to[3] * to[4] * to[8]
    for worker in prange(workers):
        packed = scratch + np.int64(worker) * (source_size + target_size) * FLOAT
        result = packed + source_size * FLOAT
        for p in range(np.int64(worker), priors, workers):
            _move(source + p * of[0] * of[1] * of[2] * FLOAT, packed, of, True, 0)
            _multiply(result, to, packed, weights + p * weight_stride * FLOAT, row_stride, taps, phases, band)
            _move(target + p * to[0] * to[1] * to[2] * FLOAT, result, to, False, bias + p * bias_stride * FLOAT)


@serial
def _dot(target: int, coarse: int, planes: np.ndarray, fine: int, taps: np.ndarray, sums: int) -> None:
    """target[channel, k] = sum over n of coarse[channel, n] * fine[tap k + n]"""
    channels, pixels, count = planes[0], planes[1] * planes[7], len(taps) - 1
    for i in range(channels * count):
        floats(target)[i] = 0
    for begin in range(0, pixels, _RUN):
        for channel in range(0, channels, ROWS):
            rows = row_offsets(channel, channels, planes[8])
            for k in range(0, count, COLUMNS):
                last = count - 1
                columns = (taps[k, 1] // FLOAT, taps[min(k + 1, last), 1] // FLOAT, taps[min(k + 2, last), 1] // FLOAT)
                tile = zero_tile()
                for n in range(begin, min(begin + _RUN, pixels), LANES):
                    tile = add_products(tile, coarse + (planes[9] + n) * FLOAT, rows, fine + n * FLOAT, columns)
                store_sums(tile, sums)
                for r in range(min(ROWS, channels - channel)):
                    row = floats(target + ((channel + r) * count + k) * FLOAT)
                    for c in range(COLUMNS):
                        if k + c < count:
                            row[c] += floats(sums)[r * COLUMNS + c]


@parallel
def _weight_gradient(
    priors: int,
    workers: int,
    scratch: int,
    target: int,
    fine: int,
    of: np.ndarray,
    coarse: int,
    to: np.ndarray,
    taps: np.ndarray,
) -> None:
    fine_size, coarse_size = of[0] * of[3] * of[4] * of[8], to[0] * to[8]
    for worker in prange(workers):
        packed_fine = scratch + np.int64(worker) * (fine_size + coarse_size + SPAN) * FLOAT
        packed_coarse = packed_fine + fine_size * FLOAT
        for p in range(np.int64(worker), priors, workers):
            _move(fine + p * of[0] * of[1] * of[2] * FLOAT, packed_fine, of, True, 0)
            _move(coarse + p * to[0] * to[1] * to[2] * FLOAT, packed_coarse, to, True, 0)
            sums = packed_coarse + coarse_size * FLOAT
            _dot(target + p * to[0] * (len(taps) - 1) * FLOAT, packed_coarse, to, packed_fine, taps, sums)


def _rows(tensor: Tensor) -> Tensor:
    """Per-prior values whose rows are contiguous. The rows may lie anywhere, even on top of each other."""
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()


class Convolution:
    """The three products of one geometry. Weights are (priors, coarse channels, fine channels, height, width)."""

    def __init__(
        self, fine: tuple[int, ...], coarse: tuple[int, ...], kernel: Pair, stride: Pair, padding: Pair, dilation: Pair
    ) -> None:
        (shift_y, phase_y), (shift_x, phase_x) = (
            np.divmod(np.arange(k) * d, s) for k, d, s in zip(kernel, dilation, stride, strict=True)
        )
        rows = max(coarse[1] + shift_y[-1], -(-(fine[1] + padding[0]) // stride[0]))
        pitch = int(max(coarse[2] + shift_x[-1], -(-(fine[2] + padding[1]) // stride[1])))
        shift = (shift_y[:, None] * pitch + shift_x).ravel()
        phase = (phase_y[:, None] * stride[1] + phase_x).ravel()
        margin = int(-(-shift[-1] // LANES) * LANES)
        # Tiles overrun the last pixel by up to SPAN. An odd number of vectors keeps planes out of each other's
        # cache sets.
        plane = int(((margin + rows * pitch + SPAN) // LANES + 1) | 1) * LANES
        self._fine = _Planes(fine[0], fine[1], fine[2], *stride, *padding, pitch, plane, margin)
        self._coarse = _Planes(coarse[0], coarse[1], coarse[2], 1, 1, 0, 0, pitch, plane, margin)
        self._layouts = {planes: np.array(planes) for planes in (self._fine, self._coarse)}
        self._kernel = kernel

        area, phases = len(shift), stride[0] * stride[1]
        channel = np.arange(fine[0])[:, None]
        taps = _taps(channel * area + np.arange(area), (channel * phases + phase) * plane + margin + shift)
        self._down = fine[0] * area, taps, np.array([[0, 0, (coarse[1] - 1) * pitch + coarse[2]]])

        channel = np.arange(coarse[0])[:, None]
        groups = [np.flatnonzero(phase == index) for index in range(phases)]
        tables = [_taps(channel * fine[0] * area + group, channel * plane + margin - shift[group]) for group in groups]
        starts = np.cumsum([0, *map(len, tables)])
        first = padding[0] // stride[0] * pitch + padding[1] // stride[1]
        last = (fine[1] + padding[0] - 1) // stride[0] * pitch + (fine[2] + padding[1] - 1) // stride[1]
        spans = [[starts[index], first, last + 1] for index in range(phases)]
        self._up = area, np.concatenate(tables), np.array(spans)

    def down(self, fine: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        """The convolution, which is also a transposed convolution's input gradient."""
        return self._product(fine, self._fine, self._coarse, weights, bias, self._down)

    def up(self, coarse: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        """The transposed convolution, which is also a convolution's input gradient."""
        return self._product(coarse, self._coarse, self._fine, weights, bias, self._up)

    def weight_gradient(self, fine: Tensor, coarse: Tensor) -> Tensor:
        fine, coarse = fine.contiguous(), coarse.contiguous()
        priors, workers = len(fine), min(len(fine), torch.get_num_threads())
        result = fine.new_empty((priors, self._coarse.channels, self._fine.channels, *self._kernel))
        scratch = fine.new_empty((workers, self._fine.size + self._coarse.size + SPAN))
        _weight_gradient(
            priors,
            workers,
            scratch.data_ptr(),
            result.data_ptr(),
            fine.data_ptr(),
            self._layouts[self._fine],
            coarse.data_ptr(),
            self._layouts[self._coarse],
            self._down[1],
        )
        return result

    def _product(
        self,
        source: Tensor,
        of: _Planes,
        to: _Planes,
        weights: Tensor,
        bias: Tensor | None,
        plan: tuple[int, np.ndarray, np.ndarray],
    ) -> Tensor:
        source, weights, bias = source.contiguous(), _rows(weights), None if bias is None else _rows(bias)
        priors, workers = len(source), min(len(source), torch.get_num_threads())
        result = source.new_empty((priors, to.channels, to.height, to.width))
        scratch = source.new_empty((workers, of.size + to.size))
        band = max(2, _BAND_FLOATS // (of.size // of.plane * SPAN)) * SPAN
        _correlate(
            priors,
            workers,
            scratch.data_ptr(),
            result.data_ptr(),
            self._layouts[to],
            source.data_ptr(),
            self._layouts[of],
            weights.data_ptr(),
            weights.stride(0),
            *((0, 0) if bias is None else (bias.data_ptr(), bias.stride(0))),
            *plan,
            band,
        )
        return result


def _taps(weight_offsets: np.ndarray, pixel_offsets: np.ndarray) -> np.ndarray:
    """Rows of (weight, pixel) offsets in bytes, closed by a negative one."""
    pairs = np.stack([weight_offsets.ravel(), pixel_offsets.ravel()], axis=1)
    return np.concatenate([pairs, [[-1, -1]]]).astype(np.int64) * FLOAT


convolution = lru_cache(maxsize=1024)(Convolution)
