"""Pieces of a placed design: windows of a grid laid over it, drawn as the design lies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ...core import limits
from ...core.errors import InputError
from ...core.seeds import digest
from .coverage import half_covered, label_map
from .hierarchy import Hierarchy, LayerIndex
from .layouts import Drawn

# The search of a design ends after this many blank or repeated windows in a row, or this many corners in them.
# Either takes some seconds. Without them, a layer finer than a pixel would have every window of a chip drawn.
_PATIENCE = 2000
_PATIENCE_CORNERS = 5_000_000
_NAME_BYTES = 56  # Of the top cell's name. A piece's name then fits a file's even if every byte is escaped.

_Region = tuple[int, int, int, int]
"""Windows of the grid: the first column and row, and those just past the last."""


@dataclass(frozen=True)
class Design:
    """A top cell, with a grid of whole windows that starts at the lower left corner of all its shapes."""

    cell: str
    name: str  # With the cell's fingerprint, as different designs are often all called "top".
    corner: np.ndarray
    shape: tuple[int, int]
    nm_per_pixel: float
    columns: int
    rows: int

    def box(self, region: _Region) -> np.ndarray:
        return np.tile(self.corner, 2) + np.multiply(region, self.shape[::-1] * 2) * (self.nm_per_pixel / 1000)

    def draw(self, layers: list[LayerIndex], count: int, seed: int) -> tuple[Drawn, bool]:
        """Up to `count` distinct pieces that are not blank, and whether the search gave up before the design's end."""

        def occupied(region: _Region) -> bool:
            return any(layer.touches(self.cell, self.box(region)) for layer in layers)

        drawn, misses, corners = Drawn(), 0, 0
        for column, row in _spread((0, 0, self.columns, self.rows), occupied, digest(seed, "pieces", self.name)):
            box = self.box((column, row, column + 1, row + 1))
            shapes = [layer.polygons(self.cell, box) for layer in layers]
            mask = label_map([half_covered(polygons, box, self.shape) for polygons in shapes])
            if drawn.add(f"{self.name}#{column}_{row}", mask):
                misses = corners = 0
            else:
                misses, corners = misses + 1, corners + sum(len(polygons.points) for polygons in shapes)
            if len(drawn.masks) == count:
                break
            if misses >= _PATIENCE or corners >= _PATIENCE_CORNERS:
                return drawn, True
        return drawn, False


def designs_in(hierarchy: Hierarchy, shape: tuple[int, int], nm_per_pixel: float) -> list[Design]:
    """The top cells in which a piece fits. The grid is the same for every layer."""
    everything, designs, coarsest = LayerIndex(hierarchy, None), [], 0.0
    for cell in hierarchy.tops:
        if (box := everything.extent(cell)) is None:
            continue
        fitting = (box[2:] - box[:2]) * 1000 / shape[::-1]  # The scales at which one piece spans the design.
        coarsest = max(coarsest, fitting.min())
        if not fitting.max() <= limits.PIECES_ACROSS * nm_per_pixel:
            raise InputError(
                f"{hierarchy.path}: {cell} is past the limit of {limits.PIECES_ACROSS:,} pieces a side. "
                "Raise --nm-per-pixel."
            )
        columns, rows = (int(count + 1e-6) for count in fitting / nm_per_pixel)
        if columns and rows:
            name = f"{cell.encode()[:_NAME_BYTES].decode(errors='ignore')}-{hierarchy.fingerprint(cell)}"
            designs.append(Design(cell, name, box[:2], shape, nm_per_pixel, columns, rows))
    if not coarsest:
        raise InputError(f"{hierarchy.path} holds no shapes. Export it again with its layers.")
    if not designs:
        raise InputError(
            f"{hierarchy.path} is smaller than one piece of {shape[1] * nm_per_pixel / 1000:g} by "
            f"{shape[0] * nm_per_pixel / 1000:g} micrometres. Lower --size, or --nm-per-pixel to below {coarsest:.4g}."
        )
    return designs


def _spread(region: _Region, occupied: Callable[[_Region], bool], key: str) -> Iterator[tuple[int, int]]:
    """The occupied windows, in a random order of which every beginning is spread over the region.

    The region's two halves take turns, and so do their halves. An empty half is dropped without a look at its windows.
    """
    left, bottom, right, top = region
    if not occupied(region):
        return
    if right - left == top - bottom == 1:
        yield left, bottom
        return
    rounding, swap = divmod(int(digest(key, region), 16) % 4, 2)
    if right - left >= top - bottom:
        middle = (left + right + rounding) // 2
        halves = [(left, bottom, middle, top), (middle, bottom, right, top)]
    else:
        middle = (bottom + top + rounding) // 2
        halves = [(left, bottom, right, middle), (left, middle, right, top)]
    turns = [_spread(half, occupied, key) for half in (halves[::-1] if swap else halves)]
    while turns:
        turn = turns.pop(0)
        if (window := next(turn, None)) is not None:
            yield window
            turns.append(turn)
