"""What the kernels of both sides are told, besides their images."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Address = Tensor | Callable[[], Tensor] | None
"""Floats that a kernel reads or writes: one row that all copies share, or a matrix with a row for each copy.

A function is called when the program is linked, so that memory can be laid out after all its parts are known.
"""


def resolved(address: Address) -> Tensor:
    assert address is not None
    return address() if callable(address) else address


@dataclass(frozen=True)
class NormOperands:
    """y = (x - mean) / sqrt(variance + eps) * weight + bias, and then a ReLU if it has a `slope` below zero.

    `group` channels share their statistics, over the whole batch if they are `pooled`, and otherwise over one picture.
    With a `momentum` they also update the running ones. With a group of 0, the running ones are used.
    Every address has a value for each padded channel.
    """

    group: int
    pooled: bool
    eps: float
    weight: Address
    bias: Address
    running_mean: Address
    running_variance: Address
    momentum: float | None = None
    slope: float | None = None


@dataclass(frozen=True)
class NormGradients:
    """Where a normalisation's weight and bias get their gradients: one for the batch, or one `per_sample`."""

    weight: Address = None
    bias: Address = None
    per_sample: bool = False
