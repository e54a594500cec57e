"""A plan in place of a model's `forward`, so that any training function runs on the engine unchanged.

The function keeps the model's own parameters, optimiser and loss. A call that no plan fits, such as one without
gradients or one of a model with hooks, goes to the model's own `forward`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..core.apart import copied
from ..core.devices import tensor_float
from ..core.recomputing import keeping_activations
from ..core.update import State
from .graphs import IN_A_GRAPH, captured
from .plan import Plan, kernels_name
from .race import Choice, Entrant, race, require_agreement, seconds_of, shapes_of
from .tracing import UnsupportedError, forked_generators, tensors
from .training import plain_gradients, trace_training

PLAIN = "plain autograd"
_MOST_PLANS = 8  # Each is for one shape of batch and one state of the model's switches. Further ones run plainly.
_SETTINGS = {bool, int, float, str, type(None)}


class _Staging:
    """Tensors end to end in one vector, each in its own order of axes. One gather then moves them to or from a row."""

    def __init__(self, like: list[Tensor], positions: list[Tensor]) -> None:
        ends = list(accumulate((value.numel() for value in like), initial=0))
        self._parts = [
            (value.shape, torch.empty_like(value).stride(), start) for value, start in zip(like, ends, strict=False)
        ]
        self.positions = positions[0].new_empty(ends[-1]) if positions else torch.empty(0, dtype=torch.int32)
        """Where each entry of the vector lies in a row."""
        for view, values in zip(self.views(self.positions), positions, strict=True):
            view.copy_(values)

    def views(self, vector: Tensor) -> list[Tensor]:
        return [vector.as_strided(*part) for part in self._parts]


class PlannedModel:
    """One copy's passes, which take their weights from any model like the recorded one."""

    def __init__(self, model: nn.Module, images: Tensor, kernels: bool = True, graphed: bool = False) -> None:
        with keeping_activations():
            recorded = trace_training(model, model, images)
        plan = Plan(recorded.trace, recorded.variables, recorded.trained, 1, images.device, kernels=kernels)
        if kernels:
            plan.require_mostly_kernels()
        self._rows, self._gradients = plan.weights(), plan.gradients()
        self._passes = plan.add_passes("training", self._rows, self._gradients)
        plan.link()
        self.program, self.structure, self.trained = plan.program, recorded.trace.structure, plan.layout.trained
        self._variables, self._counters = list(plan.layout.places), recorded.counters
        self._buffers = [name for name in self._variables if not isinstance(recorded.variables[name], nn.Parameter)]

        def staging(names: list[str]) -> _Staging:
            return _Staging(
                [recorded.variables[name] for name in names], [plan.layout.positions[name] for name in names]
            )

        self._of_buffers, self._of_gradients, given = (
            staging(self._buffers),
            staging(self.trained),
            staging(self._variables),
        )
        count = len(given.positions)
        self._given = images.new_zeros(count + 1)  # The last entry stays zero, and fills the row's padding.
        self._given_views = given.views(self._given)
        self._sources = given.positions.new_full(self._rows.memory.shape[1:], count)
        self._sources[given.positions] = torch.arange(count, dtype=torch.int32, device=images.device)
        self._images = images.detach().clone()
        self._slopes = [images.new_zeros(node.shape, dtype=node.dtype) for node in recorded.trace.outputs]
        steps = (self._forward, self._backward)
        self.steps: Sequence[Callable[[], Any]] = captured(images.device, *steps) if graphed else steps
        self.calls = 0
        self.pending: object | None = None
        """Stands for the forward pass whose activations the plan holds."""

    def _forward(self) -> list[Tensor]:
        torch.index_select(self._given, 0, self._sources, out=self._rows.memory[0])
        return self._passes.forward(self._images[None])

    def _backward(self) -> None:
        self._passes.backward([slope[None] for slope in self._slopes])

    @torch.no_grad()
    def forward(self, images: Tensor, state: State) -> list[Tensor]:
        """The outputs at the parameters and buffers in `state`. The buffers are updated in place."""
        torch._foreach_copy_([self._images, *self._given_views], [images, *(state[name] for name in self._variables)])
        outputs = [values[0].clone() for values in self.steps[0]()]
        if self._buffers:
            updated = self._rows.memory[0].index_select(0, self._of_buffers.positions)
            torch._foreach_copy_([state[name] for name in self._buffers], self._of_buffers.views(updated))
        if self._counters:
            torch._foreach_add_([state[name] for name in self._counters], 1)
        return outputs

    @torch.no_grad()
    def backward(self, slopes: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of the `trained` parameters."""
        torch._foreach_copy_(self._slopes, list(slopes))
        self.steps[1]()
        return self._of_gradients.views(self._gradients.memory[0].index_select(0, self._of_gradients.positions))

    def check(self, model: nn.Module, images: Tensor) -> None:
        """Compare one step with autograd's, under the same random numbers. The model is left as it is."""
        plain = copied(model)
        buffers = {name: value.clone() for name, value in plain.named_buffers()}
        start = {name: value.clone() for name, value in buffers.items()}
        with forked_generators(images.device):
            outputs = self.forward(images, dict(plain.named_parameters()) | buffers)
        with forked_generators(images.device), keeping_activations(), tensor_float(False):
            expected = tensors(plain(images.clone()))
            slopes = [(values.detach() + 1).cos() for values in expected]
            gradients = plain_gradients(plain, expected, slopes)
        require_agreement(*({f"output {at}": values for at, values in enumerate(side)} for side in (outputs, expected)))
        require_agreement(dict(zip(self.trained, self.backward(slopes), strict=True)), gradients)
        changes = (
            {name: values - start[name] for name, values in side} for side in (buffers.items(), plain.named_buffers())
        )
        require_agreement(*changes)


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


def _survey(module: nn.Module, prefix: str, state: State, settings: list[Any]) -> bool:
    """Collect a model's tensors and all that a plan of it rests on. Returns whether it is free of hooks.

    It runs at every step, so it reads the modules' own dictionaries.
    """
    attributes = vars(module)
    settings += [value for value in attributes.values() if type(value) in _SETTINGS]
    settings.append(type(module).__qualname__)
    for name, value in (*attributes["_parameters"].items(), *attributes["_buffers"].items()):
        if value is not None:
            state[prefix + name] = value
            settings += (value.requires_grad, value.shape, value.dtype)
    for name, child in attributes["_modules"].items():
        if child is not None:
            hooks = (child._forward_hooks, child._forward_pre_hooks, child._backward_hooks, child._backward_pre_hooks)
            if any(hooks) or not _survey(child, f"{prefix}{name}.", state, settings):
                return False
    return True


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

    def outputs(self, model: nn.Module, images: Tensor) -> Any:
        """The model's answer from a plan, or None if there is none for it as it is now."""
        state: State = {}
        settings: list[Any] = [images.shape, images.device]
        if not _survey(model, "", state, settings):
            return None
        key = (*settings, *state)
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and _is_plain_training(args[0]):
            outputs = self._planner.outputs(self._model, args[0])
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
