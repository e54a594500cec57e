"""The matching loss and total variation in few passes over memory: Triton on a GPU, numba on a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels import kernels_for


def add_total_variation(images: Tensor, gradient: Tensor, weight: float) -> Tensor:
    """weight * `objective.total_variation` of each image. Its derivative is added to `gradient`."""
    return kernels_for(images.device).add_total_variation(images, gradient, weight)


@dataclass(frozen=True)
class Match:
    """The loss of each prior. Its derivative in a layer is a g + b t, with `factors` (priors, layers, 2) = (a, b)."""

    loss: Tensor
    factors: Tensor
    lengths: Tensor
    """(priors, layers): the length of that derivative."""


class Matching:
    """`objective.matching_loss` for gradients stored as (priors, entries), layer after layer.

    If the layers are padded with zeros, `counts` says how many entries each really has.
    """

    def __init__(self, targets: Sequence[Tensor], alpha: float, weights: Tensor, counts: Sequence[int] = ()) -> None:
        self.sizes = [target.numel() for target in targets]
        target = torch.cat([target.reshape(-1) for target in targets])
        self.passes = kernels_for(target.device).LayerPasses(target, self.sizes)
        self._tt = self.passes.sums(target[None])[0, :, 0]
        self._mse_weights = alpha / self._tt.new_tensor(counts or self.sizes)
        self._cosine_weight = (1 - alpha) * weights

    def rows(self, layers: Sequence[Tensor]) -> Tensor:
        """Each layer's (priors, ...) gradients as one matrix. For a GPU, a gap after each row aligns the next."""
        parts, entries = [layer.reshape(len(layer), -1) for layer in layers], sum(self.sizes)
        gap = -entries % getattr(self.passes, "row_multiple", 1)
        return torch.cat([*parts, parts[0].new_empty((len(parts[0]), gap))], 1)[:, :entries]

    def measure(self, gradients: Tensor) -> Match:
        (gg, gt, dd), tt = self.passes.sums(gradients).unbind(2), self._tt
        scale = torch.where(gg * tt > 0, (gg * tt).rsqrt(), 0) * self._cosine_weight
        loss = self._mse_weights * dd + self._cosine_weight - gt * scale
        a = 2 * self._mse_weights + torch.where(gg > 0, gt * scale / gg, 0)
        b = -2 * self._mse_weights - scale
        lengths = (a * a * gg + 2 * a * b * gt + b * b * tt).clamp_min(0).sqrt()
        return Match(loss.sum(1).float(), torch.stack([a, b], 2), lengths)

    def differentiate(self, gradients: Tensor, factors: Tensor, origin: Tensor | None = None) -> None:
        """Overwrite the gradients with origin + a g + b t."""
        self.passes.combine(gradients, factors.float(), origin)
