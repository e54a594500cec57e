"""A plan in place of a model's `forward`, so that any training function runs on the engine unchanged.

The function keeps the model's own parameters, optimiser and loss. A call that no plan fits, such as one without
gradients or one of a model with hooks, goes to the model's own `forward`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ...core.apart import copied
from ...core.update import State
from ..graphs import IN_A_GRAPH
from ..plan import kernels_name
from ..race import Choice, Entrant, race, seconds_of, shapes_of
from ..tracing import UnsupportedError, forked_generators
from .one_copy import PlannedModel
from .survey import Survey

PLAIN = "plain autograd"
_MOST_PLANS = 8  # Each is for one shape of batch and one state of the model's switches. Further ones run plainly.


class _Step(torch.autograd.Function):
    """A planned model as one operation, from its trained parameters to its outputs."""

    @staticmethod
    def forward(ctx: Any, planned: PlannedModel, images: Tensor, state: State, *trained: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.planned = planned
        ctx.token = planned.pending = object()
        return tuple(planned.forward(images, state))

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.planned.pending is not ctx.token or torch.is_grad_enabled():
            raise UnsupportedError("the function does not take one plain backward pass after each forward pass")
        if any(slope is None for slope in slopes):  # An optimiser tells a missing gradient from one of zero.
            raise UnsupportedError("the loss leaves out one of the model's outputs")
        ctx.planned.pending = None
        return None, None, None, *ctx.planned.backward(slopes)


class Planner:
    """Makes plans for the copies of one model as they are called, and keeps them from one round to the next."""

    def __init__(self) -> None:
        self._plans: dict[Any, PlannedModel | None] = {}
        self.choice = Choice(PLAIN)
        """Of the first kind of batch."""

    @contextmanager
    def standing_in(self, model: nn.Module) -> Iterator[None]:
        """While it is open, calling the model runs a plan. A backward pass that no plan can take raises an error."""
        if "forward" in vars(model):  # Something else stands in already.
            yield
            return
        model.forward = _Forward(self, model)
        try:
            yield
        finally:
            vars(model).pop("forward", None)

    def _race(self, model: nn.Module, images: Tensor) -> PlannedModel | None:
        device = images.device

        def checked(kernels: bool, graphed: bool) -> PlannedModel:
            with forked_generators(device):
                planned = PlannedModel(copied(model), images, kernels, graphed)
            planned.check(model, images)
            return planned

        def seconds(planned: PlannedModel) -> float:
            with forked_generators(device):
                return seconds_of(lambda: [step() for step in planned.steps], device)

        rivals: list[Entrant[PlannedModel]] = [(kernels_name(device), partial(checked, True, False))]
        if device.type == "cuda":
            names = {kernels_name(device): True, "cuDNN in TF32": False}
            rivals = [(name + IN_A_GRAPH, partial(checked, kernels, True)) for name, kernels in names.items()]
        winner = race(rivals, [], device, seconds, ("one copy", shapes_of(model), tuple(images.shape)), PLAIN)
        if not self._plans:
            self.choice = winner.choice
        return winner.way

    def outputs(self, model: nn.Module, survey: Survey, images: Tensor) -> Any:
        """The model's answer from a plan, or None if there is none for it as it is now."""
        key, state = (survey.key, images.shape, images.device), survey.tensors
        if key not in self._plans and len(self._plans) < _MOST_PLANS:
            self._plans[key] = self._race(model, images)
        if (planned := self._plans.get(key)) is None:
            return None
        planned.calls += 1
        if planned.calls > 1 and planned.calls.bit_count() == 1:  # A model can also depend on what no survey sees.
            planned.check(model, images)
        return planned.structure.unflatten(
            _Step.apply(planned, images, state, *(state[name] for name in planned.trained))
        )


class _Forward:
    """Stands in for one model's `forward`."""

    def __init__(self, planner: Planner, model: nn.Module) -> None:
        self._planner, self._model = planner, model
        self._survey: Survey | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and _is_plain_training(args[0]):
            if self._survey is None or not self._survey.is_current():
                self._survey = Survey(self._model)
            outputs = None if self._survey.has_hooks else self._planner.outputs(self._model, self._survey, args[0])
            if outputs is not None:
                return outputs
        return type(self._model).forward(self._model, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the model gets its own `forward` back."""
        return MethodType(type(self._model).forward, memo[id(self._model)])


def _is_plain_training(images: Any) -> bool:
    return (
        type(images) is Tensor
        and images.dtype == torch.float32
        and images.ndim == 4
        and not images.requires_grad
        and torch.is_grad_enabled()
        and not torch.is_autocast_enabled(images.device.type)
        and not torch._C._are_functorch_transforms_active()
        and not torch.compiler.is_compiling()
    )
