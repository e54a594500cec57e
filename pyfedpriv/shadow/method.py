"""A user's own attack on the class, and how its scores become shares that can be calibrated as ours are."""

import copy
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ..core.errors import InputError
from ..core.plugins import blaming, load_function
from ..core.seeds import global_streams
from ..core.update import Update
from .solver import Contents, Ridge, Solution, cross_validated

Shadow = tuple[Update, dict[str, float]]
"""A shadow client's update, and each class's share of its samples. For a client of strangers, all shares are 0."""


class Method:
    """An attack that learns from shadow updates. Subclass it, and give it as the `method` of an `Attack`.

    It is fitted several times, each time on a new copy, so that its thresholds come from updates that it did not see.
    It must not change the updates.
    """

    def fit(self, shadows: Sequence[Shadow]) -> None:
        """Learn from pairs of an `Update` and a dict from class to share. `update.change` is after less before."""
        raise NotImplementedError

    def score(self, update: Update) -> Mapping[str, float]:
        """A finite number for each class, on any scale, and higher for a likelier one."""
        raise NotImplementedError


def load_method(method: Method | str) -> Method:
    """The object itself, or a new one of the class that FILE.py:CLASS names. Anything else is an `InputError`."""
    if isinstance(method, str):
        kind = load_function(method)
        if not (isinstance(kind, type) and issubclass(kind, Method)):
            raise InputError(f"{method} must be a subclass of pyfedpriv.Method.")
        with blaming(f"{method} must be made without arguments"):
            return kind()
    if not isinstance(method, Method):
        raise InputError(f"method must be an instance of a subclass of pyfedpriv.Method, not {method!r}.")
    return method


class FittedMethod:
    """A method, with a regression from its scores to shares. The scores of each fold come from a fit on the others.

    `contents` has a row for each of the `updates`, whose shares are in the order of the `classes`.
    """

    def __init__(
        self, method: Method, updates: list[Update], contents: Contents, classes: list[str], seed: int
    ) -> None:
        shares, _, folds = contents
        self._template, self._classes, self._seed = method, classes, seed
        self._title = f"The method {type(method).__name__}"
        shadows = [
            (update, dict(zip(classes, row, strict=False)))
            for update, row in zip(updates, shares.tolist(), strict=True)
        ]
        scores = np.empty((len(shadows), len(classes)))
        for fold in np.unique(folds):
            fitted = self._fit([shadow for shadow, number in zip(shadows, folds, strict=True) if number != fold])
            scores[folds == fold] = [self._score(fitted, updates[index]) for index in np.flatnonzero(folds == fold)]
        self._method = self._fit(shadows)
        self._origin = scores.mean(0)
        self._unit = scores.std(0).clip(1e-300)
        self._ridge = Ridge(self._rows(scores), contents)
        self.validated = cross_validated(
            contents,
            lambda given, asked: Ridge(self._rows(scores[given]), contents.of(given))(self._rows(scores[asked])),
        )

    def _fit(self, shadows: list[Shadow]) -> Method:
        with blaming(f"{self._title} fails in fit"), global_streams(self._seed, "method"):
            method = copy.deepcopy(self._template)
            method.fit(shadows)
        return method

    def _score(self, method: Method, update: Update) -> list[float]:
        with blaming(f"{self._title} fails in score"), global_streams(self._seed, "method"):
            scores = method.score(update)
            values = [float(scores[name]) for name in self._classes if isinstance(scores, Mapping) and name in scores]
        if len(values) < len(self._classes) or not all(map(math.isfinite, values)):
            raise InputError(f"{self._title} must score with a dict that has a finite number for each class.")
        return values

    def _rows(self, scores: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(((scores - self._origin) / self._unit).clip(-1e6, 1e6))

    def solve(self, update: Update) -> Solution:
        """The method sees as much as of a shadow update: no round, client or file that could name the class."""
        bare = Update(update.before, update.sent, defence=update.defence)
        return self._ridge(self._rows(np.array([self._score(self._method, bare)])))
