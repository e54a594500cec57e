"""The AUC across updates, with its bounds."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri
from sklearn.metrics import roc_auc_score


class Auc(NamedTuple):
    """`low` and `high` are each a one-sided 95% bound."""

    auc: float
    low: float
    high: float


def bounded(auc: float, positives: int, negatives: int) -> Auc:
    """Newcombe's score interval (Statistics in Medicine 25, 2006), which does not collapse at an AUC of 1."""

    def excess(value: float) -> float:
        shape = 1 + ((positives + negatives) / 2 - 1) * ((1 - value) / (2 - value) + value / (1 + value))
        return (value - auc) ** 2 - ndtri(0.95) ** 2 * value * (1 - value) * shape / (positives * negatives)

    inside = min(max(auc, 1e-9), 1 - 1e-9)
    return Auc(auc, brentq(excess, 0, inside) if auc > 0 else 0.0, brentq(excess, inside, 1) if auc < 1 else 1.0)


def auc_of(members: np.ndarray, scores: np.ndarray) -> Auc:
    """A score that is clearly wrong gives as much away as a right one, and is turned round."""
    auc = bounded(float(roc_auc_score(members, scores)), int(members.sum()), int((~members).sum()))
    return Auc(1 - auc.auc, 1 - auc.high, 1 - auc.low) if auc.high < 0.5 else auc
