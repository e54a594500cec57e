"""What one client does in a round."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from ..core.devices import repeatable
from ..core.task import Task
from ..core.update import State
from ..data.candidates import Priors
from ..defences import DefenceChain, parse_defence
from ..defences.randomness import Source
from ..defences.step import RandomBytes
from ..models.recipes import recipe_title, run_recipe
from ..settings import Training
from .steering import steering


@dataclass(frozen=True)
class Client:
    """Images as the task takes them, and their labels."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.images)

    def to(self, device: torch.device) -> "Client":
        return Client(self.images.to(device), self.labels.to(device))

    def prepared(self, defence: DefenceChain, priors: Priors, source: Source) -> "Client":
        """What it trains on under a defence, such as its cover."""
        return Client(*defence.prepare_data(self.images, self.labels, priors, source))


def _batches(count: int, size: int, generator: np.random.Generator) -> list[Tensor]:
    """A last sample on its own joins the batch before it, as BatchNorm cannot take one value."""
    return list(
        torch.from_numpy(generator.permutation(count)).tensor_split(list(range(size, count - (size > 1), size)))
    )


def _scale_gradients(scales: list[tuple[nn.Parameter, Tensor]]) -> None:
    for value, scale in scales:
        if value.grad is not None:
            value.grad.mul_(scale)


@dataclass(frozen=True)
class LocalTraining:
    """An undefended round, as the function `(model, images, labels)` that a defence wraps.

    It runs the task's recipe if there is one, and otherwise the standard training. A defence may replace that one's
    `steps`, with a function like `_plain_steps`.
    """

    task: Task
    training: Training
    generator: np.random.Generator
    guidance: State | None
    guide: str
    steps: Callable[[Task, Tensor, Tensor, torch.optim.Optimizer, Training], Iterator[None]] | None = None

    def _plain_steps(
        self, task: Task, images: Tensor, labels: Tensor, optimiser: torch.optim.Optimizer, training: Training
    ) -> Iterator[None]:
        """Train for one round, and yield after each step of the optimiser."""
        one_step = training.algorithm == "fedsgd"
        for _ in range(1 if one_step else training.epochs):
            batches = _batches(len(images), training.batch_size, self.generator)
            for step in [batches] if one_step else [[batch] for batch in batches]:
                for batch in step:
                    loss = task.loss(task.logits(images[batch]), labels[batch])
                    (loss * (len(batch) / sum(map(len, step)))).backward()
                optimiser.step()
                optimiser.zero_grad()
                yield

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        task = replace(self.task, model=model)
        training = self.training
        if task.train:
            title = recipe_title(task)
            run_recipe(task, images, labels, lambda trained: steering(trained.named_parameters, self.guidance, title))
            return
        model.train()
        named = {name: value for name, value in model.named_parameters() if value.requires_grad}
        optimiser: torch.optim.Optimizer
        if training.optimiser == "adam":
            optimiser = torch.optim.Adam(named.values(), training.rate, fused=True)
        else:
            optimiser = torch.optim.SGD(named.values(), training.rate, training.momentum, foreach=True)
        scales = [(named[name], scale) for name, scale in (self.guidance or {}).items() if name in named]
        guided = [(value.detach(), value.detach().clone(), scale) for value, scale in scales if self.guide == "step"]
        if self.guide == "gradient":
            optimiser.register_step_pre_hook(lambda *_: _scale_gradients(scales))
        for _ in (self.steps or self._plain_steps)(task, images, labels, optimiser, training):
            for value, previous, scale in guided:
                value.copy_(previous.lerp_(value, scale))


@repeatable()
def train_locally(
    task: Task,
    client: Client,
    training: Training,
    generator: np.random.Generator,
    guidance: State | None = None,
    secret: RandomBytes | None = None,
    guide: str = "step",
) -> None:
    """Train the task's model in place for one round, as the training's defence wraps it.

    `guide` says whether the guidance scales each entry's step or its gradient. Under SGD the two are the same, and
    Adam all but undoes the second. A recipe's steps are what is scaled.
    The defence draws from `secret`, if there is one, and otherwise from the seeded generators.
    """
    undefended = LocalTraining(task, training, generator, guidance, guide)
    train = parse_defence(training.defence).wrap_training(undefended, secret or generator)
    train(task.model, client.images, client.labels)


@torch.no_grad()
def use_own_statistics(task: Task, client: Client, batch_size: int) -> None:
    """Fill in BatchNorm's statistics from a client's images, as it must if they were never shared."""
    batches = _batches(len(client), batch_size, np.random.default_rng(0))
    update_bn((task.transform(client.images[batch]) for batch in batches), task.model)
