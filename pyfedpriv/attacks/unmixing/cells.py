"""Which cells of one class a client held: the same regression, with every cell a class of its own."""

import dataclasses

import numpy as np
import torch

from ...core.seeds import stream
from ...core.task import Task
from ...core.update import Update
from ...data.masks import Masks
from .bank import Bank
from .channels import weights_channel
from .conditions import Conditions
from .probe import BATCH, ENTRIES, Probe, Traces, joined

_WATCHED = 2**17  # Entries that a pilot chooses from.
_PILOT_CELLS, _PILOT_RENDERS = 100, 4
_RENDERS, _IMAGES = (8, 20), 3000  # Of each cell, for each round: as many as keep to that number in all.
_OTHERS = 2 * BATCH  # Images of each other class, which the client may hold too.
_SHRINKAGE = 2  # Of the median precision.


def _midway(update: Update) -> Update:
    """The weights move during a round. Gradients at its middle miss the client's by much less than the first do."""
    halves = {k: (v + update.before[k].to(v)) / 2 for k, v in update.sent.items() if v.is_floating_point()}
    return dataclasses.replace(update, before=update.before | halves)


def _rendered(probe: Probe, pixels: np.ndarray, conditions: Conditions, generator: np.random.Generator) -> Traces:
    """In the order given, though each cell is seen in changing company."""
    order = generator.permutation(len(pixels))
    traces = probe(conditions.pictures(pixels[order], generator), pixels[order])
    return Traces(traces.weights[order.argsort()], traces.statistics[:, :0])


def cell_weights(
    task: Task, update: Update, cells: Masks, others: list[Masks], conditions: Conditions, adaptive: bool, seed: int,
    device: torch.device, memory: float | None,
) -> np.ndarray:  # fmt: skip
    """Each cell's part of the update, from the entries in which cells differ most for their noise."""
    seen = update if adaptive else _midway(update)
    probe = Probe(task, seen, device, memory, _WATCHED)
    generator = stream(seed, "single cells", probe.start.numpy(force=True))  # So that rounds average its noise away.
    few = cells.pixels[:_PILOT_CELLS]
    pilot = torch.stack([_rendered(probe, few, conditions, generator).weights for _ in range(_PILOT_RENDERS)])
    contrast = pilot.mean(0).var(0) / pilot.var(0).mean(0).clamp_min(1e-30)
    probe.narrow(contrast.argsort(descending=True)[:ENTRIES])
    del pilot

    renders = int(np.clip(_IMAGES // len(cells), *_RENDERS))
    groups = [cells.pixels] * renders + [masks.pixels[np.arange(_OTHERS) % len(masks)] for masks in others]
    clients = np.arange(len(others) + 1).repeat([renders * len(cells)] + [_OTHERS] * len(others))
    classes = np.where(clients, clients + len(cells) - 1, np.arange(len(clients)) % len(cells))
    traces = joined([_rendered(probe, pixels, conditions, generator) for pixels in groups])
    channel = weights_channel(Bank(traces, classes, np.zeros_like(classes)), probe.start, adaptive, clients)
    return _parts(channel.fit(probe.read(seen).weights)[0], channel.mixture.covariance, len(cells))


def _parts(amounts: np.ndarray, covariance: np.ndarray, cells: int) -> np.ndarray:
    """Cells that are hard to tell apart are drawn towards their common mean."""
    own, covariance = amounts[:cells], covariance[:cells, :cells]
    pull = _SHRINKAGE / max(np.median(np.linalg.eigvalsh(covariance)), 1e-30)
    shrunk = np.linalg.solve(np.eye(cells) + pull * covariance, own - own.mean()) + own.mean()
    return shrunk / max(abs(amounts.sum()), 1e-30)
