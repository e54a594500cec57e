"""The share of each pixel that a set of polygons covers, counting overlaps once.

The picture is cut into horizontal strips at every pixel row and at every corner. Within a strip the polygons are
intervals along x, whose union is found by sorting their ends. That is exact for horizontal and vertical edges.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

_SLANT_STRIPS = 64  # For each pixel row, if an edge is slanted. Such an edge is then off by 1/128 of a pixel at most.
_CROSSINGS = 50_000  # Of edges with strips. Past this the picture is halved, which leaves each half fewer strips.
_GRID = 2**24  # Corners snap to this many steps a pixel, so that rounding errors make no strips and no slants.
_TIE = 1e-6  # A pixel that is exactly half covered is on, whatever the rounding.


@dataclass(frozen=True)
class Polygons:
    """Many polygons in two arrays: all their corners in a row, and the number of corners that each has."""

    points: np.ndarray
    sizes: np.ndarray

    @staticmethod
    def of(outlines: Sequence[np.ndarray]) -> "Polygons":
        return Polygons(
            np.concatenate([np.empty((0, 2)), *outlines]), np.array([len(outline) for outline in outlines], int)
        )

    @staticmethod
    def joined(parts: Sequence["Polygons"]) -> "Polygons":
        parts = [Polygons.of([]), *parts]
        return Polygons(np.concatenate([part.points for part in parts]), np.concatenate([part.sizes for part in parts]))

    @cached_property
    def starts(self) -> np.ndarray:
        return self.sizes.cumsum() - self.sizes

    @cached_property
    def boxes(self) -> np.ndarray:
        """Left, bottom, right and top of each polygon."""
        return np.hstack([extreme.reduceat(self.points, self.starts) for extreme in (np.minimum, np.maximum)])

    def __getitem__(self, indices: np.ndarray) -> "Polygons":
        sizes = self.sizes[indices]
        return Polygons(self.points.take(_runs(self.starts[indices], sizes), axis=0), sizes)


def half_covered(polygons: Polygons, box: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The mask of the pixels that are at least half covered."""
    return coverage(polygons, box, shape) >= 0.5 - _TIE


def label_map(covers: list[np.ndarray]) -> np.ndarray:
    """One layer's mask as it is, or several as labels from 1, where a later layer covers those before it."""
    mask, *upper = covers
    for label, cover in enumerate(upper, 2):
        mask = np.where(cover, np.uint8(label), mask)
    return mask


def coverage(polygons: Polygons, box: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """A picture of (rows, columns) that shows the box (left, bottom, right, top), with y upwards."""
    points = (polygons.points - box[:2]) * (shape[::-1] / (box[2:] - box[:2]))
    picture = np.zeros(shape, np.float32)
    _fill(picture, Polygons(np.rint(points * _GRID) / _GRID, polygons.sizes))
    return picture[::-1]


def _runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, one after another."""
    return np.arange(lengths.sum()) + np.repeat(starts - lengths.cumsum() + lengths, lengths)


def _edges(polygons: Polygons) -> tuple[np.ndarray, ...]:
    """The ends of each edge that is not horizontal, and +1 or -1 as it opens or closes its polygon along x."""
    following = np.arange(1, len(polygons.points) + 1)
    following[polygons.starts + polygons.sizes - 1] = polygons.starts
    (x0, y0), (x1, y1) = polygons.points.T, polygons.points.take(following, axis=0).T
    clockwise = np.sign(np.add.reduceat((x0 + x1) * (y0 - y1), polygons.starts))
    signs = (np.sign(y1 - y0) * np.repeat(clockwise, polygons.sizes)).astype(np.int32)
    return tuple(values[signs != 0] for values in (x0, y0, x1, y1, signs))


def _fill(picture: np.ndarray, polygons: Polygons) -> None:
    """The polygons are in the picture's pixels."""
    if not len(polygons.sizes):
        return
    rows, columns = picture.shape
    x0, y0, x1, y1, signs = _edges(polygons)
    low, high = np.minimum(y0, y1).clip(0, rows), np.maximum(y0, y1).clip(0, rows)
    fineness = _SLANT_STRIPS if (x0 != x1).any() else 1
    cuts = np.unique(np.concatenate([np.arange(rows * fineness + 1) / fineness, low, high]))
    first, last = np.searchsorted(cuts, low), np.searchsorted(cuts, high)
    if (last - first).sum() > max(_CROSSINGS, 4 * len(signs)):
        if picture.size > 1:
            _fill_halves(picture, polygons)
            return
        # Thousands of shapes lie within this one pixel. Evenly spaced strips sample them.
        cuts = np.linspace(0, 1, 2 + min(_SLANT_STRIPS, 100 * _CROSSINGS // len(signs)))
        first, last = (np.searchsorted((cuts[:-1] + cuts[1:]) / 2, ends) for ends in (low, high))
    strip, edge = _runs(first, last - first), np.repeat(np.arange(len(signs)), last - first)
    x = x0[edge]
    if fineness > 1:
        x += ((x1 - x0) / (y1 - y0))[edge] * ((cuts[strip] + cuts[strip + 1]) / 2 - y0[edge])
    x = x.clip(0, columns)
    order = np.argsort(strip * (columns + 1) + x)
    inside = signs[edge[order]].cumsum() != 0
    change = np.diff(inside.view(np.int8), prepend=0)
    ends = order[change != 0]
    strip, x = strip[ends], x[ends]
    # Where the union begins or ends, a strip adds or takes its height from there to the picture's right side.
    height, column = np.diff(cuts)[strip] * change[change != 0], x.astype(int)
    pixel, size = cuts[strip].astype(int) * (columns + 2) + column, rows * (columns + 2)
    steps = np.bincount(pixel, height * (column + 1 - x), size) + np.bincount(pixel + 1, height * (x - column), size)
    picture[:] = steps.reshape(rows, -1).cumsum(1)[:, :columns]


def _fill_halves(picture: np.ndarray, polygons: Polygons) -> None:
    axis = int(picture.shape[0] > picture.shape[1])  # 0 cuts along x, and 1 along y.
    middle = picture.shape[1 - axis] // 2
    near, far = np.split(picture, [middle], 1 - axis)
    _fill(near, polygons[polygons.boxes[:, axis] < middle])
    beyond = polygons[polygons.boxes[:, 2 + axis] > middle]
    _fill(far, Polygons(beyond.points - middle * np.eye(2)[axis], beyond.sizes))
