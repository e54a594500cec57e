"""Layouts as bitmaps: placed designs as they lie, and library cells set in rows."""

import gzip
import io
import tempfile
from dataclasses import dataclass
from pathlib import Path

import cv2
import gdstk
import numpy as np
from files import write

FINE = 4  # Bitmaps have this many samples along each side of a pixel, since a wire is only one or two pixels wide.
BLOCK = 1024  # The side in pixels of a block of placed rows: room for about 1,000 pieces.
FILL = 0.2  # The share of placed cells that are fillers, taps or decoupling capacitors.

Layer = tuple[int, int]


@dataclass(frozen=True)
class Library:
    """A cell library, and the magnification at which the lab images it. Each makes a row about 23 pixels high."""

    file: str
    nm_per_pixel: int
    row_um: float
    boundary: Layer
    layers: dict[str, Layer]


SKY130 = {"metal": (67, 20), "diffusion": (65, 20), "poly": (66, 20), "met1": (68, 20), "contact": (66, 44)}
LIBRARIES = {
    "sky130hd": Library("cells/sky130hd.gds", 120, 2.72, (81, 4), SKY130),
    "sky130hdll": Library("cells/sky130hdll.gds.gz", 120, 2.72, (81, 4), SKY130),
    "nangate45": Library(
        "cells/nangate45.gds", 60, 1.4, (235, 0), {"metal": (11, 0), "diffusion": (1, 0), "poly": (9, 0)}
    ),
    "asap7": Library("cells/asap7.gds", 12, 0.27, (100, 0), {"metal": (19, 0), "diffusion": (11, 0), "poly": (7, 0)}),
}
# "metal" is the wiring inside the cells, which sky130 calls li1. Under the microscope, each layer's neighbour shows.
NEIGHBOUR = {"metal": "poly", "diffusion": "poly", "poly": "diffusion", "met1": "metal"}


def read(path: Path) -> gdstk.Library:
    if path.suffix != ".gz":
        return gdstk.read_gds(path)
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder) / path.stem
        plain.write_bytes(gzip.decompress(path.read_bytes()))
        return gdstk.read_gds(plain)


def place(path: Path, library: Library, rng: np.random.Generator) -> gdstk.Cell:
    """Abut random cells in rows, every other row upside down. Narrow cells are the likelier, as in a real netlist."""
    cells, widths = [], []
    for cell in sorted(read(path).cells, key=lambda cell: cell.name):
        outline = [p.points for p in cell.polygons if (p.layer, p.datatype) == library.boundary]
        if outline and not cell.references:
            width, height = np.concatenate(outline).max(axis=0)
            if np.isclose(height, library.row_um):
                cells.append(cell)
                widths.append(width)
    spare = np.array([any(word in cell.name.lower() for word in ("fill", "tap", "decap")) for cell in cells])
    odds = 1 / np.array(widths)
    odds *= np.where(spare, FILL / odds[spare].sum(), (1 - FILL) / odds[~spare].sum())

    block, side = gdstk.Cell("rows"), BLOCK * library.nm_per_pixel / 1000
    for row in range(int(side / library.row_um)):
        x, upside_down = 0.0, row % 2 == 1
        while x < side:
            index, mirrored = rng.choice(len(cells), p=odds), bool(rng.integers(2))
            origin = (x + mirrored * widths[index], (row + upside_down) * library.row_um)
            block.add(gdstk.Reference(cells[index], origin, np.pi * mirrored, x_reflection=mirrored != upside_down))
            x += widths[index]
    return block


def rasterise(cell: gdstk.Cell, layer: Layer, nm_per_pixel: int) -> np.ndarray:
    """Draw one layer over the cell's bounding box with y upwards, at FINE samples a pixel."""
    (left, bottom), (right, top) = cell.bounding_box()
    scale = FINE * 1000 / nm_per_pixel
    bitmap = np.zeros((round((top - bottom) * scale) + 1, round((right - left) * scale) + 1), np.uint8)
    for polygon in cell.get_polygons(layer=layer[0], datatype=layer[1]):
        # Abutting shapes must round their common edge alike, so the error of floating point is removed first.
        points = np.round((polygon.points - (left, top)) * (scale, -scale), 4)
        cv2.fillPoly(bitmap, [np.floor(points + 0.5).astype(np.int32)], 1)
    # OpenCV fills the outline too, which makes every shape one sample too wide and too high.
    return cv2.erode(bitmap, np.ones((2, 2), np.uint8), anchor=(0, 0))[:-1, :-1]


class Layouts:
    """The bitmaps of one split, drawn on first use and kept on disk with eight samples to a byte."""

    def __init__(self, data: Path, cache: Path, seed: int) -> None:
        self.data, self.cache, self.seed = data, cache, seed

    def bitmap(self, name: str, source: str, layer: str) -> np.ndarray:
        """A layer of `source`, which is a design's file or, starting with "rows", the name of a placement."""
        library, placed = LIBRARIES[name], source.startswith("rows")
        folder = self.cache / (f"{name}-{source}-{self.seed}" if placed else Path(source).name)
        if not (folder / f"{layer}.npy").exists():
            if placed:
                cell = place(self.data / library.file, library, np.random.default_rng([self.seed, *source.encode()]))
            else:
                (cell,) = read(self.data / source).top_level()
            for key, number in library.layers.items():
                content = io.BytesIO()
                np.save(content, np.packbits(rasterise(cell, number, library.nm_per_pixel), axis=1))
                write(folder / f"{key}.npy", content.getvalue())
        return np.load(folder / f"{layer}.npy", mmap_mode="r")


def extent(bitmap: np.ndarray) -> tuple[int, int]:
    """The height and width of a packed bitmap, in pixels."""
    return bitmap.shape[0] // FINE, bitmap.shape[1] * 8 // FINE


def window(bitmap: np.ndarray, y: int, x: int, size: int) -> np.ndarray:
    """The samples of a packed bitmap under the square of `size` pixels whose corner is at pixel (y, x)."""
    first, skip = divmod(x * FINE, 8)
    rows = bitmap[y * FINE : (y + size) * FINE, first : first + size * FINE // 8 + 2]
    return np.unpackbits(rows, axis=1)[:, skip : skip + size * FINE].astype(np.float32)
