"""Each image's own part of a batch's weight gradients, from one backward pass.

Only a corner of each layer is computed: its first `CHANNELS` inputs and outputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode

from ...core.update import State
from .constants import CHANNELS


def _convolution(fine: Tensor, coarse: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> Tensor:
    """Each image's weight gradient, as one convolution in which every image is a group."""
    count, groups, kernel = len(fine), fine.shape[1] // weight.shape[1], weight.shape[2:]
    if groups == 1:
        fine, coarse = fine[:, :CHANNELS], coarse[:, :CHANNELS]
    if isinstance(padding, str):
        reach = np.multiply(dilation, np.subtract(kernel, 1)) * (padding == "same")
        fine, padding = functional.pad(fine, [int(r + end) // 2 for r in reach[::-1] for end in (0, 1)]), 0
    shape = (count * coarse.shape[1], fine.shape[1] // groups, *kernel)
    found = conv2d_weight(
        fine.flatten(0, 1)[None], shape, coarse.flatten(0, 1)[None], stride, padding, dilation, count * groups
    )
    return found.unflatten(0, (count, -1))[:, :CHANNELS, :CHANNELS]


def _conv2d(
    gradient: Tensor, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    return _convolution(input, gradient, weight, stride, padding, dilation)


def _conv_transpose2d(
    gradient: Tensor, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Tensor:  # fmt: skip
    return _convolution(gradient, input, weight, stride, padding, dilation)


def _linear(gradient: Tensor, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    return torch.einsum("n...o,n...i->noi", gradient[..., :CHANNELS], input[..., :CHANNELS])


_RULES: dict[Any, Callable[..., Tensor]] = {
    functional.conv2d: _conv2d,
    functional.conv_transpose2d: _conv_transpose2d,
    functional.linear: _linear,
}
_NORMS = (functional.batch_norm, functional.group_norm)


def _weight(rule: Callable[..., Tensor], arguments: list[Any], named: dict[str, Any], gradient: Tensor) -> Tensor:
    return rule(gradient, *arguments, **named)


def _by_channel(gradient: Tensor) -> Tensor:
    return gradient[:, :CHANNELS].reshape(len(gradient), min(CHANNELS, gradient.shape[1]), -1).sum(2)


def corner(weight: Tensor) -> Tensor:
    """The part of a weight, or of a bias, that is computed."""
    return (weight[:CHANNELS, :CHANNELS] if weight.ndim > 1 else weight[:CHANNELS]).flatten()


class ImageGradients(TorchFunctionMode):
    """Collects each image's part of the gradients of the named parameters. The model itself runs unchanged.

    It reads the weights of convolutions and linear layers. With `offsets` it also reads biases, and the scales of
    BatchNorm and GroupNorm. Those are few, but they move far, and so stand out from a defence's noise.
    """

    def __init__(self, names: dict[int, str], images: int, offsets: bool = False) -> None:
        super().__init__()
        self._names, self._images, self._offsets = names, images, offsets
        self.gradients: State = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, kwargs = func(*args, **(kwargs or {})), kwargs or {}
        rules: list[tuple[Any, Callable[[Tensor], Tensor]]] = []
        if func in _RULES and len(args) > 1:
            rules.append((args[1], partial(_weight, _RULES[func], [args[0].detach(), *args[1:]], kwargs)))
            if self._offsets and func is not functional.linear and len(args) > 2:
                rules.append((args[2], _by_channel))
        elif self._offsets and func in _NORMS and (scale := kwargs.get("weight")) is not None:
            with torch.no_grad():
                plain = func(*args, **kwargs | {"weight": None, "bias": None})
            rules += [(scale, lambda gradient: _by_channel(gradient * plain)), (kwargs.get("bias"), _by_channel)]
        if (rules := [rule for rule in rules if id(rule[0]) in self._names]) and len(output) == self._images:
            if not output.requires_grad:  # The backward pass ends here, and computes no shared weight gradient.
                output = output + output.new_zeros((), requires_grad=True)
            output.register_hook(partial(self._collect, rules))
        return output

    def _collect(self, rules: list[tuple[Tensor, Callable[[Tensor], Tensor]]], gradient: Tensor) -> None:
        while rules:  # Emptied, so that each layer's input is freed as the backward pass goes.
            parameter, rule = rules.pop()
            name = self._names[id(parameter)]
            self.gradients[name] = rule(gradient).flatten(1) + self.gradients.get(name, 0)
