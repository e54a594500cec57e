"""Estimating each class's part of a client's images from a classifier's last layer, with no data and no known clients.

Training raises the rows of the classes that a client holds, and lowers the others. Under SGD a class's bias rises in
proportion to its images. Adam moves every entry about equally far, so there the sizes of the rows say little. Those
of the columns do: the features that speak for the client's classes grow, their columns keep moving, and the others
fall silent. So the columns' sizes follow the starting weights of those classes.
"""

from typing import NamedTuple

import numpy as np

_EVEN = 5  # Of the largest row's squared length to the median's. Adam stays below 3, and SGD lies far above 100.
_STANDS_OUT = 0.15  # Of the median row's squared length. The rows of classes that a client lacks are closer to it.
_CHANCE = 2.5  # Deviations of the likeness that a class may show without being held.
_LEAST_LIKENESS = 0.3  # A trained model's columns say less, and then the rows decide.


class LastLayer(NamedTuple):
    """Its `start`ing weights, (classes, features), and how its `weights` and its `biases` changed, if it has any."""

    start: np.ndarray
    weights: np.ndarray
    biases: np.ndarray | None


def used_adam(squares: np.ndarray) -> bool:
    rows = squares.sum(1, dtype=np.float64)
    return bool(rows.max() < _EVEN * np.median(rows))


def _likeness(start: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """How far the columns' sizes follow each class's weights, in deviations from the usual class."""
    columns = np.median(sizes, 0)
    row_scores = start.astype(np.float64) @ (columns - columns.mean())
    row_scores -= np.median(row_scores)
    return row_scores / (1.48 * np.median(np.abs(row_scores)) + 1e-300)


def _shares(evidence: np.ndarray) -> np.ndarray:
    """Evidence above 0 counts in proportion. If there is none, the best class gets everything."""
    kept = evidence.clip(0) if evidence.max() > 0 else evidence == evidence.max()
    return kept / kept.sum(dtype=np.float64)


def from_change(layer: LastLayer) -> np.ndarray:
    """From an update, after less before."""
    rows = layer.weights.sum(1, dtype=np.float64)
    if not used_adam(np.square(layer.weights, dtype=np.float64)):
        return _shares(rows if layer.biases is None else layer.biases)
    return _shares(rows * _likeness(layer.start, np.abs(layer.weights)).clip(_LEAST_LIKENESS))


def from_squares(layer: LastLayer) -> np.ndarray:
    """From FedLEx's matrix, which has the squares of the changes and so has lost their signs."""
    if used_adam(squares := np.abs(layer.weights)):
        return _shares(_likeness(layer.start, np.sqrt(squares)) - _CHANCE)
    rows = squares.sum(1, dtype=np.float64)
    apart = np.abs(rows - np.median(rows)) > _STANDS_OUT * np.median(rows)
    moved = rows if layer.biases is None else np.abs(layer.biases)
    return _shares(np.where(apart | ~apart.any(), moved - np.median(moved), -np.inf))
