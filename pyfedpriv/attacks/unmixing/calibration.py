"""Shares with intervals, and thresholds from updates simulated with and without each class.

A simulated update is a mean of batches of one fold, unmixed by the regression on the other folds. That regression is
linear, so thousands of simulated updates cost no more than the batches do.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from ...core.seeds import stream
from ...shadow.constants import INTERVAL, LEAST_PRESENT, LEAST_SHARE
from ...shadow.estimates import NO_FIT, Calibrated, Estimate, absence
from .constants import (
    ADAM_ASTRAY,
    ADAM_KEPT,
    ADAM_MARGIN,
    CLIENT_BATCHES,
    FOUND_MARGIN,
    LEAST_SIGNAL,
    MOST_ASTRAY,
    RATIO_WEIGHT,
    SIMULATED_CLIENTS,
    TILE_ASTRAY,
    TILE_MARGIN,
    TWIN_MARGIN,
    WORST_RATIO,
)


@dataclass(frozen=True)
class Reading:
    """What one regression found: each class's amount in the update, and the length of what is `left` of it.

    The same for simulated batches that it was not given, by fold, with the inner products of what is left of those.
    The decoys are the last class.
    """

    evidence: str
    amounts: np.ndarray
    left: float
    batch_amounts: np.ndarray
    batch_products: np.ndarray
    scatter: np.ndarray | None = None  # The covariance that a defence's noise gives a client's amounts.


def _shares(amounts: np.ndarray) -> np.ndarray:
    return amounts / np.maximum(amounts.clip(0).sum(-1, keepdims=True), 1e-30)


def _composition(shares: np.ndarray) -> np.ndarray:
    """True shares for a simulation. Tiny shares are taken for the noise that they nearly always are."""
    kept = np.where(shares >= LEAST_SHARE / 2, shares, 1e-6)
    return kept / kept.sum()


class _Clients:
    """Simulated clients. Each draws its batches once, so that two compositions differ by nothing else."""

    def __init__(self, layout: tuple[int, ...], seed: int) -> None:
        folds, batches, classes = layout
        generator, shape = stream(seed, "calibration"), (folds, SIMULATED_CLIENTS // folds)
        self._ranks = generator.random((*shape, classes, batches // classes)).argsort(-1)
        self._draws = stream(seed, "scatter").standard_normal((*shape, classes))
        self._sizes = generator.uniform(*CLIENT_BATCHES, (*shape, 1, 1))

    def weights(self, shares: np.ndarray) -> np.ndarray:
        drawn = self._ranks < np.maximum(1, (self._sizes * shares[:, None]).round())
        return (drawn * shares[:, None] / drawn.sum(-1, keepdims=True)).reshape(*drawn.shape[:2], -1)

    def amounts(self, reading: Reading, shares: np.ndarray) -> np.ndarray:
        amounts = self.weights(shares) @ reading.batch_amounts
        if reading.scatter is None:
            return amounts
        variances, axes = np.linalg.eigh(reading.scatter)
        return amounts + self._draws * np.sqrt(variances.clip(0)) @ axes.T

    def found(self, reading: Reading, shares: np.ndarray) -> np.ndarray:
        return _shares(self.amounts(reading, shares)).reshape(-1, len(shares))

    def residual_ratio(self, reading: Reading, defended: bool) -> float:
        """What the fit leaves for each unit that it explains, over the same for a simulated update like this one."""
        weights = self.weights(shares := _composition(_shares(reading.amounts)))
        left = np.sqrt(((weights @ reading.batch_products) * weights).sum(-1).clip(1e-30))
        totals, total = self.amounts(reading, shares).sum(-1), reading.amounts.sum()
        if total <= defended * LEAST_SIGNAL * totals.std():  # A defended update is scaled as the simulated ones are.
            return NO_FIT
        return float(min(reading.left / total / np.median(left / np.abs(totals).clip(1e-30)), NO_FIT))


def _astray(shares: np.ndarray, present: np.ndarray) -> np.ndarray:
    """How much goes, with either sign, to classes that are not `present`. The decoys count twice."""
    return np.abs(shares) @ np.append(~present, 2)


def _widened(estimate: Estimate, present_share: float) -> Estimate:
    """What a poor fit scatters over the decoys and the classes that are not found may belong to those that are."""
    high = max(estimate.high, estimate.share / present_share)
    return replace(estimate, low=max(0.0, estimate.low - FOUND_MARGIN), high=min(1.0, high + FOUND_MARGIN))


def calibrate(
    readings: Sequence[Reading],
    false_alarms: float,
    seed: int,
    *,
    adam: bool = False,
    tiles: bool = False,
    twins: bool = False,
    defended: bool = False,
) -> Calibrated:
    """Combine the readings of one update into estimates. Each counts by its simulated precision.

    One that fits worse than simulated updates do has its errors stretched by as much, and past `WORST_RATIO` it counts
    only if none is better.
    """
    clients = _Clients(readings[0].batch_amounts.shape, seed)
    ratios = np.array([clients.residual_ratio(reading, defended) for reading in readings])
    stretches, reading_shares = ratios.clip(1), np.stack([_shares(reading.amounts) for reading in readings])
    rough = _composition(reading_shares[ratios.argmin()])
    errors = np.array([np.mean((clients.found(reading, rough) - rough) ** 2) for reading in readings]) + 1e-12
    weights = (ratios <= max(WORST_RATIO, ratios.min())) / (errors * stretches**2)
    weights /= weights.sum()
    shares, stretch, margin = weights @ reading_shares, weights @ stretches, TILE_MARGIN * tiles + TWIN_MARGIN * twins
    if adam:
        stretch, margin = stretch**0.5, margin + ADAM_MARGIN

    def simulated(index: int, share: float) -> np.ndarray:
        """What is found of one class when it has this share, and the others keep their proportions."""
        truth = np.insert(_composition(np.delete(shares, index)) * (1 - share), index, share)
        estimated = weights @ np.stack([clients.found(reading, truth)[:, index] for reading in readings])
        return estimated.mean() + stretch * (estimated - estimated.mean())

    def bound(estimated: np.ndarray, level: float) -> float:
        """A normal quantile: the folds are too few for an empirical one."""
        return float(estimated.mean() + ndtri(level) * estimated.std() + np.sign(level - 0.5) * margin)

    estimates = []
    for index, share in enumerate(shares[:-1].clip(0, 1).tolist()):
        without, least, same = (simulated(index, value) for value in (0, LEAST_SHARE, share))
        low, high = (2 * share - bound(same, (1 + side * INTERVAL) / 2) for side in (1, -1))
        # The rate holds for the audit as a whole, so the classes divide it.
        present_above = max(LEAST_PRESENT, bound(without, 1 - false_alarms / (len(shares) - 1)))
        absent_below = float(np.clip(bound(least, false_alarms), 0, LEAST_SHARE))
        interval = float(np.clip(low, 0, share)), min(1.0, max(high, share) / (ADAM_KEPT if adam else 1))
        absent = (absent_below, LEAST_SHARE) if share < absent_below else absence(interval[1])
        estimates.append(Estimate(share, *interval, present_above, *absent, without, least, float(without.std())))
    above = np.array([estimate.share > estimate.present_above for estimate in estimates])
    alike = _composition(shares * np.append(above, False))
    usual = _astray(np.tensordot(weights, [clients.found(reading, alike) for reading in readings], 1), above)
    astray = _astray(shares, above) + RATIO_WEIGHT * (weights @ stretches - 1) - np.quantile(usual, 0.9)
    listed = bool(astray < MOST_ASTRAY + ADAM_ASTRAY * adam + TILE_ASTRAY * tiles)
    present_share = sum(estimate.share for estimate in estimates if estimate.share > estimate.present_above)
    estimates = [
        _widened(estimate, present_share) if estimate.share > estimate.present_above else estimate
        for estimate in estimates
    ]
    names = [reading.evidence for reading in readings]
    return Calibrated(
        estimates,
        float(shares[-1].clip(0, 1)),
        dict(zip(names, ratios.tolist(), strict=True)),
        dict(zip(names, weights.tolist(), strict=True)),
        listed,
    )


def pooled(rounds: Sequence[Sequence[Reading]]) -> list[Reading]:
    """The mean readings of several rounds. They have the same simulated cells, so only a defence's noise shrinks."""
    fields, readings = ("amounts", "left", "batch_amounts", "batch_products", "scatter"), []
    for name in dict.fromkeys(one.evidence for of_round in rounds for one in of_round):
        same = [one for of_round in rounds for one in of_round if one.evidence == name]
        means = {field: np.mean([getattr(one, field) for one in same], 0) for field in fields}
        readings.append(Reading(name, **means | {"scatter": means["scatter"] / len(same)}))
    return readings
