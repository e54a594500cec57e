"""BatchNorm in training, which also tells each image's part of the batch's statistics."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...inversion.cpu.simd import helper, serial

_ROW = 512  # Floats in a row of whole pixels. Loops along such rows run on vectors, however few the channels are.


@helper
def _repeated(values: np.ndarray, length: int) -> np.ndarray:
    """Rows of one value for each channel, repeated along a row of pixels."""
    result = np.empty((len(values), length), np.float32)
    for k in range(len(values)):
        for start in range(0, length, values.shape[1]):
            for c in range(values.shape[1]):
                result[k, start + c] = values[k, c]
    return result


@serial
def _means(a: np.ndarray, b: np.ndarray, centres: np.ndarray, out: np.ndarray) -> None:
    """For each image and channel, add the means of a and of a b to `out`, after taking their centres from a and b."""
    (count, rows, length), channels = a.shape, centres.shape[1]
    both, share = _repeated(centres, length), channels / (rows * length)
    of_a, of_b = both[0], both[1]
    for image in range(count):
        plain, products = np.zeros(length, np.float32), np.zeros(length, np.float32)
        for row in range(rows):
            left, right = a[image, row], b[image, row]
            for i in range(length):
                value = left[i] - of_a[i]
                plain[i] += value
                products[i] += value * (right[i] - of_b[i])
        for start in range(0, length, channels):
            for c in range(channels):
                out[0, image, c] += share * plain[start + c]
                out[1, image, c] += share * products[start + c]


@serial
def _blend(out: np.ndarray, a: np.ndarray, b: np.ndarray, factors: np.ndarray) -> None:
    """out = p a + q b + r, where `factors` holds p, q and r for each channel."""
    each = _repeated(factors, a.shape[2])
    p, q, r = each[0], each[1], each[2]
    for image in range(len(a) - 1, -1, -1):  # The last ones are still in the cache.
        for row in range(a.shape[1]):
            to, left, right = out[image, row], a[image, row], b[image, row]
            for i in range(len(to)):
                to[i] = p[i] * left[i] + q[i] * right[i] + r[i]


def _rows(x: Tensor) -> np.ndarray:
    count, channels, height, width = x.shape
    pixels = math.gcd(height * width, 2 ** (_ROW // channels).bit_length() // 2 or 1)
    return np.ascontiguousarray(x.numpy(force=True).transpose(0, 2, 3, 1)).reshape(count, -1, pixels * channels)


def _blended(like: Tensor, a: np.ndarray, b: np.ndarray, *factors: np.ndarray) -> Tensor:
    out = torch.empty_like(like, memory_format=torch.channels_last)
    _blend(_rows(out), a, b, np.array(factors))
    return out


class BatchNorm(torch.autograd.Function):
    """Takes float32 images to the normalised ones, and to `gradients.moments` of them. Only x has a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, eps: float) -> tuple[Tensor, Tensor]:
        rows, (count, channels, height, width) = _rows(x), x.shape
        # Squares are taken about a pixel's value, so that a large mean does not drown a small variance.
        centre, found = rows[0, rows.shape[1] // 2, -channels:].astype(float), np.zeros((2, count, channels))
        _means(rows, rows, np.array([centre, centre]), found)
        shift, values = found[0].sum(0) / count, count * height * width
        spreads = found[1] - (2 * found[0] - shift) * shift
        ctx.mean, ctx.precision = centre + shift, 1 / (np.maximum(spreads.sum(0) / count, 0) + eps)
        ctx.scale = np.sqrt(ctx.precision) * weight
        moments = torch.from_numpy(np.concatenate([found[0] + centre, spreads * (values / (values - 1))], 1, dtype="f"))
        ctx.save_for_backward(x)
        ctx.mark_non_differentiable(moments)
        return _blended(x, rows, rows, ctx.scale, 0 * ctx.scale, bias - ctx.mean * ctx.scale), moments

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (x,), found = ctx.saved_tensors, np.zeros((2, *gradient.shape[:2]))
        slopes, rows = _rows(gradient), _rows(x)
        _means(slopes, rows, np.array([0 * ctx.mean, ctx.mean]), found)
        plain, along = found.sum(1) * (-ctx.scale / len(x))
        along *= ctx.precision
        return _blended(x, slopes, rows, ctx.scale, along, plain - along * ctx.mean), None, None, None
