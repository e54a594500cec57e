"""Choosing where a model runs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import InputError


def choose_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    known = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    known += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if str(name) not in known:
        raise InputError(f"There is no device {str(name)!r} here. Use auto or one of: {', '.join(known)}.")
    return torch.device(name)


def on_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """The values there. The copy to a GPU takes its place in the queue, and the host does not wait for it."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


@contextmanager
def repeatable() -> Iterator[None]:
    """Keep cuDNN from summing in any order, or from choosing by the clock. Otherwise a seed fixes no training."""
    cudnn = torch.backends.cudnn
    before, cudnn.deterministic, cudnn.benchmark = (cudnn.deterministic, cudnn.benchmark), True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@contextmanager
def tensor_float(allowed: bool) -> Iterator[None]:
    """Let a GPU's convolutions and matrix products round their inputs to 10 bits (TF32), or forbid it.

    cuDNN has an older switch and two newer ones. All three are set, since `torch.backends.cudnn.flags`, which a model
    may use, fails while they disagree.
    """
    cudnn = torch.backends.cudnn
    backends: list[Any] = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    allowed_before = True
    with suppress(RuntimeError):  # The caller has set only a newer one, so the older one has its default.
        allowed_before = cudnn.allow_tf32
    try:
        cudnn.allow_tf32 = allowed
        for backend in backends:
            backend.fp32_precision = "tf32" if allowed else "ieee"
        yield
    finally:
        cudnn.allow_tf32 = allowed_before
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def memory_budget(memory: float | None, device: torch.device) -> float:
    """The bytes for the images in one pass, from the setting in GB."""
    return memory * 1e9 if memory else torch.cuda.mem_get_info(device)[0] / 2 if device.type == "cuda" else 1e9
