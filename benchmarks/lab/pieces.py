"""Square pieces, each an 8-bit image with its mask, cut from layouts or from real micrographs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import layouts
import numpy as np
from families import Instrument
from microscope import MARGIN, shrink
from PIL import Image

LEAST = 0.03  # A window of layout with a smaller share of shapes, or of space, shows nothing and is skipped.

Pair = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Kind:
    """What pieces show: a layer of a cell library, or, with no layer, one of the sets of real micrographs."""

    library: str
    layer: str | None = None

    @property
    def name(self) -> str:
        return f"{self.library}-{self.layer}" if self.layer else self.library


def mask_of(image: str) -> str:
    return (Path(image).parent.parent / "masks" / Path(image).name).as_posix()


def corners(shape: tuple[int, ...], size: int, margin: int, rng: np.random.Generator) -> list[tuple[int, int]]:
    """The corners of squares that do not overlap, on a grid with a random offset, in random order."""
    ys, xs = (range(margin + rng.integers(size), length - size - margin + 1, size) for length in shape)
    return [(y, x) for y, x in rng.permutation([(y, x) for y in ys for x in xs]).tolist()]


class Lab:
    """Cuts pieces from the material under `data`."""

    def __init__(self, data: Path, cache: Path, seed: int) -> None:
        self.data, self.layouts = data, layouts.Layouts(data, cache, seed)

    def cut(
        self, kind: Kind, sources: list[str], count: int, size: int, microscope: Instrument, rng: np.random.Generator
    ) -> list[Pair]:
        """`count` pieces, spread evenly over the sources. Real micrographs have no use for the microscope."""
        pairs: list[Pair] = []
        for index, source in enumerate(sources):
            stream = (
                self.imaged(kind.library, source, kind.layer, size, microscope, rng)
                if kind.layer
                else self.real(source, size, rng)
            )
            pairs += islice(stream, len(range(index, count, len(sources))))
        if len(pairs) < count:
            raise SystemExit(f"{', '.join(sources)}: room for only {len(pairs)} of {count} pieces of {kind.name}")
        return pairs

    def imaged(
        self, library: str, source: str, layer: str, size: int, microscope: Instrument, rng: np.random.Generator
    ) -> Iterator[Pair]:
        """The mask is the layout as drawn, without the rough and rounded outlines of the picture."""
        top, neighbour = (self.layouts.bitmap(library, source, name) for name in (layer, layouts.NEIGHBOUR[layer]))
        for y, x in corners(layouts.extent(top), size, MARGIN, rng):
            where = (y - MARGIN, x - MARGIN, size + 2 * MARGIN)
            samples = layouts.window(top, *where)
            mask = shrink(samples) >= 0.5
            if LEAST <= mask.mean() <= 1 - LEAST:
                yield microscope.image(samples, layouts.window(neighbour, *where), rng), mask

    def real(self, source: str, size: int, rng: np.random.Generator) -> Iterator[Pair]:
        image, mask = (np.asarray(Image.open(self.data / name).convert("L")) for name in (source, mask_of(source)))
        for y, x in corners(image.shape, size, 0, rng):
            yield image[y : y + size, x : x + size], mask[y : y + size, x : x + size] > 0
