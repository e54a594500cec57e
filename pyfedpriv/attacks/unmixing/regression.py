"""Regressions on the two places where an update shows its data: the weights, and BatchNorm's statistics."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...core.seeds import stream
from .bank import Bank
from .constants import ADAM_LEAD, ADAM_SLOPE, BATCH, CLIENT_BATCHES, ENTRIES, RIDGE, SUM_WEIGHT
from .mixture import Mixture, class_means, units

_BATCHES = float(np.mean(CLIENT_BATCHES))


def looks_like_adam(change: Tensor, gradients: Tensor, defended: bool) -> bool:
    """Under SGD an entry moves in proportion to its gradients. Under Adam and its kin, all move about equally far."""
    if defended:  # Noise and rounding hide the entries' sizes, but leave the update's direction.
        means = gradients.unflatten(0, (-1, BATCH)).mean(1)
        signs, plain = ((functional.normalize(rows) @ change).abs().max() for rows in (means.sign(), means))
        return bool(signs - plain > ADAM_LEAD * change.square().mean().sqrt())
    x, y = ((size + 0.1 * size.mean()).log() for size in (gradients.abs().mean(0), change.abs()))
    x = x - x.mean()
    return bool(x @ y < ADAM_SLOPE * x @ x)


def as_adam_moves(bank: Bank, clients: np.ndarray | None = None) -> Tensor:
    """The bank's gradients over the root mean square of a client's. Each class is a client, unless they are given."""
    rows, clients = (
        bank.effects.weights,
        np.unique(bank.classes if clients is None else clients, return_inverse=True)[1],
    )
    squares = class_means(rows, clients).square().lerp(class_means(rows.square(), clients), bank.images / BATCH)
    return rows / squares.sqrt().clamp_min(1e-12)[clients]


class Regression:
    """Explains one kind of effect as a mixture of the classes of a bank. `rows` are the bank's effects of that kind.

    `free` rows count towards no class. With `is_mean` the amounts add up to 1. `noise` is one update together with the
    variance that a defence added to each of its entries; the regression then suits that update alone, and reads only
    the `most` entries that stand out furthest from the noise.
    """

    def __init__(
        self, rows: Tensor, bank: Bank, free: Tensor, *, is_mean: bool = False,
        noise: tuple[Tensor, Tensor] | None = None, most: int | None = ENTRIES,
    ) -> None:  # fmt: skip
        self._bank, self._is_mean, listed = bank, is_mean, int((bank.classes >= 0).sum())
        _, classes = np.unique(bank.classes, return_inverse=True)
        self._columns: Tensor | slice = slice(None)
        self._amount, self._noise = 1.0, rows.new_zeros(())
        if noise:
            change, variance = noise
            if most and most < len(change):
                self._columns = (rows.square().mean(0) / variance.clamp_min(1e-20)).topk(most, sorted=False).indices
            rows, change, variance = (values[..., self._columns] for values in (rows, change, variance))
            self._amount = 1.0 if is_mean else _amount(class_means(rows, classes)[bool(bank.twins) :], change, variance)
            self._noise = (variance.double() * _BATCHES / self._amount**2).clamp(max=1e24).float()  # Of one batch.
        # The ridge, in these units, then stands for the noise as well.
        ridge = self._noise * listed * BATCH / bank.images / RIDGE
        self._units = (units(rows, classes).square() + ridge).sqrt()
        self._origin = rows.mean(0) * is_mean
        self._rows, self._free = self._scaled(rows), self._scaled(free[:, self._columns])
        self._listed: np.ndarray = np.flatnonzero(bank.classes >= 0)
        free = self._free_rows(np.ones(len(rows), bool))
        self.mixture = Mixture(self._rows[self._listed] if bank.twins else self._rows, bank.classes[self._listed], free)

    def _scaled(self, rows: Tensor) -> Tensor:
        rows = (rows - self._origin).div_(self._units)
        return functional.pad(rows, (0, 1), value=SUM_WEIGHT) if self._is_mean else rows

    def _free_rows(self, given: np.ndarray) -> Tensor:
        """What sets real images apart from rendered ones is a free row, so that no class gains by being real."""
        classes, free = self._bank.classes, self._free
        if twins := self._bank.twins:
            real, rendered = (self._rows[given & rows].mean(0) for rows in (np.isin(classes, twins), classes < 0))
            free = torch.cat([free, (real - rendered)[None]])
        return functional.normalize(free)

    def _target(self, change: Tensor) -> Tensor:
        return self._scaled(change[None, self._columns] / self._amount)

    def fit(self, change: Tensor) -> tuple[np.ndarray, float]:
        """The amount of each class in an update, and the length of what is left of it."""
        amounts, products = self.mixture.fit(self._target(change))
        return amounts[0], float(np.sqrt(products[0, 0].clip(0)))

    def unexplained(self, change: Tensor) -> float:
        """The part of an update that is left. Negative amounts explain nothing."""
        amounts, left = self.fit(change)
        return left / max(float(self._target(change).norm()), 1e-30) if amounts.sum() > 0 else 1.0

    def contrasts(self, change: Tensor) -> np.ndarray:
        """For ranking updates: each listed class's amount less their mean, over its variance, if no decoy is there."""
        amounts, covariance = self.fit(change)[0], self.mixture.covariance
        along = covariance[-1] / max(covariance[-1, -1], 1e-30)
        amounts, covariance = (
            (amounts - along * amounts[-1])[:-1],
            (covariance - np.outer(along, covariance[-1]))[:-1, :-1],
        )
        centring = np.eye(len(amounts)) - 1 / len(amounts)
        return centring @ amounts / np.diag(centring @ covariance @ centring).clip(1e-30)

    @cached_property
    def validation(self) -> tuple[np.ndarray, ...]:
        """`Mixture.fit` of each fold's batches of a single class, by a regression on the other folds.

        What is left of them includes a defence's noise. Its effect on the amounts comes last, as a covariance.
        """
        bank, size = self._bank, BATCH // self._bank.images
        batches, classes = self._rows.unflatten(0, (-1, size)).mean(1), bank.classes.reshape(-1, size)
        pure, folds = (np.ptp(classes, axis=1) == 0) & (classes[:, 0] >= 0), bank.folds[::size]
        variance, fits = self._noise / self._units.square(), []
        for fold in np.unique(folds):
            given, held_out = bank.folds != fold, batches[pure & (folds == fold)]
            mixture = self.mixture.among(given[self._listed], self._free_rows(given))
            amounts, products = mixture.fit(held_out)
            if variance.any():
                draws = torch.from_numpy(
                    stream(0, "defence", int(fold)).standard_normal(held_out.shape, np.float32)
                ).to(held_out)
                products = mixture.fit(held_out + draws * functional.pad(variance, (0, int(self._is_mean))).sqrt())[1]
            fits.append((amounts, products))
        return *map(np.stack, zip(*fits, strict=True)), self.mixture.scatter(variance / _BATCHES)


def _amount(means: Tensor, change: Tensor, variance: Tensor) -> float:
    """How many times a simulated effect an update is, roughly. This takes out the client's rate and any clipping.

    It is no less than noise alone would make it, so that a drowned update does not look precise.
    """
    means, change = means.double(), change.double()
    together = torch.linalg.pinv(means @ means.T, hermitian=True).sum(0) @ means
    return max(abs(float(together @ change)), float(together.square() @ variance.double()) ** 0.5, 1e-20)
