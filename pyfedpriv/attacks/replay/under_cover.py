"""What changes for the observer when a client declares cover.

Every class is then in the update, and finding it there is no leak. The question is whether one class stands out.
"""

import copy
from dataclasses import replace

import numpy as np

from ...chips.sem.conditions import Conditions
from ...chips.sem.population import SemPopulation
from ...core.seeds import digest, stream
from ...data.candidates import Batch, Candidates
from ...data.population import Mixture
from ...defences.cover.drawing import covered
from ...defences.cover.family import shows_outline
from ...shadow.estimates import Calibrated

_FITTED_TO = 32  # Pairs of a simulated client that keeps only its imaging. A cover reads no more.
_TRIES = 100


class CoveredClients:
    """The same simulated clients, each of which covers its data with the public `classes` before it trains."""

    def __init__(self, clients: SemPopulation, classes: list[Candidates], keep: str, seed: int) -> None:
        self._classes, self._keep, self._seed, self.size = classes, keep, seed, clients.size
        self._fed = replace(clients.conditions, inverted=False).fed
        self._own = copy.copy(clients)
        self._own.conditions, self._own.one_source = Conditions(clients.conditions.inverted), True
        self._own.size = min(clients.size, _FITTED_TO) if keep == "imaging" else max(clients.size // len(classes), 2)

    def draw(self, mixture: Mixture, number: int) -> Batch:
        # A few real pairs may show no outline, and a client that could not make a cover sends no covered update.
        for turn in range(_TRIES):
            if shows_outline((pairs := self._own.draw(mixture, number + turn * 2**32)).masks).any():
                break
        generator = stream(self._seed, "cover", number)
        images, masks = covered(pairs, self._classes, self._keep, generator, max(self.size, len(self._classes)))
        return Batch(self._fed(images), masks)

    def fingerprint(self) -> str:
        return digest(
            self._own.fingerprint(), [examples.fingerprint() for examples in self._classes], self._keep, self.size
        )


def against_the_mixture(calibrated: Calibrated, joint: np.ndarray | None = None) -> Calibrated:
    """The same estimates, with thresholds that only a class above its part of the mixture passes. None is absent.

    `joint` are the update's shares in a regression that has covered rounds as a last class. A class then stands out if
    the update is more like its plain rounds than like covered ones. Less would not do: late in a training, the class
    that is hardest to learn takes more of every covered update. Without replays, the threshold for a class that is not
    there is added to its part.
    """
    classes, estimates = len(calibrated.estimates), []
    for index, estimate in enumerate(calibrated.estimates):
        shift, above = 0.0, 1 / classes + estimate.present_above
        if joint is not None:
            part = float(joint[-1].clip(0, 1)) / classes
            shift, above = joint[index] + part - estimate.share, part + max(part * classes, estimate.present_above)
        share, low, high = np.clip(np.array([estimate.share, estimate.low, estimate.high]) + shift, 0, 1).tolist()
        estimates.append(
            replace(estimate, share=share, low=low, high=high, present_above=above, lowest=above, absent_below=0.0)
        )
    return replace(calibrated, estimates=estimates, listed=True)
