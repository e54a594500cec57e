"""What layouts are like, in a few numbers: how much of them is filled, and how wide their shapes are."""

from itertools import chain
from typing import NamedTuple

import numpy as np

LAGS = (1, 2, 3, 4, 6, 8, 11, 16)  # Pixels.
_LEAST = 1e-3  # Of a root. It keeps a width finite for blank masks.


def mask_traits(masks: np.ndarray) -> np.ndarray:
    """For each mask, its share of foreground, and how often pixels so far apart down it, and then across it, differ."""
    solid = masks > 0
    ways = (solid, solid.transpose(0, 2, 1))
    changes = (way[:, lag:] != way[:, :-lag] for way in ways for lag in np.minimum(LAGS, way.shape[1] - 1))
    return np.stack([np.count_nonzero(maps, (1, 2)) / maps[0].size for maps in chain([solid], changes)], 1)


def set_traits(masks: np.ndarray) -> np.ndarray:
    """The square roots of a set's fill, and of its changes at each lag. Both axes count, as it may be turned."""
    fill, *changes = mask_traits(masks).mean(0)
    return np.sqrt([fill, *np.reshape(changes, (2, -1)).sum(0)])


class Layouts(NamedTuple):
    """A set's share of foreground, and its lines' width and pitch in pixels.

    The width is twice the shapes' area over the length of their outlines, and the pitch is that over the fill. For long
    parallel lines these are what a ruler gives. Ends and corners make them smaller, and empty ground widens the pitch.
    """

    fill: float
    line_width: float
    pitch: float

    @classmethod
    def from_traits(cls, traits: np.ndarray) -> "Layouts":
        fill, outline = np.square(traits[:2].clip(_LEAST)).tolist()
        return cls(min(fill, 1.0), 2 * min(fill, 1.0) / outline, 2 / outline)

    def described(self, nm_per_pixel: float | None) -> dict[str, float | None]:
        """With its lengths in nanometres too, where the scale is known."""
        in_nm = {f"{name}_nm": nm_per_pixel and nm_per_pixel * getattr(self, name) for name in ("line_width", "pitch")}
        return self._asdict() | in_nm | {"nm_per_pixel": nm_per_pixel}
