"""Shadow rounds: a client's data and a recipe, taken to the update that it would send."""

import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..core.apart import plain_torch
from ..core.plugins import describe
from ..core.seeds import stream, torch_stream
from ..core.task import Task
from ..core.update import State, Update
from ..data.candidates import Batch
from ..defences import parse_defence
from ..defences.cover.step import Covering
from ..defences.payload import Payload, defended_round
from ..engine.race import Choice, Winner
from ..engine.training.recording import named_tensors
from ..engine.training.side_by_side import SideBySide, side_by_side
from ..engine.training.under_autograd import PLAIN, Planner
from ..models.recipes import run_recipe
from .recipes import StandardRecipe

Order = tuple[Batch, int]
"""A round to run: the client's data, and a number that fixes its randomness."""

Round = tuple[State, int]
"""What a client sends, and how many steps its optimiser took."""


@dataclass
class Simulator:
    """Runs rounds with the start and the defence of `like`. The recipe is a standard one, or else the task's own."""

    task: Task
    like: Update
    seed: int
    planned: bool = True
    """Whether to try the engine."""

    def __post_init__(self) -> None:
        self._planner = Planner() if self.planned else None
        self.defence = parse_defence(self.like.defence).without(Covering)
        """A population draws the cover itself, where there is one."""
        self.choice = Choice(PLAIN)
        """The engine of the latest round."""

    @property
    def trains_side_by_side(self) -> bool:
        """Whether it may try to. A defence that changes the data or the training needs each round to itself."""
        return self.planned and not (self.defence.having("prepare_data") or self.defence.having("wrap_training"))

    @cached_property
    def device(self) -> torch.device:
        return next(self.task.model.parameters()).device

    def _at_the_start(self, recipe: StandardRecipe | None) -> Task:
        """The task on a new copy of the model. A standard recipe trains what the update moved."""
        model = self.like.as_trained(self.task.model)
        if recipe:
            moved = self.like.moved(self.task.model)
            for name, value in model.named_parameters():
                value.requires_grad_(name in moved)
        return dataclasses.replace(self.task, model=model)

    def _tensors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return Batch(*(values.copy() for values in batch)).tensors(self.device)

    def _sent(self, state: State) -> State:
        return {name: state[name].to(self.like.before[name].device) for name in self.like.sent}

    def _train(self, recipe: StandardRecipe | None, batch: Batch, number: int) -> Round:
        start, steps = self._at_the_start(recipe), []
        around = self._planner.standing_in if self._planner else nullcontext

        def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
            task = dataclasses.replace(start, model=model)
            if recipe:
                with around(model):
                    recipe.train(task, images, labels)
            else:
                run_recipe(task, images, labels, around)

        noise = stream(self.seed, "noise", number)
        with torch_stream(self.seed, "replay", number), register_optimizer_step_post_hook(lambda *_: steps.append(1)):
            images, labels = self._tensors(batch)
            state = defended_round(self.defence, train, start.model, images, labels, {}, noise)
        return self._sent(state), len(steps)

    @plain_torch()
    def __call__(self, recipe: StandardRecipe | None, batch: Batch, number: int) -> Round:
        """One round. If it fails on the engine it starts again on plain torch, where all later ones run too."""
        if self._planner:
            try:
                result = self._train(recipe, batch, number)
                self.choice = self._planner.choice
                return result
            except Exception as error:  # A training function may do anything with the model that it is handed.
                reason = describe(error.__cause__ or error).removeprefix("UnsupportedError: ")
                engine = self._planner.choice.engine
                self.choice = Choice(PLAIN, {"the engine" if engine == PLAIN else engine: reason})
                self._planner, self.planned = None, False
        return self._train(recipe, batch, number)

    @plain_torch()
    def trainer(self, recipe: StandardRecipe, batch: Batch, copies: int) -> Winner[SideBySide]:
        """The fastest way to train so many clients like this one side by side."""
        task, (images, labels) = self._at_the_start(recipe), self._tensors(batch)
        with torch_stream(self.seed, "trial"):
            schedules = [recipe.schedule(len(images)) for _ in range(copies)]
            images, labels = (values.expand(copies, *values.shape) for values in (images, labels))
            like = next(recipe.batches(schedules, images, labels, task.image_shape))
            return side_by_side(task, recipe.make_optimiser, like)

    @plain_torch()
    def together(self, trainer: SideBySide, recipe: StandardRecipe, orders: Sequence[Order]) -> list[Round]:
        """These rounds at once. Each gives what it would alone, but for rounding."""
        schedules = []
        for batch, number in orders:
            with torch_stream(self.seed, "replay", number):
                schedules.append(recipe.schedule(len(batch.masks)))
        images, labels = map(torch.stack, zip(*(self._tensors(batch) for batch, _ in orders), strict=True))
        changed = trainer.train(recipe.batches(schedules, images, labels, self.task.image_shape))
        names = {id(value): name for name, value in named_tensors(self.task.model).items()}
        aliases = {key: names.get(id(value)) for key, value in self.task.model.state_dict(keep_vars=True).items()}
        rounds = []
        for copy, (_, number) in enumerate(orders):
            state = changed(copy)
            trained = {
                key: state[name] if name in state else self.like.before[key].to(self.device)
                for key, name in aliases.items()
            }
            state = Payload(self.task.model, self.defence).defended(
                self.like.before, trained, stream(self.seed, "noise", number)
            )
            rounds.append((self._sent(state), recipe.steps))
        return rounds
