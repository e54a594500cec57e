"""Cell libraries, and drawing the layers of a cell as a mask."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, median_low, mode

import gdstk
import numpy as np

from ...core import limits
from ...core.errors import InputError
from ...core.seeds import digest
from ...data.candidates import Masks
from .coverage import Polygons, half_covered, label_map
from .files import Layer, read_layout
from .hierarchy import Hierarchy
from .tiles import SAMPLES, Cells
from .wires import path_outlines

# AND2_X1, sky130_fd_sc_hd__nand2b_1, XNOR2xp5_ASAP7_75t_R, NAND2X0, but not clkor2 or a21oi.
_BASIC_GATE = re.compile(r"(?:^|_)(?:n?and|x?n?or)\d", re.IGNORECASE)

# What marks a cell as a placed design. It has the first alone, or the other three together.
_DESIGN_SHAPES = 5000  # Of its own, as routing or a flattened design has. A standard cell has some hundreds.
_DESIGN_PLACEMENTS = 30  # A library's compound cells place a handful of others.
_DESIGN_REUSE = 4  # Placements for each cell used. A cell that displays a library places each once or twice.
_DESIGN_AREA = 20  # In median cells. A flip-flop may place many vias, but stays smaller than this.


@dataclass
class Drawn:
    """One class's masks, and the number of cells or pieces that gave none."""

    masks: dict[str, np.ndarray] = field(default_factory=dict)
    empty: int = 0
    identical: int = 0
    _seen: set[str] = field(default_factory=set)

    def add(self, name: str, mask: np.ndarray) -> bool:
        """Keep a mask unless it is blank or repeats another, and say whether it was kept."""
        if not mask.any():
            self.empty += 1
        elif (key := digest(mask)) in self._seen:
            self.identical += 1
        else:
            self._seen.add(key)
            self.masks[name] = mask
        return name in self.masks

    def stacked(self) -> Masks:
        return Masks(tuple(self.masks), np.stack(list(self.masks.values())))

    def cells(self, size: int, nm_per_pixel: float) -> Cells:
        return Cells(tuple(self.masks), tuple(self.masks.values()), size * SAMPLES, size * nm_per_pixel)


