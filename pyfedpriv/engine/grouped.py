"""Differentiable convolutions with weights per copy, as torch's grouped convolutions."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from ..core.devices import tensor_float

Pair = tuple[int, int]


class GroupedConvolution:
    """The three products of a convolution. Each copy becomes a group, unless all share weights.

    A convolution leads down from a fine image to a coarse one, and a transposed convolution up again. Each is the
    other's input gradient. Weights are (copies, coarse channels, fine channels, height, width).
    """

    def __init__(
        self,
        fine: tuple[int, ...],
        coarse: tuple[int, ...],
        kernel: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        groups: int,
    ) -> None:
        self._weight_shape = (coarse[0], fine[0] // groups, *kernel)
        self._geometry, self._groups = (stride, padding, dilation), groups
        self._left_over = [
            f - ((c - 1) * s - 2 * p + d * (k - 1) + 1)
            for f, c, k, s, p, d in zip(fine[1:], coarse[1:], kernel, *self._geometry, strict=True)
        ]

    def down(self, fine: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._product(fine, weights, bias, False, [0, 0])

    def up(self, coarse: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._product(coarse, weights, bias, True, self._left_over)

    def _product(self, x: Tensor, weights: Tensor, bias: Tensor | None, transposed: bool, extra: list[int]) -> Tensor:
        apart = 1 if weights.stride(0) == 0 else len(x)
        result = torch.convolution(
            x.reshape(len(x) // apart, -1, *x.shape[2:]),
            weights[:apart].flatten(0, 1),
            None,
            *self._geometry,
            transposed,
            extra,
            self._groups * apart,
        )
        # Not a view, which a model could not change in place.
        result = torch.ops.aten._unsafe_view(result.contiguous(), (len(x), -1, *result.shape[2:]))
        return result if bias is None else result.add_(bias[:, :, None, None])

    def weight_gradient(self, fine: Tensor, coarse: Tensor) -> Tensor:
        copies, shape = len(fine), self._weight_shape
        with tensor_float(True):  # The only product that stays out of the finite difference.
            result = conv2d_weight(
                fine.flatten(0, 1)[None],
                (copies * shape[0], *shape[1:]),
                coarse.flatten(0, 1)[None],
                *self._geometry,
                self._groups * copies,
            )
        return result.reshape(copies, *shape)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        plan: GroupedConvolution,
        transposed: bool,
    ) -> Tensor:
        ctx.plan, ctx.transposed = plan, transposed
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights)
        return (plan.up if transposed else plan.down)(x, weights, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights), plan, needs = ctx.saved_tensors, ctx.plan, ctx.needs_input_grad
        gradient = gradient.contiguous()
        back, images = (plan.down, (gradient, x)) if ctx.transposed else (plan.up, (x, gradient))
        return (
            back(gradient, weights) if needs[0] else None,
            plan.weight_gradient(*images) if needs[1] else None,
            gradient.sum((2, 3)) if needs[2] else None,
            None,
            None,
        )


def pair(value: Any) -> Pair:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values[0], values[-1]


def convolve(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    output_padding: Any = None,
) -> Tensor:
    """`conv2d`, or with an output padding `conv_transpose2d`, for weights and bias with a leading axis of copies."""
    kernel, stride, dilation = pair(weights.shape[3:]), pair(stride), pair(dilation)
    reach = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
    if padding == "same":
        padding = [r // 2 for r in reach]
        if any(r % 2 for r in reach):
            x = torch.nn.functional.pad(x, (0, reach[1] % 2, 0, reach[0] % 2))
    padding = pair(0 if padding == "valid" else padding)
    axes = list(zip(x.shape[2:], reach, stride, padding, strict=True))
    if transposed := output_padding is not None:
        sides = [(n - 1) * s - 2 * p + r + 1 + o for (n, r, s, p), o in zip(axes, pair(output_padding), strict=True)]
        fine, coarse = (weights.shape[2] * groups, *sides), tuple(x.shape[1:])
    else:
        fine, coarse = tuple(x.shape[1:]), (weights.shape[1], *((n + 2 * p - r - 1) // s + 1 for n, r, s, p in axes))
    plan = GroupedConvolution(fine, coarse, kernel, stride, padding, dilation, groups)
    return _Convolve.apply(x, weights, bias, plan, transposed)
