"""ReLU and max-pool, with their choices recorded in one forward pass and replayed in the next.

Their gradients jump where a choice changes. A second derivative ignores the jumps, but a finite difference divides
them by its step and is left with noise. With the choices fixed, the network is smooth between the two passes.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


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
        self.choices: deque[Tensor] = deque()
        self._replaying = False

    def record(self) -> None:
        self.choices.clear()
        self._replaying = False

    def replay(self) -> None:
        self._replaying = True

    def _choice(self, choose: Callable[[], Tensor]) -> Tensor:
        if self._replaying:
            return self.choices.popleft()
        self.choices.append(choose())
        return self.choices[-1]

    def relu(self, input: Tensor, inplace: bool = False) -> Tensor:
        if self._replaying:
            return _Gate.apply(input, self.choices.popleft(), inplace)
        output = functional.relu(input, inplace)
        self.choices.append(output.detach())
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

    def prelu(self, input: Tensor, weight: Tensor) -> Tensor:
        return self.leaky_relu(input, weight.reshape(-1, *[1] * (input.ndim - 2)))


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(
        [functional.relu, torch.relu, Tensor.relu], lambda self, *args, **kwargs: self.relu(*args, **kwargs)
    ),
    **dict.fromkeys([torch.relu_, Tensor.relu_], lambda self, input: self.relu(input, inplace=True)),
    **dict.fromkeys([functional.max_pool2d, functional.max_pool2d_with_indices, torch.max_pool2d], Switches.max_pool2d),
    functional.leaky_relu: Switches.leaky_relu,
    functional.hardtanh: Switches.hardtanh,
    functional.relu6: partial(Switches.hardtanh, min_val=0.0, max_val=6.0),
}


class CallSwitches(TorchFunctionMode, Switches):
    """The switches of a single call, as a mode that `vmap` can run. It replays the `choices`, or else records them."""

    def __init__(self, choices: Sequence[Tensor] | None) -> None:
        TorchFunctionMode.__init__(self)
        Switches.__init__(self)
        self.choices.extend(choices or ())
        self._replaying = choices is not None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = Switches.prelu if func is functional.prelu else RULES.get(func)
        return rule(self, *args, **(kwargs or {})) if rule else func(*args, **(kwargs or {}))

    def relu(self, input: Tensor, inplace: bool = False) -> Tensor:
        return self.leaky_relu(input, 0.0, inplace)
