"""Convolutions in which every copy has weights of its own, and the gradients of those weights.

Both kernels gather a block of tiles into scratch memory, multiply matrices there, and scatter the result, so nothing
but images and weights passes through main memory. `winograd.py` and `direct.py` are two ways to gather and scatter. A
layer, below, is one source plane as one tap sees it. Winograd's method has one tap and 36 positions, and the direct
method one position.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...geometry import Axis, phases
from ...images import Image
from ...operands import Address, resolved
from ..launches import kernel, share_of
from ..normalisation import Normalisation
from ..program import Program
from ..simd import COLUMNS, FLOAT, LANES, ROWS, VECTOR, broadcast, helper, integers, pixel_numbers, staggered, store
from . import direct, winograd
from .job import SQUARE, Job
from .products import PANEL, next_columns, sum_over_lanes, sum_over_vectors
from .winograd import POSITIONS, SPARE, TILE

# Tiles in a block. Each block transforms the filters again, and a larger one falls out of the L2 cache.
_WINOGRAD_BLOCK, _DIRECT_BLOCK = 128, 512
# A narrow layer keeps its filters from block to block, and takes smaller blocks.
_NARROW_WINOGRAD_BLOCK, _NARROW_DIRECT_BLOCK = 64, 256
# Layers that one product sums over. Its filters stay in the L1 cache.
_WINOGRAD_DEPTH, _DIRECT_DEPTH = 64 // LANES, 144 // LANES
# Layers and target planes whose weight gradient is summed at once. Fewer would transform the images more often.
_GRADIENT_LAYERS, _GRADIENT_PLANES = 128 // LANES, 192 // LANES
_INTEGER, _PIXEL_NUMBER = 8, 4  # Bytes.


@helper
def _gather_layer(
    job: Job, layer: int, first: int, count: int, target: int, panel: int, stride: int, spare: int
) -> None:
    plane = integers(job.source)[layer // job.taps]
    if job.reads:
        direct.gather(plane, job.reads + layer % job.taps * job.tiles * _PIXEL_NUMBER, first, count, target, panel)
    else:
        winograd.gather_source(job, plane, first, count, target, panel, stride, spare)


@helper
def _weights(job: Job, layer: int, plane: int) -> int:
    """The address of the weights between a layer and a target plane."""
    tap = pixel_numbers(job.tap_numbers)[layer % job.taps] if job.tap_numbers else 0
    return job.weights + layer // job.taps * job.source_stride + plane * job.target_stride + tap * SQUARE


@helper
def _convolution_scratch(job: Job) -> tuple[int, int, int, int, int, int, int, int]:
    """Positions and depth; then strides between positions for tiles, filters and sums, and where each of them ends."""
    positions, layers = 1 if job.reads else POSITIONS, job.source_planes * job.taps
    depth, columns = min(_DIRECT_DEPTH if job.reads else _WINOGRAD_DEPTH, layers), min(COLUMNS, job.target_planes)
    tiles = staggered(depth * job.block * VECTOR)
    filters, sums = staggered(columns * depth * SQUARE), staggered(columns * job.block * VECTOR)
    end = SPARE + -(-layers // depth) * positions * tiles
    return positions, depth, tiles, filters, sums, end, end + positions * filters, end + positions * (filters + sums)


@kernel(Job)
def _convolve(jobs: Any, share: int, shares: int, spare: int) -> None:
    job = jobs[0]
    positions, depth, tile_stride, filter_stride, sum_stride, filters, sums, _ = _convolution_scratch(job)
    tiles, filters, sums = spare + SPARE, spare + filters, spare + sums
    layers, blocks = job.source_planes * job.taps, -(-job.tiles // job.block)
    splits = min(-(-shares // blocks), job.target_planes)  # Too few blocks are shared out by target planes.
    first_part, end_part = share_of(blocks * splits, share, shares)
    keeps_filters = layers <= depth and job.target_planes <= COLUMNS and splits == 1
    for part in range(first_part, end_part):
        first = part // splits * job.block
        count = min(job.block, job.tiles - first)
        for layer in range(layers):
            at = tiles + layer // depth * positions * tile_stride + layer % depth * PANEL
            _gather_layer(job, layer, first, count, at, depth * PANEL, tile_stride, spare)
        plane, end = share_of(job.target_planes, part % splits, splits)
        while plane < end:
            columns = next_columns(end - plane)
            for start in range(0, layers, depth):
                panels, widths = min(depth, layers - start), job.widths + start * _INTEGER
                for column in range(0 if keeps_filters and part > first_part else columns):
                    for k in range(panels):
                        at, weights = filters + (column * depth + k) * SQUARE, _weights(job, start + k, plane + column)
                        if job.reads:
                            direct.copy_square(at, weights, job.backwards)
                        else:
                            winograd.gather_filters(weights, job.backwards, at, filter_stride, spare)
                upcoming = (start + depth, plane) if start + depth < layers else (0, plane + columns)
                for position in range(positions):
                    left = tiles + (start // depth * positions + position) * tile_stride
                    right, result = filters + position * filter_stride, sums + position * sum_stride
                    next_layer = depth if job.reads or keeps_filters else 0  # Whose filters are fetched ahead.
                    for group in range(count // ROWS):
                        while next_layer < depth and next_layer * count < (group + 1) * ROWS * depth:
                            winograd.prefetch_filters(job, upcoming[0] + next_layer, upcoming[1], columns, position)
                            next_layer += 1
                        sum_over_lanes(
                            columns, result, count * VECTOR, left, right, depth * SQUARE, panels, widths, start > 0
                        )
                        left, result = left + depth * PANEL, result + PANEL
            for column in range(columns):
                at = sums + column * count * VECTOR
                if job.reads:
                    direct.scatter(job, plane + column, first, count, at)
                else:
                    winograd.scatter(job, plane + column, first, count, at, sum_stride, spare)
            plane += columns


@helper
def _gradient_scratch(job: Job) -> tuple[int, int, int, int, int, int, int, int]:
    """As `_convolution_scratch`, for the source's tiles, the target's, and the sums of each target plane."""
    positions, depth = 1 if job.reads else POSITIONS, min(_GRADIENT_LAYERS, job.source_planes * job.taps)
    tiles, slopes = staggered(depth * job.block * VECTOR), staggered(COLUMNS * job.block * VECTOR)
    sums, end = staggered(depth * SQUARE), SPARE + positions * (tiles + slopes)
    planes = min(_GRADIENT_PLANES, job.target_planes)
    return positions, depth, tiles, slopes, sums, SPARE + positions * tiles, end, end + planes * positions * sums


@helper
def _clear_rows(result: int, column_stride: int, columns: int) -> None:
    for column in range(columns):
        for row in range(ROWS):
            store(result + column * column_stride + row * VECTOR, broadcast(0))


@kernel(Job)
def _weight_gradient(jobs: Any, share: int, shares: int, spare: int) -> None:
    job = jobs[0]
    positions, depth, tile_stride, slope_stride, sum_stride, slopes, sums, _ = _gradient_scratch(job)
    tiles, slopes, sums = spare + SPARE, spare + slopes, spare + sums
    layers, plane_stride = job.source_planes * job.taps, positions * sum_stride
    stacks = -(-layers // depth)
    splits = min(max(-(-shares // stacks), -(-job.target_planes // _GRADIENT_PLANES)), job.target_planes)
    for part in range(*share_of(stacks * splits, share, shares)):
        start, stop = share_of(layers, part // splits, stacks)
        begin, end = share_of(job.target_planes, part % splits, splits)
        for first in range(0, job.tiles, job.block):
            count = min(job.block, job.tiles - first)
            run, last = count * VECTOR, first + count == job.tiles
            for k in range(stop - start):
                _gather_layer(job, start + k, first, count, tiles + k * run, PANEL, tile_stride, spare)
            plane = begin
            while plane < end:
                columns = next_columns(end - plane)
                for column in range(columns):
                    at, image = slopes + column * run, integers(job.target)[plane + column]
                    if job.reads:
                        direct.gather(image, job.writes, first, count, at, PANEL)
                    else:
                        winograd.gather_target(job, image, first, count, at, PANEL, slope_stride, spare)
                # With one block no sums are kept for later, so all planes use the same warm memory.
                totals = sums + (plane - begin) * plane_stride if job.tiles > job.block else sums
                for position in range(positions):
                    right = slopes + position * slope_stride
                    for channel in range(0, (stop - start) * LANES, ROWS):
                        left = tiles + position * tile_stride + channel // LANES * run + channel % LANES * FLOAT
                        result = totals + position * sum_stride + channel * VECTOR
                        if last and not job.reads and channel % LANES == 0:
                            winograd.prefetch_filters(job, start + channel // LANES, plane, columns, position)
                        if channel % LANES < integers(job.widths)[start + channel // LANES]:
                            sum_over_vectors(
                                columns, result, plane_stride, left, right, run, count // ROWS, 0, first > 0
                            )
                        elif last:
                            _clear_rows(result, plane_stride, columns)
                for column in range(columns if last else 0):
                    for k in range(stop - start):
                        at, weights = (
                            totals + column * plane_stride + k * SQUARE,
                            _weights(job, start + k, plane + column),
                        )
                        if job.reads:
                            direct.copy_square(weights, at, 0)
                        else:
                            winograd.scatter_filters(weights, at, sum_stride)
                plane += columns


def _whole_rows(tiles: int) -> int:
    return -(-tiles // ROWS) * ROWS


def _block(tiles: int, most: int) -> int:
    """The size of blocks that are as equal as they can be."""
    return _whole_rows(-(-tiles // -(-tiles // most)))


def _narrowed(job: Job) -> Job:
    depth, block = (
        (_WINOGRAD_DEPTH, _NARROW_WINOGRAD_BLOCK) if job.reads is None else (_DIRECT_DEPTH, _NARROW_DIRECT_BLOCK)
    )
    is_narrow = job.source_planes * job.taps <= depth and job.target_planes <= COLUMNS
    return job._replace(block=_block(job.tiles, block)) if is_narrow else job


class Convolution:
    """Adds the three products of one layer, from the image x to the image y, to a program."""

    def __init__(self, program: Program, x: Image, y: Image, axes: tuple[Axis, Axis], transposed: bool) -> None:
        self._program, self._x, self._y, self._axes, self._transposed = program, x, y, axes, transposed

    def laid_out(self, weights: Tensor) -> Tensor:
        """torch's weights as (y's planes, x's planes, taps, x's lanes, y's lanes)."""
        weights = weights.transpose(0, 1) if self._transposed else weights
        weights = self._x.padded(self._y.padded(weights.flatten(2)), 1)
        return weights.unflatten(1, (-1, LANES)).unflatten(0, (-1, LANES)).permute(0, 2, 4, 3, 1)

    def forward(self, weights: Address, bias: Address, folded: Normalisation | None = None) -> None:
        """A `folded` layer, with stored statistics or none, is applied to the output."""
        output: dict[str, Any] = {"offset": bias}
        if folded:
            folded.take_stored_statistics()
            names = ("mean", "inverse", "weight", "bias", "gating", "gates")
            output |= {name: getattr(folded.job, name) for name in names}
        for job in self._jobs(self._x, self._y, weights, backwards=False):
            self._launch(_convolve, _narrowed(job._replace(**output)), _convolution_scratch)

    def input_gradient(self, gradient: Image, weights: Address, addend: Image | None = None) -> Image:
        result = self._x.like()
        for job in self._jobs(gradient, result, weights, backwards=True):
            self._launch(_convolve, _narrowed(job._replace(addend=addend)), _convolution_scratch)
        return result

    def weight_gradient(self, gradient: Image, result: Address, per_sample: bool = False) -> None:
        """With `per_sample`, a row of the result holds one picture's gradient after another."""
        if per_sample:
            for index in range(gradient.batch):
                x, y = self._x.one_image(index), gradient.one_image(index)
                part = resolved(result).unflatten(1, (gradient.batch, -1))[:, index]
                Convolution(self._program, x, y, self._axes, self._transposed).weight_gradient(y, part)
            return
        for job in self._jobs(self._x, gradient, result, backwards=False):
            if job.reads is None or job.tap_numbers is not None:
                self._launch(_weight_gradient, job, _gradient_scratch)

    def _launch(self, function: Any, job: Job, scratch: Callable[[Job], tuple[int, ...]]) -> None:
        self._program.launch(function, job, scratch(job._replace(reads=torch.is_tensor(job.reads)))[-1])

    def _jobs(self, source: Image, target: Image, weights: Address, backwards: bool) -> list[Job]:
        (vertical, horizontal), up = self._axes, self._transposed != backwards
        stride = vertical.kernel * horizontal.kernel * SQUARE
        strides = (self._x.planes * stride, stride) if backwards else (stride, self._x.planes * stride)
        tiles = _whole_rows(target.batch * -(-target.size[0] // TILE) * -(-target.size[1] // TILE))
        widths = torch.tensor(
            [min(LANES, count - first) for count in source.channels for first in range(0, count, LANES)]
        )
        images = (source.batch, source, source.planes, *source.size, target, target.planes, *target.size)
        job = Job(*images, widths, weights, strides[0], strides[1], backwards, tiles, _block(tiles, _WINOGRAD_BLOCK))
        fits = vertical == horizontal == Axis(3, 1, vertical.padding, 1) and not self._transposed
        if fits and POSITIONS * tiles < 9 * target.batch * target.pixels:
            return [job._replace(margin=2 - vertical.padding if backwards else vertical.padding)]
        jobs = []
        for phase in phases(self._axes, source.batch, source.size, target.size, up):
            (reads, writes), taps = direct.tables(phase), max(1, len(phase.taps))
            blocks = job._replace(tiles=len(writes), block=_block(len(writes), _DIRECT_BLOCK), taps=taps)
            tap_numbers = phase.taps if len(phase.taps) else None
            layer_widths = widths.repeat_interleave(taps) * (tap_numbers is not None)
            jobs.append(blocks._replace(widths=layer_widths, tap_numbers=tap_numbers, reads=reads, writes=writes))
        return jobs
