"""Shares with intervals, and thresholds from updates simulated with and without each class.

A simulated update is a mean of batches of one fold, unmixed by the regression on the other folds. That regression is
linear, so thousands of simulated updates cost no more than the batches do.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from ...core.seeds import stream

LEAST_SHARE = 0.10
WORST_MISFIT = 5.0
_UPDATES = 400
CLIENT_BATCHES = (2, 5)  # A simulated client holds 20 to 50 images.
_INTERVAL = 0.90
# Adam moves the weights far enough to change the gradients, which updates simulated at the start do not show.
# That spoils the fit more than the shares, so errors are stretched less, and widened by this much.
_ADAPTIVE_MARGIN = 0.2
_ADAPTIVE_KEPT = 0.6  # It also evens the shares out, so that a class may show only this part of its own.
_TILE_MARGIN = 0.12  # A class at the wrong scale resembles its neighbour, and the scale is only fitted.
_FOUND_MARGIN = 0.04  # In a real round, one class's steps change the gradients of the next.
_LEAST_PRESENT = 0.15  # Imaging that is fitted only roughly can move about 0.1 to a neighbour.


@dataclass(frozen=True)
class Reading:
    """One channel's fit of the update, and of the held-out batches. The decoys are the last class."""

    channel: str
    amounts: np.ndarray
    left: float
    held_amounts: np.ndarray
    held_products: np.ndarray


@dataclass(frozen=True)
class Estimate:
    """One class. `without` and `least` are the shares found in updates simulated without it, and with LEAST_SHARE."""

    share: float
    low: float
    high: float
    present_above: float
    absent_below: float
    without: np.ndarray
    least: np.ndarray


@dataclass(frozen=True)
class Calibrated:
    """`misfits` are in units of a simulated update's, and `weights` are the channels' parts in the shares."""

    estimates: list[Estimate]
    other: float
    misfits: dict[str, float]
    weights: dict[str, float]


def _shares(amounts: np.ndarray) -> np.ndarray:
    return amounts / np.maximum(amounts.clip(0).sum(-1, keepdims=True), 1e-30)


def _composition(shares: np.ndarray) -> np.ndarray:
    """True shares for a simulation. Traces of a class are taken for the noise that they nearly always are."""
    kept = np.where(shares >= LEAST_SHARE / 2, shares, 1e-6)
    return kept / kept.sum()


class _Clients:
    """Simulated clients. Each draws its batches once, so that two compositions differ by nothing else."""

    def __init__(self, held: tuple[int, ...], seed: int) -> None:
        folds, batches, classes = held
        generator, shape = stream(seed, "calibration"), (folds, _UPDATES // folds)
        self._ranks = generator.random((*shape, classes, batches // classes)).argsort(-1)
        self._sizes = generator.uniform(*CLIENT_BATCHES, (*shape, 1, 1))

    def weights(self, shares: np.ndarray) -> np.ndarray:
        held = self._ranks < np.maximum(1, (self._sizes * shares[:, None]).round())
        return (held * shares[:, None] / held.sum(-1, keepdims=True)).reshape(*held.shape[:2], -1)

    def found(self, reading: Reading, shares: np.ndarray) -> np.ndarray:
        return _shares(self.weights(shares) @ reading.held_amounts).reshape(-1, len(shares))

    def misfit(self, reading: Reading) -> float:
        """What the fit leaves for each unit that it explains, over the same for a simulated update like this one."""
        weights = self.weights(_composition(_shares(reading.amounts)))
        left = np.sqrt(((weights @ reading.held_products) * weights).sum(-1).clip(1e-30))
        usual = np.median(left / np.abs((weights @ reading.held_amounts).sum(-1)).clip(1e-30))
        return float(min(reading.left / max(reading.amounts.sum(), 1e-30) / usual, 999))


def _widened(estimate: Estimate, found: float) -> Estimate:
    """What a misfit scatters over the decoys and the classes that are not found may belong to those that are."""
    high = max(estimate.high, estimate.share / found)
    return replace(estimate, low=max(0.0, estimate.low - _FOUND_MARGIN), high=min(1.0, high + _FOUND_MARGIN))


def calibrate(
    readings: Sequence[Reading], false_alarms: float, seed: int, *, adaptive: bool = False, tiles: bool = False
) -> Calibrated:
    """Readings count by their simulated precision. One that fits worse than simulated updates do has its errors
    stretched by as much, and past WORST_MISFIT it counts only if none is better."""
    clients = _Clients(readings[0].held_amounts.shape, seed)
    misfits = np.array([clients.misfit(reading) for reading in readings])
    stretches, each = misfits.clip(1), np.stack([_shares(reading.amounts) for reading in readings])
    rough = _composition(each[misfits.argmin()])
    errors = np.array([np.mean((clients.found(reading, rough) - rough) ** 2) for reading in readings]) + 1e-12
    weights = (misfits <= max(WORST_MISFIT, misfits.min())) / (errors * stretches**2)
    weights /= weights.sum()
    shares, stretch, margin = weights @ each, weights @ stretches, _TILE_MARGIN * tiles
    if adaptive:
        stretch, margin = stretch**0.5, margin + _ADAPTIVE_MARGIN

    def simulated(index: int, share: float) -> np.ndarray:
        """What is found of one class when it has this share, and the others keep their proportions."""
        truth = np.insert(_composition(np.delete(shares, index)) * (1 - share), index, share)
        found = weights @ np.stack([clients.found(reading, truth)[:, index] for reading in readings])
        return found.mean() + stretch * (found - found.mean())

    def bound(found: np.ndarray, level: float) -> float:
        """A normal quantile: the folds are too few for an empirical one."""
        return float(found.mean() + ndtri(level) * found.std() + np.sign(level - 0.5) * margin)

    estimates = []
    for index, share in enumerate(shares[:-1].clip(0, 1).tolist()):
        without, least, alike = (simulated(index, value) for value in (0, LEAST_SHARE, share))
        low, high = (2 * share - bound(alike, (1 + side * _INTERVAL) / 2) for side in (1, -1))
        # The rate holds for the audit as a whole, so the classes divide it.
        present_above = max(_LEAST_PRESENT, bound(without, 1 - false_alarms / (len(shares) - 1)))
        absent_below = float(np.clip(bound(least, false_alarms), 0, LEAST_SHARE))
        interval = float(np.clip(low, 0, share)), min(1.0, max(high, share) / (_ADAPTIVE_KEPT if adaptive else 1))
        estimates.append(Estimate(share, *interval, present_above, absent_below, without, least))
    found = sum(each.share for each in estimates if each.share > each.present_above)
    estimates = [_widened(each, found) if each.share > each.present_above else each for each in estimates]
    names = [reading.channel for reading in readings]
    by_channel = (dict(zip(names, values.tolist(), strict=True)) for values in (misfits, weights))
    return Calibrated(estimates, float(shares[-1].clip(0, 1)), *by_channel)
