"""How like an update a gradient is, once each layer's outputs and inputs are decorrelated.

A layer's gradient is a matrix, of outputs by inputs and taps. A few directions hold nearly all of its length, and they
are the same for every image, so a plain cosine sees little else.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_DAMPING = 0.005  # Of the mean variance. At 0.05 and at 0.0005, fewer images came back.
_TURNS = 3  # Of estimating one side's covariance with the other side whitened.
_WIDEST = 1200  # A longer side is only scaled, entry by entry, as its matrix would cost more than the model does.


def _precision(rows: Tensor, damping: float) -> Tensor:
    """The inverse covariance of the columns of `rows[0]` with those of `rows[1]`. Of a wide one, its diagonal."""
    if rows.shape[2] > _WIDEST:
        variances = (rows[0] * rows[1]).sum(0)
        return 1 / (variances / variances.mean().clamp_min(1e-30) + damping)
    covariance = rows[0].T @ rows[1]
    covariance = (covariance + covariance.T) / (2 * covariance.diagonal().mean().clamp_min(1e-30))
    return torch.linalg.inv(covariance + damping * torch.eye(len(covariance), device=rows.device))


def _times(matrices: Tensor, precision: Tensor) -> Tensor:
    return matrices @ precision if precision.ndim == 2 else matrices * precision


class _Layer(NamedTuple):
    place: slice
    outputs: Tensor
    inputs: Tensor

    def matrices(self, rows: Tensor) -> Tensor:
        return rows[:, self.place].unflatten(1, (len(self.outputs), -1))

    def weighed(self, matrices: Tensor) -> Tensor:
        return _times(_times(matrices, self.inputs).mT, self.outputs).mT


def _fitted(place: slice, samples: Tensor, damping: float) -> _Layer:
    outputs = samples.new_ones(samples.shape[1])
    for _ in range(_TURNS):
        inputs = _precision(torch.stack([_times(samples.mT, outputs).mT, samples]).flatten(1, 2), damping)
        outputs = _precision(torch.stack([_times(samples, inputs).mT, samples.mT]).flatten(1, 2), damping)
    return _Layer(place, outputs, inputs)


class Match:
    """The mean over the layers of a whitened cosine with the `target`. A layer counts by the root of its size.

    Args:
        target: The update, as one row with tensors of these `shapes`.
        shapes: Biases and scales are left out if there are matrices, since they would only add noise.
        samples: Rows like the target's, from images that are public. The whitening is fitted to them.
        noise: The variance that a defence has left in each entry. It damps the whitening, and lowers a layer's weight.
        own_part: The weight of the target's own convolutions beside all the samples, whose images may be little like
            the client's. A linear layer has one row for each image, which that would only whiten away.
    """

    def __init__(
        self, target: Tensor, shapes: Sequence[torch.Size], samples: Tensor, noise: Tensor, own_part: float
    ) -> None:
        self._layers, self._targets, weights, end = list[_Layer](), list[Tensor](), [], 0
        has_matrices = any(len(shape) > 1 for shape in shapes)
        for shape in shapes:
            place = slice(end, end := end + shape.numel())
            if (has_matrices and len(shape) < 2) or not samples[:, place].any() or not target[place].any():
                continue
            noisy = min(float(noise[place].mean() / target[place].square().mean()), 0.99)
            matrices = functional.normalize(samples[:, place], eps=1e-30).unflatten(1, (shape[0] if shape else 1, -1))
            itself = functional.normalize(target[None, place], eps=1e-30).view(1, *matrices.shape[1:])
            matrices = torch.cat([matrices, itself * (own_part * len(matrices) * (len(shape) > 2)) ** 0.5])
            layer = _fitted(place, matrices, _DAMPING + (noisy / (1 - noisy)) ** 0.5)
            wanted = layer.matrices(target[None])
            wanted = wanted / wanted.abs().max()
            self._layers.append(layer)
            self._targets.append(layer.weighed(wanted) / (layer.weighed(wanted) * wanted).sum().sqrt())
            weights.append(shape.numel() ** 0.5 * (1 - noisy))
        self._weights = [weight / sum(weights) for weight in weights]

    def __call__(self, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, its likeness from -1 to 1, and the direction in which that falls fastest."""
        likeness, downhill = gradients.new_zeros(len(gradients)), torch.zeros_like(gradients)
        for layer, target, weight in zip(self._layers, self._targets, self._weights, strict=True):
            weighed = layer.weighed(matrices := layer.matrices(gradients))
            length = (weighed * matrices).sum((1, 2), keepdim=True).clamp_min(1e-30).sqrt()
            cosine = (target * matrices).sum((1, 2), keepdim=True) / length
            layer.matrices(downhill).copy_((weighed * (cosine / length) - target) * (weight / length))
            likeness += weight * cosine.flatten()
        return likeness, downhill
