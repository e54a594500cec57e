"""Unmixing the updates that start from one checkpoint and passed through one defence."""

from collections.abc import Iterable, Sequence

import numpy as np

from ...core.update import Update
from ..unmixing.calibration import Reading
from ..unmixing.checkpoint import Checkpoint, Unmixed
from ..unmixing.conditions import Conditions
from .evidence import class_scores, pooled, readings
from .shadows import Shadows


class Adapted:
    def __init__(
        self, plain: Checkpoint, update: Update, conditions: Conditions | None = None, adaptive: bool | None = None
    ) -> None:
        """What is not given of the imaging and the optimiser is fitted to the update."""
        self.plain, self.defence = plain, update.defence
        self.conditions = conditions or plain.fit_conditions(update)[0]
        shape = plain.settings.batches, plain.probe.batch
        self._shadows = Shadows(plain.task, [update], plain.folds, self.conditions, shape, plain.seed, adaptive)

    def scores(self, updates: Sequence[Update]) -> np.ndarray:
        """For ranking updates by each class, in the order of the checkpoint's names."""
        return class_scores(self._shadows, updates)

    def readings(self, update: Update) -> list[Reading]:
        return readings(self._shadows, [update], self.plain.seed)

    def at(self, plain: Checkpoint, update: Update) -> "Adapted":
        """The same observer, at another round's checkpoint."""
        return Adapted(plain, update, self.conditions, self._shadows.adaptive)

    def unmix(self, update: Update, earlier: Iterable[Sequence[Reading]] = ()) -> Unmixed:
        """Noise says nothing of how far the client trained or how well the priors fit, so those are left out."""
        plain, adaptive, rounds = self.plain, self._shadows.adaptive, [self.readings(update), *earlier]
        calibrated = plain.calibrated(pooled(rounds), adaptive)
        steps = plain.probe.steps(update)
        return Unmixed(plain.names, calibrated, self.conditions, adaptive, steps, None, None, self.defence, len(rounds))
