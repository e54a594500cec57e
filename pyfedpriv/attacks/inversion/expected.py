"""The gradient that each class of priors would give."""

import torch
from torch import Tensor

from ...chips.sem.plain import renderer
from ...core.seeds import stream
from ...core.update import State
from ...data.candidates import Candidates
from ...settings import Imaging
from .objective import Objective

_MASKS = 20
_BATCH_PIXELS = 2**17


def class_gradient(objective: Objective, masks: Candidates, seed: int) -> State:
    """The gradient summed over a class's first examples. Masks are rendered with the paper's imaging."""
    task, weights = objective.task, objective.weights
    total = {name: torch.zeros_like(value) for name, value in objective.target.items()}
    device, pixels = next(iter(total.values())).device, masks.pixels[:_MASKS]
    images = torch.from_numpy(masks[:_MASKS].images(renderer(Imaging()), stream(seed, "expected")))[:, None].to(device)
    labels = torch.from_numpy(pixels)[:, None].to(device, torch.float32)
    size = max(1, _BATCH_PIXELS // pixels[0].size)
    for image, label in zip(images.expand(-1, *task.image_shape).split(size), labels.split(size), strict=True):
        gradients = torch.autograd.grad(task.loss(task.logits(image), label) * len(image), list(weights.values()))
        for name, gradient in zip(weights, gradients, strict=True):
            total[name] += gradient
    return total


def _unit(value: Tensor) -> Tensor:
    return value / value.norm().clamp_min(1e-30)


def centred(target: State, expected: list[State], share: float) -> State:
    """The target less, in each layer, a share of its part along the direction that all classes have in common.

    That direction says how far training has come and not what the client holds, and it is most of an update.
    """
    result = {}
    for name, value in target.items():
        common = _unit(torch.stack([_unit(gradient[name]) for gradient in expected]).sum(0))
        result[name] = value - share * (value * common).sum() * common if value.numel() > 1 else value
    return result


def resemblance(target: State, expected: State) -> float:
    """The mean cosine over the layers. Each counts by the root of its size, as a small one can agree by chance."""
    cosines = torch.stack([(_unit(value) * _unit(expected[name])).sum() for name, value in target.items()])
    weights = cosines.new_tensor([value.numel() for value in target.values()]).sqrt()
    return float(cosines @ weights / weights.sum())
