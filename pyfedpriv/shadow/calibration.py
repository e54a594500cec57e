"""Shares with intervals and thresholds, from what the regression finds in shadow rounds that it was not given."""

import numpy as np
from scipy.special import ndtri

from .constants import INTERVAL, LEAD, LEAST_SHARE, MARGIN
from .estimates import NO_FIT, Calibrated, Estimate, absence
from .solver import Ridge, Solution


def _leads(shares: np.ndarray) -> np.ndarray:
    """By how much the first listed class is ahead of the second."""
    return np.diff(np.sort(shares[..., :-1])[..., -2:])[..., 0]


def _is_listed(ridge: Ridge, shares: np.ndarray) -> bool:
    """Whether the first class stands out as a listed one does.

    Each class is left out in turn, and its replays then borrow from several others. The first must lead by more than
    it does there.
    """
    left_out = np.concatenate([_leads(ridge.left_out(index).shares) for index in range(len(shares) - 1)])
    return bool(_leads(shares) > np.clip(np.median(left_out), *LEAD))


def calibrate(ridge: Ridge, solution: Solution, is_familiar: bool, false_alarms: float) -> Calibrated:
    """The estimates for one update, from its `solution`. They fit only if it `is_familiar`: like some shadow rounds.

    The further it lies from those, the more their errors are stretched.
    """
    known, validated, ((shares,), (distance,)) = ridge.shares, ridge.validated(), solution
    shares = shares / max(1, shares.clip(0).sum())  # Rescale, so that the positive shares sum to at most 1.
    listed, classes = known[:, -1] == 0, known.shape[1] - 1
    ratio = float(distance / np.median(validated.distances[listed]))
    stretch, strays = max(ratio, 1) ** 0.5, np.where(known == 0, validated.shares, np.nan)[listed, :-1]
    # Each class has few replays, so its deviation is drawn halfway to that of all.
    deviations = stretch * np.sqrt((np.nanvar(strays, 0) + np.nanvar(strays)) / 2)
    thresholds = np.nanmean(strays, 0) + ndtri(1 - false_alarms / classes) * deviations
    # An update that tells the regression nothing gets each class's mean share of the replays.
    thresholds = np.maximum(thresholds, known.mean(0)[:-1]) + MARGIN
    estimates = []
    for index, share in enumerate(shares[:-1].clip(0, 1).tolist()):
        without = stretch * strays[~np.isnan(strays[:, index]), index]
        # The regression draws shares towards one another: a class that is the whole of a replay shows only this much.
        shown = float(np.clip(validated.shares[known[:, index] == 1, index].mean() / stretch, 0.1, 1))
        reach = ndtri((1 + INTERVAL) / 2) * deviations[index]
        low, high = max(0.0, share - reach), min(1.0, (share + reach) / shown)
        least = without + LEAST_SHARE * shown
        moving = float(deviations[index]), float(known.mean(0)[index] + MARGIN)
        estimates.append(Estimate(share, low, high, float(thresholds[index]), *absence(high), without, least, *moving))
    ratios = {"replays": min(ratio, NO_FIT) if is_familiar else NO_FIT}
    return Calibrated(estimates, float(shares[-1].clip(0, 1)), ratios, {"replays": 1.0}, _is_listed(ridge, shares))
