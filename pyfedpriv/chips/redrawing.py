"""The same layouts as another lab would have them: on another grid of pixels, and labelled by another hand.

Without this, a regression learns how the priors happened to be rounded to pixels, and takes any client for a stranger.
"""

import numpy as np

_MOST_MOVED = 0.22  # The share of edges that move by a pixel, outwards and inwards each.


def _moved_edges(masks: np.ndarray, odds: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Move edges between some rows down by a pixel, with those odds for growing and for shrinking a shape.

    No line or gap is closed, since rounding does not do that.
    """
    above, here, below = masks[:, :-2], masks[:, 1:-1], masks[:, 2:]
    chance = np.where(above > here, odds[0], odds[1])
    moves = (here == below) & (generator.random((*here.shape[:2], 1)) < chance)
    return np.concatenate([masks[:, :1], np.where(moves, above, here), masks[:, -1:]], 1)


def redrawn(masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """One client's masks, each perhaps mirrored. All of them tend to be thicker, or thinner, by up to half a pixel."""
    odds = _MOST_MOVED * generator.random(2)
    for _ in range(4):
        masks = np.rot90(_moved_edges(masks, odds, generator), axes=(1, 2))
    ways = generator.choice([1, -1], (len(masks), 2))
    return np.stack([mask[::y, ::x] for mask, (y, x) in zip(masks, ways, strict=True)])
