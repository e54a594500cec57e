"""Unmixing by replay for the updates that start from one set of weights. They share all replayed rounds."""

import dataclasses
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ...chips.sem.microscope import Microscope
from ...core.errors import ComputationError
from ...core.progress import Progress, silent
from ...core.update import Update
from ...defences import parse_defence
from ..unmixing.calibration import Calibrated
from ..unmixing.constants import WORST_RATIO
from ..unmixing.probe import Effects
from ..unmixing.unmixer import Fitted, Unmixed, Unmixer
from .calibration import calibrate
from .clients import Clients, Plan, plans
from .constants import (
    BATCH,
    BUDGET,
    CLIENT_SIZE,
    FEWEST_ROUNDS,
    LONG,
    ROUNDS_BY_STEPS,
    SETTLED,
    UPHILL,
)
from .recipes import Usual, guess, usual_recipes
from .regression import Regression
from .rounds import Simulator
from .runner import Runner
from .sketches import Sketcher
from .under_cover import CoveredClients, against_the_mixture


def _passes(calibrated: Calibrated) -> bool:
    return any(each.share > each.present_above for each in calibrated.estimates)


class Replayer:
    """Unmixes the updates that an `Unmixer` serves, with its priors and folds.

    It replays the task's own recipe if there is one, and otherwise the usual recipe that is most like the update.
    Where the update declares cover, it replays that too.
    """

    def __init__(self, unmixer: Unmixer, update: Update, microscope: Microscope | None = None) -> None:
        self.unmixer, self._like, self._microscope = unmixer, update, microscope
        self._task, self._settings = unmixer.task, unmixer.settings.unmixing
        self._run = Runner(Simulator(unmixer.task, update, unmixer.seed), unmixer.settings.inversion.memory)
        self._progress: Progress = silent
        self._keep = parse_defence(update.defence).cover
        self._sketcher = Sketcher(update, unmixer.probe.watched, unmixer.probe.device)
        self._statistics = len(unmixer.probe.read(update).statistics)
        self._trial, self._regression = cache(self._new_trial), lru_cache(8)(self._new_regression)
        self._joint = lru_cache(2)(self._new_joint)

    def serves(self, update: Update) -> bool:
        """Whether the unmixer does, and the update holds statistics just if the first did."""
        return self.unmixer.serves(update) and len(self.unmixer.probe.read(update).statistics) == self._statistics

    @cached_property
    def _clients(self) -> Clients:
        size, own = self._settings.client_size or CLIENT_SIZE, self.unmixer
        return Clients(self._task, self._like, own.folds, size, self._microscope, own.seed)

    @cached_property
    def _covered_clients(self) -> CoveredClients:
        assert self._keep
        return CoveredClients(self._clients, self.unmixer.classes, self._keep, self.unmixer.seed)

    @cached_property
    def _step_cost(self) -> int:
        """The operations in one step of a usual recipe."""
        probe = self.unmixer.probe
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            probe.task.logits(torch.zeros(2, *self._task.image_shape, device=probe.device))
        return max(1, 3 * BATCH * counter.get_total_flops() // 2)

    def _plans(self) -> Iterator[Plan]:
        return plans(len(self.unmixer.names), len(self.unmixer.folds))

    def _cycles(self, steps: int) -> int:
        """How many rounds of that length to replay for each class, at most. A guessed recipe must fit the budget."""
        if self._settings.replays is not None:
            return self._settings.replays
        each = next((rounds for most, rounds in ROUNDS_BY_STEPS if steps <= most), 0)
        wanted = max(FEWEST_ROUNDS, each * self._settings.batches)
        if self._task.train:
            return wanted
        affordable = int(BUDGET / (self._step_cost * steps * (len(self.unmixer.names) + 1)))
        return min(wanted, affordable) if affordable >= FEWEST_ROUNDS else 0

    def _replayed(
        self, recipe: Usual | None, first: int, last: int, covered: bool = False
    ) -> Iterator[tuple[Effects, int]]:
        """The sketches of the rounds with these numbers, and their steps. Whole updates are never kept."""
        chosen = islice(enumerate(self._plans()), first, last)
        clients = self._covered_clients if covered else self._clients
        orders = ((clients.draw(plan, number), number) for number, plan in chosen)
        for sent, steps in self._run(recipe, orders, last - first):
            yield self._sketch(dataclasses.replace(self._like, sent=sent)), steps

    def _sketch(self, update: Update) -> Effects:
        weights, statistics = self._sketcher(update), self.unmixer.probe.read(update).statistics
        wanted = self._statistics
        return Effects(weights, statistics if len(statistics) == wanted else weights.new_zeros(wanted))

    def _new_trial(self, recipe: Usual) -> Tensor:
        rounds = len(self.unmixer.names) * (1 if recipe.steps == LONG else 3)
        rows = [effects.weights for effects, _ in self._replayed(recipe, 0, rounds)]
        return torch.stack(rows).nan_to_num(0, 0, 0)

    def _new_regression(self, recipe: Usual | None, covered: bool) -> Regression | None:
        """Replay in two stages. The second is left out if the replays' own shares are precise enough by then."""
        stage, each = "Replaying rounds" + " under cover" * covered, len(self.unmixer.names) + 1
        self._progress(stage, 0, each * FEWEST_ROUNDS)
        ((first, steps),) = self._replayed(recipe, 0, 1, covered)
        rows, total = [first], each * self._cycles(max(steps, 1))
        for last in sorted({min(total, max(each * FEWEST_ROUNDS, total // 2)), total}):
            for effects, _ in self._replayed(recipe, len(rows), last, covered):
                rows.append(effects)
                self._progress(stage, len(rows), total)
            kept = [
                (row, plan) for row, plan in zip(rows, self._plans(), strict=False) if torch.cat(row).isfinite().all()
            ]
            if len(kept) < 0.8 * len(rows):
                if recipe:
                    return None
                raise ComputationError("The training function diverges on the priors. Check that they suit the model.")
            sketches = Effects(*map(torch.stack, zip(*(row for row, _ in kept), strict=True)))
            shares, folds = np.stack([plan.shares for _, plan in kept]), np.array([plan.fold for _, plan in kept])
            regression = Regression(sketches, shares, folds, self._sketcher.shapes)
            if np.std((regression.validated().shares - shares)[shares[:, -1] == 0, :-1]) < SETTLED:
                break
        self._progress(stage, len(rows), len(rows))
        return regression

    def shares(self, update: Update) -> np.ndarray:
        """Each class's share by the task's own recipe, not cut off at 0 and 1, for ranking updates."""
        regression = self._regression(None, bool(self._keep))
        assert regression
        return regression.fit(self._sketch(update)).shares[0]

    def _new_joint(self, recipe: Usual | None) -> Regression | None:
        plain, covered = self._regression(recipe, False), self._regression(recipe, True)
        return plain and covered and plain.beside(covered)

    def _under_cover(self, plain: Calibrated, recipe: Usual | None, seen: Effects) -> Calibrated:
        """Two tests. One finds a client that trained on its own data after all. The other has learnt from covered
        replays what a cover leaves of its client's class.
        """
        joint, trying = self._joint(recipe), self._regression(recipe, True)
        if not (joint and trying):
            return against_the_mixture(plain)
        mixed = against_the_mixture(plain, joint.fit(seen).shares[0])
        tried = calibrate(trying, seen, self._settings.false_alarms / 2)
        if _passes(mixed) or not (_passes(tried) and min(tried.ratios.values()) <= WORST_RATIO):
            return mixed
        estimates = [dataclasses.replace(each, absent_below=0.0) for each in tried.estimates]
        return dataclasses.replace(tried, estimates=estimates)

    def unmix(self, update: Update, progress: Progress = silent) -> Unmixed | None:
        """The evidence on an update. None if no usual recipe is like it, or if replaying one would take too long."""
        self._progress, probe, recipe = progress, self.unmixer.probe, None
        seen, steps, adam = self._sketch(update), probe.steps(update), self.unmixer.looks_like_adam(update)
        if not self._task.train:
            recipes = [usual for usual in usual_recipes(adam, steps) if self._cycles(usual.steps)]
            progress("Trying usual recipes", 0, 1)
            recipe = guess(seen.weights, recipes, self._trial)
            progress("Trying usual recipes", 1, 1)
            if recipe is None:
                return None
        if not (regression := self._regression(recipe, False)):
            return None
        calibrated = calibrate(regression, seen, self._settings.false_alarms)
        forwards, backwards = regression.agreement(seen), regression.agreement(seen, -1)
        uphill = not steps and backwards > max(UPHILL[0], UPHILL[1] * forwards)  # A counter would have shown a swap.
        if self._keep:
            calibrated = self._under_cover(calibrated, recipe, seen)
        return Unmixed(
            self.unmixer.names, calibrated, Fitted(self._clients.conditions, adam), steps,
            self.unmixer.distance(update), None, update.defence, uphill=uphill,
            replays=len(regression.shares), recipe=str(recipe) if recipe else None, engine=self._run.choice,
        )  # fmt: skip
