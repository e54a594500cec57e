"""A small family of usual recipes, and a search for the one that an update came from."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..core.task import Task
from ..engine.training.side_by_side import Batches
from .constants import BATCH, CLEARLY_BETTER, LEAST_LIKENESS, LONG, RATE_GRID, RATE_REACH, RATES, SHORT


class Schedule(NamedTuple):
    """All that is random in a round, with a row for each step."""

    chosen: Tensor
    """The numbers of the batch's images."""
    rate_factors: Tensor
    mirrors: Tensor
    """Whether augmentation flips the batch from top to bottom, from left to right, and about its diagonal."""
    gains: Tensor
    """What it multiplies each image by."""


@dataclass(frozen=True)
class StandardRecipe:
    """So many steps of SGD or AdamW at about that rate. Long rounds anneal it, and `augmented` ones flip and turn."""

    optimiser: str
    steps: int
    rate: float
    augmented: bool = False

    def __str__(self) -> str:
        return f"{self.steps} steps of {self.optimiser} at {self.rate:.0e}{', with flips and turns' * self.augmented}"

    def make_optimiser(self, weights: list[Tensor]) -> torch.optim.Optimizer:
        options = {"capturable": weights[0].is_cuda} if self.optimiser == "AdamW" else {}
        return getattr(torch.optim, self.optimiser)(weights, self.rate, fused=True, **options)

    def schedule(self, count: int) -> Schedule:
        """A round on so many images. It draws from torch's global generator."""
        size = min(BATCH, count)
        rate_factors = (RATES[self.optimiser][1] * torch.randn(())).exp().repeat(self.steps)
        if self.steps == LONG:
            rate_factors *= (1 + torch.cos(torch.arange(self.steps) * math.pi / self.steps)) / 2
        epochs = torch.rand(-(-self.steps // (count // size)), count).argsort(1)  # Each drops its last short batch.
        chosen = epochs[:, : count - count % size].reshape(-1, size)[: self.steps]
        return Schedule(chosen, rate_factors, torch.rand(self.steps, 3) < 0.5, 1 + 0.08 * torch.randn(self.steps, size))

    def batches(
        self, schedules: list[Schedule], images: Tensor, labels: Tensor, image_shape: tuple[int, ...]
    ) -> Iterator[Batches]:
        """The steps of several clients, whose images and labels have a first axis of clients."""
        by_step = [torch.stack(values, 1).to(images.device) for values in zip(*schedules, strict=True)]
        clients = torch.arange(len(images), device=images.device)[:, None]
        for chosen, rate_factors, mirrors, gains in zip(*by_step, strict=True):
            inputs, targets = images[clients, chosen], labels[clients, chosen]
            if self.augmented:
                inputs = inputs * gains[..., None, None, None]
                if targets.ndim > 2:  # A class number may not survive a flip.
                    inputs, targets = _mirrored(inputs, mirrors), _mirrored(targets, mirrors)
            yield Batches(inputs.expand(-1, -1, *image_shape), targets, rate_factors)

    def train(self, task: Task, images: Tensor, labels: Tensor) -> None:
        """Train the task's model in place. It draws from torch's global generator."""
        optimiser = self.make_optimiser([value for value in task.model.parameters() if value.requires_grad])
        schedule = self.schedule(len(images))
        steps = self.batches([schedule], images[None], labels[None], task.image_shape)
        for (inputs, targets, _), factor in zip(steps, schedule.rate_factors.tolist(), strict=True):
            optimiser.param_groups[0]["lr"] = self.rate * factor
            optimiser.zero_grad()
            task.loss(task.logits(inputs[0].contiguous()), targets[0].contiguous()).backward()
            optimiser.step()


def _mirrored(batches: Tensor, mirrors: Tensor) -> Tensor:
    """Each client's batch, flipped and transposed as its row of `mirrors` says. Only squares are transposed."""
    vertical, horizontal, diagonal = mirrors.T[..., None, None, None, None]
    batches = torch.where(vertical, batches.flip(3), batches)
    batches = torch.where(horizontal, batches.flip(4), batches)
    return torch.where(diagonal, batches.mT, batches) if batches.shape[3] == batches.shape[4] else batches


def usual_recipes(adam: bool, steps: int | None) -> list[StandardRecipe]:
    """Those that a client may have used, the likeliest first. Its `steps` are known if BatchNorm counted them."""
    optimiser, lengths = ("AdamW", [LONG, SHORT]) if adam else ("SGD", [SHORT, LONG])
    if steps:
        lengths = [LONG if steps**2 > SHORT * LONG else SHORT]
    return [
        StandardRecipe(optimiser, length, RATES[optimiser][0], augmented)
        for length in lengths
        for augmented in (length == LONG, length != LONG)
    ]


def guess(
    change: Tensor, recipes: list[StandardRecipe], trial: Callable[[StandardRecipe], Tensor]
) -> StandardRecipe | None:
    """The recipe whose rounds are most like an update's change, at its rate. None if none comes near.

    `trial` gives the changes that a recipe makes on a few clients, a row each.
    """
    likenesses = {}
    for place, recipe in enumerate(recipes):
        rows = trial(recipe)
        # Under SGD the imaging can turn a round about, so the sign says little of the recipe.
        likeness = functional.cosine_similarity(rows, change[None]).abs()
        powers = math.log(max(float(change.norm() / rows.norm(dim=1).median()), 1e-30), RATE_GRID)
        if likeness.max() >= LEAST_LIKENESS and -2 * RATE_REACH < powers < RATE_REACH:
            rate = recipe.rate * RATE_GRID ** math.trunc(powers * RATE_REACH)
            likenesses[replace(recipe, rate=rate)] = float(likeness.topk(2).values.mean()) / (
                CLEARLY_BETTER if place else 1
            )
    return max(likenesses, key=likenesses.__getitem__, default=None)
