"""Sketches: the part of an update that is kept, and a change of coordinates that makes its class stand out."""

import torch
from torch import Tensor

from ...core.update import Update
from .constants import CHANNELS, DAMPING, MOST_ENTRIES


class Sketcher:
    """Keeps a corner of each of the named weights, as a matrix of its first outputs by its first inputs."""

    def __init__(self, update: Update, names: list[str], device: torch.device) -> None:
        self._names, self._device = [name for name in names if update.before[name].ndim > 1], device
        for self._channels in CHANNELS:
            corners = [self._corner(update.before[name]) for name in self._names]
            if sum(corner.numel() for corner in corners) <= MOST_ENTRIES:
                break
        self.shapes = [tuple(corner.shape) for corner in corners]

    def _corner(self, weight: Tensor) -> Tensor:
        return weight[: self._channels, : self._channels].flatten(1).to(self._device, torch.float32)

    def __call__(self, update: Update) -> Tensor:
        """Before less after, in one vector."""
        parts = (self._corner(update.before[name]) - self._corner(update.sent[name]) for name in self._names)
        return torch.cat([part.flatten() for part in parts])


def _inverse_root(rows: Tensor) -> Tensor:
    """The matrix that decorrelates the columns of these rows."""
    variances, axes = torch.linalg.eigh((rows.T @ rows).double())
    damped = variances.clamp_min(0) / variances.mean().clamp_min(1e-300) + DAMPING
    return (axes * damped**-0.5 @ axes.T).float()


class Whitening:
    """Decorrelates each layer's outputs and its inputs, from the `spread` of the replays about their class's mean.

    The imaging moves a layer along a few directions of each, and by much more than the class does. A hundred replays
    cannot show all those directions among the entries, but every replay has many rows and columns to learn them from.
    """

    def __init__(self, spread: Tensor, shapes: list[tuple[int, ...]]) -> None:
        self._shapes, self._factors = shapes, []
        for layer in self._layers(spread):
            outputs = _inverse_root(layer.mT.flatten(0, 1))
            inputs = _inverse_root((outputs @ layer).flatten(0, 1))
            size = (outputs @ layer @ inputs).square().mean().sqrt()
            self._factors.append((outputs, inputs / size if size > 0 else 0 * inputs))

    def _layers(self, sketches: Tensor) -> list[Tensor]:
        parts = sketches.split([rows * columns for rows, columns in self._shapes], 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def __call__(self, sketches: Tensor) -> Tensor:
        layers = zip(self._layers(sketches), self._factors, strict=True)
        return torch.cat([(outputs @ layer @ inputs).flatten(1) for layer, (outputs, inputs) in layers], 1)
