"""Choosing where a model runs."""

import torch

from .errors import InputError


def choose_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    known = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    known += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if str(name) not in known:
        raise InputError(f"There is no device {str(name)!r} here. Use auto or one of: {', '.join(known)}.")
    return torch.device(name)
