"""Calibrated shares, from which verdicts follow. Every attack on the class ends in these."""

from dataclasses import dataclass, field

import numpy as np

from .constants import LEAST_PRESENT, LEAST_SHARE, MOST_ABSENT

NO_FIT = 999.0
"""The ratio of an update that no mixture of the classes comes near."""
NEVER = 2.0
"""A threshold that no share passes."""


@dataclass(frozen=True)
class Estimate:
    """One class's share, with its interval and its thresholds.

    A share found below `absent_below` shows that the true one is below `absent_means`.
    `without` and `least` are the shares found in updates simulated without the class, and with `LEAST_SHARE` of it.
    At another rate of false alarms, `present_above` would move by so many of its `deviation`, but not below `lowest`.
    Its `twins` are the places of the classes that it could not be told from.
    """

    share: float
    low: float
    high: float
    present_above: float
    absent_below: float
    absent_means: float
    without: np.ndarray
    least: np.ndarray
    deviation: float = 0.0
    lowest: float = LEAST_PRESENT
    twins: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Calibrated:
    """The estimate of each class, and the share of `other` pictures.

    Each kind of evidence has a weight in the shares, and a ratio of its residual to that of a simulated update.
    An update is not `listed` if it borrows from several classes, as one from outside the priors does.
    """

    estimates: list[Estimate]
    other: float
    ratios: dict[str, float]
    weights: dict[str, float]
    listed: bool


def absence(high: float) -> tuple[float, float]:
    """`absent_below` and `absent_means` where shares are only roughly known, and the true one may be `high`."""
    return (LEAST_SHARE if high <= MOST_ABSENT else 0.0), max(LEAST_SHARE, float(np.ceil(20 * high) / 20))
