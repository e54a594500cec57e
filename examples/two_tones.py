"""Two ideas of one's own, to compare with the built-in inversion: see two_tones.toml."""

import torch
from torch import Tensor

from pyfedpriv import Task, Update


def term(images: Tensor, masks: Tensor, logits: Tensor) -> Tensor:
    """An extra loss for each prior: an SEM image has two tones, so pull every pixel to the nearer one."""
    return torch.minimum((images - 75 / 255).square(), (images - 135 / 255).square()).mean((1, 2, 3))


def attack(task: Task, update: Update, masks: Tensor) -> Tensor:
    """A whole attack: one step up the dot product between the update and each prior's gradient."""
    change = update.difference(task.model)
    weights = [task.model.get_parameter(name) for name in change]
    images = []
    for mask in masks.split(1):
        image = (0.41 + 0.06 * torch.randn(1, *task.image_shape, device=masks.device)).requires_grad_()
        gradients = torch.autograd.grad(task.loss(task.logits(image), mask), weights, create_graph=True)
        match = torch.stack([(g * c.to(g)).sum() for g, c in zip(gradients, change.values(), strict=True)]).sum()
        images.append(0.41 + 0.12 * torch.autograd.grad(match, image)[0].sign())
    return torch.cat(images)
