"""The slopes of `errors . outputs` in a model's weights and images, for copies with weights of their own.

Weights are flat rows, with the moved tensors one after another. Images and errors have a first axis of copies, and a
second of the batch.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...core.task import Task
from ...core.update import State
from ...engine.passes import Passes
from ...engine.plan import Plan, kernels_name
from ...engine.race import Choice, race, require_agreement
from ...engine.switches import CallSwitches
from ...engine.tracing import trace

AUTOGRAD = "autograd"


class Response(NamedTuple):
    """The model's outputs, and the slopes in the images."""

    outputs: Tensor
    in_images: Tensor


class Slopes(Protocol):
    def at(self, weights: Tensor, images: Tensor, errors: Tensor) -> tuple[Tensor, Response]:
        """The slopes in the weights, and the response."""

    def near(self, weights: Tensor, images: Tensor, errors: Tensor) -> Response:
        """The response at weights near the last, with ReLU and pooling choosing as they did there."""


class TorchSlopes:
    """One copy after another, by autograd. It serves any model, and is the reference."""

    def __init__(self, task: Task, moved: State) -> None:
        self._task, self._moved, self._choices = task, moved, dict[int, Any]()

    def _outputs(self, weights: Tensor, images: Tensor, replaying: bool) -> Tensor:
        outputs, sizes = [], [like.numel() for like in self._moved.values()]
        for copy, (row, batch) in enumerate(zip(weights, images, strict=True)):
            parts = zip(self._moved.items(), row.split(sizes), strict=True)
            with CallSwitches(self._choices[copy] if replaying else None) as switches:
                outputs.append(self._task.logits(batch, {name: part.view_as(like) for (name, like), part in parts}))
            self._choices[copy] = switches.choices
        return torch.stack(outputs)

    @torch.enable_grad()
    def at(self, weights: Tensor, images: Tensor, errors: Tensor) -> tuple[Tensor, Response]:
        variables = [values.detach().requires_grad_() for values in (weights, images)]
        outputs = self._outputs(variables[0], variables[1], False)
        in_weights, in_images = torch.autograd.grad(outputs, variables, errors, materialize_grads=True)
        return in_weights, Response(outputs.detach(), in_images)

    @torch.enable_grad()
    def near(self, weights: Tensor, images: Tensor, errors: Tensor) -> Response:
        outputs = self._outputs(weights, images := images.detach().requires_grad_(), True)
        return Response(outputs.detach(), torch.autograd.grad(outputs, images, errors)[0])


class PlannedSlopes:
    """All copies at once, on the engine's kernels."""

    def __init__(self, task: Task, moved: State, images: Tensor) -> None:
        plan = Plan(trace(task.logits, images[0], moved.values()), moved, moved, len(images), images.device)
        plan.require_mostly_kernels()
        self._weights, self._gradients = plan.weights(), plan.gradients()
        self._first = plan.add_passes("first", self._weights, self._gradients, to_images=True, keeps_choices=True)
        self._second = plan.add_passes("moved", self._weights, None, to_images=True, replayed=self._first)
        plan.link()
        self._weights.load(moved)
        self._places = torch.cat([plan.layout.positions[name].flatten() for name in moved]).long()

    def _response(self, passes: Passes, weights: Tensor, images: Tensor, errors: Tensor) -> Response:
        for row, values in zip(self._weights.memory, weights, strict=True):
            row.index_copy_(0, self._places, values)
        outputs = passes.forward(images)[0].clone()
        in_images = passes.backward([errors])
        assert in_images is not None
        return Response(outputs, in_images.clone())

    def at(self, weights: Tensor, images: Tensor, errors: Tensor) -> tuple[Tensor, Response]:
        response = self._response(self._first, weights, images, errors)
        return torch.stack([row.index_select(0, self._places) for row in self._gradients.memory]), response

    def near(self, weights: Tensor, images: Tensor, errors: Tensor) -> Response:
        return self._response(self._second, weights, images, errors)


def choose_slopes(task: Task, moved: State, weights: Tensor, images: Tensor, errors: Tensor) -> tuple[Slopes, Choice]:
    """The engine if it agrees with autograd on the first copy of these, and otherwise autograd."""
    reference = TorchSlopes(task, moved)

    def planned() -> Slopes:
        slopes = PlannedSlopes(task, moved, images)
        found, response = slopes.at(weights, images, errors)
        expected, exact = reference.at(weights[:1], images[:1], errors[:1])
        require_agreement(
            {"the weights": found[:1], "the images": response.in_images[:1]},
            {"the weights": expected, "the images": exact.in_images},
        )
        return slopes

    winner = race([], [(kernels_name(images.device), planned)], images.device, lambda _: 0, None, AUTOGRAD)
    return winner.way or reference, winner.choice
