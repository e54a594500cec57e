"""The two places where an update shows its data, the weights and BatchNorm's statistics, each as a linear mixture."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from .bank import FOLDS, Bank
from .mixture import Mixture, class_means, units
from .probe import BATCH


def is_adaptive(fall: Tensor, gradients: Tensor) -> bool:
    """Under SGD an entry moves in proportion to its gradients. Under Adam and its kin, all move about equally far."""
    x, y = ((size + 0.1 * size.mean()).log() for size in (gradients.abs().mean(0), fall.abs()))
    x = x - x.mean()
    return bool(x @ y < 0.4 * x @ x)


def _held_out(rows: Tensor, bank: Bank, free: Tensor) -> tuple[np.ndarray, ...]:
    """`Mixture.fit` of each fold's pure batches, by a regression on the other folds. Folds are the first axis."""
    batches, fits = rows.unflatten(0, (-1, BATCH)).mean(1), []
    for fold in range(FOLDS):
        others = bank.folds != fold
        fits.append(Mixture(rows[others], bank.classes[others], free).fit(batches[bank.pure & ~others[::BATCH]]))
    return tuple(map(np.stack, zip(*fits, strict=True)))


class Channel:
    """The regression on one kind of trace, and how it does on batches of cells that it was not given."""

    def __init__(self, rows: Tensor, bank: Bank, free: Tensor) -> None:
        self._units = units(rows, bank.classes)
        rows, free = self._scaled(rows), functional.normalize(self._scaled(free))
        self.mixture = Mixture(rows, bank.classes, free)
        self.held_out = _held_out(rows, bank, free) if bank.folds.any() else ()

    def _scaled(self, rows: Tensor) -> Tensor:
        return rows / self._units

    def fit(self, target: Tensor) -> tuple[np.ndarray, float]:
        """The amount of each class, and the length of what is left."""
        amounts, products = self.mixture.fit(self._scaled(target[None]))
        return amounts[0], float(np.sqrt(products[0, 0].clip(0)))

    def length(self, target: Tensor) -> float:
        return float(self._scaled(target[None]).norm())


def weights_channel(bank: Bank, start: Tensor, adaptive: bool, clients: np.ndarray | None = None) -> Channel:
    """The starting weights are a free term, which takes up weight decay.

    Adam divides by the root mean square of a client's batch gradients. Each class stands for a client, unless
    `clients` groups the images otherwise.
    """
    rows, clients = bank.traces.weights, bank.classes if clients is None else clients
    if adaptive:
        squares = class_means(rows, clients).square().lerp(class_means(rows.square(), clients), 1 / BATCH)
        rows = rows / squares.sqrt().clamp_min(1e-12)[clients]
    return Channel(rows, bank, start[None])


class StatisticsChannel(Channel):
    """Statistics are a mean and not a sum, so a heavy constant column makes the amounts add up to 1."""

    def __init__(self, bank: Bank) -> None:
        rows = bank.traces.statistics
        self._origin = rows.mean(0)
        super().__init__(rows, bank, rows[:0])

    def _scaled(self, rows: Tensor) -> Tensor:
        return functional.pad((rows - self._origin) / self._units, (0, 1), value=30)
