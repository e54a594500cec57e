"""Generalised least squares on a defended update: each entry counts by how far it stands out from the added noise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...core.seeds import stream
from ...core.update import Update
from ...settings.defences import Noise, PrivateSgd
from ..unmixing.calibration import CLIENT_BATCHES, Reading
from .shadows import Shadows

_BATCHES = float(np.mean(CLIENT_BATCHES))
# What simulated batches miss of an entry: a part of its variance between them, and of its square.
_UNSEEN_SPREAD, _DRIFT = 0.1, 0.01
_UNSENT = 1e-9  # Not 0: a secure mean of unchanged entries is rounded.


class _Regression:
    """`rows` are (class, batch, entry), for an update of amount 1 whose entries have this added variance."""

    def __init__(self, rows: Tensor, added: Tensor) -> None:
        means = rows.mean(1)
        spread = (rows - means[:, None]).flatten(0, 1)
        variance = added + _UNSEEN_SPREAD * spread.square().mean(0) + _DRIFT * means.square().mean(0)
        self._units = (variance + 0.01 * variance.mean() + 1e-30).sqrt()
        self._means, self._spread = means / self._units, spread / (self._units * (len(spread) * _BATCHES) ** 0.5)
        gram = (self._spread @ self._spread.T).double()
        self._inverse = torch.linalg.inv(gram + torch.eye(len(gram), device=gram.device))
        self._filters = self._whitened(self._means)
        self.covariance = torch.linalg.pinv(self._filters.double() @ self._means.double().T, hermitian=True)

    def _whitened(self, rows: Tensor) -> Tensor:
        return rows - ((rows @ self._spread.T).double() @ self._inverse).float() @ self._spread

    def amounts(self, targets: Tensor) -> Tensor:
        return ((targets / self._units) @ self._filters.T).double() @ self.covariance

    def fit(self, targets: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Each target's amount of each class, and the inner products of what is left of the targets."""
        rest = targets / self._units - (amounts := self.amounts(targets)).float() @ self._means
        return amounts.numpy(force=True), (self._whitened(rest).double() @ rest.double().T).numpy(force=True)


@dataclass(frozen=True)
class _Channel:
    """`target` is scaled so that its amounts add up to about 1, which takes out the client's rate and any clipping."""

    name: str
    rows: Tensor
    target: Tensor
    added: Tensor

    @classmethod
    def of(cls, name: str, rows: Tensor, target: Tensor, noise: float, rounding: Tensor | float) -> "_Channel":
        means = rows[:, :-1].mean((0, 2)).double()
        inverse = torch.linalg.pinv(means @ means.T, hermitian=True)
        # No smaller than noise alone would make it, so that a drowned update does not look precise.
        amount = max(float((inverse @ (means @ target.double())).sum()), float(noise * inverse.sum()) ** 0.5, 1e-20)
        return cls(name, rows, target / amount, torch.full_like(target, min(noise / amount**2, 1e30)) + rounding)

    def scores(self) -> Tensor:
        regression = _Regression(self.rows[:, :-1].transpose(0, 1).flatten(1, 2), self.added)
        amounts = regression.amounts(self.target[None])[0]
        contrasts = torch.eye(len(amounts)).to(amounts) - 1 / len(amounts)
        return contrasts @ amounts / (contrasts @ regression.covariance @ contrasts).diagonal().clamp_min(1e-30)

    def reading(self, generator: np.random.Generator) -> Reading:
        def regression(rows: Tensor) -> _Regression:
            return _Regression(rows.transpose(0, 1).flatten(1, 2), self.added)

        amounts, left = regression(self.rows).fit(self.target[None])
        fits = []
        for fold, held in enumerate(self.rows):
            batches = held.flatten(0, 1)
            noise = torch.from_numpy(generator.standard_normal(batches.shape, np.float32)).to(batches)
            # A simulated client is a mean of batches, and so ends with as much noise as the real one.
            noisy = batches + noise * (self.added * _BATCHES).sqrt()
            fits.append(regression(torch.cat([self.rows[:fold], self.rows[fold + 1 :]])).fit(noisy))
        return Reading(
            self.name, amounts[0], float(np.sqrt(left[0, 0].clip(0))), *map(np.stack, zip(*fits, strict=True))
        )


def _channels(shadows: Shadows, updates: Sequence[Update]) -> Iterator[_Channel]:
    payload, change, loud = shadows.payload, shadows.change(updates), len(shadows.loud)
    averaged = len(updates) * max(len(updates[0].clients), 1)
    target, quiet, rows, rounding = (
        change[shadows.loud],
        change[shadows.quiet],
        shadows.rows[..., :loud],
        shadows.rounding,
    )
    if shadows.sparse:
        sent = target.abs() > _UNSENT
        target, quiet, rows, rounding = target[sent], quiet[quiet.abs() > _UNSENT], rows[..., sent], rounding[sent]
    added = payload.defence.find(Noise)
    # Measured where no class moves the weights: under DP-SGD it depends on the rate, which the observer lacks.
    noise = float(quiet.square().mean().nan_to_num()) if added or payload.defence.find(PrivateSgd) else 0.0
    yield _Channel.of("weights", rows, target, noise, rounding / averaged)
    if (statistics := change[payload.trained :]).any() and shadows.rows[..., loud:].any():
        yield _Channel.of(
            "statistics", shadows.rows[..., loud:], statistics, added.sigma**2 / averaged if added else 0, 0
        )


def class_scores(shadows: Shadows, updates: Sequence[Update]) -> np.ndarray:
    """For each class, how much likelier it is than the others, on no fixed scale. The updates are pooled."""
    return torch.stack([channel.scores() for channel in _channels(shadows, updates)]).sum(0).numpy(force=True)


def readings(shadows: Shadows, updates: Sequence[Update], seed: int) -> list[Reading]:
    generator = stream(seed, "shadow noise", updates[0].round)
    return [channel.reading(generator) for channel in _channels(shadows, updates)]


def pooled(rounds: Sequence[Sequence[Reading]]) -> list[Reading]:
    """Rounds have the same simulated cells and fresh noise, so in their mean only the noise shrinks."""
    fields = ("amounts", "left", "held_amounts", "held_products")
    by_channel: dict[str, list[Reading]] = {}
    for reading in (reading for each in rounds for reading in each):
        by_channel.setdefault(reading.channel, []).append(reading)
    return [
        Reading(name, *(np.mean([getattr(one, field) for one in same], 0) for field in fields))
        for name, same in by_channel.items()
    ]
