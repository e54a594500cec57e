"""Choosing lambda_dummy and the post-processing without the truth.

The update's gradient or its shares already point to some classes, which are called leading. The choice that sets
their Dice scores furthest apart from the others' is taken.

Matching the gradient can push a whole class towards the negatives of its masks. Then lambda_dummy goes below 0, which
adds the forward loss and so pulls every image towards its mask. The pull is the same for all priors, and it is kept
only if the leading classes still rank on top.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...settings import Inversion
from .engines.base import Evaluation
from .objective import Objective

_LAMBDA = 5.0  # The paper's best.
_POST_PROCESSING = ((5, 3), (3, 1), (9, 3))  # Blur and morphology: the paper's, for thin wires, for wide shapes.
_MARGIN = 1.5  # A pull that only cancels the push leaves noise, and one of twice that draws every class equally well.
_WEAKER = 0.6  # The second try, as a part of the first. It is a little short of cancelling the push.
_PULLED_ITERATIONS = 10  # The pull is measured at the start. Later it gains on the push, and the classes draw level.
_RANKED = 0.99  # An AUC of the leading priors that a weaker pull could hardly better.


def needed_pull(
    objective: Objective,
    engine: Callable[[Tensor, Tensor], Evaluation],
    images: Tensor,
    masks: Tensor,
    classes: np.ndarray,
) -> float:
    """The weight of the forward loss at which every class sets off towards its masks, and not their negatives.

    The image gradient is linear in that weight, so one gradient of each term gives it. It is 0 if none is needed.
    """
    forward = dataclasses.replace(objective, settings=Inversion(lambda_dummy=1), term=None)
    pulls = []
    for image, mask in zip(images.split(1), masks.split(1), strict=True):  # Singly, as BatchNorm would mix them.
        image = image.detach().requires_grad_()
        pulls += torch.autograd.grad(forward.side_loss(image, mask, objective.task.logits(image)).sum(), image)
    shapes = masks.clamp(0, 1) - masks.clamp(0, 1).mean((2, 3), keepdim=True)
    push, pull = (
        (gradient * shapes).sum((1, 2, 3)).cpu().numpy()
        for gradient in (engine(images, masks).gradient, torch.cat(pulls))
    )
    means = [(push[classes == name].mean(), pull[classes == name].mean()) for name in np.unique(classes)]
    # Where even the forward loss leads to the negative, the model has learnt dark shapes, and the negative is right.
    needed = max((against / towards for against, towards in means if against > 0 and towards > 0), default=0)
    return float(f"{_MARGIN * needed:.2g}")


def tunes_lambda(settings: Inversion) -> bool:
    """A set count of iterations is run once, and so is the user's own attack."""
    return settings.tune and not settings.attack and not settings.iterations


def settings_to_try(settings: Inversion, pull: float = 0) -> list[list[Inversion]]:
    """For each inversion to run, the settings to score it with. With a pull, the strongest comes first."""
    if not settings.tune:
        return [[settings]]
    if pull:
        runs = [(-pull, _PULLED_ITERATIONS), (-float(f"{_WEAKER * pull:.2g}"), _PULLED_ITERATIONS), (0.0, None)]
    else:
        runs = [(weight, None) for weight in ((0.0, _LAMBDA) if tunes_lambda(settings) else (0.0,))]
    return [
        [
            dataclasses.replace(
                settings, lambda_dummy=weight, iterations=count or settings.iterations, blur=b, morphology=m
            )
            for b, m in _POST_PROCESSING
        ]
        for weight, count in runs
    ]


def separation(scores: np.ndarray, leading: np.ndarray) -> float:
    """The gap between the leading priors' mean score and the others', in deviations."""
    if leading.all() or not leading.any():
        return 0.0
    first, rest = scores[leading], scores[~leading]
    return float((first.mean() - rest.mean()) / np.sqrt(first.var() + rest.var() + 1e-4))


def ranking(scores: np.ndarray, leading: np.ndarray) -> float:
    """The part of all pairs of a leading prior and another in which the leading one scores higher; 1 if none."""
    wins = scores[leading, None] > scores[~leading]
    return float(wins.mean()) if wins.size else 1.0


def suffices(scores: np.ndarray, leading: np.ndarray, weight: float) -> bool:
    """Whether the scores at this lambda_dummy leave no reason to run the remaining inversions."""
    return not leading.any() or (weight < 0 and ranking(scores, leading) >= _RANKED)


def merit(scores: np.ndarray, leading: np.ndarray, weight: float) -> tuple[float, float, float]:
    """What the choice maximises: the ranking until it suffices, then the pull, then the separation."""
    return min(ranking(scores, leading), _RANKED), max(-weight, 0), separation(scores, leading)
