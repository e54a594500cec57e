"""Secret random bytes that follow from a key and from the tensors that they will cover."""

import hashlib
from collections.abc import Iterable
from itertools import count

import torch
from torch import Tensor

from .step import RandomBytes


def tensor_bytes(tensor: Tensor) -> memoryview:
    """Its entries in order, as they lie in memory."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def keyed_bytes(key: bytes, tensors: Iterable[Tensor]) -> RandomBytes:
    """SHAKE-256 of the key and the tensors.

    The same tensors get the same bytes, so their noise cannot be averaged away. Any other tensors get unrelated bytes,
    so their noise cannot be subtracted away.
    """
    absorbed = hashlib.shake_256(key)
    for tensor in tensors:
        absorbed.update(tensor_bytes(tensor))
    seed = absorbed.digest(32)
    calls = count()
    return lambda size: hashlib.shake_256(seed + next(calls).to_bytes(8)).digest(size)
