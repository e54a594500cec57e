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


def corner(weight: Tensor) -> Tensor:
    return weight[:CHANNELS, :CHANNELS].flatten()


class ImageGradients(TorchFunctionMode):
    """Collects each image's part of the gradients of the named weights. The model itself runs unchanged."""

    def __init__(self, names: dict[int, str], images: int) -> None:
        super().__init__()
        self._names, self._images = names, images
        self.gradients: State = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in _RULES and len(args) > 1 and id(args[1]) in self._names and len(output) == self._images:
            if not output.requires_grad:  # The backward pass ends here, and computes no shared weight gradient.
                output = output + output.new_zeros((), requires_grad=True)
            rule = partial(_RULES[func], **(kwargs or {}))
            output.register_hook(partial(self._collect, rule, [args[0].detach(), *args[1:]]))
        return output

    def _collect(self, rule: Callable[..., Tensor], arguments: list[Any], gradient: Tensor) -> None:
        name = self._names[id(arguments[1])]
        self.gradients[name] = rule(gradient, *arguments).flatten(1) + self.gradients.get(name, 0)
        arguments.clear()
