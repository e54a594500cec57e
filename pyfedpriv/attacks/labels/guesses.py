"""Inferring a client's commonest class from its guidance matrix."""

import warnings

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import KFold

FOLDS = 5
_STANDS_OUT = 0.15


def forest_guesses(features: np.ndarray, labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The paper's attack, which needs clients whose class is known. Each guess comes from the other four fifths.

    Also returns the first fold's clients: its 80/20 split.
    """
    varied = features.max(0) > features.min(0)  # A tree would search all constant features at every node.
    columns = features.T if varied.all() else features.T[varied] if varied.any() else features.T[:1]
    guesses, folds = np.empty_like(labels), list(KFold(FOLDS, shuffle=True, random_state=seed).split(labels))
    for known, unknown in folds:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # That there are many classes.
            forest = RandomForestClassifier(random_state=seed).fit(columns.take(known, 1).T, labels[known])
        guesses[unknown] = forest.predict(columns.take(unknown, 1).T)
    return guesses, folds[0][1]


def direct_guesses(weights: np.ndarray, biases: np.ndarray | None) -> np.ndarray:
    """Guess from the matrices' last layer, (clients, classes, inputs) and (clients, classes), with no known clients.

    The rows of the classes that a client lacks all move alike. A class that it holds stands out from them: further
    under SGD, and less far under Adam, whose steps shrink where gradients disagree. Among those, the commonest class
    moves its bias most.
    """
    rows = weights.sum(2, dtype=np.float64)
    usual = np.median(rows, 1, keepdims=True)
    apart = np.abs(rows - usual) > _STANDS_OUT * np.abs(usual)
    apart[~apart.any(1)] = True
    return np.where(apart, rows if biases is None else biases, -np.inf).argmax(1)
