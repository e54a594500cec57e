"""Telling a mask's labels from its soft edges and its noise, by where in the pictures each value occurs.

A label fills areas. The shades of an antialiased or compressed edge do not: they lie between a darker and a brighter
neighbour.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations_with_replacement

import cv2
import numpy as np

from ...core import limits
from .colours import brightness, packed, unpacked

_SQUARE = np.ones((3, 3), np.uint8)
_AROUND = np.ones((5, 5), np.uint8)  # How far a soft edge reaches from the labels that it joins.
_FLAT = 0.05  # Of a label's pixels, at least this share is inside an area. Of a shade's, next to none is.
FEW = 4  # So few values are labels even if they fill no areas, as with thin lines.
_SEAM = 0.95  # Unless nearly all pixels of one lie on an edge between others.
_BETWEEN = 0.45  # The most of a mask's pixels that lie far from every label. Even noise has half.
_OVERLOOKED = 0.02  # Of the foreground. Fewer pixels of a strange colour make no label.
_TEXTURED = 0.1  # Of the grey pixels. A mask has fewer that are neither black, white nor flat.
_MOST_ROWS = 2**20  # Tallies are merged before they grow past this.
_TRIES = 64  # Peaks that are tried as labels. A photograph has no end of them.
# The rest are in 255ths of the brightest value.
RIPPLE = 8  # What JPEG leaves in a flat area.
NEAR = 24  # Values this close are one label. Ten greys that are evenly spread still stay apart.
_TIGHT = 12  # Where there are several labels, most pixels lie this close to one.
_STRANGE = 96  # From every blend of two labels. JPEG's colour fringes stay below it.
_TINT = 16  # The least spread between the channels of a pixel that was painted.


@dataclass(frozen=True)
class Tally:
    """The distinct values of some pictures, and the pixels of each: all, those in a flat area, and those on a slope."""

    values: np.ndarray
    count: np.ndarray
    flat: np.ndarray
    slope: np.ndarray

    @property
    def loose(self) -> np.ndarray:
        """Which values fill no areas."""
        return self.flat < _FLAT * self.count

    @property
    def seams(self) -> np.ndarray:
        """Which values occur only on the edges between areas."""
        return self.loose & (self.slope >= _SEAM * self.count) & ~self.loose.all()

    @property
    def unit(self) -> float:
        return float(unpacked(self.values).max()) / 255

    @property
    def soft(self) -> bool:
        """Whether most values are the shades of edges."""
        loose = self.loose
        if len(loose) <= FEW:
            return bool(self.seams.sum() > 1)
        if loose.all() and len(loose) <= limits.LABELS + 1 and 4 * self.count.min() > self.count.max():
            return False  # Labels in a pattern too fine for any area. Shades would be rarer than their labels.
        return bool(loose.mean() > 0.5 and 3 * self.slope[loose].sum() > self.count[loose].sum())

    @property
    def painted(self) -> bool:
        """Whether there are colours, and beside them the texture of a grey photograph."""
        channels = unpacked(self.values)
        grey, level = np.ptp(channels, axis=1) < _TINT, channels.max(1)
        middle = grey & (level > _TINT) & (level < 255 - _TINT)
        texture = (self.count - self.flat)[middle].sum() > _TEXTURED * self.count[grey].sum()
        return bool(not grey.all() and middle.sum() > FEW and texture)


def paint(values: np.ndarray) -> np.ndarray:
    """The colours of a picture without the grey beneath them. Even translucent paint then has one value."""
    channels = unpacked(values)
    channels -= channels.min(-1, keepdims=True)
    return packed(channels * (channels.max(-1, keepdims=True) >= _TINT))


def _on_slopes(values: np.ndarray) -> np.ndarray:
    level = brightness(values)
    return (cv2.erode(level, _SQUARE) < level) & (level < cv2.dilate(level, _SQUARE))


def _summed(values: np.ndarray, *weights: np.ndarray) -> np.ndarray:
    distinct, places = np.unique(values.ravel(), return_inverse=True)
    return np.stack([distinct, *(np.bincount(places, weight.ravel()) for weight in weights)])


def tally(pictures: Iterable[np.ndarray], ripple: float = 0) -> Tally:
    """An area counts as flat if its values differ by no more than `ripple`."""
    parts = []
    for values in pictures:
        flat = cv2.morphologyEx(unpacked(values), cv2.MORPH_GRADIENT, _SQUARE).max(-1) <= ripple
        parts.append(_summed(values, np.ones_like(flat), flat, _on_slopes(values)))
        if len(parts) % 16 == 0 and sum(part.shape[1] for part in parts) > _MOST_ROWS:
            parts = [_summed(*np.concatenate(parts, 1))]
    return Tally(*_summed(*np.concatenate(parts, 1)))


def gaps(channels: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """For each peak, how far each colour is from it."""
    return np.stack([np.linalg.norm(channels - peak, axis=-1) / 3**0.5 for peak in peaks])


def _from_blends(channels: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """How far each colour is from the nearest blend of two peaks."""
    least = np.full(len(channels), np.inf)
    for first, second in combinations_with_replacement(peaks, 2):
        step = second - first
        along = ((channels - first) @ step / (step @ step or 1)).clip(0, 1)
        least = np.minimum(least, np.abs(channels - first - along[:, None] * step).max(1))
    return least


def peaks(counted: Tally) -> list[float] | None:
    """The labels' own values among soft ones, or None if the pictures are too unlike masks to have any."""
    channels, unit, flat, chosen = unpacked(counted.values), counted.unit, counted.flat.copy(), []
    for _ in range(_TRIES):
        if not flat.any():
            break
        near = np.abs(channels - channels[best := flat.argmax()]).max(1) <= NEAR * unit
        if flat[near].sum() >= _FLAT * counted.count[near].sum() and flat[near].sum() > FEW:
            chosen.append(best)
        flat[near] = 0
    chosen = chosen or [brightness(counted.values).argmin()]
    if len(chosen) > limits.LABELS:
        return None
    # Thin lines fill no area, but their colours are the ones that no blend of the others explains.
    for _ in range(FEW):
        distance, marked = (
            _from_blends(channels, channels[chosen]),
            gaps(channels, channels[chosen[:1]])[0] > NEAR * unit,
        )
        strange = distance > (_STRANGE if len(chosen) > 1 else NEAR) * unit
        if counted.count[strange].sum() <= _OVERLOOKED * counted.count[marked].sum():
            break
        chosen.append(distance.argmax())
    # Most of a mask lies at its peaks, however wide its blur. Most of a photograph lies between them.
    reach = gaps(channels[chosen], channels[chosen]).max() / 4 if len(chosen) == 2 else _TIGHT * unit
    between = gaps(channels, channels[chosen]).min(0) > reach
    return None if counted.count[between].sum() > _BETWEEN * counted.count.sum() else counted.values[chosen].tolist()


def nearest(values: np.ndarray, label_values: list[float]) -> np.ndarray:
    """For each pixel of a soft picture, the place in `label_values` of the value that it is a shade of."""
    colours = unpacked(label_values)
    distances = gaps(unpacked(values), colours)
    if len(label_values) > 2:
        # An edge from black to white passes through grey. A label counts only near pixels that surely have it.
        sure = (distances <= NEAR * colours.max() / 255) & (distances == distances.min(0))
        level = brightness(values)
        step = NEAR * colours.max() / 255
        sure &= (cv2.erode(level, _SQUARE) > level - step) | (cv2.dilate(level, _SQUARE) < level + step)
        present = np.stack([cv2.dilate(region.view(np.uint8), _AROUND) for region in sure]).view(bool)
        distances[~present & present.any(0)] = np.inf
    return distances.argmin(0)
