"""A loss for each copy."""

from collections.abc import Callable

import torch
from torch import Tensor

_MOST_IN_TURN = 4  # Copies. For more, `vmap` is quicker than a loop.


def loss_slopes(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, labels: Tensor) -> Tensor:
    """The gradient of each copy's loss in its logits. Both tensors have a first axis of copies."""
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        if len(logits) <= _MOST_IN_TURN:
            losses = torch.stack([loss(*batch) for batch in zip(logits, labels, strict=True)])
        else:
            losses = torch.func.vmap(loss)(logits, labels)
        return torch.autograd.grad(losses.sum(), logits)[0]
