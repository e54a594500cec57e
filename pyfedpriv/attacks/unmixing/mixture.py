"""Generalised least squares: an update as a sum of class means, plus what single images add to their class's mean."""

import numpy as np
import torch
from torch import Tensor

from .constants import LEAST_DEVIATION, RIDGE


def class_means(rows: Tensor, classes: np.ndarray) -> Tensor:
    members = torch.from_numpy(classes == np.arange(classes.max() + 1)[:, None]).to(rows)
    return members @ rows / members.sum(1, keepdim=True)


def units(rows: Tensor, classes: np.ndarray) -> Tensor:
    """What to divide each column by, so that a row lies about 1 from its class's mean."""
    deviation = (rows - class_means(rows, classes)[classes]).square().mean(0).sqrt()
    deviation = deviation + LEAST_DEVIATION * deviation[deviation > 0].median().nan_to_num(1)
    return deviation * len(deviation) ** 0.5


class Mixture:
    """The fit of targets by the means of the classes of `rows`, which are simulated effects in `units`.

    The error's covariance is that of the rows about their class's mean, plus a ridge. `free` rows may take any
    weight, and count towards no class.
    """

    def __init__(self, rows: Tensor, classes: np.ndarray, free: Tensor) -> None:
        means = class_means(rows, classes)
        self._spread, self._terms, self._classes = rows - means[classes], torch.cat([means, free]), len(means)
        gram = (self._spread @ self._spread.T).double()
        self._factor = torch.linalg.cholesky(gram + RIDGE * torch.eye(len(gram), device=gram.device))
        self._left = self._unexplained(self._terms)
        self._inverse = torch.linalg.pinv(self._left @ self._terms.double().T, hermitian=True)

    @property
    def covariance(self) -> np.ndarray:
        """The covariance of the amounts, up to a factor."""
        return self._inverse[: self._classes, : self._classes].numpy(force=True)

    def scatter(self, variance: Tensor) -> np.ndarray:
        """The covariance that independent noise of this variance in each column gives the amounts."""
        filters = (self._inverse @ self._left)[: self._classes, : len(variance)]
        return (filters * variance @ filters.T).numpy(force=True)

    def _unexplained(self, rows: Tensor) -> Tensor:
        weights = torch.cholesky_solve((self._spread @ rows.T).double(), self._factor)
        return (rows - weights.T.float() @ self._spread).double()

    def fit(self, targets: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Each target's amount of each class, and the inner products of what is left of the targets."""
        amounts = targets.double() @ self._left.T @ self._inverse
        rest = targets - amounts.float() @ self._terms
        products = self._unexplained(rest) @ rest.double().T
        return amounts[:, : self._classes].numpy(force=True), products.numpy(force=True)
