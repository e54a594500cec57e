"""Running the calls that we have no kernels for in torch, each under an autograd graph of its own.

A call was recorded for one copy, and `vmap` takes it through all of them.
"""

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from ..kernels.operands import resolved
from .parameters import Rows, flattened
from .per_sample import SampleGradients
from .switches import CallSwitches
from .tracing import Call, Node, UnsupportedError, tensors

_MOST_PER_SAMPLE = 2**18  # Entries of a variable. Here each image's gradient is computed whole, wanted or not.


class Slot:
    """Holds a node of all copies as one of torch's tensors while the program runs, and collects its gradient."""

    def __init__(self) -> None:
        self.value = torch.empty(0)
        self._gradient: Tensor | None = None

    def add_gradient(self, gradient: Tensor) -> None:
        self._gradient = gradient if self._gradient is None else self._gradient + gradient

    def take_gradient(self) -> Tensor:
        gradient, self._gradient = self._gradient, None
        return torch.zeros_like(self.value) if gradient is None else gradient


class TorchCall:
    """One call in one pair of passes.

    Only the `differentiated` nodes get gradients. With `keeps_choices`, a ReLU or a pooling records its choices, or
    follows those of `replayed`.
    """

    def __init__(
        self,
        call: Call,
        slots: dict[Node, Slot],
        differentiated: Collection[Node],
        weights: Rows,
        gradients: Rows | SampleGradients | None,
        keeps_choices: bool,
        replayed: "TorchCall | None",
    ) -> None:
        layout = weights.layout
        self._function, self._in_place, self._copies = call.function, call.in_place, weights.copies
        self._leaves, self._structure = tree_flatten((call.args, call.kwargs))
        self._nodes = list(dict.fromkeys(call.inputs))
        self._inputs = [(slots[node], node in differentiated and node.dtype.is_floating_point) for node in self._nodes]
        self._outputs = [slots[node] for node in call.outputs]
        self._variables = list({id(value): value for value in call.tensors if layout.name(value)}.values())
        self._values = [weights.address(value, flattened) for value in self._variables]
        self._results = [
            gradients.address(value, flattened) if gradients and layout.is_trained(value) else None
            for value in self._variables
        ]
        self.accumulates: set[str] = set()
        """The variables whose gradients a call that runs earlier in the backward pass has already written."""
        self._names = [layout.name(value) for value in self._variables]
        self._samples = 1
        if isinstance(gradients, SampleGradients) and any(result is not None for result in self._results):
            self._samples = gradients.batch
            if any(node.shape[:1] != (self._samples,) for node in (*self._nodes, *call.outputs)) or not self._nodes:
                raise UnsupportedError(f"{call.function.__name__} does not take the images one by one")
            if any(value.numel() > _MOST_PER_SAMPLE for value in self._variables):
                raise UnsupportedError(f"there is no kernel for the large weights of {call.function.__name__}")
        self._keeps_choices, self._replayed = keeps_choices, replayed
        self._choices: list[Tensor] = []
        self._sources: list[Tensor] = []

    @property
    def written(self) -> set[str]:
        return {name for name, result in zip(self._names, self._results, strict=True) if result is not None}

    def _one_copy(self, operands: list[Tensor], choices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        given = dict(zip(map(id, (*self._nodes, *self._variables)), operands, strict=True))
        if self._in_place:
            given |= {id(node): given[id(node)].clone() for node in self._nodes}
        args, kwargs = self._structure.unflatten([given.get(id(leaf), leaf) for leaf in self._leaves])
        switches = CallSwitches(choices if self._replayed else None) if self._keeps_choices else None
        with switches or nullcontext():
            result = self._function(*args, **kwargs)
        return tensors(result), list(switches.choices) if switches else []

    def _variable(self, like: Tensor, values: Any, differentiated: bool) -> tuple[Tensor, int | None]:
        """A variable's values, and their axis of copies."""
        rows = resolved(values)[..., : like.numel()].data  # Else autograd would mind a change to its neighbours.
        if differentiated or (rows.ndim == 2 and self._samples > 1):
            rows = rows.expand(self._copies, -1)
            rows = rows.repeat_interleave(self._samples, 0) if self._samples > 1 else rows
        return rows.view(*rows.shape[:-1], *like.shape).requires_grad_(differentiated), 0 if rows.ndim == 2 else None

    @torch.enable_grad()
    def forward(self) -> None:
        inputs = [slot.value.detach().requires_grad_(differentiated) for slot, differentiated in self._inputs]
        variables = [
            self._variable(like, values, result is not None)
            for like, values, result in zip(self._variables, self._values, self._results, strict=True)
        ]
        self._sources = inputs + [values for values, _ in variables]
        if self._samples > 1:  # Each image becomes a copy with a batch of one.
            inputs = [values.flatten(0, 1)[:, None] for values in inputs]
        operands = inputs + [values for values, _ in variables]
        axes = [0] * len(inputs) + [axis for _, axis in variables]
        choices = self._replayed._choices if self._replayed else []
        if self._copies * self._samples == 1 or 0 not in axes:
            alone = [value if axis is None else value[0] for value, axis in zip(operands, axes, strict=True)]
            results, self._choices = self._one_copy(alone, choices)
            outputs = [value.expand(self._copies, *value.shape) for value in results]
        else:
            outputs, self._choices = torch.func.vmap(self._one_copy, (axes, 0), randomness="different")(
                operands, choices
            )
        for slot, value in zip(self._outputs, outputs, strict=True):
            slot.value = value[:, 0].unflatten(0, (self._copies, -1)) if self._samples > 1 else value

    def backward(self) -> None:
        taken = [(slot.value, slot.take_gradient()) for slot in self._outputs]
        slopes = {value: gradient for value, gradient in taken if value.requires_grad}
        sources = [source for source in self._sources if source.requires_grad]
        gradients = {source: torch.zeros_like(source) for source in sources if not slopes}
        if slopes:
            computed = torch.autograd.grad(list(slopes), sources, list(slopes.values()), materialize_grads=True)
            gradients = dict(zip(sources, computed, strict=True))
        for (slot, differentiated), source in zip(self._inputs, self._sources, strict=False):
            if differentiated:
                slot.add_gradient(gradients[source])
        for name, result, source in zip(self._names, self._results, self._sources[len(self._inputs) :], strict=True):
            if result is not None:
                values = gradients[source].reshape(self._copies, self._samples, -1)
                rows = resolved(result).unflatten(1, (self._samples, -1))[..., : values.shape[2]]
                rows.add_(values) if name in self.accumulates else rows.copy_(values)
