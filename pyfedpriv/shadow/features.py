"""An update's features: a sketch, which is the part of it that is kept, and a whitening that brings out its class."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..core.update import Update
from .constants import CHANNELS, COVARIANCE_DAMPING, DAMPING, MOST_ENTRIES

_WIDEST = 4096  # Columns of a weight's matrix. Whitening takes their cube in time.


class Effects(NamedTuple):
    """Effects on the watched weights and statistics: a row for each image, or one update's values in those columns.

    `weights` are gradients, so an update's are before less after. `statistics` are relative to the running ones.
    """

    weights: Tensor
    statistics: Tensor


def some_channels(tensor: Tensor, *axes: int, most: int) -> Tensor:
    """At most that many channels along each of these axes, in four runs that are spread evenly over all.

    The first channels alone would miss the second part of a concatenation, and may all be dead or pruned. Runs suit
    the kernels, which take neighbouring channels at once.
    """
    for axis in axes:
        if (channels := tensor.shape[axis]) > most:
            run = most // 4
            starts = (round(place * (channels // run - 1) / 3) * run for place in range(4))
            tensor = torch.cat([tensor.narrow(axis, start, run) for start in starts], axis)
    return tensor


def as_matrix(weight: Tensor) -> Tensor:
    """Outputs by inputs. A table, such as a position embedding, would be one very long row, and is split further."""
    rows = weight.reshape(*weight.shape[:1] or (1,), -1)
    return rows if rows.shape[1] <= _WIDEST or weight.ndim < 3 else weight.flatten(0, 1).flatten(1)


class Sketcher:
    """Keeps a part of each of the named weights, as a matrix of some of its outputs by some of its inputs."""

    def __init__(self, update: Update, names: list[str], device: torch.device) -> None:
        self._names, self._device = [name for name in names if update.before[name].ndim > 1], device
        for self._channels in CHANNELS:
            samples = [self._sample(update.before[name]) for name in self._names]
            if sum(sample.numel() for sample in samples) <= MOST_ENTRIES:
                break
        self.shapes = [tuple(sample.shape) for sample in samples]
        self.inputs = [
            math.gcd(sample.shape[1], min(update.before[name].shape[1], self._channels))
            for name, sample in zip(self._names, samples, strict=True)
        ]
        """How many input channels each matrix has. A convolution's has a column for each of those and each tap."""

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


def log_covariances(sketches: Tensor, shapes: list[tuple[int, ...]], inputs: list[int]) -> Tensor:
    """For each layer, the matrix logarithm of how its input channels vary together over its outputs and taps.

    A layer's change is a sum of its inputs, each times an error that follows the label. So the change itself tells
    mostly the labels, and its covariance mostly the inputs. The size of the whole update, which is the rate's, is
    taken out.
    """
    layers = sketches.double().split([rows * columns for rows, columns in shapes], 1)
    size = torch.stack([layer.norm(dim=1).clamp_min(1e-30).log() for layer in layers]).mean(0).exp()
    parts = []
    for layer, (rows, _), channels in zip(layers, shapes, inputs, strict=True):
        by_channel = (layer / size[:, None]).unflatten(1, (rows, channels, -1)).transpose(1, 2).flatten(2)
        variances, axes = torch.linalg.eigh(by_channel @ by_channel.mT)
        damped = variances.clamp_min(0) + COVARIANCE_DAMPING * variances.mean(1, keepdim=True) + 1e-30
        upper, lower = torch.triu_indices(channels, channels, device=sketches.device)
        parts.append((axes * damped.log()[:, None] @ axes.mT)[:, upper, lower])
    return torch.cat(parts, 1).float()


def _inverse_root(rows: Tensor, damping: float) -> Tensor:
    """The matrix that decorrelates the columns of these rows."""
    variances, axes = torch.linalg.eigh((rows.T @ rows).double())
    damped = variances.clamp_min(0) / variances.mean().clamp_min(1e-300) + damping
    return (axes * damped**-0.5 @ axes.T).float()


class Whitening:
    """Decorrelates each layer's outputs and its inputs, from the `spread` of the rounds about their class's mean.

    The imaging moves a layer along a few directions of each, and by much more than the class does. A hundred rounds
    cannot show all those directions among the entries, but every round has many rows and columns to learn them from.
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
