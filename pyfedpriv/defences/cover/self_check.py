"""Trying a cover on the priors before it is written: would its images still name a client's class?"""

from collections.abc import Sequence

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_predict

from ...core.auc import auc_of
from ...core.errors import InputError
from ...data.candidates import Batch, Candidates, Pairs
from .drawing import covered
from .family import shows_outline

_CLIENTS, _PAIRS, _SIDE = 12, 16, 32  # For each class: so many covers, each made from so many pieces of that side.
_NAMED_ABOVE = 0.75  # The lower bound of the AUC. Chance stays below it, even for the best of many classes.


def _look(images: np.ndarray, masks: np.ndarray) -> list[float]:
    """The greys in and outside the shapes, and the steps between neighbours at outlines and away from them."""
    solid, steps = masks > 0, np.abs(np.diff(images))
    parts = (images[solid], images[~solid], steps[np.diff(solid)], steps[~np.diff(solid)])
    return [float(moment(part)) if part.size else 0.0 for part in parts for moment in (np.mean, np.std)]


def check_it_hides(
    names: Sequence[str], classes: Sequence[Candidates], keep: str, generator: np.random.Generator
) -> None:
    """Cover clients that are made of the real priors, and refuse if the images that they would write tell them apart.

    Masks alone have no microscope that could show, so it needs two classes of real pairs.
    """
    small = [
        Pairs(priors.names, priors.pixels[:, :_SIDE, :_SIDE], priors.photographs[:, :_SIDE, :_SIDE])
        for priors in classes
        if isinstance(priors, Pairs)
    ]
    usable = [np.flatnonzero(shows_outline(priors.pixels)) for priors in small]
    if len(small) < 2 or not all(map(len, usable)):
        return
    held, looks = np.arange(_CLIENTS * len(small)) % len(small), []
    for index in held:
        client = small[index][generator.choice(usable[index], _PAIRS).tolist()]
        looks.append(_look(*covered(Batch(client.photographs, client.pixels), small, keep, generator, 4 * _PAIRS)))
    reader = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
    chances = cross_val_predict(reader, looks, held, cv=4, method="predict_proba")
    real = [name for name, priors in zip(names, classes, strict=True) if priors.real]
    auc, name = max((auc_of(held == index, chances[:, index]), name) for index, name in enumerate(real))
    if auc.low > _NAMED_ABOVE:
        raise InputError(
            f"This cover would not hide the class. Tried on the priors, its images name {name} with an AUC of "
            f"{auc.auc:.2f}. Keep only the imaging, or add priors of each class from other microscopes."
        )
