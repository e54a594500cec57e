"""Winograd's method F(4x4, 3x3), which needs a quarter of a 3x3 convolution's multiplications.

With X a 6x6 window of the source and W the filter, a 4x4 tile of the target is A' ((B' X B) * (G W G')) A. So the sum
over channels is a matrix product at each of 36 positions. With Y the tile's gradient, the filter's gradient is
G' ((B' X B) * (A Y A')) G, where the sum over tiles is such a product. Here are the transforms, on vectors of channels.

Filters are transformed again whenever they are needed. That is cheaper than reading four times as many from memory.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ..simd import (
    CACHE_LINE,
    INTEGER,
    IR_VECTOR,
    LANES,
    ROWS,
    VECTOR,
    broadcast,
    helper,
    load,
    operation,
    prefetch,
    store,
    transpose,
)
from .job import SQUARE, Job, output_of, write

TILE, WINDOW, POSITIONS = 4, 6, 36
SPARE = max(POSITIONS * VECTOR, 9 * SQUARE)
"""Bytes of scratch memory that the functions below need at `spare`."""
_PART = 9 * SQUARE // POSITIONS

# The polynomials are evaluated at 0, +-a, +-b and infinity. These round less than the usual 1 and 2, which matters
# to a finite difference.
_A, _B = 0.625, 1.5
_POINTS = np.array([0, _A, -_A, _B, -_B])
# Sums and differences of the rows for opposite points. Taking this factor out of a transform halves its terms.
_PAIRS = np.eye(WINDOW)
_PAIRS[1:3, 1:3] = _PAIRS[3:5, 3:5] = [[1, 1], [1, -1]]


def _values(terms: int) -> np.ndarray:
    """The matrix that evaluates a polynomial at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_OTHERS = [np.delete(_POINTS, index) for index in range(len(_POINTS))]
_B_TRANSPOSED = np.array([[*np.poly(others)[::-1], 0] for others in _OTHERS] + [np.poly(_POINTS)[::-1]])
_G = _values(3) / np.array([*(np.prod(p - others) for p, others in zip(_POINTS, _OTHERS, strict=True)), 1])[:, None]


def _transform(matrix: np.ndarray, transposed: bool = False) -> Any:
    """The operation (target, its strides, source, its strides) that writes M X M'. M is the matrix or its transpose."""
    factors = [np.linalg.solve(_PAIRS, matrix).round(12), _PAIRS]
    if transposed:
        factors = [factor.T for factor in reversed(factors)]
    size = factors[0].shape[1]

    def combination(builder: Any, row: np.ndarray, vectors: Sequence[Any]) -> Any:
        terms = [
            vectors[i] if row[i] == 1 else builder.fmul(vectors[i], ir.Constant(IR_VECTOR, [float(row[i])] * LANES))
            for i in np.flatnonzero(row).tolist()
        ]
        return reduce(builder.fadd, terms)

    def multiplied(builder: Any, vectors: Sequence[Any]) -> Sequence[Any]:
        for factor in factors:
            vectors = [combination(builder, row, vectors) for row in factor]
        return vectors

    @operation(types.void(*[INTEGER] * 6))
    def transform(builder: Any, *arguments: Any) -> None:
        def place(matrix: Sequence[Any], y: int, x: int) -> Any:
            start, down, across = matrix
            return builder.add(builder.add(start, builder.mul(down, down.type(y))), builder.mul(across, down.type(x)))

        target, source = arguments[:3], arguments[3:]
        columns = [multiplied(builder, [load(builder, place(source, y, x)) for y in range(size)]) for x in range(size)]
        for y, row in enumerate(zip(*columns, strict=True)):
            for x, vector in enumerate(multiplied(builder, row)):
                store(builder, place(target, y, x), vector)

    return transform


@helper
def _prefetch_positions(target: int, stride: int) -> None:
    """A transform writes to more places than the CPU foresees, and would wait for each cache line in turn."""
    if target % CACHE_LINE == 0:
        for position in range(POSITIONS):
            prefetch(target + position * stride)


@helper
def _prefetch_tile(first: int, pitch: int) -> None:
    for y in range(TILE):
        for at in range(0, TILE * VECTOR, CACHE_LINE):
            prefetch(first + y * pitch + at)


@helper
def prefetch_filters(job: Job, layer: int, plane: int, planes: int, position: int) -> None:
    """At each position of a product, fetch one part of the filters that are read or written after it."""
    for column in range(plane, plane + planes):
        first = job.weights + layer * job.source_stride + column * job.target_stride + position * _PART
        for at in range(0, _PART, CACHE_LINE):
            prefetch(first + at)


