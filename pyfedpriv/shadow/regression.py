"""Our method: a ridge regression on whitened sketches."""

from functools import cached_property

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor
from torch.nn import functional

from .constants import (
    LAYERS_BESIDE_COVARIANCES,
    LEAST_AGREEMENT,
    LEAST_CLASSIFIER_AGREEMENT,
    LEAST_DEVIATION,
    LEAST_SIGNAL,
    NEIGHBOURS,
    WHITENED_COVARIANCES,
)
from .features import Effects, Whitening, directions, log_covariances
from .solver import Contents, Ridge, Solution, cross_validated


def _relevance(scaled: Tensor, fit: Tensor, shapes: list[tuple[int, ...]]) -> Tensor:
    """For each entry, how much more its layer differs between the classes than it would by chance."""
    sizes, chance = [rows * columns for rows, columns in shapes], (fit.trace() - 1) / len(fit)
    between = (fit @ scaled).square().mean(0).split(sizes)
    return torch.cat([(layer.mean() - chance).clamp_min(LEAST_SIGNAL * chance).expand_as(layer) for layer in between])


class Regression:
    """Finds shares and traits in updates, from the features of `shadows` whose `contents` are known.

    The layers, of these `shapes`, are whitened, and each entry is then divided by how much it varies within a class.
    So what the imaging and chance move counts little. A layer counts the more, the better it tells the classes apart.

    It reads the layers' `log_covariances` too, for which it needs their numbers of `inputs`. For a `classifier` they
    are taken before the whitening, and count most. On GTSRB's tuning split, with no normalisation, that finds 39 of 40
    clients' class. The layers alone find 6, and 3 wrong ones.
    """

    def __init__(
        self,
        shadows: Effects,
        contents: Contents,
        shapes: list[tuple[int, ...]],
        inputs: list[int],
        classifier: bool = False,
    ) -> None:
        self.shadows = shadows
        self._shapes = shapes
        self._inputs = inputs
        self._classifier = classifier
        known, weights = torch.from_numpy(contents.shares).to(shadows.weights), directions(shadows.weights, shapes)
        fit = known @ torch.linalg.pinv(known)
        self._whitening = Whitening(weights - fit @ weights, shapes)
        self._origins: list[Tensor] = []
        self._units: list[Tensor] = []
        self._with_statistics = bool((shadows.statistics != shadows.statistics[0]).any())  # A recipe may freeze them.
        parts = self._parts(shadows)
        for kind, part in parts.items():
            deviation, centred = (part - fit @ part).std(0), part - part.mean(0)
            deviation = deviation + LEAST_DEVIATION * deviation[deviation > 0].median().nan_to_num(1)
            if kind == "covariances":  # Each entry counts by how far the classes lie apart in it.
                deviation = deviation / (fit @ (centred / deviation)).square().mean(0).sqrt().clamp_min(1e-12)
            elif kind == "layers":
                deviation = deviation / _relevance(centred / deviation, fit, shapes)
            self._origins.append(part.mean(0))
            length = (centred / deviation).square().sum(1).mean().sqrt().clamp_min(1e-30)
            weights_of = {"layers": LAYERS_BESIDE_COVARIANCES if classifier else 1, "whitened": WHITENED_COVARIANCES}
            self._units.append(deviation * length / weights_of.get(kind, 1))
        self.ridge = Ridge(self._features(parts), contents)
        self._directions = functional.normalize(parts["layers"])

    @cached_property
    def _usual_likeness(self) -> float:
        cosines = (self._directions @ self._directions.T).fill_diagonal_(-1)
        return float(cosines.topk(NEIGHBOURS).values.mean(1).median())

    def validated(self) -> Solution:
        """What is found in each round without its fold. The whitening and the scales are fitted anew too, since they
        would make the errors seem a third of what they are where the rounds are few.
        """

        def some(chosen: np.ndarray) -> Effects:
            return Effects(*(part[torch.from_numpy(chosen)] for part in self.shadows))

        def solve(given: np.ndarray, asked: np.ndarray) -> Solution:
            fitted = Regression(some(given), contents.of(given), self._shapes, self._inputs, self._classifier)
            return fitted.ridge(fitted._features(fitted._parts(some(asked))))

        return cross_validated(contents := self.ridge.contents, solve)

    def beside(self, other: "Regression") -> "Regression":
        """A regression on the shadows of both, in which all of the other's are one further class."""
        shadows = Effects(*map(torch.cat, zip(self.shadows, other.shadows, strict=True)))
        ours, theirs = self.ridge.contents, other.ridge.contents
        shares = block_diag(ours.shares, np.ones((len(theirs.shares), 1)))
        contents = Contents(shares, np.vstack([ours.traits, theirs.traits]), np.append(ours.folds, theirs.folds))
        return Regression(shadows, contents, self._shapes, self._inputs, self._classifier)

    def _whitened(self, weights: Tensor) -> Tensor:
        return directions(self._whitening(directions(weights, self._shapes)), self._shapes)

    def _parts(self, effects: Effects) -> dict[str, Tensor]:
        parts = {"layers": self._whitened(effects.weights)}
        parts["whitened"] = log_covariances(parts["layers"], self._shapes, self._inputs)
        if self._classifier:
            parts["covariances"] = log_covariances(effects.weights, self._shapes, self._inputs)
        if self._with_statistics:
            parts["statistics"] = effects.statistics
        return parts

    def _features(self, parts: dict[str, Tensor]) -> Tensor:
        scales = zip(parts.values(), self._origins, self._units, strict=True)
        return torch.cat([(part - origin) / units for part, origin, units in scales], 1)

    def agreement(self, update: Effects, sign: int = 1) -> float:
        """The cosine of an update, or of its negative, with the nearest shadows, over the same for one of them."""
        cosines = self._directions @ functional.normalize(sign * self._whitened(update.weights[None])[0], dim=0)
        chance = 3 / len(update.weights) ** 0.5  # Three deviations of a random direction's cosine.
        return (float(cosines.topk(NEIGHBOURS).values.mean()) - chance) / max(self._usual_likeness, 1e-30)

    def is_familiar(self, update: Effects) -> bool:
        return self.agreement(update) > (LEAST_CLASSIFIER_AGREEMENT if self._classifier else LEAST_AGREEMENT)

    def solve(self, update: Effects) -> Solution:
        return self.ridge(self._features(self._parts(Effects(*(part[None] for part in update)))))
