"""A microscope that is learnt from real pairs: a small network from mask to image, and what it leaves over as noise.

The network is a linear filter with two hidden layers beside it. It gives each pixel's mean grey and its deviation. What
is left over on pairs that it did not see is divided by that deviation, which takes their outlines out of it.

On held-out pairs it explained more than the fitted `Microscope` in six of seven cases: 0.62 to 0.80 against 0.63 to
0.75 under the lab's instruments, and 0.43 against 0.42 on real axons. Neither explains the other two real sets, whose
images differ more from one another than their phases do.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...core.apart import plain_torch
from ...core.seeds import digest, torch_stream
from ...data.candidates import Pairs
from .microscope import blurred, off_the_grid

_REACH = 3  # In pixels: how far from a shape it changes the image.
_HIDDEN = 12
_STEPS, _RATE, _DECAY = 120, 0.02, 0.3
_BATCH_PIXELS = 2**13
_RIDGE = 3e-3  # Keeps the filter smooth where the pairs' layouts leave it open.
_MOST_BELOW = 0.75  # Of the noise's deviation.


def _covers(masks: np.ndarray, labels: int) -> Tensor:
    """A channel for each label. One that the pairs did not have counts as their highest."""
    numbers = torch.from_numpy(masks.astype(np.int64)).clamp(0, labels)
    return functional.one_hot(numbers, labels + 1)[..., 1:].permute(0, 3, 1, 2).float()


def _framed(covers: Tensor) -> Tensor:
    return functional.pad(covers - 0.5, [_REACH] * 4, "replicate")


class _Network(nn.Module):
    """From the covers of the labels to the mean and the deviation of the standardised greys."""

    def __init__(self, labels: int) -> None:
        super().__init__()
        self.filter = nn.Conv2d(labels, 1, 2 * _REACH + 1).requires_grad_(False)
        self.hidden = nn.Sequential(nn.Conv2d(labels, _HIDDEN, 5), nn.ReLU(), nn.Conv2d(_HIDDEN, _HIDDEN, 3), nn.ReLU())
        self.head = nn.Conv2d(_HIDDEN, 2, 1)
        for values in self.head.parameters():
            nn.init.zeros_(values)

    def forward(self, covers: Tensor) -> tuple[Tensor, Tensor]:
        framed = _framed(covers)
        correction, log_deviation = self.head(self.hidden(framed)).unbind(1)
        return self.filter(framed)[:, 0] + correction, log_deviation.clamp(-4, 1).exp()

    @torch.no_grad()
    def fit_filter(self, covers: Tensor, greys: Tensor, known: Tensor) -> None:
        gram = products = torch.zeros((1,), dtype=torch.float64)
        for piece, piece_greys, is_known in zip(_framed(covers), greys, known, strict=True):
            patches = functional.unfold(piece, 2 * _REACH + 1).T[is_known.flatten()]
            rows = functional.pad(patches, (0, 1), value=1)
            gram, products = gram + rows.T @ rows, products + piece_greys[is_known] @ rows
        weights = torch.linalg.solve(gram + _RIDGE * known.sum() * torch.eye(len(gram)), products)
        self.filter.weight.copy_(weights[:-1].view_as(self.filter.weight))
        assert self.filter.bias is not None
        self.filter.bias.copy_(weights[-1:])

    @torch.enable_grad()
    def fit_hidden(self, covers: Tensor, greys: Tensor, known: Tensor) -> None:
        """By the Gaussian likelihood of the pixels that have a label."""
        optimiser = torch.optim.AdamW([*self.hidden.parameters(), *self.head.parameters()], _RATE, weight_decay=_DECAY)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _STEPS)
        for chosen in torch.randint(len(covers), (_STEPS, max(1, _BATCH_PIXELS // greys[0].numel()))):
            mean, deviation = self(covers[chosen])
            surprise = ((greys[chosen] - mean) / deviation).square() / 2 + deviation.log()
            optimiser.zero_grad()
            (surprise * known[chosen]).mean().backward()
            optimiser.step()
            schedule.step()


@dataclass(frozen=True)
class LearntMicroscope:
    """Called with masks and a generator, it is a `Renderer`. The network's greys are in units of `spread`."""

    network: _Network
    middle: float
    spread: float
    leftovers: np.ndarray
    explained: float
    """The share of the held-out images' variance that their masks explain."""

    @classmethod
    @plain_torch()
    def fitted(cls, training: Pairs, held_out: Pairs, labels: int) -> "LearntMicroscope":
        middle, spread = float(training.photographs.mean()), max(float(training.photographs.std()), 1e-3)

        def tensors(pairs: Pairs) -> tuple[Tensor, Tensor, Tensor]:
            greys = torch.from_numpy((pairs.photographs - middle) / spread).float()
            return _covers(pairs.pixels, labels), greys, torch.from_numpy(pairs.pixels >= 0)

        with torch_stream(0, "learnt microscope"):
            network = _Network(labels)
            network.fit_filter(*tensors(training))
            network.fit_hidden(*tensors(training))
        covers, greys, known = tensors(held_out)
        mean, deviation = network.requires_grad_(False)(covers)
        rest = (greys - mean) * known
        explained = 1 - float(rest[known].square().mean() / greys[known].var().clamp_min(1e-12))
        return cls(network, middle, spread, (rest / deviation).numpy(), explained)

    def _noise(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Leftovers at random, each mirrored about its borders and cut anywhere. They keep their direction of scan."""
        height, width = self.leftovers.shape[1:]
        mirrored = np.pad(self.leftovers, ((0, 0), (0, 2 * height), (0, 2 * width)), "reflect")
        places = generator.integers([len(mirrored), 2 * height, 2 * width], size=(count, 3))
        return np.stack([mirrored[index, y : y + height, x : x + width] for index, y, x in places])

    @torch.autocast("cpu", enabled=False)
    def __call__(
        self, masks: np.ndarray, generator: np.random.Generator, below: np.ndarray | None = None
    ) -> np.ndarray:
        """The leftovers show what lay under the pairs. A part of them gives way to the layer `below`."""
        covers = _covers(masks, self.network.filter.in_channels)
        mean, deviation = self.network(covers)
        # Much of the deviation at an edge is that edge lying off the grid, which moves its pixels together.
        off_grid, moved = generator.uniform(0.3, 1), torch.from_numpy(off_the_grid(covers.numpy(), generator))
        shift = (self.network.filter(_framed(moved)) - self.network.filter(_framed(covers)))[:, 0]
        flat = deviation.flatten()[::7].quantile(0.2)
        deviation = torch.lerp(deviation, deviation.clamp_max(flat), off_grid**2)
        noise = self._noise(len(masks), generator) * generator.lognormal(0, 0.15)
        if below is not None and (layer := blurred((below > 0).astype(np.float32), generator.uniform(0.4, 1))).std():
            part = generator.uniform(0, _MOST_BELOW)
            noise = (1 - part**2) ** 0.5 * noise + part * (layer - layer.mean()) / layer.std()
        greys = (mean + off_grid * shift).numpy() + deviation.numpy() * noise
        return (self.middle + self.spread * greys).clip(0, 1).astype(np.float32)

    def fingerprint(self) -> str:
        weights = (values.numpy() for values in self.network.parameters())
        return digest(*weights, self.middle, self.spread, self.leftovers)
