"""Independent random streams from one seed."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def digest(*parts: object) -> str:
    """A hash of arrays (shape and content) and of anything else with a stable `repr`."""
    total = hashlib.sha256()
    for part in parts:
        data = repr(part.shape).encode() + part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode()
        total.update(hashlib.sha256(data).digest())
    return total.hexdigest()


def stream(seed: int, *purpose: object) -> np.random.Generator:
    """The generator for one purpose. Drawing from it never moves another purpose's numbers."""
    return np.random.default_rng(int(digest(seed, *purpose), 16))


@contextmanager
def torch_stream(seed: int, *purpose: object) -> Iterator[None]:
    """Seed torch's global generators, which initialisers and dropout use, and put them back afterwards."""
    import torch

    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    value = int(stream(seed, *purpose).integers(2**63))
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(value)
        if devices:
            torch.cuda.manual_seed_all(value)
        yield


@contextmanager
def global_streams(seed: int, *purpose: object) -> Iterator[None]:
    """As `torch_stream`, and for the global generators of NumPy and Python too, which users' code may draw from."""
    of_numpy, of_python = np.random.get_state(legacy=False), random.getstate()
    np.random.seed(stream(seed, *purpose, "numpy").integers(2**32, size=4))
    random.seed(digest(seed, *purpose, "python"))
    try:
        with torch_stream(seed, *purpose):
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
