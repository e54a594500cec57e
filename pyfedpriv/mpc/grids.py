"""Hiding the grid that a client's values lie on.

A mean is opened to 36 bits. If each client's values are bfloat16 numbers or counters, only one choice of them gives
that mean, so it can be split into its parts again. A client therefore moves each value to a random place among all
the numbers that round to it. The mean is then one of ordinary floats.
"""

import numpy as np
import torch
from torch import Tensor

from ..defences.step import RandomBytes

_NARROW_TYPES = {torch.bfloat16: 16, torch.float16: 13}  # With the bits of a float32 that each leaves empty.
_SAMPLE = 256
_FEWEST_WITNESSES = 8
_INSIDE = 1 - 2**-8  # Of half a gap. It keeps a value off the tie between two neighbours.


def narrowed(tensor: Tensor) -> Tensor:
    """The tensor in the 16-bit type that it was converted from, as for NumPy and Flower, if there is one.

    Simple numbers such as 1.5 fit any type. So some values must also need the last bit of the narrow one.
    """
    if tensor.dtype not in (torch.float32, torch.float64):
        return tensor
    sample = tensor[(0,) * max(tensor.ndim - 1, 0)].reshape(-1)[:_SAMPLE] if tensor.numel() else tensor
    for narrow, empty_bits in _NARROW_TYPES.items():
        if all(part.to(narrow).to(part.dtype).equal(part) for part in (sample, tensor)):
            last_bits = (tensor.float().view(torch.int32) >> empty_bits) & 1
            if last_bits.sum() >= _FEWEST_WITNESSES:
                return tensor.to(narrow)
    return tensor


def is_coarse(tensor: Tensor) -> bool:
    return tensor.dtype not in (torch.float32, torch.float64)


def _gap_above(magnitudes: Tensor, kind: torch.finfo) -> Tensor:
    """The distance from each magnitude to the next larger number of that type."""
    exponents = torch.frexp(magnitudes.clamp_min(kind.tiny)).exponent
    return torch.ldexp(torch.full_like(magnitudes, kind.eps / 2), exponents)


def dithered(tensor: Tensor, random: RandomBytes) -> Tensor:
    """Floats that round to a coarse tensor's values, each drawn evenly from all that do."""
    draws = np.frombuffer(random(4 * tensor.numel()), np.int32).astype(np.float32)
    offsets = torch.from_numpy(draws * np.float32(_INSIDE / 2**32)).view(tensor.shape).to(tensor.device)
    if not tensor.is_floating_point():
        return tensor.double() + offsets
    values, kind = tensor.float(), torch.finfo(tensor.dtype)
    # Below a power of two, the numbers lie twice as close.
    towards_zero = offsets.sign() != values.sign()
    magnitudes = torch.where(towards_zero, values.abs() * (1 - kind.eps / 4), values.abs())
    return values + offsets * _gap_above(magnitudes, kind)
