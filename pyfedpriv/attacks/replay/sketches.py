"""Sketches: the part of an update that is kept, and a change of coordinates that makes its class stand out."""

import torch
from torch import Tensor
from torch.nn import functional

from ...core.update import Update
from ..unmixing.gradients import as_matrix, some_channels
from .constants import CHANNELS, DAMPING, MOST_ENTRIES


class Sketcher:
    """Keeps a part of each of the named weights, as a matrix of some of its outputs by some of its inputs."""

    def __init__(self, update: Update, names: list[str], device: torch.device) -> None:
        self._names, self._device = [name for name in names if update.before[name].ndim > 1], device
        for self._channels in CHANNELS:
            samples = [self._sample(update.before[name]) for name in self._names]
            if sum(sample.numel() for sample in samples) <= MOST_ENTRIES:
                break
        self.shapes = [tuple(sample.shape) for sample in samples]

    def _sample(self, weight: Tensor) -> Tensor:
        return as_matrix(some_channels(weight, 0, 1, most=self._channels)).to(self._device, torch.float32)

    def __call__(self, update: Update) -> Tensor:
        """Before less after, in one vector."""
        parts = (self._sample(update.before[name]) - self._sample(update.sent[name]) for name in self._names)
        return torch.cat([part.flatten() for part in parts])


def directions(sketches: Tensor, shapes: list[tuple[int, ...]]) -> Tensor:
    """Each layer with a mean square of 1. How far a layer moves says more of the imaging and rate than of the class."""
    layers = sketches.split([rows * columns for rows, columns in shapes], 1)
    return torch.cat([functional.normalize(layer, eps=1e-30) * layer.shape[1] ** 0.5 for layer in layers], 1)


def _inverse_root(rows: Tensor, damping: float) -> Tensor:
    """The matrix that decorrelates the columns of these rows."""
    variances, axes = torch.linalg.eigh((rows.T @ rows).double())
    damped = variances.clamp_min(0) / variances.mean().clamp_min(1e-300) + damping
    return (axes * damped**-0.5 @ axes.T).float()


class Whitening:
    """Decorrelates each layer's outputs and its inputs, from the `spread` of the replays about their class's mean.

    The imaging moves a layer along a few directions of each, and by much more than the class does. A hundred replays
    cannot show all those directions among the entries, but every replay has many rows and columns to learn them from.
    """

    def __init__(self, spread: Tensor, shapes: list[tuple[int, ...]], damping: float = DAMPING) -> None:
        self._shapes, self._factors = shapes, []
        for layer in self._layers(spread):
            outputs = _inverse_root(layer.mT.flatten(0, 1), damping)
            inputs = _inverse_root((outputs @ layer).flatten(0, 1), damping)
            size = (outputs @ layer @ inputs).square().mean().sqrt()
            self._factors.append((outputs, inputs / size if size > 0 else 0 * inputs))

    def _layers(self, sketches: Tensor) -> list[Tensor]:
        parts = sketches.split([rows * columns for rows, columns in self._shapes], 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def __call__(self, sketches: Tensor) -> Tensor:
        layers = zip(self._layers(sketches), self._factors, strict=True)
        return torch.cat([(outputs @ layer @ inputs).flatten(1) for layer, (outputs, inputs) in layers], 1)
