"""A plan for one copy, whose weights stay in a model's own tensors, where any optimiser can reach them."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ...core.apart import copied
from ...core.devices import tensor_float
from ...core.recomputing import keeping_activations
from ...core.update import State
from ..graphs import captured
from ..plan import Plan
from ..race import require_agreement
from ..tracing import forked_generators, tensors
from .recording import plain_gradients, trace_training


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

        of_buffers, self._of_gradients, given = (
            staging(self._buffers),
            staging(self.trained),
            staging(self._variables),
        )
        self._gather = plan.kernels.gather
        self._buffer_positions = of_buffers.positions
        self._updated = images.new_empty(len(of_buffers.positions))
        self._updated_views = of_buffers.views(self._updated)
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
        self._gather(self._given, self._sources, self._rows.memory[0])
        return self._passes.forward(self._images[None])

    def _backward(self) -> None:
        self._passes.backward([slope[None] for slope in self._slopes])

    @torch.no_grad()
    def forward(self, images: Tensor, state: State) -> list[Tensor]:
        """The outputs at the parameters and buffers in `state`. The buffers are updated in place."""
        torch._foreach_copy_([self._images, *self._given_views], [images, *(state[name] for name in self._variables)])
        outputs = [values[0].clone() for values in self.steps[0]()]
        if self._buffers:
            self._gather(self._rows.memory[0], self._buffer_positions, self._updated)
            torch._foreach_copy_([state[name] for name in self._buffers], self._updated_views)
        if self._counters:
            torch._foreach_add_([state[name] for name in self._counters], 1)
        return outputs

    @torch.no_grad()
    def backward(self, slopes: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of the `trained` parameters."""
        torch._foreach_copy_(self._slopes, list(slopes))
        self.steps[1]()
        positions = self._of_gradients.positions
        gradients = self._gather(self._gradients.memory[0], positions, self._given.new_empty(len(positions)))
        return self._of_gradients.views(gradients)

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
