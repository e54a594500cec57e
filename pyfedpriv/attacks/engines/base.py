"""What all engines have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..objective import Objective


class Step(NamedTuple):
    """For each prior: the loss, and its gradient in the image."""

    loss: Tensor
    gradient: Tensor


class Engine:
    """The objective without total variation, which does not involve the model and is the loop's to add."""

    name: str
    footprint: tuple[float, float]
    """Peak memory per prior, in copies of what a forward pass saves and in copies of the weights."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def __call__(self, images: Tensor, masks: Tensor) -> Step:
        raise NotImplementedError

    def release(self) -> None:
        """Give back memory that is kept between calls."""


@contextmanager
def tensor_float(allowed: bool) -> Iterator[None]:
    """Let a GPU's convolutions and matrix products round their inputs to 10 bits (TF32), or forbid it."""
    backends = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "tf32" if allowed else "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision
