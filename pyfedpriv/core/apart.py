"""Working apart from the caller: on a copy of its model, and outside its modes of torch."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .plugins import blaming


def copied(model: nn.Module) -> nn.Module:
    """torch will not copy a result of autograd, which weight_norm, pruning and kept activations leave on a module."""
    held = tree_leaves([list(vars(module).values()) for module in model.modules()])
    results = {id(each): each.detach().clone() for each in held if isinstance(each, Tensor) and not each.is_leaf}
    with blaming("The model must be one that copy.deepcopy can copy"):
        return copy.deepcopy(model, results)


@contextmanager
def plain_torch() -> Iterator[None]:
    """With gradients, in float32."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)
