"""A small family of usual recipes, and a search for the one that an update came from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from ...core.task import Task
from .constants import BATCH, LEAST_LIKENESS, RATE_GRID, RATE_SPREAD, RATES, STEPS, UNCOUNTED_STEPS


@dataclass(frozen=True)
class Usual:
    """So many steps of SGD or AdamW at about that rate. Long rounds anneal it, and `augmented` ones flip and turn."""

    optimiser: str
    steps: int
    rate: float
    augmented: bool = False

    def __str__(self) -> str:
        return f"{self.steps} steps of {self.optimiser} at {self.rate:.0e}{', with flips and turns' * self.augmented}"

    def train(self, task: Task, images: Tensor, labels: Tensor, spread: float = RATE_SPREAD) -> None:
        """Train the task's model in place. It draws from torch's global generator."""
        rate = self.rate * math.exp(spread * float(torch.randn(())))
        trained = [value for value in task.model.parameters() if value.requires_grad]
        optimiser = getattr(torch.optim, self.optimiser)(trained, rate, foreach=True)
        size = min(BATCH, len(images))
        batches = (
            batch for _ in range(self.steps) for batch in torch.randperm(len(images)).split(size) if len(batch) == size
        )
        for step, batch in enumerate(islice(batches, self.steps)):
            if self.steps == STEPS[-1]:
                optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * step / self.steps)) / 2
            inputs, targets = (
                _augmented(images[batch], labels[batch]) if self.augmented else (images[batch], labels[batch])
            )
            optimiser.zero_grad()
            task.loss(task.logits(inputs.expand(-1, *task.image_shape)), targets).backward()
            optimiser.step()


def _augmented(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    axes, turned = [axis for axis in (2, 3) if torch.rand(()) < 0.5], torch.rand(()) < 0.5
    both = torch.cat([images * (1 + 0.08 * torch.randn(len(images), 1, 1, 1).to(images)), labels], 1).flip(axes)
    both = both.mT if turned and both.shape[2] == both.shape[3] else both
    return both[:, :1].contiguous(), both[:, 1:].contiguous()


def lengths_to_try(steps: int | None) -> tuple[int, ...]:
    return (min(STEPS, key=lambda usual: abs(math.log(usual / steps))),) if steps else UNCOUNTED_STEPS


def guess(change: Tensor, adam: bool, lengths: tuple[int, ...], trial: Callable[[Usual], Tensor]) -> Usual | None:
    """The usual recipe whose rounds are most like an update's change, or None if none comes near.

    `trial` gives the change that a recipe makes on each class, a row each. A recipe's rate is the point of a grid at
    which it moves the weights as far as the update did.
    """
    optimiser, found = "AdamW" if adam else "SGD", {}
    usual, least, greatest = RATES[optimiser]
    for steps in lengths:
        rows = trial(first := Usual(optimiser, steps, usual))
        nearest = rows[functional.cosine_similarity(rows, change[None]).argmax()]
        rate = usual * RATE_GRID ** round(math.log(max(float(change.norm() / nearest.norm()), 1e-30), RATE_GRID))
        for augmented in (False, True) if least / RATE_GRID < rate < greatest * RATE_GRID else ():
            # At the first guess of the rate, so that all clients share these trials.
            likeness = functional.cosine_similarity(trial(replace(first, augmented=augmented)), change[None]).max()
            found[Usual(optimiser, steps, rate, augmented)] = float(likeness)
    return max((recipe for recipe in found if found[recipe] >= LEAST_LIKENESS), key=found.__getitem__, default=None)
