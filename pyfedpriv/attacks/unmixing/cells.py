"""Which cells of one class a client held: the same regression, with every cell a class of its own.

`records` takes masks too, and is not used here because it does worse under BatchNorm. For one round of clients that
held 50 of 100 cells at 32 pixels, in three classes, its mean AUC was 0.63 against this one's 0.72 with BatchNorm, and
0.92 against 0.91 with GroupNorm. It took twice as long.
"""

import dataclasses

import numpy as np
import torch

from ...chips.sem.conditions import Conditions
from ...core.seeds import stream
from ...core.update import Update
from ...data.candidates import Candidates
from ...shadow.features import Effects
from .bank import Bank
from .constants import (
    CELL_IMAGES,
    CELL_RENDERS,
    ENTRIES,
    OTHER_IMAGES,
    PILOT_CELLS,
    PILOT_RENDERS,
    SHRINKAGE,
    WIDE_ENTRIES,
)
from .probe import Probe, joined
from .regression import Regression, as_adam_moves
from .rendering import rendering_on
from .unmixer import Fitted, Unmixer


@dataclasses.dataclass(frozen=True)
class CellScores:
    """For each cell of one class, its estimated part of the client's images, as a mean over rounds."""

    label: str
    masks: Candidates
    scores: np.ndarray
    rounds: int


def _midway(update: Update) -> Update:
    """The weights move during a round. Gradients at its middle miss the client's by much less than the first do."""
    halves = {k: (v + update.before[k].to(v)) / 2 for k, v in update.sent.items() if v.is_floating_point()}
    return dataclasses.replace(update, before=update.before | halves)


def _effects(probe: Probe, cells: Candidates, conditions: Conditions, generator: np.random.Generator) -> Effects:
    """The cells' effects in the order given, though each is seen in changing company."""
    order = generator.permutation(len(cells))
    weights, statistics = probe(
        cells[order.tolist()].batches(generator)(len(cells), rendering_on(probe.device, conditions))
    )
    return Effects(weights[order.argsort()], statistics[:, :0])


def cell_weights(unmixer: Unmixer, update: Update, label: str, fitted: Fitted) -> np.ndarray:
    """Each cell's part of an update, from the entries in which cells differ most for their noise."""
    others, conditions = dict(zip(unmixer.names, unmixer.classes, strict=True)), fitted.conditions
    cells, seen = others.pop(label), update if fitted.adam else _midway(update)
    probe = Probe(unmixer.task, seen, unmixer.probe.device, unmixer.settings.inversion.memory, WIDE_ENTRIES)
    generator = stream(unmixer.seed, "single cells", probe.start.numpy(force=True))  # Fresh noise for each round.
    few = cells[:PILOT_CELLS]
    pilot = torch.stack([_effects(probe, few, conditions, generator).weights for _ in range(PILOT_RENDERS)])
    contrast = pilot.mean(0).var(0) / pilot.var(0).mean(0).clamp_min(1e-30)
    probe.narrow(contrast.argsort(descending=True)[:ENTRIES])
    del pilot

    renders = int(np.clip(CELL_IMAGES // len(cells), *CELL_RENDERS))
    groups = [cells] * renders + [
        examples[[i % len(examples) for i in range(OTHER_IMAGES)]] for examples in others.values()
    ]
    clients = np.arange(len(others) + 1).repeat([renders * len(cells)] + [OTHER_IMAGES] * len(others))
    classes = np.where(clients, clients + len(cells) - 1, np.arange(len(clients)) % len(cells))
    bank = Bank(joined([_effects(probe, group, conditions, generator) for group in groups]), classes, 0 * classes)
    rows = as_adam_moves(bank, clients) if fitted.adam else bank.effects.weights
    regression = Regression(rows, bank, probe.start[None])
    return _parts(regression.fit(probe.read(seen).weights)[0], regression.mixture.covariance, len(cells))


def _parts(amounts: np.ndarray, covariance: np.ndarray, cells: int) -> np.ndarray:
    """Cells that are hard to tell apart are drawn towards their common mean."""
    cell_amounts, covariance = amounts[:cells], covariance[:cells, :cells]
    pull = SHRINKAGE / max(np.median(np.linalg.eigvalsh(covariance)), 1e-30)
    shrunk = (
        np.linalg.solve(np.eye(cells) + pull * covariance, cell_amounts - cell_amounts.mean()) + cell_amounts.mean()
    )
    return shrunk / max(abs(amounts.sum()), 1e-30)
