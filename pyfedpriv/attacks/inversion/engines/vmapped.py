"""The exact second derivative, batched by `torch.func.vmap`. It takes nearly any model."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ....core.devices import tensor_float
from ....core.update import State
from ..fused import Matching
from ..objective import Objective
from .base import Engine, Evaluation


class _AffineApart(TorchFunctionMode):
    """Applies a normalisation's scale and shift as operations of their own.

    Under vmap, torch derives the scale's gradient from the saved mean and deviation as if they were constants, so
    the second derivative comes out slightly wrong (a cosine of 0.998 on our U-Net).
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (functional.batch_norm, functional.instance_norm, functional.group_norm, functional.layer_norm):
            return func(*args, **kwargs)
        weight, bias = kwargs.get("weight"), kwargs.get("bias")
        x = func(*args, **kwargs | {"weight": None, "bias": None})
        channels = (..., *[None] * (0 if func is functional.layer_norm else x.ndim - 2))
        x = x if weight is None else x * weight[channels]
        return x if bias is None else x + bias[channels]


class Vmapped(Engine):
    footprint = (6, 6)

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        self._matching = Matching(list(objective.target.values()), objective.settings.alpha, objective.layer_weights)
        self._weights = {name: value.detach() for name, value in objective.weights.items()}
        self._gradients = torch.func.vmap(torch.func.grad(self._task_loss, has_aux=True), in_dims=(None, 0, 0))

    def _task_loss(self, weights: State, image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        with _AffineApart():
            logits = self.objective.task.logits(image[None], weights)
        return self.objective.task.loss(logits, mask[None]), logits[0]

    def __call__(self, images: Tensor, masks: Tensor) -> Evaluation:
        images = images.detach().requires_grad_()
        with tensor_float(False):
            gradients, logits = self._gradients(self._weights, images, masks)
            rows = self._matching.rows(list(gradients.values()))
            slopes = rows.detach()  # Concatenation saves nothing for its backward pass, so this may be overwritten.
            match = self._matching.measure(slopes)
            self._matching.differentiate(slopes, match.factors)
            side = self.objective.side_loss(images, masks, logits)
            outputs = {rows: slopes} | ({side: torch.ones_like(side)} if side.requires_grad else {})
            (gradient,) = torch.autograd.grad(list(outputs), images, list(outputs.values()))
        return Evaluation(match.loss + side.detach(), gradient.contiguous())
