"""The metrics, which alone read the truth."""

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve

from ..data.candidates import Priors
from ..federated.truth import Held


def held_classes(held: list[Held], priors: Priors) -> list[str]:
    """The classes that these clients held: by their folders' names, or else by masks that are among the priors."""
    classes: set[str] = set()
    for client in held:
        named, own = priors.keys() & client.classes, set(client.fingerprints)
        classes |= named or {name for name, masks in priors.items() if own.intersection(masks.fingerprints())}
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
