"""Where shadow clients come from. All but their class varies between them, so that a method learns only that."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple, Protocol

import numpy as np

from .candidates import Batch


class Mixture(NamedTuple):
    """A client to draw: each class's share of its samples, with the decoys last, and the fold that they are from."""

    shares: np.ndarray
    fold: int
    cycle: int

    def counts(self, size: int) -> np.ndarray:
        """Each class's number of samples, in a client of that size."""
        return np.diff(np.rint(np.cumsum([0, *self.shares]) * size)).astype(int)


def mixtures(classes: int, folds: int) -> Iterator[Mixture]:
    """Clients without end. Each cycle has one for each class, and then by turns one of decoys or of two classes."""
    pure = np.eye(classes + 1)
    for cycle in count():
        yield from (Mixture(pure[index], cycle % folds, cycle) for index in range(classes))
        turn = cycle // 2
        first, second = turn % classes, (turn + 1 + turn // classes % (classes - 1)) % classes
        yield Mixture(0.7 * pure[first] + 0.3 * pure[second] if cycle % 2 else pure[-1], turn % folds, cycle)


class Population(Protocol):
    """Draws clients of `size` samples. Decoys are samples that belong to no class."""

    size: int

    def draw(self, mixture: Mixture, number: int) -> Batch:
        """The inputs and targets of one client. Its `number` fixes them."""

    def fingerprint(self) -> str:
        """A digest of all that its clients depend on."""
