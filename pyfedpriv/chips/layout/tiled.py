"""Candidates that are tiles of cells, and can be laid afresh."""

from dataclasses import dataclass

import numpy as np

from ...core.seeds import stream
from ...data.candidates import Appearance, Batch, Candidates, Draw, equal_parts
from .tiles import Cells

_SCALE_SPREAD = 1.13  # The scale of a client's images is seldom known better.


@dataclass(frozen=True)
class Tiles(Candidates):
    """Masks of cells placed in rows, together with those `cells`, from which fresh tiles are laid."""

    cells: Cells
    kind, axes = "tiles", ("scale", *Candidates.axes)

    def batches(self, generator: np.random.Generator) -> Draw:
        def draw(count: int, conditions: Appearance) -> Batch:
            masks = self.cells.lay(count, self.shape, generator, conditions.values()["scale"])
            return Batch(conditions.fed(conditions.render(masks, generator)), masks)

        return draw

    def like_a_client(self, count: int, generator: np.random.Generator) -> "Tiles":
        cells = self.cells.as_in_a_design(generator)
        return tiled(cells, count, self.shape, generator, _SCALE_SPREAD ** generator.uniform(-1, 1))

    @property
    def distinct(self) -> int:
        return len(self.cells)

    @property
    def most_parts(self) -> int:
        return len(self.cells)

    def group_k_fold(self, parts: int, seed: int, purpose: str) -> list["Tiles"]:
        """Every tile shows several cells, so the cells are dealt, and each part gets tiles of its own."""
        count, generator = -(-len(self) // parts), stream(seed, purpose, "tiles")
        return [
            tiled(part, count, self.shape, generator) for part in equal_parts(self.cells.shuffled(seed, purpose), parts)
        ]


def tiled(cells: Cells, count: int, shape: tuple[int, ...], generator: np.random.Generator, scale: float = 1) -> Tiles:
    return Tiles(tuple(f"tile{index:05}" for index in range(count)), cells.lay(count, shape, generator, scale), cells)
