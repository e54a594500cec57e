"""The attack by shadow rounds, for the updates that start from one set of weights. They share all of those rounds."""

import dataclasses
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ...chips.sem.conditions import Conditions
from ...chips.sem.learnt import LearntMicroscope
from ...chips.sem.population import SemPopulation
from ...core.errors import ComputationError
from ...core.progress import Progress, silent
from ...core.update import State, Update
from ...data.datasets import DatasetPopulation, Items
from ...data.population import Population
from ...data.traits import Layouts
from ...defences import parse_defence
from ...shadow.calibration import Calibrator
from ...shadow.constants import (
    BATCH,
    BUDGET,
    CLIENT_SIZE,
    FEWEST_ROUNDS,
    KEPT_LISTED,
    LONG,
    MOST_KEPT_BYTES,
    ROUNDS_BY_STEPS,
    SETTLED,
    UPHILL,
)
from ...shadow.estimates import Calibrated
from ...shadow.features import Effects, Sketcher
from ...shadow.method import FittedMethod, Method
from ...shadow.recipes import StandardRecipe, guess, usual_recipes
from ...shadow.regression import Regression
from ...shadow.rounds import Simulator
from ...shadow.runner import Runner
from ...shadow.sets import TRAITS, ShadowSet
from ...shadow.solver import Contents
from ..unmixing.constants import WORST_RATIO
from ..unmixing.unmixer import Fitted, Unmixed, Unmixer
from .under_cover import CoveredClients, against_the_mixture


def _passes(calibrated: Calibrated) -> bool:
    return any(estimate.share > estimate.present_above for estimate in calibrated.estimates)


class _Fit(NamedTuple):
    """Our regression on one shadow set, and the user's method if there is one, each with its calibrator."""

    regression: Regression
    calibrator: Calibrator
    method: tuple[FittedMethod, Calibrator] | None


