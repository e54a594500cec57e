"""Unmixing the updates that start from one set of weights. They share everything that is simulated."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import torch

from ...chips.sem.conditions import REACH, Conditions, starts
from ...core.progress import Progress, silent
from ...core.seeds import digest
from ...core.task import Task
from ...core.update import Update
from ...data.candidates import Priors, highest_label, rendered_twins
from ...data.datasets import Items
from ...data.traits import Layouts
from ...defences import parse_defence
from ...defences.payload import Payload
from ...engine.race import Choice
from ...settings import Attack
from ...shadow.estimates import Calibrated, Estimate
from ...shadow.features import Effects
from .bank import Bank, simulate, sketch
from .calibration import Reading, calibrate, pooled
from .constants import BATCH, ENTRIES, FOLDS, GOOD_FIT, WIDE_ENTRIES
from .probe import Probe
from .regression import Regression, as_adam_moves, looks_like_adam
from .search import search


@dataclass(frozen=True)
class Fitted:
    """What the observer makes of a client: how its images look, and whether its optimiser is like Adam."""

    conditions: Conditions
    adam: bool


@dataclass(frozen=True)
class Unmixed:
    """The evidence that unmixing gives on one update, or on several `rounds` of a client.

    `distance` is how far the weights moved, over their length. `residual` is the part of the update that no mixture
    explains. An `uphill` update raises the loss. If the evidence is from `replays`, the `recipe` is the usual one
    that was guessed, or None for the task's own, and `layouts` are what the client's masks seem to be like.
    """

    classes: list[str]
    calibrated: Calibrated
    fitted: Fitted
    steps: int | None
    distance: float
    residual: float | None
    defence: str | None
    rounds: int = 1
    uphill: bool = False
    replays: int = 0
    recipe: str | None = None
    engine: Choice | None = None
    layouts: Layouts | None = None

    @property
    def estimates(self) -> dict[str, Estimate]:
        return dict(sorted(zip(self.classes, self.calibrated.estimates, strict=True)))


class Unmixer:
    """Unmixes the updates that it `serves`. A declared defence acts on what is simulated, and adds to the error."""

    def __init__(
        self, task: Task, update: Update, priors: Priors, settings: Attack, seed: int, device: torch.device
    ) -> None:
        self.task, self.settings, self.seed = task, settings, seed
        self._moved, self._payload = update.moved(task.model), Payload(task.model, parse_defence(update.defence))
        self._defended = self._payload.defence.changes_entries
        entries = WIDE_ENTRIES if self._defended else ENTRIES
        from_datasets = all(isinstance(examples, Items) for examples in priors.values())
        # Under cover every class is in the update, and what is left to name one is the imaging.
        brightness_tells = from_datasets or bool(self._payload.defence.cover)
        self.probe = Probe(task, update, device, settings.inversion.memory, entries, brightness_tells)
        self._progress: Progress = silent
        # In an order that their names have no part in.
        self.names = sorted(priors, key=lambda name: digest(sorted(set(priors[name].fingerprints()))))
        self.classes = [priors[name].shuffled(seed, "sketch") for name in self.names]
        self.axes = [axis for axis in REACH if any(axis in examples.axes for examples in self.classes)]
        self._labels = highest_label(self.classes) if self.axes else 1  # Whose greys are searched for.
        count = min(FOLDS, *(examples.most_parts for examples in self.classes))
        self.folds = list(
            map(list, zip(*(examples.group_k_fold(count, seed, "folds") for examples in self.classes), strict=True))
        )
        # A sketch takes 0.7 MB for each class, or 5 against a defence. A bank and its regression take 13 each.
        self._sketch = lru_cache(max(16, (48 if self._defended else 384) // len(priors)))(self._new_sketch)
        self._bank = lru_cache(1)(self._new_bank)
        self._undefended = lru_cache(max(1, 32 // (len(priors) + 1)))(partial(self._new_regressions, None))

    def serves(self, update: Update) -> bool:
        """Whether the update starts from these weights, moves the same ones, and declares the same defence."""
        start = self.probe.task.model.state_dict()
        same = all(value.equal(update.before[name].to(value)) for name, value in start.items())
        return (
            same
            and self.probe.sampled(update.before).statistics.equal(self.probe.running)
            and (update.moved(self.task.model), parse_defence(update.defence)) == (self._moved, self._payload.defence)
        )

    def _new_sketch(self, conditions: Conditions) -> Bank:
        return sketch(self.probe, self.classes, conditions, self.seed)

    def _new_bank(self, conditions: Conditions) -> Bank:
        """Against a defence each update needs a regression of its own, which rows of whole batches keep quick."""
        batches = self.settings.unmixing.batches * FOLDS // len(self.folds) + self._defended
        progress = partial(self._progress, "Simulating updates")
        return simulate(self.probe, self.folds, conditions, batches, self._defended, self.seed, progress)

    def _noise(self, update: Update) -> tuple[Effects, Effects] | None:
        """The update's effects, and the variance that its defence added to each."""
        return (self.probe.read(update), self.probe.sampled(self._payload.variance(update))) if self._defended else None

    def _on_weights(self, bank: Bank, adam: bool, noise: tuple[Effects, Effects] | None) -> Regression:
        """The starting weights are a free row, which takes up weight decay. Under Adam all entries stand out alike."""
        rows, weight_noise = as_adam_moves(bank) if adam else bank.effects.weights, noise and (noise[0][0], noise[1][0])
        return Regression(rows, bank, self.probe.start[None], noise=weight_noise, most=None if adam else ENTRIES)

    def _new_regressions(self, noise: tuple[Effects, Effects] | None, fitted: Fitted) -> list[Regression]:
        bank = self._bank(fitted.conditions) if noise else self._new_bank(fitted.conditions)
        rows, regressions = bank.effects.statistics, [self._on_weights(bank, fitted.adam, noise)]
        if rows.numel() and (not noise or len(noise[0].statistics)):
            statistics_noise, is_mean = noise and (noise[0][1], noise[1][1]), not self._payload.defence.keeps_counters
            regressions.append(Regression(rows, bank, rows[:0], is_mean=is_mean, noise=statistics_noise))
        return regressions

    def regressions(self, update: Update, fitted: Fitted) -> list[tuple[str, Regression, torch.Tensor]]:
        """For each kind of evidence that the update holds: its name, its regression, and the update's effects."""
        regressions = (
            self._new_regressions(noise, fitted) if (noise := self._noise(update)) else self._undefended(fitted)
        )
        return [
            evidence
            for evidence in zip(Effects._fields, regressions, self.probe.read(update), strict=False)
            if len(evidence[2])
        ]

    def looks_like_adam(self, update: Update) -> bool:
        gradients = torch.cat([self._sketch(start).effects.weights for start in starts(self._labels)])
        return looks_like_adam(self.probe.read(update).weights, gradients, self._defended)

    def distance(self, update: Update) -> float:
        """How far the client moved the layers' weights, over their length.

        A defence's noise is taken out, with a margin. That can take out the move too, which is at least as long as its
        part along a simulated gradient.
        """
        kept = self.probe.in_layers
        change = self.probe.read(update).weights[kept].double()
        square = float(change.square().sum())
        if self._defended:
            added = self.probe.sampled(self._payload.variance(update, added=True)).weights[kept]
            rows = torch.cat([self._sketch(start).effects.weights[:, kept] for start in starts(self._labels)])
            along = torch.nn.functional.normalize(rows.unflatten(0, (-1, BATCH)).mean(1)).double() @ change
            square = max(square - 1.05 * float(added.sum()), float(along.square().max()))
        return square**0.5 / max(float(self.probe.start[kept].double().norm()), 1e-30)

    def fit(self, update: Update) -> tuple[Fitted, bool]:
        """The client that explains the update best, and whether the update's negative is explained better still."""
        change, noise = self.probe.read(update).weights, self._noise(update)
        adam = self.looks_like_adam(update)

        @cache
        def unexplained(conditions: Conditions, sign: int = 1) -> float:
            return self._on_weights(self._sketch(conditions), adam, noise).unexplained(sign * change)

        best = search(unexplained, self.axes, self._labels)
        backwards = (unexplained(start, -1) for start in starts(self._labels))
        uphill = not self.probe.steps(update) and min(backwards) < min(GOOD_FIT, unexplained(best))
        return Fitted(best, adam), uphill

    def readings(self, update: Update, fitted: Fitted) -> list[Reading]:
        return [
            Reading(name, *regression.fit(seen), *regression.validation)
            for name, regression, seen in self.regressions(update, fitted)
        ]

    def calibrated(self, readings: list[Reading], adam: bool) -> Calibrated:
        rate = self.settings.unmixing.false_alarms
        tiles, twins = "scale" in self.axes, bool(rendered_twins(self.classes))
        return calibrate(readings, rate, self.seed, adam=adam, tiles=tiles, twins=twins, defended=self._defended)

    def unmix(
        self, update: Update, earlier: Sequence[list[Reading]] = (), fit: tuple[Fitted, bool] | None = None,
        progress: Progress = silent,
    ) -> Unmixed:  # fmt: skip
        """Unmix an update, pooled with the readings of the client's `earlier` rounds. `fit` saves fitting it again."""
        self._progress = progress
        progress("Fitting the imaging", 0, 1)
        fitted, uphill = fit or self.fit(update)
        progress("Fitting the imaging", 1, 1)
        calibrated = self.calibrated(pooled([self.readings(update, fitted), *earlier]), fitted.adam)
        _, regression, change = self.regressions(update, fitted)[0]
        distance, steps = self.distance(update), self.probe.steps(update)
        return Unmixed(
            self.names, calibrated, fitted, steps, distance, regression.unexplained(change), update.defence,
            1 + len(earlier), uphill, engine=self.probe.engine,
        )  # fmt: skip
