"""Per-image gradients of any parameter, from autograd. The faster rules in `by_rules.py` must agree."""

import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...core.apart import copied
from ...core.task import Task
from ...core.update import State

_MOST_ERROR = 0.01  # Of a parameter's gradient, as the root mean square of its entries.
_ROUNDING_NOISE = 1e-4  # Of a usual parameter's gradient. A bias in front of a normalisation has nothing else.


def autograd_gradients(
    task: Task, names: list[str], images: Tensor, labels: Tensor, sample: Callable[[Tensor], Tensor], alone: bool
) -> State:
    """A row for each image: the `sample` of its logits' part of each named parameter's gradient.

    The mean of the rows is the batch's gradient. It takes a backward pass through the whole batch for each image. If
    the model does not mix its images, `alone` passes them one at a time, which gives the same for less.
    """
    weights = {name: task.model.get_parameter(name).detach().requires_grad_() for name in names}
    with torch.set_grad_enabled(not alone):
        logits = task.logits(images, weights)
    detached = logits.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(task.loss(detached, labels) * len(images), detached)
    rows: dict[str, list[Tensor]] = {name: [] for name in names}
    for index, slope in enumerate(slopes):
        output = task.logits(images[index : index + 1], weights)[0] if alone else logits[index]
        if not output.requires_grad:  # None of these parameters takes part.
            output = output.detach().requires_grad_()
        gradients = torch.autograd.grad(output, list(weights.values()), slope, True, materialize_grads=True)
        for name, gradient in zip(names, gradients, strict=True):
            rows[name].append(sample(gradient.to_dense()).flatten())
    return {name: torch.stack(rows[name]) for name in names}


def _fix_statistics(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    channels = inputs[0].detach().transpose(0, 1).flatten(1)
    norm.running_var, norm.running_mean = torch.var_mean(channels, 1, correction=0)


def for_comparing(task: Task, fixed_statistics: bool) -> Task:
    """A copy of the task, with a loss that needs no labels.

    With `fixed_statistics`, BatchNorm takes its batch's statistics as constants, so no gradient passes from one image
    to another. Otherwise the rules and autograd would divide the same sum among the images in different ways.
    """
    model = copied(task.model, share_weights=True)
    for module in model.modules():
        if fixed_statistics and isinstance(module, _BatchNorm) and module.training:
            module.eval().register_forward_pre_hook(_fix_statistics)
    return dataclasses.replace(task, model=model, loss=lambda logits, _: (logits + 1).sin().mean())


def disagreeing(gradients: State, expected: State) -> Iterator[str]:
    """The names whose rows are missing, or are not those expected."""
    sizes = torch.stack([rows.square().mean().sqrt() for rows in expected.values()])
    noise = _ROUNDING_NOISE * sizes.quantile(0.75)
    for (name, rows), size in zip(expected.items(), sizes, strict=True):
        missing = name not in gradients or gradients[name].shape != rows.shape
        if missing or (gradients[name] - rows).square().mean().sqrt() > _MOST_ERROR * size + noise:
            yield name
