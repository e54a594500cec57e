"""Group normalisation in which every prior has a scale and shift of its own. A group stays in cache throughout."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .simd import parallel, serial

_BLOCK = 4096  # Values summed in float32 before the sum moves to float64.


@serial
def _moments(first: np.ndarray, x: np.ndarray, centre: float) -> tuple[float, float]:
    """The sums of first and of first * (x - centre)."""
    plain = weighted = 0.0
    for start in range(0, len(x), _BLOCK):
        a, b = first[start : start + _BLOCK], x[start : start + _BLOCK]
        s = t = np.float32(0)
        for i in range(len(a)):
            s += a[i]
            t += a[i] * (b[i] - centre)
        plain += float(s)
        weighted += float(t)
    return plain, weighted


@serial
def _variance(x: np.ndarray, mean: float) -> float:
    total = 0.0
    for start in range(0, len(x), _BLOCK):
        block, s = x[start : start + _BLOCK], np.float32(0)
        for i in range(len(block)):
            s += (block[i] - mean) * (block[i] - mean)
        total += float(s)
    return total / len(x)


@serial
def _affine(out: np.ndarray, x: np.ndarray, mean: float, scale: float, shift: float) -> None:
    for i in range(len(x)):
        out[i] = (x[i] - mean) * scale + shift


@parallel
def _forward(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, out: np.ndarray, statistics: np.ndarray
) -> None:
    """Normalise x into out. Both are (priors * groups, channels of a group, pixels)."""
    for group in prange(len(x)):
        values = x[group].reshape(-1)
        mean = np.float32(_moments(values, values, np.float32(0))[0] / len(values))
        inverse = np.float32(1 / np.sqrt(_variance(values, mean) + eps))
        statistics[group, 0], statistics[group, 1] = mean, inverse
        for c in range(x.shape[1]):
            _affine(out[group, c], x[group, c], mean, inverse * weight[group, c], bias[group, c])


@serial
def _blend(out: np.ndarray, g: np.ndarray, x: np.ndarray, mean: float, a: float, b: float, c: float) -> None:
    for i in range(len(x)):
        out[i] = a * g[i] + (b * (x[i] - mean) + c)


@parallel
def _backward(
    g: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    statistics: np.ndarray,
    to_x: np.ndarray,
    to_weight: np.ndarray,
    to_bias: np.ndarray,
) -> None:
    count = x.shape[1] * x.shape[2]
    for group in prange(len(x)):
        mean, inverse = statistics[group, 0], statistics[group, 1]
        plain = weighted = 0.0
        for c in range(x.shape[1]):
            s, t = _moments(g[group, c], x[group, c], mean)
            to_bias[group, c], to_weight[group, c] = s, t * inverse
            plain += s * weight[group, c]
            weighted += t * weight[group, c]
        slope, shift = np.float32(-weighted / count * inverse**3), np.float32(-plain / count * inverse)
        for c in range(x.shape[1]):
            _blend(to_x[group, c], g[group, c], x[group, c], mean, inverse * weight[group, c], slope, shift)


class GroupNorm(torch.autograd.Function):
    """Differentiable group normalisation, whose weight and bias are (priors, channels)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        x = x.contiguous()
        ctx.shape = shape = (len(x) * groups, x.shape[1] // groups, -1)
        ctx.weight, shift = (value.contiguous().numpy().reshape(shape[:2]) for value in (weight, bias))
        ctx.statistics, out = np.empty((shape[0], 2), np.float32), torch.empty_like(x)
        _forward(x.numpy().reshape(shape), ctx.weight, shift, eps, out.numpy().reshape(shape), ctx.statistics)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,), shape = ctx.saved_tensors, ctx.shape
        to_x, to_affine = torch.empty_like(x), x.new_empty((2, *x.shape[:2]))
        _backward(
            gradient.contiguous().numpy().reshape(shape),
            x.numpy().reshape(shape),
            ctx.weight,
            ctx.statistics,
            to_x.numpy().reshape(shape),
            *to_affine.numpy().reshape(2, *shape[:2]),
        )
        return to_x, to_affine[0], to_affine[1], None, None
