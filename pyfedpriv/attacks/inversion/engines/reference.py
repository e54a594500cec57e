"""Plain autograd, one prior at a time. Every other engine is checked against this one."""

import torch
from torch import Tensor

from ....core.devices import tensor_float
from ..objective import matching_loss
from .base import Engine, Evaluation


class Reference(Engine):
    footprint = (0, 0)  # A batch needs no more than one prior does.

    def __call__(self, images: Tensor, masks: Tensor) -> Evaluation:
        with tensor_float(False):
            return self.one_by_one(images, masks)

    def one_by_one(self, images: Tensor, masks: Tensor) -> Evaluation:
        """The same under the caller's precision."""
        results = [self._one(image[None], mask[None]) for image, mask in zip(images, masks, strict=True)]
        return Evaluation(*map(torch.stack, zip(*results, strict=True)))

    def _one(self, image: Tensor, mask: Tensor) -> Evaluation:
        objective, image = self.objective, image.detach().requires_grad_()
        targets, logits = list(objective.target.values()), objective.task.logits(image)
        weights = list(objective.weights.values())
        gradients = torch.autograd.grad(objective.task.loss(logits, mask), weights, create_graph=True)
        loss = matching_loss(gradients, targets, objective.settings.alpha, objective.layer_weights)
        loss = loss + objective.side_loss(image, mask, logits)[0]
        (gradient,) = torch.autograd.grad(loss, image)
        return Evaluation(loss.detach(), gradient[0])
