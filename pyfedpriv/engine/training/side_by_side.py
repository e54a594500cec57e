"""Training many copies of a model at once, each on batches and at a learning rate of its own."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...core.apart import copied
from ...core.devices import tensor_float
from ...core.task import Task
from ...core.update import State
from ..graphs import IN_A_GRAPH, captured
from ..losses import loss_slopes
from ..plan import Plan, kernels_name
from ..race import Entrant, Winner, race, require_agreement, seconds_of, shapes_of
from ..tracing import UnsupportedError
from .recording import named_tensors, plain_gradients, trace_training

MakeOptimiser = Callable[[list[Tensor]], torch.optim.Optimizer]


class Batches(NamedTuple):
    """One step of every copy, with a first axis of copies. `rate_factors` multiply the optimiser's learning rate."""

    images: Tensor
    labels: Tensor
    rate_factors: Tensor


class Copies(Protocol):
    weights: Tensor
    """A row for each copy, with its trained weights in any order."""

    def restart(self) -> None:
        """Give every copy the model's own weights and buffers."""

    def gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        """Rows like those of the weights. It updates the running statistics."""

    def state(self, copy: int, steps: int) -> State:
        """Those of a copy's parameters and buffers that may have changed."""


class PlannedCopies:
    """Copies that run on our kernels."""

    def __init__(self, task: Task, images: Tensor) -> None:
        self._task = task
        self._recorded = recorded = trace_training(task.model, task.logits, images[0])
        if recorded.trace.draws:
            raise UnsupportedError("a copy's random numbers would depend on its company")
        plan = Plan(recorded.trace, recorded.variables, recorded.trained, len(images), images.device)
        plan.require_mostly_kernels()
        self._rows, self._gradients = plan.weights(), plan.gradients()
        self._passes = plan.add_passes("training", self._rows, self._gradients)
        plan.link()
        self.weights = self._rows.memory[:, : self._gradients.memory.shape[1]]

    def restart(self) -> None:
        self._rows.load(self._recorded.variables)

    def gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        (logits,) = self._passes.forward(images)
        self._passes.backward([loss_slopes(self._task.loss, logits, labels)])
        return self._gradients.memory

    def state(self, copy: int, steps: int) -> State:
        return self._rows.state(copy) | {
            name: self._task.model.get_buffer(name) + steps for name in self._recorded.counters
        }


class VmappedCopies:
    """Copies that run on torch's operations under `vmap`. On a GPU those are cuDNN's grouped convolutions in TF32."""

    def __init__(self, task: Task, images: Tensor) -> None:
        self._task, model = task, copied(task.model)  # A module that is registered twice does not survive the calls.
        self._call = partial(torch.func.functional_call, model)
        self._trained = {name: value.detach() for name, value in task.model.named_parameters() if value.requires_grad}
        self._buffers = {name: value.repeat(len(images), *[1] * value.ndim) for name, value in model.named_buffers()}
        self.weights = images.new_empty((len(images), sum(value.numel() for value in self._trained.values())))

    def restart(self) -> None:
        self.weights.copy_(torch.cat([value.flatten() for value in self._trained.values()]))
        for name, values in self._buffers.items():
            values.copy_(self._task.model.get_buffer(name))

    def _named(self, rows: Tensor) -> State:
        parts = rows.split([value.numel() for value in self._trained.values()], 1)
        return {
            name: part.view(-1, *like.shape) for (name, like), part in zip(self._trained.items(), parts, strict=True)
        }

    def _logits(self, state: State, images: Tensor) -> Tensor:
        model: Any = partial(self._call, state)
        return dataclasses.replace(self._task, model=model).logits(images)

    def gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        rows = self.weights.detach().requires_grad_()
        with tensor_float(True):
            logits = torch.func.vmap(self._logits)(self._named(rows) | self._buffers, images)
            return torch.autograd.grad(logits, rows, loss_slopes(self._task.loss, logits, labels))[0]

    def state(self, copy: int, steps: int) -> State:
        return {name: values[copy].clone() for name, values in (self._named(self.weights) | self._buffers).items()}