class Library:
    """Every cell of some layout files, referenced ones included, with lengths in micrometres.

    A cell that several files hold counts once. Different cells of one name get their fingerprints as suffixes.
    """

    def __init__(self, files: Sequence[Path], source: str) -> None:
        self.source = source
        layouts, shapes = {}, 0
        for path in files:
            layouts[path] = read_layout(path)
            shapes += _flattened_shapes(path, layouts[path])
            if shapes > limits.POLYGONS:
                raise InputError(
                    f"{source} flattens to {shapes:,} shapes or more, past the limit of {limits.POLYGONS:,} for a cell "
                    "library. If it is a placed design, give --design."
                )
            for cell in layouts[path].values():
                _replace_paths(cell)
        self.cells = dict(sorted(_merged(layouts).items()))
        areas = {cell: _area(cell) for cells in layouts.values() for cell in cells.values()}
        usual = median_low(areas.values())
        self.designs = [
            path
            for path, cells in layouts.items()
            if _holds_a_design(cells, {cell for cell in cells.values() if areas[cell] >= _DESIGN_AREA * usual})
        ]

    def boxes(self, boundary: Layer | None) -> dict[str, np.ndarray]:
        """Each cell's corners: of its boundary shapes together, or of all its shapes. Cells with none are left out."""
        boxes = {}
        for name, cell in self.cells.items():
            if outlines := _outlines(cell, boundary):
                points = np.concatenate(outlines)
                box = np.stack([points.min(0), points.max(0)])
                if (box[1] > box[0]).all():
                    boxes[name] = box
        return boxes

    def draw(
        self, layers: list[Layer], boxes: dict[str, np.ndarray], shape: tuple[int, int], limit: int | None = None
    ) -> Drawn:
        """Masks of the cells in `boxes`. A limit takes cells spread evenly over the alphabet."""
        drawn = self._distinct(layers, boxes, lambda box: shape)
        if limit is not None and limit < len(drawn.masks):
            names = list(drawn.masks)
            drawn.masks = {name: drawn.masks[name] for name in (names[i * len(names) // limit] for i in range(limit))}
        return drawn

    def draw_to_scale(self, layer: Layer, boxes: dict[str, np.ndarray], size: int, nm_per_pixel: float) -> Drawn:
        """Pictures to lay tiles from, of cells that all have one height."""
        extents = np.array([box[1] - box[0] for box in boxes.values()]).reshape(-1, 2) * 1000
        height = extents[:, 1].max(initial=0)
        if boxes and not 2 <= height / nm_per_pixel <= 8 * size:
            raise InputError(
                f"{self.source}: a row of cells is {height:g} nm high, which at {nm_per_pixel:g} nm a pixel is "
                f"{height / nm_per_pixel:.3g} pixels. It must be 2 to {8 * size}: --nm-per-pixel "
                f"{2 * height / size:.3g} shows two rows."
            )
        if extents.prod(1).sum() * (SAMPLES / nm_per_pixel) ** 2 > limits.MASK_PIXELS:
            raise InputError(f"The cells would pass the limit of {limits.MASK_PIXELS:,} pixels. Raise --nm-per-pixel.")

        def samples(nanometres: float) -> int:
            return max(1, round(nanometres * SAMPLES / nm_per_pixel))

        return self._distinct([layer], boxes, lambda box: (samples(height), samples(1000 * (box[1, 0] - box[0, 0]))))

    def _distinct(
        self, layers: list[Layer], boxes: dict[str, np.ndarray], shape: Callable[[np.ndarray], tuple[int, int]]
    ) -> Drawn:
        drawn = Drawn()
        for name, box in boxes.items():
            shapes = [Polygons.of(_outlines(self.cells[name], layer)) for layer in layers]
            drawn.add(name, label_map([half_covered(polygons, box.ravel(), shape(box)) for polygons in shapes]))
        return drawn


def one_row_high(boxes: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The cells of the commonest height."""
    heights = {name: round(box[1, 1] - box[0, 1], 6) for name, box in boxes.items()}
    usual = mode(heights.values()) if heights else None
    return {name: box for name, box in boxes.items() if heights[name] == usual}


def paper_selection(boxes: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The basic gates, and every cell no wider and no taller than the library's median."""
    sizes = {name: box[1] - box[0] for name, box in boxes.items()}
    largest = np.array([median(size[axis] for size in sizes.values()) for axis in (0, 1)]) * (1 + 1e-9)
    return {name: box for name, box in boxes.items() if _BASIC_GATE.search(name) or (sizes[name] <= largest).all()}


def _outlines(cell: gdstk.Cell, layer: Layer | None) -> list[np.ndarray]:
    polygons = cell.get_polygons() if layer is None else cell.get_polygons(layer=layer[0], datatype=layer[1])
    return [np.asarray(polygon.points) for polygon in polygons]


def _flattened_shapes(path: Path, cells: dict[str, gdstk.Cell]) -> int:
    """How many shapes a file's cells would hold if each were flattened. A cell too large for that is refused."""
    depth: dict[str, int] = {}
    shapes: dict[str, int] = {}
    corners: dict[str, int] = {}
    for name, cell in cells.items():
        repetitions = [(shape.repetition.size or 1, shape.size) for shape in [*cell.polygons, *cell.paths]]
        used = [(reference.repetition.size or 1, reference.cell_name) for reference in cell.references]
        depth[name] = max((depth[child] + 1 for _, child in used), default=0)
        shapes[name] = sum(copies for copies, _ in repetitions) + sum(
            copies * (shapes[child] or 1) for copies, child in used
        )
        corners[name] = sum(copies * size for copies, size in repetitions)
        corners[name] += sum(copies * corners[child] for copies, child in used)
        for count, limit, what in (
            (depth[name], limits.REFERENCE_DEPTH, "levels of references"),
            (shapes[name], limits.POLYGONS_PER_CELL, "shapes"),
            (corners[name], limits.CORNERS_PER_CELL, "corners"),
        ):
            if count > limit:
                raise InputError(
                    f"{path}: {name} has {count:,} {what}, past the limit of {limit:,} {what} in a cell of a library. "
                    "If it is a placed design, give --design."
                )
    return sum(shapes.values())


def _replace_paths(cell: gdstk.Cell) -> None:
    """Turn the paths into polygons here, because gdstk loses those that double back."""
    for path in cell.paths:
        for outline in path_outlines(path):
            polygon = gdstk.Polygon(outline.tolist(), path.layers[0], path.datatypes[0])
            if path.repetition.size:
                polygon.repetition = path.repetition
            cell.add(polygon)
    cell.filter([], remove=False, polygons=False, labels=False)


def _merged(layouts: dict[Path, dict[str, gdstk.Cell]]) -> dict[str, gdstk.Cell]:
    if len(layouts) == 1:
        return next(iter(layouts.values()))
    versions: dict[str, dict[str, gdstk.Cell]] = {}
    for path, cells in layouts.items():
        hierarchy = Hierarchy(path, cells)
        for name, cell in cells.items():
            versions.setdefault(name, {})[hierarchy.fingerprint(name)] = cell
    return {
        name if len(variants) == 1 else f"{name}-{fingerprint}": cell
        for name, variants in versions.items()
        for fingerprint, cell in variants.items()
    }


def _area(cell: gdstk.Cell) -> float:
    return float(np.ptp(cell.bounding_box() or [(0, 0)], axis=0).prod())


def _holds_a_design(cells: dict[str, gdstk.Cell], large: set[gdstk.Cell]) -> bool:
    placed: dict[str, int] = {}
    for name, cell in cells.items():
        placed[name] = sum(
            (reference.repetition.size or 1) * (1 + placed[reference.cell_name]) for reference in cell.references
        )
        if sum(polygon.repetition.size or 1 for polygon in cell.polygons) >= _DESIGN_SHAPES:
            return True
        if cell in large and placed[name] >= max(_DESIGN_PLACEMENTS, _DESIGN_REUSE * len(cell.dependencies(True))):
            return True
    return False
