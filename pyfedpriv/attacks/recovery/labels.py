"""From the errors that explain an update to masks, and from a classifier's update to its first errors."""

import numpy as np
import torch
from torch import Tensor

from ...core.task import Task
from ...core.update import Update
from ..labels.histograms import LastLayer, from_change
from ..labels.views import head_names

_SCALES = 2.0 ** np.arange(-5, 3, 0.25)  # Tried for the error of a label that the model is sure is wrong.


@torch.enable_grad()
def errors_for(task: Task, outputs: Tensor, labels: Tensor) -> Tensor:
    """The loss's slopes in the outputs, if the images had these labels."""
    outputs = outputs.detach().requires_grad_()
    return torch.autograd.grad(task.loss(outputs, labels), outputs)[0]


def masks_from(task: Task, outputs: Tensor, errors: Tensor, labels: int) -> Tensor:
    """For each pixel, the label up to `labels` whose error is nearest. Errors are known only up to a common factor."""
    plain = outputs.new_zeros(len(outputs), 1, *outputs.shape[2:])
    expected = torch.stack([errors_for(task, outputs, plain + label) for label in range(labels + 1)])
    expected = expected / expected.abs().max().clamp_min(1e-30)
    misfits = [(errors - scale * expected).square().sum(2).min(0) for scale in _SCALES.tolist()]
    return min(misfits, key=lambda misfit: float(misfit.values.sum())).indices


def class_numbers(task: Task, update: Update, classes: int, count: int) -> Tensor:
    """So many labels, in the shares that `pyfedpriv labels` finds in the last layer."""
    change = update.difference(task.model)
    weight, *bias = head_names(change, classes)
    start, weights = (tensor.flatten(1).numpy(force=True) for tensor in (update.before[weight], -change[weight]))
    shares = from_change(LastLayer(start, weights, -change[bias[0]].numpy(force=True) if bias else None))
    # Sainte-Lague's method of seats, which suits small counts.
    claims = shares[:, None] / (np.arange(count) + 0.5)
    return torch.from_numpy(np.argsort(-claims.ravel(), kind="stable")[:count] // count)
