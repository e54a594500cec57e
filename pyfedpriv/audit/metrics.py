"""The metrics, which alone read the truth."""

from typing import Any

import numpy as np
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score, roc_curve

from ..core.auc import bounded
from ..data.candidates import Priors
from ..federated.truth import Held


def held_classes(held: list[Held], priors: Priors) -> list[str]:
    """The classes that these clients held: by their folders' names, or else by masks that are among the priors."""
    classes: set[str] = set()
    for client in held:
        named, held_masks = priors.keys() & client.classes, set(client.fingerprints)
        classes |= named or {name for name, masks in priors.items() if held_masks.intersection(masks.fingerprints())}
    return sorted(classes)


def membership_metrics(scores: np.ndarray, members: np.ndarray) -> dict[str, float] | None:
    """A prior is called a member when its score is above the mean of all. None unless there are both kinds."""
    if members.all() or not members.any():
        return None
    called = scores > scores.mean()
    hits = int((called & members).sum())
    return {
        "accuracy": float((called == members).mean()),
        "precision": hits / max(int(called.sum()), 1),
        "recall": hits / int(members.sum()),
        "auc": float(roc_auc_score(members, scores)),
    }


def cell_metrics(scores: np.ndarray, members: np.ndarray) -> dict[str, float] | None:
    """The AUC over single cells, and the part of the held ones found with at most 1% of the others."""
    if members.all() or not members.any():
        return None
    false, true, _ = roc_curve(members, scores)
    return {"cell_auc": float(roc_auc_score(members, scores)), "tpr_at_1_percent": float(true[false <= 0.01].max())}


def _exact(hits: int, count: int) -> list[float]:
    """Clopper and Pearson's 90% interval."""
    return list(map(float, binomtest(hits, count).proportion_ci(0.9)))


def record_metrics(scores: np.ndarray, members: np.ndarray) -> dict[str, Any]:
    """The AUC over single images, and the part of the members that is found with at most 1% and 0.1% of the others.

    The `intervals` are of 90%. Few others cannot show a low rate, so that of the false positives is among them too.
    """
    held, others = scores[members], np.sort(scores[~members])[::-1]
    auc = bounded(float(roc_auc_score(members, scores)), len(held), len(others))
    figures, intervals = {"auc": auc.auc}, {"auc": [auc.low, auc.high]}
    for name, among in (("1_percent", 100), ("0.1_percent", 1000)):
        hits = int((held > others[allowed := len(others) // among]).sum())
        figures[f"tpr_at_{name}"] = hits / len(held)
        intervals |= {f"tpr_at_{name}": _exact(hits, len(held)), f"fpr_at_{name}": _exact(allowed, len(others))}
    return figures | {"members": len(held), "others": len(others), "intervals": intervals}
