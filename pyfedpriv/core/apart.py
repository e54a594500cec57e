"""Working apart from the caller: on a copy of its model, and outside its modes of torch."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .devices import repeatable
from .plugins import blaming


def copied(model: nn.Module, share_weights: bool = False) -> nn.Module:
    """A deep copy, even if weight_norm, pruning or kept activations left results of autograd, which torch refuses."""
    values = tree_leaves([list(vars(module).values()) for module in model.modules()])
    results = {id(value): value.detach().clone() for value in values if isinstance(value, Tensor) and not value.is_leaf}
    results |= {id(parameter): parameter for parameter in model.parameters() if share_weights}
    with blaming("The model must be one that copy.deepcopy can copy"):
        return copy.deepcopy(model, results)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Compute with gradients, in float32 and repeatably, whatever modes the caller has set."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            repeatable(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)
