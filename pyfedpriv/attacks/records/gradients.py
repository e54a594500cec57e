"""Each candidate's gradients at several weights: a sample of each layer, from one backward pass for a batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.devices import memory_budget
from ...core.errors import ComputationError, InputError
from ...core.task import Task
from ...core.update import State, Update
from ...defences import parse_defence
from ...engine.tracing import forked_generators
from ...shadow.features import as_matrix, some_channels
from ..inversion.objective import observed_task
from ..per_sample.by_rules import ImageGradients
from ..per_sample.runners import fastest, trial
from .constants import BATCH, BATCH_PIXELS, CHANNELS, FEATURES, MOST_DEVIATIONS, MOST_ENTRIES
from .views import View, as_trained


class Gradients(NamedTuple):
    """For each layer, each candidate's mean gradient as a row, and the `deviations` of single passes from those means.

    `sample` takes a whole weight to the matrix of those entries that the rows hold.
    """

    means: State
    deviations: State
    sample: Callable[[Tensor], Tensor]


def _sample(weight: Tensor, channels: int) -> Tensor:
    most = channels * (FEATURES if weight.ndim == 2 else 1)
    return as_matrix(some_channels(weight, *range(min(weight.ndim, 2)), most=most)).float()


def gradients_at(
    task: Task, update: Update, views: Sequence[View], points: Iterable[State], passes: int, device: torch.device
) -> Gradients:
    """Pass over the candidates once at each of these weights, taking the views by turns.

    Each pass deals the batches afresh, from torch's global generator, since BatchNorm mixes their images.
    """
    seen = observed_task(task, update, device)
    seen.model.requires_grad_(False)
    moved = update.moved(task.model)
    layers = [name for name in moved if update.before[name].ndim > 1] or moved
    sizes = {most: sum(_sample(update.before[name], most).numel() for name in layers) for most in CHANNELS}
    channels = next((most for most in CHANNELS if sizes[most] <= MOST_ENTRIES), CHANNELS[-1])
    per_sample = ImageGradients(seen, layers, [])
    per_sample.channels, per_sample.features = channels, FEATURES * channels
    seen.model.load_state_dict(update.sent, strict=False)  # A layer that starts at zero hides those before it.
    per_sample.check(views[0][0].shape[1:])
    count, defence = len(views[0][0]), parse_defence(update.defence)
    size = min(BATCH, max(2, BATCH_PIXELS // views[0][0][0, 0].numel()))
    with forked_generators(device):
        tried = trial(per_sample, as_trained(views[0], torch.arange(2) % count, device))
        if not tried.gradients:
            raise InputError("None of the weights that the update changed affects the loss. Check the model.")
        runner = fastest(per_sample, tried, size, memory_budget(None, device), steady=False)
    seen.model.load_state_dict(update.before, strict=False)

    kept = torch.randperm(count)[: MOST_DEVIATIONS // passes]
    means: State = {}
    deviations: State = {}
    for number, point in enumerate(points):
        seen.model.load_state_dict(point, strict=False)
        runner.reload()
        batches = torch.randperm(count).tensor_split(max(1, count // size))
        parts = (as_trained(views[number % len(views)], at, device) for at in batches)
        for at, (gradients, _) in zip(batches, runner(parts), strict=True):
            rows = torch.cat(list(gradients.values()), 1)
            for step in defence.steps:
                rows = step.simulate(rows)
            places, slots = (at[:, None] == kept).nonzero().T
            for name, part in zip(
                gradients, rows.split([part.shape[1] for part in gradients.values()], 1), strict=True
            ):
                if name not in means:
                    means[name] = part.new_zeros(count, part.shape[1])
                    deviations[name] = part.new_zeros(passes, len(kept), part.shape[1])
                means[name][at] += part / passes
                deviations[name][number, slots] = part[places]
    if not all(rows.sum().isfinite() for rows in means.values()):
        raise ComputationError("The model's gradient between the checkpoints is not finite. Check the checkpoints.")
    deviations = {name: rows.sub_(means[name][kept]).flatten(0, 1) for name, rows in deviations.items()}
    return Gradients(means, deviations, lambda weight: _sample(weight, channels).to(device))
