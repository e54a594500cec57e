"""Reading GDS and OASIS cell libraries, and drawing one layer of a cell as a mask."""

import gzip
import os
import re
import tempfile
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from statistics import median, mode

import gdstk
import numpy as np

from ..core import limits
from ..core.errors import InputError
from ..core.seeds import digest
from .masks import Masks
from .raster import rasterise
from .tiles import SAMPLES, Cells

Layer = tuple[int, int]

# AND2_X1, sky130_fd_sc_hd__nand2b_1, XNOR2xp5_ASAP7_75t_R, NAND2X0, but not clkor2 or a21oi.
_BASIC_GATE = re.compile(r"(?:^|_)(?:n?and|x?n?or)\d", re.IGNORECASE)
_GDS_HEADER = b"\x00\x06\x00\x02"
_OASIS_MAGIC = b"%SEMI-OASIS\r\n"
_OASIS_END = 256


def parse_layer(text: str) -> Layer:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:/\s*(\d{1,9})\s*)?", text)
    if not match:
        raise InputError(f"{text!r} is not a layer. Write LAYER/DATATYPE, as in 67/20.")
    return int(match[1]), int(match[2] or 0)


def _named(layer: Layer) -> str:
    return f"{layer[0]}/{layer[1]}"


@dataclass
class Drawn:
    """One layer's masks, and the cells that gave none."""

    masks: dict[str, np.ndarray] = field(default_factory=dict)
    empty: int = 0
    identical: int = 0

    def stacked(self) -> Masks:
        return Masks(tuple(self.masks), np.stack(list(self.masks.values())))

    def cells(self, size: int, nm_per_pixel: float) -> Cells:
        return Cells(tuple(self.masks), tuple(self.masks.values()), size * SAMPLES, size * nm_per_pixel)


