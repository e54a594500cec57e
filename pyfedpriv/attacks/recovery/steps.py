"""How a client's round went: its batches, and how far between the two checkpoints each of them was taken."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...core.task import Task
from ...core.update import Update
from ...models.recipes import run_recipe
from ...settings import Recovering


class Steps(NamedTuple):
    """A round of so many `epochs`, each of so many `batches` of that `size`."""

    batches: int
    size: int
    epochs: int

    @property
    def fractions(self) -> Tensor:
        """Of the way to the last weights. A batch counts as taken once, in the middle of its epochs.

        Zhu et al. (ICML 2023) take one point on that line for the whole round.
        """
        return (torch.arange(self.batches) + self.batches * (self.epochs - 1) / 2) / (self.batches * self.epochs)


def _watched(task: Task, update: Update, images: Tensor, labels: Tensor) -> tuple[int, int]:
    """The number of steps that the task's recipe takes on these, and the size of its first batch."""
    model, sizes, steps = update.as_trained(task.model), list[int](), []
    model.register_forward_pre_hook(lambda _, given: sizes.extend(len(batch) for batch in given[:1]))
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        run_recipe(dataclasses.replace(task, model=model), images, labels)
    return len(steps) or len(sizes) or 1, sizes[0] if sizes else len(images)


def _counted(update: Update) -> int:
    """The steps that BatchNorm has counted, or else 1."""
    counters = [name for name in update.sent if name.endswith("num_batches_tracked")]
    return max([1, *(int(update.sent[name] - update.before[name]) for name in counters)])


def find_steps(task: Task, update: Update, settings: Recovering, images: Tensor, labels: Tensor) -> Steps:
    """From the settings, or else the recipe, or else BatchNorm's counter. `images` are any of the client's number."""
    count = len(images)
    steps, size = _watched(task, update, images, labels) if task.train else (_counted(update), 0)
    if settings.epochs and not (settings.batch_size or size):
        size = -(-count // max(1, steps // settings.epochs))
    size = min(settings.batch_size or size or -(-count // steps), count)
    batches = -(-count // size)
    return Steps(batches, size, settings.epochs or max(1, round(steps / batches)))