class SideBySide:
    """Trains the copies with one optimiser, whose step must treat entries one by one and be linear in its rate.

    Those of SGD, Adam and AdamW are. So each copy takes a step at the common rate, and then its own multiple of it.
    """

    def __init__(self, copies: Copies, optimiser: MakeOptimiser, like: Batches, graphed: bool = False) -> None:
        self._copies = copies
        self.count = len(like.images)
        self._batches = Batches(*(values.clone() for values in like))
        self._stepped = torch.zeros_like(copies.weights, memory_format=torch.contiguous_format)
        self._optimiser = optimiser([self._stepped])
        copies.restart()
        self.step = captured(like.images.device, self._step)[0] if graphed else self._step

    def _step(self) -> None:
        images, labels, rate_factors = self._batches
        self._stepped.grad = self._copies.gradients(images, labels)
        self._stepped.copy_(self._copies.weights)
        self._optimiser.step()
        self._copies.weights.lerp_(self._stepped, rate_factors[:, None])

    def train(self, steps: Iterable[Batches]) -> Callable[[int], State]:
        """One round from the model's own weights. Returns a function from a copy's number to what changed in it.

        The batches may be for fewer copies than there is room for.
        """
        self._copies.restart()
        for values in self._optimiser.state[self._stepped].values():
            values.zero_()
        taken = 0
        for batches in steps:
            for slot, values in zip(self._batches, batches, strict=True):
                slot[: len(values)] = values
            self.step()
            taken += 1
        return partial(self._copies.state, steps=taken)


@tensor_float(False)
def _plain_changes(task: Task, images: Tensor, labels: Tensor) -> tuple[State, State]:
    """What a step of SGD at a rate of 1 takes from the parameters, and the buffers that it leaves."""
    task = dataclasses.replace(task, model=copied(task.model))
    gradients = plain_gradients(task.model, [task.loss(task.logits(images), labels)])
    return gradients, dict(task.model.named_buffers())


def _checked(
    kind: Callable[[Task, Tensor], Copies], task: Task, optimiser: MakeOptimiser, like: Batches, graphed: bool
) -> SideBySide:
    copies, start = kind(task, like.images), named_tensors(task.model)
    copies.restart()
    gradients = copies.gradients(like.images, like.labels)
    copies.weights.copy_(gradients)
    state = copies.state(-1, 1)
    expected, buffers = _plain_changes(task, like.images[-1], like.labels[-1])
    require_agreement({name: value for name, value in state.items() if start[name].requires_grad}, expected)
    require_agreement(
        {name: state.get(name, start[name]) - start[name] for name in buffers},
        {name: value - start[name] for name, value in buffers.items()},
    )
    return SideBySide(copies, optimiser, like, graphed)


def side_by_side(task: Task, optimiser: MakeOptimiser, like: Batches) -> Winner[SideBySide]:
    """The fastest way to train copies of the task's model on batches `like` these. Without one, train them in turn."""
    device = like.images.device
    kinds: dict[str, Callable[[Task, Tensor], Copies]] = {kernels_name(device): PlannedCopies}
    if device.type == "cuda":  # On a CPU, `vmap` is slower than one copy after another.
        kinds["cuDNN in TF32"] = VmappedCopies

    def entrants(graphed: bool) -> list[Entrant[SideBySide]]:
        return [
            (f"side by side with {name}{IN_A_GRAPH * graphed}", partial(_checked, kind, task, optimiser, like, graphed))
            for name, kind in kinds.items()
        ]

    rivals, fallbacks = (entrants(True), entrants(False)) if device.type == "cuda" else (entrants(False), [])
    job = ("side by side", shapes_of(task.model), tuple(like.images.shape))
    return race(rivals, fallbacks, device, lambda way: seconds_of(way.step, device), job, "plain autograd")
