"""Tiles: what a microscope sees of a chip. Cells abut in rows, and every second row is mirrored."""

import json
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from ...core import limits
from ...core.errors import InputError
from ...core.seeds import digest
from ...data.candidates import busyness

FILE = "cells.safetensors"
FORMAT = 1
SAMPLES = 4  # A cell is kept this many times finer than its tiles, so that they can be laid at other scales.
_MOST_SPARE = 0.8  # Of a design's area, the part that may be fillers, taps and decoupling cells.
_PLAINEST = 12  # One in so many of a library's cells is taken for those, which have the fewest edges.
_DESIGN_CELLS = 200


@dataclass(frozen=True)
class Cells:
    """Boolean pictures of cells of one height. A tile is `span` of their samples across, and `nanometres`."""

    names: tuple[str, ...]
    pictures: tuple[np.ndarray, ...]
    span: int
    nanometres: float

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, indices: list[int] | slice) -> "Cells":
        chosen = np.arange(len(self))[indices]
        names, pictures = zip(*((self.names[i], self.pictures[i]) for i in chosen), strict=True)
        return Cells(names, pictures, self.span, self.nanometres)

    def shuffled(self, seed: int, purpose: str) -> "Cells":
        """In an order that depends on the pictures and not on their names."""
        return self[sorted(range(len(self)), key=lambda i: digest(seed, purpose, self.pictures[i]))]

    def as_in_a_design(self, generator: np.random.Generator) -> "Cells":
        """The cells of a made-up design, repeats included. Narrow cells are common, and plain ones fill the rest."""
        widths = np.array([picture.shape[1] for picture in self.pictures], float)
        plain = np.argsort([busyness(picture) for picture in self.pictures])[: max(2, len(self) // _PLAINEST)]
        logic, spare, part = (
            widths ** -generator.uniform(0, 1.5),
            np.zeros(len(self)),
            generator.uniform(0, _MOST_SPARE),
        )
        spare[plain] = generator.dirichlet([0.5] * len(plain)) / widths[plain]
        odds = (1 - part) * logic / (logic @ widths) + part * spare
        return self[generator.choice(len(self), _DESIGN_CELLS, p=odds / odds.sum()).tolist()]

    def lay(self, count: int, shape: tuple[int, ...], generator: np.random.Generator, scale: float = 1) -> np.ndarray:
        """Tiles of random cells, none of them blank. A scale of 2 shows twice the width at the same size."""
        spans = [round(self.span * scale * side / shape[1]) for side in shape]
        tiles = []
        for _ in range(100 * count):
            field = self._field(spans[0], spans[1], generator.spawn(1)[0])
            tile = cv2.resize(field, shape[::-1], interpolation=cv2.INTER_AREA) >= 128
            if tile.any():
                tiles.append(tile)
            if len(tiles) == count:
                return np.stack(tiles)
        raise InputError("The tiles come out blank, as the shapes are finer than a pixel. Lower --nm-per-pixel.")

    def _field(self, tall: int, span: int, generator: np.random.Generator) -> np.ndarray:
        """Each row has a stream of its own, so that a smaller span shows a corner of the same chip."""
        height = len(self.pictures[0])
        top = int(generator.integers(2 * height))
        rows = []
        for index in range(top // height, (top + tall - 1) // height + 1):
            row: list[np.ndarray] = []
            width, row_generator = 0, generator.spawn(1)[0]
            while width < span:
                cell = self.pictures[row_generator.integers(len(self))][:, :: -1 if row_generator.random() < 0.5 else 1]
                row.append(cell if row else cell[:, row_generator.integers(cell.shape[1]) :])
                width += row[-1].shape[1]
            rows.append(np.hstack(row)[:: -1 if index % 2 else 1, :span])
        return np.vstack(rows)[top % height :][:tall].astype(np.uint8) * 255


def cells_bytes(cells: Cells) -> bytes:
    about = {"format": FORMAT, "names": cells.names, "span": cells.span, "nanometres": cells.nanometres}
    tensors = {
        "row": np.packbits(np.hstack(cells.pictures), axis=1),
        "widths": np.array([picture.shape[1] for picture in cells.pictures]),
    }
    return safetensors.numpy.save(tensors, {"cells": json.dumps(about)})


def read_cells(path: Path) -> Cells:
    try:
        with safe_open(path, "numpy") as file:
            about, packed, widths = json.loads(file.metadata()["cells"]), *map(file.get_tensor, ("row", "widths"))
        newer = about["format"] > FORMAT
        if not newer:
            names, span = tuple(map(str, about["names"])), int(about["span"])
            fits = len(names) == len(widths) and widths.min() > 0 and -(-widths.sum() // 8) == packed.shape[1]
            if not (fits and len(packed) and 0 < span <= SAMPLES * limits.MASK_SIDE):
                raise ValueError("its sizes disagree")
            row = np.unpackbits(packed, axis=1, count=widths.sum()).astype(bool)
            return Cells(names, tuple(np.hsplit(row, widths.cumsum()[:-1])), span, float(about["nanometres"]))
    except (SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Draw the class again with `pyfedpriv cells`.") from error
    raise InputError(f"{path} has format {about['format']}, and this release reads up to {FORMAT}. Upgrade.")
