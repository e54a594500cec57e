"""Ridge regression from the features of shadow rounds to what their clients held.

With X those features, Y what was held and x an update's features: y = (x X' + 1) (X X' + 1 + ridge I)^-1 Y
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from torch import Tensor

from .constants import RIDGE


class Contents(NamedTuple):
    """What shadow clients held, a row each: the classes' shares with the strangers' last, and their masks' traits.

    Clients of different `folds` share no source and no family of imaging.
    """

    shares: np.ndarray
    traits: np.ndarray
    folds: np.ndarray

    @property
    def listed(self) -> np.ndarray:
        return self.shares[:, -1] == 0

    def of(self, chosen: np.ndarray) -> "Contents":
        return Contents(*(part[chosen] for part in self))


class Solution(NamedTuple):
    """For each of some updates: its shares, its traits, and its distance from the shadow rounds that they come from."""

    shares: np.ndarray
    traits: np.ndarray
    distances: np.ndarray


class Ridge:
    """`rows` are the features of rounds with these `contents`. They are centred, and scaled here to a length of 1."""

    def __init__(self, rows: Tensor, contents: Contents) -> None:
        self.contents = contents
        self._length = rows.square().sum(1).mean().sqrt().clamp_min(1e-30)
        self._rows = rows / self._length
        gram = (self._rows @ self._rows.T).double().numpy(force=True)
        self._factor = cho_factor(gram + 1 + RIDGE * np.eye(len(gram)))

    def __call__(self, rows: Tensor) -> Solution:
        rows = rows / self._length
        products = (rows @ self._rows.T).double().numpy(force=True) + 1
        squares = rows.square().sum(1).double().numpy(force=True) + 1
        weights = cho_solve(self._factor, products.T).T
        distances = np.sqrt((squares - (weights * products).sum(1)).clip(1e-12))
        return Solution(weights @ self.contents.shares, weights @ self.contents.traits, distances)


def cross_validated(contents: Contents, solve: Callable[[np.ndarray, np.ndarray], Solution]) -> Solution:
    """What is found in each round by a fit on the other folds. `solve` gets flags of the rounds to fit, and to read."""
    shares, traits, folds = contents
    solution = Solution(np.empty_like(shares), np.empty_like(traits), np.empty(len(shares)))
    for fold in (folds == number for number in np.unique(folds)):
        for whole, part in zip(solution, solve(~fold, fold), strict=True):
            whole[fold] = part
    return solution
