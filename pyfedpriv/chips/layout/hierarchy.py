"""A layout's hierarchy in arrays, from which the shapes in one window are fetched without flattening the rest.

A block holds polygons and placements of earlier blocks. Every cell is a block. A large array becomes blocks of blocks,
so that a billion copies take a few hundred placements, and a search needs to know nothing of arrays.

A box is (left, bottom, right, top). A transform is a 2 by 3 matrix, which takes (x, y, 1) to the parent's coordinates.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gdstk
import numpy as np

from ...core import limits
from ...core.errors import InputError
from ...core.seeds import digest
from .coverage import Polygons
from .files import Layer
from .wires import path_outlines

_FAN = 32  # Copies of an array in one block. More cost memory, and fewer cost levels to search.
_GROUP = 256  # Neighbouring boxes that a search skips together. Below some thousands, testing all is as fast.
_PAIRS = 2**22  # Of windows and boxes, compared at once. It bounds the memory of a search.
_NOWHERE = np.array([np.inf, np.inf, -np.inf, -np.inf])
_IDENTITY = np.eye(2, 3)[None]


@dataclass(frozen=True)
class _Block:
    polygons: Polygons
    layers: np.ndarray  # Of each polygon, its layer and datatype.
    children: np.ndarray  # Of each placement, the number of its block.
    transforms: np.ndarray


class Hierarchy:
    """The cells of one file, given in an order in which each follows those that it uses."""

    def __init__(self, path: Path, cells: dict[str, gdstk.Cell]) -> None:
        self.path = path
        self.blocks: list[_Block] = []
        self.numbers: dict[str, int] = {}
        self._digests: list[str] = []
        self._entries = 0
        depth: dict[str, int] = {}
        for name, cell in cells.items():
            depth[name] = max((depth[reference.cell_name] + 1 for reference in cell.references), default=0)
            if depth[name] > limits.DESIGN_DEPTH:
                raise InputError(
                    f"{path}: {name} is past the limit of {limits.DESIGN_DEPTH} levels of references. Flatten some."
                )
            self.numbers[name] = self._add_cell(cell)
        used = set(np.concatenate([block.children for block in self.blocks]).tolist())
        self.tops = sorted(name for name, number in self.numbers.items() if number not in used)

    def fingerprint(self, cell: str) -> str:
        """A short hash of all that a cell draws, on every layer. Names, dates and the file's unit do not enter it."""
        return self._digests[self.numbers[cell]][:8]

    def layers(self) -> set[Layer]:
        pairs = np.concatenate([block.layers for block in self.blocks])
        return {divmod(key, 2**32) for key in np.unique(pairs[:, 0] << 32 | pairs[:, 1]).tolist()}

    def _add_cell(self, cell: gdstk.Cell) -> int:
        outlines, layers, placed = [], [], []
        for outline, layer, repetition in _shapes(cell):
            if repetition.size:
                placed.append(self._repeat(self._add([outline], [layer], []), _IDENTITY, repetition))
            else:
                outlines.append(outline)
                layers.append(layer)
        references = cell.references
        children = np.array([self.numbers[reference.cell_name] for reference in references], int)
        transforms = _transforms(references)
        if not (np.isfinite(transforms).all() and transforms[:, 0, :2].any(1).all()):
            raise InputError(f"{self.path}: {cell.name} places a cell at a magnification of 0. Repair that reference.")
        self._count(len(references))
        single = np.array([not reference.repetition.size for reference in references], bool)
        placed.append((children[single], transforms[single]))
        placed += [self._repeat(children[i], transforms[[i]], references[i].repetition) for i in np.nonzero(~single)[0]]
        return self._add(outlines, layers, placed)

    def _add(self, outlines: list[np.ndarray], layers: list[Layer], placed: list[tuple[np.ndarray, np.ndarray]]) -> int:
        self._count(len(outlines))
        children = np.concatenate([np.empty(0, int), *(numbers for numbers, _ in placed)])
        transforms = np.concatenate([_IDENTITY[:0], *(transforms for _, transforms in placed)])
        block = _Block(Polygons.of(outlines), np.array(layers, int).reshape(-1, 2), children, transforms)
        lengths = (np.round(values, 6) + 0.0 for values in (block.polygons.points, transforms))  # No negative zeros.
        used = [self._digests[child][:16] for child in children.tolist()]
        self._digests.append(digest(*lengths, block.polygons.sizes, block.layers, used))
        self.blocks.append(block)
        return len(self.blocks) - 1

    def _count(self, entries: int) -> None:
        self._entries += entries
        if self._entries > limits.DESIGN_ENTRIES:
            raise InputError(
                f"{self.path} is past the limit of {limits.DESIGN_ENTRIES:,} stored shapes and placements. Export a "
                "part of it, or fewer layers."
            )

    def _repeat(self, child: int, transform: np.ndarray, repetition: Any) -> tuple[np.ndarray, np.ndarray]:
        """Placements that put a block, transformed, at each offset of a repetition."""
        if repetition.columns is None or repetition.size <= _FAN:
            return self._copies(child, transform, repetition.get_offsets())
        steps = np.diag(repetition.spacing) if repetition.spacing else np.array([repetition.v1, repetition.v2])
        row = self._add([], [], self._row(child, transform, repetition.columns, steps[0]))
        children, transforms = zip(*self._row(row, _IDENTITY, repetition.rows, steps[1]), strict=True)
        return np.concatenate(children), np.concatenate(transforms)

    def _row(
        self, child: int, transform: np.ndarray, count: int, step: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Evenly spaced copies: a shorter row of full blocks, and the copies that are left over."""
        if count <= _FAN:
            return [self._copies(child, transform, np.outer(range(count), step))]
        full = self._add([], [], self._row(child, transform, _FAN, step))
        rest = self._copies(child, transform, np.outer(range(count - count % _FAN, count), step))
        return [*self._row(full, _IDENTITY, count // _FAN, step * _FAN), rest]

    def _copies(self, child: int, transform: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._count(len(offsets))
        transforms = transform.repeat(len(offsets), 0)
        transforms[:, :, 2] += offsets
        return np.full(len(offsets), child), transforms


class LayerIndex:
    """Where one layer's shapes lie in a hierarchy. With no layer, it takes the shapes of all."""

    def __init__(self, hierarchy: Hierarchy, layer: Layer | None) -> None:
        self._hierarchy = hierarchy
        self._extents = np.tile(_NOWHERE, (len(hierarchy.blocks), 1))
        self._own: dict[int, _Boxes] = {}
        self._placed: dict[int, _Boxes] = {}
        for number, block in enumerate(hierarchy.blocks):
            on_layer = np.arange(len(block.layers)) if layer is None else np.flatnonzero((block.layers == layer).all(1))
            placed = np.flatnonzero(np.isfinite(self._extents[block.children, 0]))
            if len(on_layer) or len(placed):
                boxes = (
                    block.polygons.boxes[on_layer],
                    _moved(self._extents[block.children[placed]], block.transforms[placed]),
                )
                self._own[number], self._placed[number] = _Boxes(boxes[0], on_layer), _Boxes(boxes[1], placed)
                self._extents[number] = _around(np.concatenate(boxes))

    def extent(self, cell: str) -> np.ndarray | None:
        """A box around the cell's shapes, if it has any."""
        number = self._hierarchy.numbers[cell]
        return self._extents[number] if number in self._own else None

    def touches(self, cell: str, window: np.ndarray) -> bool:
        """Whether a shape may reach into the window. False is certain."""
        return next(self._search(cell, window, hasty=True), None) is not None

    def polygons(self, cell: str, window: np.ndarray) -> Polygons:
        """The shapes whose boxes reach into the window, in the cell's coordinates."""
        parts, corners = [], 0
        for polygons, indices, transforms in self._search(cell, window, hasty=False):
            corners += polygons.sizes[indices].sum()
            self._require_few(corners)
            shapes = polygons[indices]
            (x, y), point_transforms = shapes.points.T[:, :, None], transforms.repeat(shapes.sizes, 0)
            parts.append(
                Polygons(
                    point_transforms[:, :, 0] * x + point_transforms[:, :, 1] * y + point_transforms[:, :, 2],
                    shapes.sizes,
                )
            )
        return Polygons.joined(parts)

    def _search(self, cell: str, window: np.ndarray, hasty: bool) -> Iterator[tuple[Polygons, np.ndarray, np.ndarray]]:
        """Yield a block's polygons, which of them reach into the window, and a transform for each of those.

        Parents come before their children, so that all copies of a block are handled together. A hasty search also
        yields, with no polygon chosen, when a whole placement lies in the window.
        """
        top, placements = self._hierarchy.numbers[cell], 0
        waiting, queue = {top: [_IDENTITY]}, [-top] if top in self._own else []
        while queue:
            number = -heapq.heappop(queue)
            block, transforms = self._hierarchy.blocks[number], np.concatenate(waiting.pop(number))
            windows = _moved(window[None], _inverses(transforms))
            for copies, indices, _ in self._own[number].overlapping(windows):
                yield block.polygons, indices, transforms[copies]
            for copies, indices, boxes in self._placed[number].overlapping(windows):
                if hasty and ((boxes - windows[copies]) * [1, 1, -1, -1] >= 0).all(1).any():
                    yield block.polygons, indices[:0], transforms[:0]
                placements += len(indices)
                self._require_few(placements)
                children, inner = block.children[indices], transforms[copies, :, :2] @ block.transforms[indices]
                inner[:, :, 2] += transforms[copies, :, 2]
                for child in set(children.tolist()):
                    if child not in waiting:
                        heapq.heappush(queue, -child)
                    waiting.setdefault(child, []).append(inner[children == child])

    def _require_few(self, count: int) -> None:
        if count > limits.CORNERS_PER_PIECE:
            raise InputError(
                f"{self._hierarchy.path}: one piece would be past the limit of {limits.CORNERS_PER_PIECE:,} corners "
                "or placements on a layer. Lower --nm-per-pixel or --size."
            )


class _Boxes:
    """Numbered boxes. If they are many, they are sorted into groups of neighbours with a box around each group."""

    def __init__(self, boxes: np.ndarray, numbers: np.ndarray) -> None:
        self._groups = None
        if len(boxes) > 8 * _GROUP:
            band = np.argsort(np.argsort(boxes[:, 1])) // (_GROUP * math.isqrt(len(boxes) // _GROUP))
            order = np.lexsort((boxes[:, 0], band))
            boxes, numbers, starts = boxes[order], numbers[order], np.arange(0, len(boxes), _GROUP)
            corners = np.minimum.reduceat(boxes[:, :2], starts), np.maximum.reduceat(boxes[:, 2:], starts)
            self._groups = np.hstack(corners)
        self._boxes, self._numbers = boxes, numbers

    def overlapping(self, windows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Batches of overlapping pairs: the window's position in `windows`, the box's number, and the box."""
        if not len(self._boxes):
            return
        batch = max(1, _PAIRS // len(self._boxes))
        for start in range(0, len(windows), batch):
            some, boxes, numbers = windows[start : start + batch], self._boxes, self._numbers
            if self._groups is not None:
                near = np.flatnonzero(_overlap(some, self._groups).any(0).repeat(_GROUP)[: len(boxes)])
                boxes, numbers = boxes.take(near, axis=0), numbers[near]
            which, overlapping = np.nonzero(_overlap(some, boxes))
            if len(overlapping):
                yield start + which, numbers[overlapping], boxes[overlapping]


def _shapes(cell: gdstk.Cell) -> Iterator[tuple[np.ndarray, Layer, Any]]:
    for polygon in cell.polygons:
        yield np.asarray(polygon.points), (polygon.layer, polygon.datatype), polygon.repetition
    for path in cell.paths:
        for outline in path_outlines(path):
            yield outline, (path.layers[0], path.datatypes[0]), path.repetition


def _transforms(references: list[gdstk.Reference]) -> np.ndarray:
    """A reference mirrors its cell in the x axis, then magnifies, turns and moves it."""
    values = [
        (*reference.origin, reference.rotation, reference.magnification, reference.x_reflection)
        for reference in references
    ]
    x, y, angle, scale, mirrored = np.array(values, float).reshape(-1, 5).T
    cos, sin, flip = scale * np.cos(angle).round(14), scale * np.sin(angle).round(14), 1 - 2 * mirrored
    return np.stack([cos, -sin * flip, x, sin, cos * flip, y], 1).reshape(-1, 2, 3)


def _inverses(transforms: np.ndarray) -> np.ndarray:
    """Transforms keep angles, so the inverse of the linear part is its transpose over the squared magnification."""
    linear = transforms[:, :, :2].transpose(0, 2, 1) / (transforms[:, :1, :2] ** 2).sum(2, keepdims=True)
    return np.concatenate([linear, -linear @ transforms[:, :, 2:]], 2)


def _moved(boxes: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    """The boxes around transformed boxes."""
    low, high = transforms[:, :, :2] * boxes[:, None, :2], transforms[:, :, :2] * boxes[:, None, 2:]
    return np.hstack([extreme(low, high).sum(2) + transforms[:, :, 2] for extreme in (np.minimum, np.maximum)])


def _around(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def _overlap(windows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    left, bottom, right, top = windows.T[:, :, None]
    return (boxes[:, 0] < right) & (boxes[:, 2] > left) & (boxes[:, 1] < top) & (boxes[:, 3] > bottom)
