"""Unmixing the updates that start from one checkpoint. They share everything that is simulated."""

from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import count

import numpy as np
import torch

from ...core import limits
from ...core.errors import InputError
from ...core.progress import Progress, silent
from ...core.seeds import digest
from ...core.task import Task
from ...core.update import Update, listing
from ...data.masks import Masks, Priors, highest_label
from ...settings import Attack
from .bank import FOLDS, LEAST_PRIORS, Bank, simulate, sketch
from .calibration import Calibrated, Estimate, Reading, calibrate
from .cells import cell_weights
from .channels import Channel, StatisticsChannel, is_adaptive, weights_channel
from .conditions import Conditions, search, starts
from .probe import Probe

_GOOD_FIT = 0.9  # The part of an update that is left. Of noise, it is over 0.99.


@dataclass(frozen=True)
class Unmixed:
    """`distance` is how far the weights moved, over their length. `residual` is the part that no mixture explains."""

    classes: list[str]
    calibrated: Calibrated
    conditions: Conditions
    adaptive: bool
    steps: int | None
    distance: float | None
    residual: float | None
    defence: str | None
    rounds: int = 1
    uphill: bool = False

    @property
    def estimates(self) -> dict[str, Estimate]:
        return dict(sorted(zip(self.classes, self.calibrated.estimates, strict=True)))


@dataclass(frozen=True)
class CellScores:
    """For each cell of one class, its estimated part of the client's images, as a mean over rounds."""

    label: str
    masks: Masks
    scores: np.ndarray
    rounds: int


def check_priors(priors: Priors, settings: Attack, simulated: bool = False) -> None:
    """A `simulated` federation gives half of each class to a client."""
    if len(priors) < 2:
        raise InputError("The attack compares classes of priors. Give at least two.")
    needed = LEAST_PRIORS * (1 + simulated) * (settings.method != "inversion")
    for name, masks in priors.items():
        if (found := masks.distinct_cells) < needed:
            raise InputError(
                f"The class {name} has {found} distinct {'cells' if masks.cells else 'priors'}, and needs {needed} to "
                f"calibrate a verdict{', as a simulation takes half' * simulated}. Add {needed - found} more, or use "
                "--method inversion."
            )
    if (label := settings.unmixing.single_cells) is None:
        return
    if simulated:
        raise InputError(
            "single_cells needs an update from a run or from checkpoints: a simulated client holds no prior."
        )
    if label not in priors:
        raise InputError(f"single_cells names {label!r}, which is no class. Choose from: {listing(priors, 20)}.")
    if priors[label].cells or priors[label].distinct_cells > limits.SINGLE_CELLS:
        raise InputError(
            f"single_cells needs a class of at most {limits.SINGLE_CELLS:,} masks that each show one cell, and {label} "
            f"has {len(priors[label]):,} {'tiles' if priors[label].cells else 'masks'}. Draw it without "
            "--nm-per-pixel, or with --limit."
        )


