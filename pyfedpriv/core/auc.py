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


def bounded(auc: float, positives: int, negatives: int, among: int = 1) -> Auc:
    """Newcombe's score interval (Statistics in Medicine 25, 2006), which does not collapse at an AUC of 1.

    The best `among` several AUCs is too high by chance, so they share the lower bound's 5%. The upper one needs no such
    care: the AUC that is truly the largest passes its own bound as rarely as ever.
    """

    def excess(value: float, miss: float) -> float:
        shape = 1 + ((positives + negatives) / 2 - 1) * ((1 - value) / (2 - value) + value / (1 + value))
        return (value - auc) ** 2 - ndtri(miss) ** 2 * value * (1 - value) * shape / (positives * negatives)

    inside = min(max(auc, 1e-9), 1 - 1e-9)
    low = brentq(excess, 0, inside, (0.05 / among,)) if auc > 0 else 0.0
    return Auc(auc, low, brentq(excess, inside, 1, (0.05,)) if auc < 1 else 1.0)


def auc_of(members: np.ndarray, scores: np.ndarray, among: int = 1) -> Auc:
    """A score that is clearly wrong gives as much away as a right one, and is turned round."""
    auc, counts = float(roc_auc_score(members, scores)), (int(members.sum()), int((~members).sum()))
    return bounded(1 - auc if bounded(auc, *counts).high < 0.5 else auc, *counts, among)
