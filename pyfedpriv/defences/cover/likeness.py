"""How alike masks are, by how much of them is foreground and how wide their shapes are."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from ...data.candidates import Priors
from ...data.traits import mask_traits

_COMPARED = 200  # Masks of the client, and of each class, that decide which class is nearest.


def distances(masks: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The squared distance from each of some masks to each of the others, in units of the others' spread."""
    ours, theirs = mask_traits(masks), mask_traits(others)
    unit = theirs.std(0) + 1e-6
    return cdist(ours / unit, theirs / unit, "sqeuclidean")


def _spread(masks: np.ndarray) -> np.ndarray:
    return masks[np.linspace(0, len(masks) - 1, _COMPARED).astype(int)]


def nearest_class(masks: np.ndarray, priors: Priors) -> str:
    """The class that has the nearest prior for most of these masks."""
    pools: Sequence[np.ndarray] = [_spread(candidates.pixels) for candidates in priors.values()]
    votes = distances(_spread(masks), np.concatenate(pools)).argmin(1) // _COMPARED
    return list(priors)[np.bincount(votes).argmax()]
