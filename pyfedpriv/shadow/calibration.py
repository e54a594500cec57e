"""Shares with intervals and thresholds, from what the regression finds in shadow rounds that it was not given.

Those rounds have other designs and another family of imaging than the ones that it learnt from, as a real client does.
An update that lies further from the regression's rounds than they do has its errors stretched by that ratio.

Training may erase what sets two classes apart, as turning the images does for wires across and wires down. Whatever
else is peculiar to a client then decides between such twins, so neither can be present.
"""

import numpy as np
from scipy.special import stdtrit

from .constants import INTERVAL, LEAST_PRESENT, LEAST_SHARE, LEAST_SHOWN, TWINS_BELOW
from .estimates import NEVER, NO_FIT, Calibrated, Estimate, absence
from .solver import Contents, Solution


def _summing_to_one(shares: np.ndarray) -> np.ndarray:
    """Each row less that amount at which its positive entries sum to 1."""
    excess = (-np.sort(-shares)).cumsum(1) - 1
    return shares - (excess / np.arange(1, shares.shape[1] + 1)).max(1, keepdims=True)


class Calibrator:
    """What the errors of one regression say of its findings in an update."""

    def __init__(self, contents: Contents, validated: Solution) -> None:
        listed = contents.listed
        self._known, self._folds = contents.shares[listed, :-1], contents.folds[listed]
        self._validated = Solution(*(part[listed] for part in validated))
        self._classes = self._known.shape[1]
        # What is found of each whole class. A regression draws shares towards one another, and this undoes it.
        self._expected = np.linalg.lstsq(self._known, np.hstack(self._validated[:2]))[0]
        left, shown, right = np.linalg.svd(self._expected[:, : self._classes])
        self._undone = (left / shown.clip(LEAST_SHOWN) @ right).T
        self._found = self.shares(self._validated)

    def shares(self, solution: Solution) -> np.ndarray:
        """The listed classes' shares. Those below 0 are left so, since a threshold needs their spread."""
        usual = self._validated.shares[:, :-1].mean(0)
        return _summing_to_one((solution.shares[:, :-1] - usual) @ self._undone + self._known.mean(0))

    @property
    def error(self) -> float:
        """Of the shares that are found in the rounds that were left out."""
        return float(np.std(self._found.clip(0) - self._known))

    def _ratio(self, solution: Solution) -> float:
        return float(solution.distances[0] / np.median(self._validated.distances))

    def _unexplained(self, solution: Solution) -> np.ndarray:
        """The strangers' share and the traits, less what the listed shares lead one to expect."""
        rest = (np.hstack(solution[:2]) - self.shares(solution).clip(0) @ self._expected)[:, self._classes :]
        return rest if solution.traits.size else rest.clip(0)  # By itself, only a larger share is strange.

    def _strangeness(self, solution: Solution, given: np.ndarray) -> np.ndarray:
        """The Mahalanobis length of what is unexplained, among the `given` rounds. Its own classes' count most."""
        usual, lengths = self._unexplained(self._validated)[given], []
        weights = self._known[given] / self._known[given].sum(0).clip(1e-9) + 1 / len(usual)
        covariances = np.einsum("nc,ni,nj->cij", weights / 2, usual, usual)
        damping = np.diag(np.square(usual).mean(0) * (0.01 + (usual.shape[1] / len(usual)) ** 2) + 1e-12)
        for rest, shares in zip(self._unexplained(solution), self.shares(solution).clip(0), strict=True):
            lengths.append(np.sqrt(rest @ np.linalg.solve(np.tensordot(shares, covariances, 1) + damping, rest)))
        return np.array(lengths)

    def is_listed(self, solution: Solution, kept: float) -> bool:
        """Whether an update leans no more to the strangers, and its traits fit its shares no worse, than the share
        `kept` of the listed rounds.
        """
        folds = [self._folds == number for number in np.unique(self._folds)]
        usual = [self._strangeness(Solution(*(part[fold] for part in self._validated)), ~fold) for fold in folds]
        limit = np.quantile(np.concatenate(usual), kept) * max(self._ratio(solution), 1)
        return bool(self._strangeness(solution, np.full(len(self._folds), True))[0] <= limit)

    def _twins(self, index: int) -> list[int]:
        """The other classes that the regression cannot tell from this one."""
        found = self._expected[:, : self._classes]
        apart = (found[index, index] - found[:, index] + found.diagonal() - found[index]) / 2
        return [int(other) for other in np.flatnonzero(apart < TWINS_BELOW) if other != index]

    def __call__(self, solution: Solution, false_alarms: float, is_familiar: bool, is_listed: bool) -> Calibrated:
        """The estimates for one update. They fit only if it `is_familiar`, which is like some shadow rounds."""
        ratio = self._ratio(solution)
        stretch, strays = max(ratio, 1), np.where(self._known == 0, self._found, np.nan)
        middles = np.nanmedian(strays, 0)
        # Only errors upwards raise a false alarm, and those downwards are often far larger.
        variances = 2 * np.nanmean(np.square((strays - middles).clip(0)), 0)
        errors = (self._found.clip(0) - self._known)[self._known > 0]
        reach = stretch * stdtrit(len(errors), (1 + INTERVAL) / 2) * np.sqrt(np.square(errors).mean())
        estimates, shares = [], self.shares(solution)[0].clip(0)
        for index, share in enumerate(shares.tolist()):
            without = self._found[self._known[:, index] == 0, index]
            # Each class has few rounds, so its deviation is drawn halfway to that of all.
            deviation = float(stretch * np.sqrt((variances[index] + variances.mean()) / 2))
            above = middles[index] + stdtrit(2 * len(without), 1 - false_alarms / self._classes) * deviation
            # Less of a class shows in an update that lies further off.
            low, high = max(0.0, share - reach), min(1.0, stretch * share + reach)
            without = without.mean() + stretch * (without - without.mean())
            least = without + LEAST_SHARE * float(
                self._found[self._known[:, index] == 1, index].mean() - without.mean()
            )
            if twins := self._twins(index):
                low, high = 0.0, min(1.0, stretch * float(shares[[index, *twins]].sum()) + reach)
            lowest = NEVER if twins else LEAST_PRESENT
            above = max(float(above), lowest)
            estimates.append(
                Estimate(share, low, high, above, *absence(high), without, least, deviation, lowest, twins)
            )
        other = float(self._unexplained(solution)[0, 0].clip(0, 1))
        ratios = {"replays": min(ratio, NO_FIT) if is_familiar else NO_FIT}
        return Calibrated(estimates, other, ratios, {"replays": 1.0}, is_listed)
