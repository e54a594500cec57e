"""Ridge regression from the features of shadow rounds to what their clients held.

With X those features, Y what was held and x an update's features: y = (x X' + 1) (X X' + 1 + ridge I)^-1 Y
"""

from functools import cached_property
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
        self._gram = (self._rows @ self._rows.T).double().numpy(force=True)
        self._factor = self._factored(np.full(len(rows), True))

    def _factored(self, given: np.ndarray) -> tuple[np.ndarray, bool]:
        return cho_factor(self._gram[np.ix_(given, given)] + 1 + RIDGE * np.eye(given.sum()))

    def _solution(
        self, factor: tuple[np.ndarray, bool], given: np.ndarray | slice, products: np.ndarray, squares: np.ndarray
    ) -> Solution:
        """From the inner products of some updates with the `given` rounds, and of each with itself."""
        weights = cho_solve(factor, products.T + 1).T
        distances = np.sqrt((squares + 1 - (weights * (products + 1)).sum(1)).clip(1e-12))
        return Solution(weights @ self.contents.shares[given], weights @ self.contents.traits[given], distances)

    def __call__(self, rows: Tensor) -> Solution:
        rows = rows / self._length
        products = (rows @ self._rows.T).double().numpy(force=True)
        return self._solution(self._factor, slice(None), products, rows.square().sum(1).double().numpy(force=True))

    @cached_property
    def validated(self) -> Solution:
        """What a regression on the other folds finds in each round."""
        shares, traits, folds = self.contents
        solution = Solution(np.empty_like(shares), np.empty_like(traits), np.empty(len(shares)))
        for fold in (folds == number for number in np.unique(folds)):
            products, squares = self._gram[np.ix_(fold, ~fold)], self._gram.diagonal()[fold]
            parts = self._solution(self._factored(~fold), ~fold, products, squares)
            for whole, part in zip(solution, parts, strict=True):
                whole[fold] = part
        return solution