class Checkpoint:
    def __init__(
        self, task: Task, update: Update, priors: Priors, settings: Attack, seed: int, device: torch.device
    ) -> None:
        self.probe = Probe(task, update, device, settings.inversion.memory)
        self.task, self._moved = task, update.moved(task.model)
        self.settings, self.seed, self._memory = settings.unmixing, seed, settings.inversion.memory
        self._progress: Progress = silent
        # In an order that their names have no part in.
        self.names = sorted(priors, key=lambda name: digest(sorted(set(priors[name].fingerprints()))))
        self._classes = [priors[name].shuffled(seed, "sketch") for name in self.names]
        self._tiles = any(masks.cells for masks in self._classes)
        self._labels = highest_label(self._classes)
        self.folds = [masks.dealt(FOLDS, seed, "folds") for masks in self._classes]
        # A sketch takes 0.7 MB for each class, and a regression 13.
        self._sketch = lru_cache(max(16, 384 // len(priors)))(self._new_sketch)
        self._channels = lru_cache(max(1, 32 // (len(priors) + 1)))(self._new_channels)

    def serves(self, update: Update) -> bool:
        """Whether the update starts from these weights, and moves the same ones."""
        own = self.probe.task.model.state_dict()
        same = all(value.equal(update.before[name].to(value)) for name, value in own.items())
        return same and update.moved(self.task.model) == self._moved

    def _new_sketch(self, conditions: Conditions) -> Bank:
        return sketch(self.probe, self._classes, conditions, self.seed)

    def _new_channels(self, conditions: Conditions, adaptive: bool) -> tuple[Channel, Channel | None]:
        done, total = count(1), FOLDS * (len(self._classes) + 1)
        bank = simulate(
            self.probe, self.folds, conditions, self.settings.batches, self.seed,
            lambda: self._progress("Simulating updates", next(done), total),
        )  # fmt: skip
        statistics = StatisticsChannel(bank) if bank.traces.statistics.numel() else None
        return weights_channel(bank, self.probe.start, adaptive), statistics

    def cells(self, label: str) -> Masks:
        return self._classes[self.names.index(label)]

    def cell_weights(self, update: Update, label: str, found: Unmixed) -> np.ndarray:
        """Of this or another round of the client for which those conditions were found."""
        others = [masks for name, masks in zip(self.names, self._classes, strict=True) if name != label]
        return cell_weights(
            self.task, update, self.cells(label), others, found.conditions, found.adaptive, self.seed,
            self.probe.device, self._memory,
        )  # fmt: skip

    def fit_conditions(self, update: Update) -> tuple[Conditions, bool]:
        """The pictures that explain the update best, and whether its optimiser was Adam or one like it."""
        fall = self.probe.read(update).weights
        adaptive = is_adaptive(fall, torch.cat([self._sketch(start).traces.weights for start in starts(self._labels)]))
        return search(cache(partial(self._misfit, fall, adaptive)), self._tiles, self._labels), adaptive

    def _misfit(self, fall: torch.Tensor, adaptive: bool, conditions: Conditions) -> float:
        channel = weights_channel(self._sketch(conditions), self.probe.start, adaptive)
        amounts, left = channel.fit(fall)
        return left / channel.length(fall) if amounts.sum() > 0 else 1.0

    def _runs_uphill(self, update: Update, conditions: Conditions, adaptive: bool) -> bool:
        """Whether the update's negative fits well, and better than the update did under any conditions."""
        fall = self.probe.read(update).weights
        backwards = min(self._misfit(-fall, adaptive, start) for start in starts(self._labels))
        return backwards < min(_GOOD_FIT, self._misfit(fall, adaptive, conditions))

    def readings(self, update: Update, conditions: Conditions, adaptive: bool) -> tuple[list[Reading], float]:
        (weights, statistics), seen = self._channels(conditions, adaptive), self.probe.read(update)
        readings = [Reading("weights", *weights.fit(seen.weights), *weights.held_out)]
        if statistics and len(seen.statistics):
            readings.append(Reading("statistics", *statistics.fit(seen.statistics), *statistics.held_out))
        return readings, readings[0].left / weights.length(seen.weights)

    def calibrated(self, readings: list[Reading], adaptive: bool) -> Calibrated:
        return calibrate(readings, self.settings.false_alarms, self.seed, adaptive=adaptive, tiles=self._tiles)

    def unmix(self, update: Update, progress: Progress = silent) -> Unmixed:
        self._progress = progress
        progress("Fitting the imaging", 0, 1)
        conditions, adaptive = self.fit_conditions(update)
        progress("Fitting the imaging", 1, 1)
        readings, residual = self.readings(update, conditions, adaptive)
        calibrated = self.calibrated(readings, adaptive)
        distance = float(self.probe.read(update).weights.norm() / self.probe.start.norm().clamp_min(1e-30))
        steps = self.probe.steps(update)
        uphill = steps is None and self._runs_uphill(update, conditions, adaptive)
        return Unmixed(
            self.names, calibrated, conditions, adaptive, steps, distance, residual, update.defence, 1, uphill
        )