class Library:
    """Every cell of a layout file, referenced ones included, with lengths in micrometres."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cells = {cell.name: cell for cell in sorted(_read(path), key=lambda cell: cell.name)}
        if not self.cells:
            raise InputError(f"{path} holds no cells. Export the library again with its cells.")
        self._check_hierarchy()

    def _check_hierarchy(self) -> None:
        uses: dict[str, list[str]] = {}
        for name, cell in self.cells.items():
            uses[name] = [reference.cell_name for reference in cell.references]
            if missing := sorted(set(uses[name]) - set(self.cells)):
                raise InputError(f"{self.path}: {name} uses {missing[0]}, which the file lacks. Export all its cells.")
        try:
            order = list(TopologicalSorter(uses).static_order())
        except CycleError as error:
            raise InputError(f"{self.path}: {error.args[1][0]} contains itself. Repair that reference.") from error
        depth: dict[str, int] = {}
        shapes: dict[str, int] = {}
        corners: dict[str, int] = {}
        for name in order:
            cell = self.cells[name]
            depth[name] = max((depth[child] + 1 for child in uses[name]), default=0)
            shapes[name] = sum(max(1, shape.repetition.size) for shape in [*cell.polygons, *cell.paths])
            shapes[name] += sum(max(1, ref.repetition.size) * max(1, shapes[ref.cell_name]) for ref in cell.references)
            if depth[name] > limits.REFERENCE_DEPTH or shapes[name] > limits.POLYGONS_PER_CELL:
                raise InputError(
                    f"{self.path}: {name} flattens to {shapes[name]:,} shapes, {depth[name]} references deep. The "
                    f"limits are {limits.POLYGONS_PER_CELL:,} and {limits.REFERENCE_DEPTH}: give a cell library, "
                    "not a whole chip."
                )
            corners[name] = sum(max(1, shape.repetition.size) * shape.size for shape in [*cell.polygons, *cell.paths])
            corners[name] += sum(max(1, ref.repetition.size) * corners[ref.cell_name] for ref in cell.references)
        if sum(shapes.values()) > limits.POLYGONS or max(corners.values()) > limits.CORNERS_PER_CELL:
            raise InputError(
                f"{self.path} flattens to {sum(shapes.values()):,} shapes, with up to {max(corners.values()):,} "
                f"corners in a cell. The limits are {limits.POLYGONS:,} and {limits.CORNERS_PER_CELL:,}: give a cell "
                "library, not a whole chip."
            )

    def layers(self) -> dict[Layer, tuple[int, int]]:
        """For each layer, how many cells draw on it and how many shapes they draw."""
        cells: Counter[Layer] = Counter()
        shapes: Counter[Layer] = Counter()
        for cell in self.cells.values():
            found = [(polygon.layer, polygon.datatype) for polygon in cell.get_polygons(depth=0)]
            shapes.update(found)
            cells.update(set(found))
        return {layer: (cells[layer], shapes[layer]) for layer in sorted(shapes)}

    def require(self, wanted: list[Layer]) -> None:
        present = self.layers()
        if missing := [layer for layer in wanted if layer not in present]:
            raise InputError(
                f"{self.path} has no shapes on layer {', '.join(map(_named, missing))}. "
                f"Choose from: {', '.join(map(_named, present))}."
            )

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
        drawn = self._distinct(layers, boxes, lambda box: shape[::-1])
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
                f"{self.path}: a row of cells is {height:g} nm high, which at {nm_per_pixel:g} nm a pixel is "
                f"{height / nm_per_pixel:.3g} pixels. It must be 2 to {8 * size}: --nm-per-pixel "
                f"{2 * height / size:.3g} shows two rows."
            )
        if extents.prod(1).sum() * (SAMPLES / nm_per_pixel) ** 2 > limits.MASK_PIXELS:
            raise InputError(f"The cells would pass the limit of {limits.MASK_PIXELS:,} pixels. Raise --nm-per-pixel.")

        def samples(nanometres: float) -> int:
            return max(1, round(nanometres * SAMPLES / nm_per_pixel))

        return self._distinct([layer], boxes, lambda box: (samples(1000 * (box[1, 0] - box[0, 0])), samples(height)))

    def _distinct(
        self, layers: list[Layer], boxes: dict[str, np.ndarray], size: Callable[[np.ndarray], tuple[int, int]]
    ) -> Drawn:
        """Several layers make a label map, in which a later one covers those before it."""
        drawn, seen = Drawn(), set()
        for name, box in boxes.items():
            mask, *upper = (rasterise(_outlines(self.cells[name], layer), box, size(box)) for layer in layers)
            for label, cover in enumerate(upper, 2):
                mask = np.where(cover, np.uint8(label), mask)
            key = digest(mask)
            if not mask.any():
                drawn.empty += 1
            elif key in seen:
                drawn.identical += 1
            else:
                seen.add(key)
                drawn.masks[name] = mask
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


@contextmanager
def _quietly() -> Iterator[None]:
    """gdstk reports each fault twice more: as a warning, and on the C library's standard error."""
    kept = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere, warnings.catch_warnings(action="ignore"):
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def _read(path: Path) -> list[gdstk.Cell]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of a GDS or OASIS library.")
    if path.suffix.lower() != ".gz":
        return _read_unpacked(path, path)
    with tempfile.TemporaryDirectory() as folder:
        try:
            with gzip.open(path) as packed, Path(folder, "layout").open("wb") as file:
                while file.tell() <= limits.LAYOUT_BYTES and file.write(packed.read(2**24)):
                    pass
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} is truncated, or is not gzipped. Copy it again, or drop its .gz.") from error
        return _read_unpacked(Path(folder, "layout"), path)


def _read_unpacked(path: Path, source: Path) -> list[gdstk.Cell]:
    if path.stat().st_size > limits.LAYOUT_BYTES:
        raise InputError(
            f"{source} is past the limit of {limits.LAYOUT_BYTES:,} bytes. Give a cell library, not a chip."
        )
    broken = InputError(f"{source} is truncated, or is not a GDS or OASIS file. Copy or export it again.")
    with path.open("rb") as file:
        start = file.read(len(_OASIS_MAGIC))
        file.seek(max(0, path.stat().st_size - _OASIS_END))
        end = file.read()
    oasis = start == _OASIS_MAGIC
    # gdstk can crash on an OASIS file that lacks its END record, and takes any other file's bytes for lengths.
    if not (_is_oasis_end(end) if oasis else start.startswith(_GDS_HEADER)):
        raise broken
    try:
        with _quietly():
            library = (gdstk.read_oas if oasis else gdstk.read_gds)(path, unit=1e-6)
    except (OSError, RuntimeError) as error:
        raise broken from error
    return [cell for cell in library.cells if isinstance(cell, gdstk.Cell)]


def _is_oasis_end(record: bytes) -> bool:
    """Record 2, mostly padding, closed by validation scheme 0, or by scheme 1 or 2 and a four-byte signature."""
    closed = len(record) == _OASIS_END and record[0] == 2 and (record[-1] == 0 or record[-5] in (1, 2))
    return closed and max(Counter(record).values()) >= _OASIS_END // 2