class Replayer:
    """Attacks the updates that an `Unmixer` serves, with its priors and folds.

    It replays the task's own recipe if there is one, and otherwise the standard recipe that is most like the update.
    Where the update declares cover, it replays that too. A user's `method` takes the place of our regression.
    """

    def __init__(
        self, unmixer: Unmixer, update: Update, learnt: Sequence[LearntMicroscope] = (), method: Method | None = None
    ) -> None:
        self.unmixer, self._like, self._learnt, self.method = unmixer, update, learnt, method
        self._task, self._settings = unmixer.task, unmixer.settings.unmixing
        self._runner = Runner(Simulator(unmixer.task, update, unmixer.seed), unmixer.settings.inversion.memory)
        self._progress: Progress = silent
        self._keep = parse_defence(update.defence).cover
        self._sketcher = Sketcher(update, unmixer.probe.watched, unmixer.probe.device)
        self._statistics = len(unmixer.probe.read(update).statistics)
        self._keeps_updates = (
            method is not None or sum(values.nbytes for values in update.sent.values()) <= MOST_KEPT_BYTES
        )
        self._shadow_set, self._trial = cache(self._new_shadow_set), cache(self._new_trial)
        self._fit, self._joint = lru_cache(8)(self._new_fit), lru_cache(2)(self._new_joint)

    def serves(self, update: Update) -> bool:
        """Whether the unmixer does, and the update holds statistics just if the first did."""
        return self.unmixer.serves(update) and len(self.unmixer.probe.read(update).statistics) == self._statistics

    @cached_property
    def _population(self) -> SemPopulation | DatasetPopulation:
        size, folds, seed = self._settings.client_size or CLIENT_SIZE, self.unmixer.folds, self.unmixer.seed
        if isinstance(folds[0][0], Items):
            return DatasetPopulation(folds, size, seed)
        return SemPopulation(self._task, self._like, folds, size, self._learnt, seed)

    @cached_property
    def _step_cost(self) -> int:
        """The operations in one step of a standard recipe."""
        probe = self.unmixer.probe
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            probe.task.logits(torch.zeros(2, *self._task.image_shape, device=probe.device))
        return max(1, 3 * BATCH * counter.get_total_flops() // 2)

    def _cycles(self, steps: int) -> int:
        """How many rounds of that length to replay for each class, at most. A guessed recipe must fit the budget."""
        if self._settings.replays is not None:
            return self._settings.replays
        per_batch = next((rounds for most, rounds in ROUNDS_BY_STEPS if steps <= most), 0)
        wanted = max(FEWEST_ROUNDS, per_batch * self._settings.batches)
        if self._task.train:
            return wanted
        affordable = int(BUDGET / (self._step_cost * steps * (len(self.unmixer.names) + 1)))
        return min(wanted, affordable) if affordable >= FEWEST_ROUNDS else 0

    def _new_shadow_set(self, recipe: StandardRecipe | None, covered: bool) -> ShadowSet:
        def summary(sent: State) -> State:
            return sent if self._keeps_updates else self._sketch(self._as_update(sent))._asdict()

        unmixer, population = self.unmixer, self._population
        drawn: Population = population
        if covered:
            assert self._keep and isinstance(population, SemPopulation)
            drawn = CoveredClients(population, unmixer.classes, self._keep, unmixer.seed)
        return ShadowSet(self._runner, drawn, recipe, len(unmixer.names), len(unmixer.folds), summary)

    def _as_update(self, sent: State) -> Update:
        sent = {name: sent[name].to(self._like.before[name].device) for name in self._like.sent}
        return Update(self._like.before, sent, defence=self._like.defence)

    def _features(self, summary: State) -> Effects:
        if self._keeps_updates:
            return self._sketch(self._as_update(summary))
        return Effects(*(summary[name].to(self.unmixer.probe.device) for name in Effects._fields))

    def _sketch(self, update: Update) -> Effects:
        weights, statistics = self._sketcher(update), self.unmixer.probe.read(update).statistics
        wanted = self._statistics
        return Effects(weights, statistics if len(statistics) == wanted else weights.new_zeros(wanted))

    def _new_trial(self, recipe: StandardRecipe) -> Tensor:
        summaries = self._shadow_set(recipe, False).rounds(
            0, len(self.unmixer.names) * (1 if recipe.steps == LONG else 3)
        )
        return torch.stack([self._features(summary).weights for summary in summaries]).nan_to_num(0, 0, 0)

    def _new_fit(self, recipe: StandardRecipe | None, covered: bool) -> _Fit | None:
        """Train in two stages. The second is left out if the rounds' own shares are precise enough by then."""
        stage, cycle = "Training shadow rounds" + " under cover" * covered, len(self.unmixer.names) + 1
        self._progress(stage, 0, cycle * FEWEST_ROUNDS)
        shadow_set = self._shadow_set(recipe, covered)
        total, rows, updates = cycle * self._cycles(max(shadow_set.steps, 1)), list[Effects](), list[Update]()
        is_classifier, traits = self.unmixer.classes[0].pixels.ndim == 1, list[np.ndarray]()
        for last in sorted({min(total, max(cycle * FEWEST_ROUNDS, total // 4)), total}):
            for summary in shadow_set.rounds(len(rows), last):
                rows.append(self._features(summary))
                traits.append(summary[TRAITS].numpy())
                updates += [self._as_update(summary)] if self.method else []
                self._progress(stage, len(rows), total)
            kept = [number for number, row in enumerate(rows) if torch.cat(row).isfinite().all()]
            if len(kept) < 0.8 * len(rows):
                if recipe:
                    return None
                raise ComputationError("The training function diverges on the priors. Check that they suit the model.")
            features = Effects(*map(torch.stack, zip(*(rows[number] for number in kept), strict=True)))
            held = shadow_set.mixtures(len(rows))
            contents = Contents(
                *map(np.array, zip(*((held[n].shares, traits[n], held[n].fold) for n in kept), strict=True))
            )
            regression = Regression(features, contents, self._sketcher.shapes, self._sketcher.inputs, is_classifier)
            if (calibrator := Calibrator(contents, regression.validated())).error < SETTLED:
                break
        self._progress(stage, len(rows), len(rows))
        if self.method is None:
            return _Fit(regression, calibrator, None)
        method = FittedMethod(self.method, [updates[n] for n in kept], contents, self.unmixer.names, self.unmixer.seed)
        return _Fit(regression, calibrator, (method, Calibrator(contents, method.validated)))

    def _calibrated(self, fit: _Fit, update: Update, false_alarms: float) -> Calibrated:
        """Whatever the method, it is our features that tell whether the update is like a listed shadow round at all."""
        ours = fit.regression.solve(features := self._sketch(update))
        solution, calibrator = (fit.method[0].solve(update), fit.method[1]) if fit.method else (ours, fit.calibrator)
        is_real = all(examples.real for examples in self.unmixer.classes)
        kept = KEPT_LISTED["real" if is_real else "learnt" if self._learnt else "unknown"]
        is_familiar, is_listed = fit.regression.is_familiar(features), fit.calibrator.is_listed(ours, kept)
        return calibrator(solution, false_alarms, is_familiar, is_listed)

    def shares(self, update: Update) -> np.ndarray:
        """Each class's share by the task's own recipe, not cut off at 0 and 1, for ranking updates."""
        fit = self._fit(None, bool(self._keep))
        assert fit
        return fit.regression.solve(self._sketch(update)).shares[0]

    def _new_joint(self, recipe: StandardRecipe | None) -> Regression | None:
        plain, covered = self._fit(recipe, False), self._fit(recipe, True)
        return plain.regression.beside(covered.regression) if plain and covered else None

    def _under_cover(self, plain: Calibrated, recipe: StandardRecipe | None, update: Update) -> Calibrated:
        """Two tests. One finds a client that trained on its own data after all. The other has learnt from covered
        replays what a cover leaves of its client's class.
        """
        joint, trying = self._joint(recipe), self._fit(recipe, True)
        if not (joint and trying):
            return against_the_mixture(plain)
        mixed = against_the_mixture(plain, joint.solve(self._sketch(update)).shares[0])
        tried = self._calibrated(trying, update, self._settings.false_alarms / 2)
        if _passes(mixed) or not (_passes(tried) and min(tried.ratios.values()) <= WORST_RATIO):
            return mixed
        estimates = [dataclasses.replace(estimate, absent_below=0.0) for estimate in tried.estimates]
        return dataclasses.replace(tried, estimates=estimates)

    def unmix(self, update: Update, progress: Progress = silent, insist: bool = False) -> Unmixed | None:
        """The evidence on an update. None if replaying a standard recipe would take too long, or if none is like it.

        In that last case, `insist` takes the likeliest one. The calibration then finds that it fits badly.
        """
        self._progress, probe, recipe = progress, self.unmixer.probe, None
        seen, steps, adam = self._sketch(update), probe.steps(update), self.unmixer.looks_like_adam(update)
        if not self._task.train:
            recipes = [usual for usual in usual_recipes(adam, steps) if self._cycles(usual.steps)]
            progress("Trying standard recipes", 0, 1)
            recipe = guess(seen.weights, recipes, self._trial) or (recipes[0] if insist and recipes else None)
            progress("Trying standard recipes", 1, 1)
            if recipe is None:
                return None
        if not (fit := self._fit(recipe, False)):
            return None
        calibrated, regression = self._calibrated(fit, update, self._settings.false_alarms), fit.regression
        forwards, backwards = regression.agreement(seen), regression.agreement(seen, -1)
        uphill = not steps and backwards > max(UPHILL[0], UPHILL[1] * forwards)  # A counter would have shown a swap.
        if self._keep:
            calibrated = self._under_cover(calibrated, recipe, update)
        (traits,) = regression.solve(seen).traits
        conditions = self._population.conditions if isinstance(self._population, SemPopulation) else Conditions()
        return Unmixed(
            self.unmixer.names, calibrated, Fitted(conditions, adam), steps,
            self.unmixer.distance(update), None, update.defence, uphill=uphill,
            replays=len(regression.shadows.weights), recipe=str(recipe) if recipe else None,
            engine=self._runner.choice, layouts=Layouts.from_traits(traits) if len(traits) else None,
        )  # fmt: skip
