"""Where shadow clients come from. All but their class varies between them, so that a method learns only that."""

from collections.abc import Iterator
from itertools import combinations, count, cycle, islice
from typing import NamedTuple, Protocol

import numpy as np

from .candidates import Batch

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fill 0..1 as evenly as any can.


class Mixture(NamedTuple):
    """A client to draw: each class's share of its samples, with the strangers last, and the fold that they are from.

    `turn` counts the earlier times that the folds have gone round.
    """

    shares: np.ndarray
    fold: int
    turn: int

    def counts(self, size: int) -> np.ndarray:
        """Each class's number of samples, in a client of that size."""
        return np.diff(np.rint(np.cumsum([0, *self.shares]) * size)).astype(int)


def mixtures(classes: int, folds: int) -> Iterator[Mixture]:
    """Clients without end, in cycles of one more than there are classes. Each fold gets two cycles at a time.

    The first has a client of each class, and one of strangers. The second has clients of two classes, whose
    proportions spread evenly over time, and one or two more of strangers.
    """
    pure, pairs = np.eye(classes + 1), cycle(combinations(range(classes), 2))
    proportions = (0.1 + 0.8 * (number * _GOLDEN % 1) for number in count(1))
    for number in count():
        turn, fold = divmod(number, folds)
        mixed = [
            proportion * pure[first] + (1 - proportion) * pure[second]
            for (first, second), proportion in islice(zip(pairs, proportions, strict=False), classes - (classes > 3))
        ]
        for shares in [*pure, *mixed, *[pure[-1]] * (classes + 1 - len(mixed))]:
            yield Mixture(shares, fold, turn)


class Population(Protocol):
    """Draws clients of `size` samples. Strangers are samples that belong to no class."""

    size: int

    def draw(self, mixture: Mixture, number: int) -> Batch:
        """The inputs and targets of one client. Its `number` fixes them."""

    def fingerprint(self) -> str:
        """A digest of all that its clients depend on."""
