"""What both ways of training on a plan need: a trace that allows for the model's state, and the plain reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from ...core.update import State
from ..tracing import Trace, UnsupportedError, trace

_TORCHS_ATTRIBUTES = {"forward", *vars(nn.Module())}


def named_tensors(model: nn.Module) -> State:
    """The parameters and buffers themselves, each under one name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


@dataclass(frozen=True)
class TrainingTrace:
    """A trace whose `variables` are all floats of a model. Each pass adds 1 to the buffers that count batches."""

    trace: Trace
    variables: State
    trained: list[str]
    counters: list[str]


def _attributes(model: nn.Module) -> bytes:
    """Whatever else the modules keep on themselves."""
    kept = [[item for item in vars(module).items() if item[0] not in _TORCHS_ATTRIBUTES] for module in model.modules()]
    return cloudpickle.dumps(kept)


def trace_training(model: nn.Module, forward: Callable[[Tensor], Any], images: Tensor) -> TrainingTrace:
    """Record `forward`, which runs the model. A plan runs no Python, so the model may keep no state but its buffers."""
    tensors, attributes = named_tensors(model), _attributes(model)
    variables = {name: value for name, value in tensors.items() if value.is_floating_point()}
    integers = {name: value for name, value in tensors.items() if name not in variables}
    if any(value.dtype != torch.float32 for value in variables.values()):
        raise UnsupportedError("the model is not in float32")
    before = {name: value.clone() for name, value in model.named_buffers()}
    try:
        recorded = trace(forward, images, variables.values(), [value for value in integers.values() if not value.ndim])
        counters = [name for name, value in integers.items() if not value.equal(before.get(name, value))]
        is_replaced = list(map(id, named_tensors(model).values())) != list(map(id, tensors.values()))
        if (
            is_replaced
            or _attributes(model) != attributes
            or any(not integers[name].equal(before[name] + 1) for name in counters)
        ):
            raise UnsupportedError("the model keeps values on itself while it runs")
    finally:
        for name, value in before.items():
            tensors[name].copy_(value)
    return TrainingTrace(
        recorded, variables, [name for name, value in variables.items() if value.requires_grad], counters
    )


def plain_gradients(model: nn.Module, outputs: list[Tensor], slopes: list[Tensor] | None = None) -> State:
    """Autograd's gradients of those parameters that have one."""
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    gradients = torch.autograd.grad(outputs, list(trained.values()), slopes, allow_unused=True)
    return {name: gradient for name, gradient in zip(trained, gradients, strict=True) if gradient is not None}
