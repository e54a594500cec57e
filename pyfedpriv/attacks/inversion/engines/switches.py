"""ReLU and max-pool, with their choices recorded in one forward pass and replayed in the next.

Their gradients jump where a choice changes. A second derivative ignores the jumps, but a finite difference divides
them by its step and is left with noise. With the choices fixed, the network is smooth between the two passes.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class _Gate(torch.autograd.Function):
    """x where `pattern` is positive, else 0."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pattern: Tensor, inplace: bool) -> Tensor:
        ctx.save_for_backward(pattern)
        if not inplace:
            return torch.ops.aten.threshold_backward(x, pattern, 0)
        ctx.mark_dirty(x)
        return torch.ops.aten.threshold_backward.grad_input(x, pattern, 0, grad_input=x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return torch.ops.aten.threshold_backward(gradient, ctx.saved_tensors[0], 0), None, None


class Switches:
    """Records choices, and then replays them. The methods are like their namesakes in `torch.nn.functional`."""

    def __init__(self) -> None:
        self._choices: deque[Tensor] = deque()
        self._replaying = False

    def record(self) -> None:
        self._choices.clear()
        self._replaying = False

    def replay(self) -> None:
        self._replaying = True

    def _choice(self, choose: Callable[[], Tensor]) -> Tensor:
        if self._replaying:
            return self._choices.popleft()
        self._choices.append(choose())
        return self._choices[-1]

    def relu(self, input: Tensor, inplace: bool = False) -> Tensor:
        if self._replaying:
            return _Gate.apply(input, self._choices.popleft(), inplace)
        output = functional.relu(input, inplace)
        self._choices.append(output.detach())
        return output

    def leaky_relu(self, input: Tensor, negative_slope: float | Tensor = 0.01, inplace: bool = False) -> Tensor:
        output = torch.where(self._choice(lambda: input > 0), input, input * negative_slope)
        return input.copy_(output) if inplace else output

    def hardtanh(self, input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
        output = torch.where(self._choice(lambda: input > min_val), input, min_val)
        output = torch.where(self._choice(lambda: input < max_val), output, max_val)
        return input.copy_(output) if inplace else output

    def max_pool2d(
        self,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        geometry = (kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
        indices = self._choice(lambda: functional.max_pool2d_with_indices(input.detach(), *geometry)[1])
        output = input.flatten(2).gather(2, indices.flatten(2)).view(indices.shape)
        return (output, indices) if return_indices else output
