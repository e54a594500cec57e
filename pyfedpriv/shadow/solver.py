"""Ridge regression from the features of shadow rounds to their known shares.

With X those features, Y the shares and x an update's features: shares = (x X' + 1) (X X' + 1 + ridge I)^-1 Y
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from .constants import RIDGE


class Solution(NamedTuple):
    """For each of some updates: its shares, and its distance from the shadow rounds that they come from."""

    shares: np.ndarray
    distances: np.ndarray


def solve(gram: np.ndarray, shares: np.ndarray, products: np.ndarray, squares: np.ndarray) -> Solution:
    """From the inner products of the rounds with one another, of the updates with them, and of each with itself."""
    weights = np.linalg.solve(gram + 1 + RIDGE * np.eye(len(gram)), products.T + 1).T
    return Solution(weights @ shares, np.sqrt((squares + 1 - (weights * (products + 1)).sum(1)).clip(1e-12)))


class Ridge:
    """`rows` are the features of rounds with these `shares`, centred and about 1 long. Folds share no source."""

    def __init__(self, rows: Tensor, shares: np.ndarray, folds: np.ndarray) -> None:
        self.shares = shares
        self.folds = folds
        self._rows = rows
        self._gram = (rows @ rows.T).double().numpy(force=True)

    def __call__(self, rows: Tensor) -> Solution:
        products, squares = (
            values.double().numpy(force=True) for values in (rows @ self._rows.T, rows.square().sum(1))
        )
        return solve(self._gram, self.shares, products, squares)

    def _by_others(self, asked: np.ndarray, given: np.ndarray) -> Solution:
        gram = self._gram
        return solve(gram[np.ix_(given, given)], self.shares[given], gram[np.ix_(asked, given)], gram.diagonal()[asked])

    def validated(self) -> Solution:
        """Each round's shares by a regression on the other folds."""
        solution = Solution(np.empty_like(self.shares), np.empty(len(self.shares)))
        for fold in (self.folds == number for number in np.unique(self.folds)):
            solution.shares[fold], solution.distances[fold] = self._by_others(fold, ~fold)
        return solution

    def left_out(self, index: int) -> Solution:
        """The shares in one class's rounds by a regression that has never seen that class."""
        return self._by_others(self.shares[:, index] == 1, self.shares[:, index] == 0)
