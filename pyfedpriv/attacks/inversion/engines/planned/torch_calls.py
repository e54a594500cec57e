"""Running the calls that we have no kernels for in torch, each under an autograd graph of its own."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..per_prior import PerPrior
from ..switches import Switches
from .parameters import Parameters
from .tracing import Call, Node, tensors


class Slot:
    """Holds a node as one of torch's tensors while the program runs, and collects its gradient."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.value = torch.empty(0)
        self._gradient: Tensor | None = None

    def add_gradient(self, gradient: Tensor) -> None:
        self._gradient = gradient if self._gradient is None else self._gradient + gradient

    def take_gradient(self) -> Tensor:
        """The gradient, after which the slot is empty."""
        gradient, self._gradient, self.value = self._gradient, None, torch.empty(0)
        return torch.zeros(self._node.shape, dtype=self._node.dtype) if gradient is None else gradient


class TorchCall:
    """One call in one pair of passes, with each prior's own parameters."""

    def __init__(
        self, call: Call, slots: dict[Node, Slot], parameters: Parameters, switches: Switches, moved: bool, priors: int
    ) -> None:
        self._call, self._switches, self._moved, self._priors = call, switches, moved, priors
        self._inputs = {node: slots[node] for node in call.inputs}
        self._outputs = [slots[node] for node in call.outputs]
        self._weights = [value for value in tensors((call.args, call.kwargs)) if parameters.is_matched(value)]
        self._values = [parameters.values(weight, torch.flatten, moved) for weight in self._weights]
        self._rows = [] if moved else [parameters.gradient(weight) for weight in self._weights]
        self._graph: Any = None

    def forward(self) -> None:
        call = self._call
        leaves = {node: slot.value.detach() for node, slot in self._inputs.items()}
        for leaf in leaves.values():
            leaf.requires_grad_(leaf.is_floating_point())
        own = [
            values().unflatten(-1, weight.shape).expand(self._priors, *weight.shape).requires_grad_(not self._moved)
            for weight, values in zip(self._weights, self._values, strict=True)
        ]
        given = {node: leaf.clone() if call.in_place else leaf for node, leaf in leaves.items()}
        args, kwargs = tree_map_only(Node, given.__getitem__, (call.args, call.kwargs))
        with PerPrior(dict(zip(map(id, self._weights), own, strict=True)), self._switches, self._priors):
            result = call.function(*args, **kwargs)
        for slot, value in zip(self._outputs, tensors(result), strict=True):
            slot.value = value
        self._graph = {self._inputs[node]: leaf for node, leaf in leaves.items() if leaf.requires_grad}, own

    def backward(self) -> None:
        (leaves, own), self._graph = self._graph, None
        taken = [(slot.value, slot.take_gradient()) for slot in self._outputs]
        if not (slopes := {value: gradient for value, gradient in taken if value.requires_grad}):
            return
        sources = [*leaves.values(), *own[: len(self._rows)]]
        gradients = torch.autograd.grad(list(slopes), sources, list(slopes.values()), materialize_grads=True)
        for slot, gradient in zip(leaves, gradients, strict=False):
            slot.add_gradient(gradient)
        for rows, gradient in zip(self._rows, gradients[len(leaves) :], strict=True):
            rows().copy_(gradient.reshape(self._priors, -1))
