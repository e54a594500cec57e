"""The image gradient in five passes through the model, where a second derivative takes seven.

With v the derivative of the matching loss in the weight gradient, the image gradient is the derivative of
d(task loss)/d(image) along W + e v. So: one forward pass, and one backward pass to the image and to the weights; then
a forward and a backward pass to the image at W + e v; then a difference.
`engine/switches.py` says what makes it accurate.
"""

import torch
from torch import Tensor

from ....core.devices import tensor_float
from ....engine.per_copy import PerCopy
from ....engine.switches import Switches
from ..fused import Matching
from ..objective import Objective
from .base import Engine, Evaluation

# How far the weights move. Layers longer than 1 count in units of their own length. Truncation error grows with the
# step and float32 rounding shrinks; on trained segmenters their sum is least near this value.
STEP = 5e-3
ROUNDED_STEP = 4e-2  # The same where the factors of products have ten bits, as in TF32 and float16.


class FivePass(Engine):
    """On torch's operations. On a GPU those are cuDNN's, in TF32 if it is `rounded`."""

    footprint = (2.0, 3.0)

    def __init__(self, objective: Objective, step: float = STEP, rounded: bool = False) -> None:
        super().__init__(objective)
        self._step = step
        self._rounded = rounded
        self._switches = Switches()
        self._weights = list(objective.weights.values())
        self._lengths = torch.stack([value.detach().norm() for value in self._weights]).clamp_min(1)
        self._losses = torch.func.vmap(lambda logits, mask: objective.task.loss(logits[None], mask[None]))
        self._match(list(objective.target.values()), torch.cat([value.detach().reshape(-1) for value in self._weights]))

    def _match(self, targets: list[Tensor], origin: Tensor) -> None:
        """Set the target and the starting weights, laid out as the gradients will be."""
        objective, counts = self.objective, [value.numel() for value in self._weights]
        self._matching = Matching(targets, objective.settings.alpha, objective.layer_weights, counts)
        self._origin = origin

    def _logits(self, images: Tensor, weights: list[Tensor]) -> Tensor:
        with PerCopy(dict(zip(map(id, self._weights), weights, strict=True)), self._switches, len(images)):
            return self.objective.task.logits(images)

    def _first_passes(self, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the task loss's gradient in the images, and a row for each prior with that in the weights."""
        shared = [value.detach().expand(len(images), *value.shape).requires_grad_() for value in self._weights]
        logits = self._logits(images, shared)
        first, *gradients = torch.autograd.grad(self._losses(logits, masks).sum(), [images, *shared])
        return logits, first, self._matching.rows(gradients)

    def _moved_logits(self, images: Tensor, rows: Tensor) -> Tensor:
        """The logits at the weights that the rows now hold."""
        layers = zip(rows.split(self._matching.sizes, 1), self._weights, strict=True)
        return self._logits(images, [layer.view(-1, *like.shape) for layer, like in layers])

    def __call__(self, images: Tensor, masks: Tensor) -> Evaluation:
        images = images.detach().requires_grad_()
        with tensor_float(self._rounded):
            self._switches.record()
            logits, first, rows = self._first_passes(images, masks)

            match = self._matching.measure(rows)
            step = self._step / (match.lengths / self._lengths).norm(dim=1).clamp_min(1e-6)
            self._matching.differentiate(rows, match.factors * step[:, None, None], self._origin)
            step = step.float()

            self._switches.replay()
            moved = self._moved_logits(images, rows)
            loss, total = match.loss, self._losses(moved, masks)
            if self.objective.has_side_loss:
                # Scaled by the step, it rides on the same backward pass. It is taken at the unmoved logits.
                side = self.objective.side_loss(images, masks, moved + (logits - moved).detach())
                loss, total = loss + side.detach(), total + step * side
            (second,) = torch.autograd.grad(total.sum(), images)
        return Evaluation(loss, ((second - first) / step[:, None, None, None]).contiguous())