@helper
def _tile_at(job: Job, index: int) -> tuple[int, int, int]:
    """A tile's picture, row and column. Those that fill up the last block lie past the last picture."""
    row, column = divmod(index, -(-job.target_width // TILE))
    picture, row = divmod(row, -(-job.target_height // TILE))
    return picture, row, column


@helper
def _next_tile(job: Job, picture: int, row: int, column: int) -> tuple[int, int, int]:
    if (column + 1) * TILE < job.target_width:
        return picture, row, column + 1
    return (picture, row + 1, 0) if (row + 1) * TILE < job.target_height else (picture + 1, 0, 0)


def _gatherer(matrix: np.ndarray) -> Any:
    size, transform = matrix.shape[1], _transform(matrix)

    def gather(
        job: Job, plane: int, first: int, count: int, target: int, panel_stride: int, stride: int, spare: int
    ) -> None:
        """Transform some tiles of a plane into panels. `stride` leads from one position to the next."""
        height, width, margin = job.target_height, job.target_width, 0
        if size == WINDOW:
            height, width, margin = job.source_height, job.source_width, job.margin
        picture, row, column = _tile_at(job, first)
        for tile in range(count):
            top, left = row * TILE - margin if picture < job.batch else height, column * TILE - margin
            window, pitch = plane + ((picture * height + top) * width + left) * VECTOR, width * VECTOR
            _prefetch_tile(window + size * pitch, pitch)  # What the next row of tiles adds.
            if top < 0 or left < 0 or top + size > height or left + size > width:
                for y in range(size):
                    for x in range(size):
                        inside = 0 <= top + y < height and 0 <= left + x < width
                        value = load(window + y * pitch + x * VECTOR) if inside else broadcast(0)
                        store(spare + (y * size + x) * VECTOR, value)
                window, pitch = spare, size * VECTOR
            at = target + tile // ROWS * panel_stride + tile % ROWS * VECTOR
            _prefetch_positions(at + panel_stride, stride)
            transform(at, WINDOW * stride, stride, window, pitch, VECTOR)
            picture, row, column = _next_tile(job, picture, row, column)

    return helper(gather)


gather_source, gather_target = _gatherer(_B_TRANSPOSED), _gatherer(_values(TILE))
_to_tile = _transform(_values(TILE), transposed=True)
_from_filter, _to_filter = _transform(_G), _transform(_G, transposed=True)


@helper
def scatter(job: Job, plane: int, first: int, count: int, sums: int, stride: int, spare: int) -> None:
    """Transform the sums of some tiles back, and write them to a plane of the target."""
    output, height, width = output_of(job, plane), job.target_height, job.target_width
    picture, row, column = _tile_at(job, first)
    for tile in range(count):
        if picture == job.batch:
            break
        top, left = row * TILE, column * TILE
        corner = (picture * height + top) * width + left
        _prefetch_tile(output[0] + (corner + 2 * TILE) * VECTOR, width * VECTOR)
        plain = job.weight | job.offset | job.addend == 0 and top + TILE <= height and left + TILE <= width
        at, pitch = (output[0] + corner * VECTOR, width * VECTOR) if plain else (spare, TILE * VECTOR)
        _to_tile(at, pitch, VECTOR, sums + tile * VECTOR, WINDOW * stride, stride)
        if not plain:
            for y in range(TILE):
                for x in range(TILE):
                    if top + y < height and left + x < width:
                        write(output, corner + y * width + x, load(spare + (y * TILE + x) * VECTOR))
        picture, row, column = _next_tile(job, picture, row, column)


@helper
def gather_filters(weights: int, backwards: int, target: int, stride: int, spare: int) -> None:
    """Transform the filters between two planes into a square at each position."""
    if backwards:
        for tap in range(9):
            transpose(spare + (8 - tap) * SQUARE, weights + tap * SQUARE)
        weights = spare
    for at in range(0, SQUARE, VECTOR):
        _prefetch_positions(target + at + 2 * CACHE_LINE, stride)
        _from_filter(target + at, WINDOW * stride, stride, weights + at, 3 * SQUARE, SQUARE)


@helper
def scatter_filters(weights: int, sums: int, stride: int) -> None:
    """Transform a square at each position back into the gradient of the filters between two planes."""
    for at in range(0, SQUARE, VECTOR):
        _to_filter(weights + at, 3 * SQUARE, SQUARE, sums + at, WINDOW * stride, stride)
