"""Running an unchanged model in torch, on a batch whose images each have weights and statistics of their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .grouped import convolve
from .switches import RULES, Switches
from .tracing import UnsupportedError


class PerCopy(TorchFunctionMode):
    """Replaces torch's functions by the rules below, which take the same arguments.

    `weights` maps the id of a parameter to its (copies, ...) stand-in. Other operations run as they are, which is
    right unless they mix the batch: the check against the reference catches those.
    """

    def __init__(self, weights: dict[int, Tensor], switches: Switches, copies: int) -> None:
        super().__init__()
        self._weights, self._switches, self._copies = weights, switches, copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if rule := _RULES.get(func):
            x = args[0] if args else kwargs["input"]
            if x.dtype != torch.float32 or x.shape[:1] != (self._copies,) or id(x) in self._weights:
                raise UnsupportedError(f"{func.__name__} gets something other than a float32 batch of copies")
            return rule(self, *args, **kwargs)
        if switch := RULES.get(func):
            return switch(self._switches, *args, **kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and any(id(value) in self._weights for value in tree_leaves((args, kwargs))):
            raise UnsupportedError(f"a parameter is used in {func.__name__}")
        return result

    def _own(self, value: Tensor) -> Tensor:
        copy_weights = self._weights.get(id(value))
        return value.expand(self._copies, *value.shape) if copy_weights is None else copy_weights

    def _optional(self, value: Tensor | None) -> Tensor | None:
        return None if value is None else self._own(value)

    def _affine(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        x = x if weight is None else x * self._own(weight).reshape(shape)
        return x if bias is None else x + self._own(bias).reshape(shape)

    def conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        return convolve(input, self._own(weight), self._optional(bias), stride, padding, dilation, groups)

    def conv_transpose2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        weights, biases = self._own(weight), self._optional(bias)
        return convolve(input, weights, biases, stride, padding, dilation, groups, output_padding)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        output = input.reshape(self._copies, -1, input.shape[-1]) @ self._own(weight).mT
        return self._affine(output, None, bias, (self._copies, 1, -1)).reshape(*input.shape[:-1], -1)

    def group_norm(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        shape = (*input.shape[:2], *[1] * (input.ndim - 2))
        return self._affine(functional.group_norm(input, num_groups, eps=eps), weight, bias, shape)

    def batch_norm(
        self,
        input: Tensor,
        running_mean: Any = None,
        running_var: Any = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if training:
            return self.group_norm(input, input.shape[1], weight, bias, eps)
        # With stored statistics it is one scale and one shift, and so a single pass over the input.
        scale = (running_var + eps).rsqrt() * (1 if weight is None else self._own(weight))
        shift = (0 if bias is None else self._own(bias)) - running_mean * scale
        pixels = (..., *[None] * (input.ndim - 2))
        return torch.addcmul(shift[pixels], input, scale[pixels])

    def instance_norm(self, input: Tensor, *args: Any, use_input_stats: bool = True, **kwargs: Any) -> Tensor:
        kwargs["training"] = use_input_stats
        return self.batch_norm(input, *args, **kwargs)

    def layer_norm(
        self,
        input: Tensor,
        normalized_shape: list[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        shape = (self._copies, *[1] * (input.ndim - 1 - len(normalized_shape)), *normalized_shape)
        return self._affine(functional.layer_norm(input, normalized_shape, eps=eps), weight, bias, shape)

    def prelu(self, input: Tensor, weight: Tensor) -> Tensor:
        return self._switches.leaky_relu(input, self._own(weight).reshape(self._copies, -1, *[1] * (input.ndim - 2)))


_RULES: dict[Any, Callable[..., Tensor]] = {
    functional.conv2d: PerCopy.conv2d,
    functional.conv_transpose2d: PerCopy.conv_transpose2d,
    functional.linear: PerCopy.linear,
    functional.group_norm: PerCopy.group_norm,
    functional.batch_norm: PerCopy.batch_norm,
    functional.instance_norm: PerCopy.instance_norm,
    functional.layer_norm: PerCopy.layer_norm,
    functional.prelu: PerCopy.prelu,
}
