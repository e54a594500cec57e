"""How alike masks are, by how much of them is foreground and how wide their shapes are."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from ...data.candidates import Priors

_LAGS = (1, 2, 4, 8, 16)  # Pixels.
_COMPARED = 200  # Masks of the client, and of each class, that decide which class is nearest.


def _traits(masks: np.ndarray) -> np.ndarray:
    """For each mask, its share of foreground, and how often pixels so far apart along each axis differ."""
    solid = masks > 0
    ways = (solid, solid.transpose(0, 2, 1))
    changes = [way[:, lag:] != way[:, :-lag] for way in ways for lag in _LAGS if lag < way.shape[1]]
    return np.array([[np.count_nonzero(mask) / mask.size for mask in maps] for maps in (solid, *changes)]).T


def distances(masks: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The squared distance from each of some masks to each of the others, in units of the others' spread."""
    ours, theirs = _traits(masks), _traits(others)
    unit = theirs.std(0) + 1e-6
    return cdist(ours / unit, theirs / unit, "sqeuclidean")


def _spread(masks: np.ndarray) -> np.ndarray:
    return masks[np.linspace(0, len(masks) - 1, _COMPARED).astype(int)]


def nearest_class(masks: np.ndarray, priors: Priors) -> str:
    """The class that has the nearest prior for most of these masks."""
    pools: Sequence[np.ndarray] = [_spread(candidates.pixels) for candidates in priors.values()]
    votes = distances(_spread(masks), np.concatenate(pools)).argmin(1) // _COMPARED
    return list(priors)[np.bincount(votes).argmax()]
