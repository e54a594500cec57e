"""A small family of usual recipes, and a search for the one that an update came from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from ...core.task import Task
from .constants import BATCH, CLEARLY_BETTER, LEAST_LIKENESS, LONG, RATE_GRID, RATE_REACH, RATES, SHORT


@dataclass(frozen=True)
class Usual:
    """So many steps of SGD or AdamW at about that rate. Long rounds anneal it, and `augmented` ones flip and turn."""

    optimiser: str
    steps: int
    rate: float
    augmented: bool = False

    def __str__(self) -> str:
        return f"{self.steps} steps of {self.optimiser} at {self.rate:.0e}{', with flips and turns' * self.augmented}"

    def train(self, task: Task, images: Tensor, labels: Tensor) -> None:
        """Train the task's model in place. It draws from torch's global generator."""
        rate = self.rate * math.exp(RATES[self.optimiser][1] * float(torch.randn(())))
        trained = [value for value in task.model.parameters() if value.requires_grad]
        optimiser = getattr(torch.optim, self.optimiser)(trained, rate, foreach=True)
        size = min(BATCH, len(images))
        batches = (
            batch for _ in range(self.steps) for batch in torch.randperm(len(images)).split(size) if len(batch) == size
        )
        for step, batch in enumerate(islice(batches, self.steps)):
            if self.steps == LONG:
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


def usual_recipes(adam: bool, steps: int | None) -> list[Usual]:
    """Those that a client may have used, the likeliest first. Its `steps` are known if BatchNorm counted them."""
    optimiser, lengths = ("AdamW", [LONG, SHORT]) if adam else ("SGD", [SHORT, LONG])
    if steps:
        lengths = [LONG if steps**2 > SHORT * LONG else SHORT]
    return [
        Usual(optimiser, length, RATES[optimiser][0], augmented)
        for length in lengths
        for augmented in (length == LONG, length != LONG)
    ]


def guess(change: Tensor, recipes: list[Usual], trial: Callable[[Usual], Tensor]) -> Usual | None:
    """The recipe whose rounds are most like an update's change, at its rate. None if none comes near.

    `trial` gives the changes that a recipe makes on a few clients, a row each.
    """
    found = {}
    for place, recipe in enumerate(recipes):
        rows = trial(recipe)
        # Under SGD the imaging can turn a round about, so the sign says little of the recipe.
        likeness = functional.cosine_similarity(rows, change[None]).abs()
        powers = math.log(max(float(change.norm() / rows.norm(dim=1).median()), 1e-30), RATE_GRID)
        if likeness.max() >= LEAST_LIKENESS and -2 * RATE_REACH < powers < RATE_REACH:
            rate = recipe.rate * RATE_GRID ** math.trunc(powers * RATE_REACH)
            found[replace(recipe, rate=rate)] = float(likeness.topk(2).values.mean()) / (CLEARLY_BETTER if place else 1)
    return max(found, key=found.__getitem__, default=None)
