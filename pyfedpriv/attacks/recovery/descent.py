"""Moving images and errors until their gradient is like the update. Restarts run side by side, and never mix."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..inversion.engines.five_pass import ROUNDED_STEP, STEP
from .slopes import Slopes
from .whitening import Match

# The tuning split of `python -m benchmarks recovery` set these.
_RATE, _BETAS = 0.12, (0.8, 0.9)  # So high a rate shakes fragments loose from the wrong place.
LEVEL = 0.4


class Smoothing(NamedTuple):
    """The weights of total variation in the images and in the errors, and the errors' rate over the images'."""

    images: float
    errors: float
    errors_rate: float = 1.0


def _add_total_variation(values: Tensor, slopes: Tensor, weight: float) -> None:
    for axis in (-2, -1) if weight else ():
        signs = values.diff(dim=axis).sign_().mul_(weight)
        slopes.narrow(axis, 1, signs.shape[axis]).add_(signs)
        slopes.narrow(axis, 0, signs.shape[axis]).sub_(signs)


class Descent:
    """Changes `images` and `errors` in place. Their first axis has each restart's batches, one restart after another.

    `weights` has a row for each of those, and `scales` is for each weight the length of its tensor, or 1 if that is
    less. As in the inversion, the slopes come from a difference between two nearby sets of weights.

    A normalisation can hide a factor of the images. `hidden_gain` are the axes that share such a factor, if any do.
    Their mean is then held at `LEVEL`, or total variation would fade the images out.
    """

    def __init__(
        self, slopes: Slopes, match: Match, weights: Tensor, scales: Tensor, images: Tensor, errors: Tensor,
        restarts: int, smoothing: Smoothing, hidden_gain: tuple[int, ...],
    ) -> None:  # fmt: skip
        self._slopes, self._match, self._weights, self._scales = slopes, match, weights, scales
        self.images, self.errors, self._restarts, self._smoothing = images, errors, restarts, smoothing
        self._hidden_gain = hidden_gain
        self._optimiser = torch.optim.Adam([{"params": images}, {"params": errors}], _RATE, _BETAS, 1e-12, fused=True)

    def step(self, done: float) -> tuple[Tensor, Tensor]:
        """One iteration, at that part of a cycle. Returns each restart's likeness, and the model's outputs."""
        gradients, here = self._slopes.at(self._weights, self.images, self.errors)
        likeness, downhill = self._match(gradients.unflatten(0, (self._restarts, -1)).sum(1))
        lengths = (downhill / self._scales).norm(dim=1).clamp_min(1e-20)
        steps = (ROUNDED_STEP if lengths.is_cuda else STEP) / lengths
        moved = self._weights.unflatten(0, (self._restarts, -1)) + (steps[:, None] * downhill)[:, None]
        near = self._slopes.near(moved.flatten(0, 1), self.images, self.errors)

        steps = steps.repeat_interleave(len(self.images) // self._restarts)
        changes = (near.in_images - here.in_images, near.outputs - here.outputs)
        for values, change, weight in zip((self.images, self.errors), changes, self._smoothing, strict=False):
            values.grad = (change / steps.view(-1, *[1] * (change.ndim - 1))).nan_to_num_(0, 0, 0).contiguous()
            _add_total_variation(values, values.grad, weight * self._restarts / values.numel())
        for group, factor in zip(self._optimiser.param_groups, (1, self._smoothing.errors_rate), strict=True):
            group["lr"] = factor * _RATE * (1 + math.cos(math.pi * done)) / 2
        self._optimiser.step()
        self.images.clamp_(0, None if self._hidden_gain else 1)
        if self._hidden_gain:
            self.images.mul_(LEVEL / self.images.mean(self._hidden_gain, keepdim=True).clamp_min(1e-3))
        self.errors.clamp_(-1, 1)
        return likeness, here.outputs
