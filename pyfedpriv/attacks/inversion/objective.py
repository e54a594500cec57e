"""What the inversion minimises (equations 1 to 3 of Lee et al.), in plain torch. Engines only compute it faster."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from ...core.devices import tensor_float
from ...core.errors import InputError
from ...core.task import Task
from ...core.update import State, Update
from ...settings import Inversion

Term = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Images, masks and logits of a batch of priors, to one loss for each."""

_ROUNDING_NOISE = 1e-4


def layer_weights(targets: Sequence[Tensor], power: float) -> Tensor:
    """Each layer's length to a power, scaled to a mean of 1. The paper weighs layers equally: power 0."""
    lengths = torch.stack([target.norm() for target in targets]).double()
    weights = (lengths / lengths.max().clamp_min(1e-300)) ** power
    return weights / weights.mean().clamp_min(1e-300)


def matching_loss(gradients: Sequence[Tensor], targets: Sequence[Tensor], alpha: float, weights: Tensor) -> Tensor:
    """The sum over layers of alpha MSE + (1 - alpha) weight (1 - cosine). An all-zero layer has cosine 0."""
    total = targets[0].new_zeros(())
    for g, t, weight in zip(gradients, targets, weights.to(total), strict=True):
        lengths = g.norm() * t.norm()
        cosine = (g * t).sum() * (lengths > 0) / torch.where(lengths > 0, lengths, 1)
        total = total + alpha * (g - t).square().mean() + (1 - alpha) * weight * (1 - cosine)
    return total


def total_variation(images: Tensor) -> Tensor:
    """For each image, the absolute differences between neighbours, per pixel."""
    return (images.diff(dim=2).abs().sum((1, 2, 3)) + images.diff(dim=3).abs().sum((1, 2, 3))) / images[0].numel()


@dataclass(frozen=True)
class Objective:
    """The task, on a private copy of the model at the update's starting weights, and the gradient to match."""

    task: Task
    target: State
    settings: Inversion
    term: Term | None = None

    @property
    def weights(self) -> State:
        """The parameters that the target has a gradient for, in its order."""
        parameters = dict(self.task.model.named_parameters())
        return {name: parameters[name] for name in self.target}

    @cached_property
    def layer_weights(self) -> Tensor:
        return layer_weights(list(self.target.values()), self.settings.layer_power)

    @property
    def has_side_loss(self) -> bool:
        return self.settings.lambda_dummy != 0 or self.term is not None

    def side_loss(self, images: Tensor, masks: Tensor, logits: Tensor) -> Tensor:
        """For each prior, the terms that need no weight gradient: the user's, less the forward loss."""
        loss = images.new_zeros(len(images))
        if self.settings.lambda_dummy:
            # MSE on the prediction is bounded. Subtracting an unbounded loss turns the image into its negative.
            error = (self.task.predict(logits) - masks.clamp(max=1)) * (masks >= 0)
            loss = loss - self.settings.lambda_dummy * error.square().flatten(1).mean(1)
        if self.term is not None:
            loss = loss + self.settings.term_weight * self.term(images, masks, logits)
        return loss


def _has_statistics(module: nn.Module) -> bool:
    """Whether a normalisation has running statistics that training has moved from their first values."""
    return isinstance(module, _NormBase) and module.running_var is not None and bool((module.running_var != 1).any())


def observed_task(task: Task, update: Update, device: torch.device, running: bool = False) -> Task:
    """A copy at the starting weights, with no dropout, that normalises as in training and stores no statistics.

    With `running`, it normalises as in evaluation wherever the starting checkpoint has statistics to do so.
    """
    model = update.as_trained(task.model).to(device)
    for module in model.modules():
        if isinstance(module, _DropoutNd | nn.RReLU) or (running and _has_statistics(module)):
            module.eval()
        elif isinstance(module, _NormBase) and module.training:
            module.track_running_stats = False
            module.running_mean = module.running_var = module.num_batches_tracked = None
    for value in model.parameters():
        value.data = value.data.clone(memory_format=torch.contiguous_format)
    return dataclasses.replace(task, model=model)


def build_objective(
    task: Task, update: Update, settings: Inversion, image: Tensor, mask: Tensor, term: Term | None = None
) -> Objective:
    """The objective for an update. One prior's `image` and `mask` give the device, and show which layers matter."""
    changes = update.difference(task.model)
    observed = observed_task(task, update, image.device)
    parameters = dict(observed.model.named_parameters())
    with tensor_float(False):
        loss = observed.loss(observed.logits(image), mask)
        gradients = torch.autograd.grad(loss, [parameters[name] for name in changes], materialize_grads=True)
    # A bias in front of a normalisation has no gradient but rounding noise, whose cosine would swamp the loss.
    sizes = torch.stack([gradient.square().mean().sqrt() for gradient in gradients])
    live = (sizes > _ROUNDING_NOISE * sizes[sizes > 0].quantile(0.75)).tolist() if sizes.any() else []
    if not any(live):
        raise InputError("None of the parameters that the update changed affects the loss. Check the model's function.")
    target = {
        name: (change / settings.assumed_rate).to(image.device).contiguous()
        for (name, change), kept in zip(changes.items(), live, strict=True)
        if kept
    }
    if settings.statistics == "running":  # Only now, as it is the client's mode that left those biases unmoved.
        observed = observed_task(task, update, image.device, running=True)
    for name, value in observed.model.named_parameters():
        value.requires_grad_(name in target)
    return Objective(observed, target, settings, term)
