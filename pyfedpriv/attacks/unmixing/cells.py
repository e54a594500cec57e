"""Which cells of one class a client held: the same regression, with every cell a class of its own."""

import numpy as np

from ...data.masks import Masks
from ...seeds import stream
from .bank import Bank
from .conditions import Conditions
from .probe import BATCH, Probe, joined

_RENDERS = 8  # Of each cell, for each round.
_OTHERS = 2 * BATCH  # Images of each other class, which the client may hold too.
_SHRINKAGE = 2  # Of the median precision.


def cell_bank(probe: Probe, cells: Masks, others: list[Masks], conditions: Conditions, seed: int) -> Bank:
    """Its classes are the cells, and then the other classes. Each cell is seen in changing company."""
    generator = stream(seed, "single cells", probe.start.numpy(force=True))  # So that rounds average its noise away.
    labels = [generator.permutation(len(cells)) for _ in range(_RENDERS)]
    groups = [cells.pixels[order] for order in labels]
    for index, masks in enumerate(others):
        groups.append(masks.pixels[np.arange(_OTHERS) % len(masks)])
        labels.append(np.full(_OTHERS, len(cells) + index))
    traces = joined([probe(conditions.pictures(pixels, generator), pixels) for pixels in groups])
    return Bank(traces, np.concatenate(labels), np.zeros(len(traces.weights), int))


def cell_parts(amounts: np.ndarray, covariance: np.ndarray, cells: int) -> np.ndarray:
    """Each cell's part of the update. Cells that are hard to tell apart are drawn towards their common mean."""
    own, covariance = amounts[:cells], covariance[:cells, :cells]
    pull = _SHRINKAGE / max(np.median(np.linalg.eigvalsh(covariance)), 1e-30)
    shrunk = np.linalg.solve(np.eye(cells) + pull * covariance, own - own.mean()) + own.mean()
    return shrunk / max(abs(amounts.sum()), 1e-30)
