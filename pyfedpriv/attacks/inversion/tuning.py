"""Choosing lambda_dummy and the post-processing without the truth, where the inversion alone gives the verdict.

The update is nearest the gradient of one class, which is called leading. The choice that sets that class's Dice scores
furthest apart from the others' is taken.
"""

import dataclasses

import numpy as np

from ...settings import Inversion

_LAMBDA = 5.0  # The paper's best.
_POST_PROCESSING = ((5, 3), (3, 1), (9, 3))  # Blur and morphology: the paper's, for thin wires, for wide shapes.


def settings_to_try(settings: Inversion) -> list[list[Inversion]]:
    """For each inversion to run, the settings to score it with. A set count of iterations is run only once."""
    if not settings.tune:
        return [[settings]]
    weights = (0.0,) if settings.attack or settings.iterations else (0.0, _LAMBDA)
    return [
        [dataclasses.replace(settings, lambda_dummy=weight, blur=b, morphology=m) for b, m in _POST_PROCESSING]
        for weight in weights
    ]


def separation(scores: np.ndarray, leading: np.ndarray) -> float:
    """The gap between the leading priors' mean score and the others', in deviations."""
    if leading.all() or not leading.any():
        return 0.0
    first, rest = scores[leading], scores[~leading]
    return float((first.mean() - rest.mean()) / np.sqrt(first.var() + rest.var() + 1e-4))
