"""The random numbers of defences: seeded in a simulation, and secret for a real client."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import count
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..models.recipes import contained
from .step import RandomBytes

Source = np.random.Generator | RandomBytes
"""A seeded generator in a simulation, or secret bytes."""

_TWISTER = slice(24, 24 + 624 * 8)  # The words of the Mersenne Twister, in the state of a torch.Generator.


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


class Randomness(torch.Generator):
    """The generator that hooks get. All its numbers come from one `source`."""

    def __new__(cls, source: Source) -> Self:
        return super().__new__(cls)

    def __init__(self, source: Source) -> None:
        self._source = source
        self.secret = not isinstance(source, np.random.Generator)
        self.bytes: RandomBytes = source.bytes if isinstance(source, np.random.Generator) else source

    @cached_property
    def numpy(self) -> np.random.Generator:
        if isinstance(self._source, np.random.Generator):
            return self._source
        return np.random.default_rng(int.from_bytes(self.bytes(32)))

    def uniform(self, like: Tensor) -> Tensor:
        """Numbers strictly between 0 and 1, in float64, straight from the source."""
        bits = np.frombuffer(self.bytes(8 * like.numel()), np.uint64) >> 12
        return torch.from_numpy((bits + 0.5) / 2.0**52).view(like.shape).to(like.device)

    def normal(self, like: Tensor) -> Tensor:
        """Standard normal numbers, in float64, straight from the source."""
        return torch.special.ndtri(self.uniform(like))

    @contextmanager
    def serving(self, title: str) -> Iterator[None]:
        """Run a user's hook, so that what it draws from this generator or a global one follows from the source.

        A seed would not do for a secret, as torch keeps only 32 bits of one. So the whole state is replaced.
        """
        with contained(title, int.from_bytes(self.bytes(32))):
            for generator in (self, torch.default_generator):
                state = generator.manual_seed(0).get_state()
                state.numpy()[_TWISTER] = np.frombuffer(self.bytes(_TWISTER.stop - _TWISTER.start), np.uint8)
                generator.set_state(state)
            with _SecretNoise(self) if self.secret else nullcontext():
                yield


class _SecretNoise(TorchDispatchMode):
    """Takes torch's uniform and normal numbers from secret bytes.

    The Mersenne Twister can be worked out from its outputs, which noise on an entry that did not move would show.
    """

    def __init__(self, randomness: Randomness) -> None:
        super().__init__()
        self._randomness = randomness

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if name not in ("rand", "rand_like", "uniform_", "randn", "randn_like", "normal", "normal_"):
            return result
        ours = (None, self._randomness._cdata, torch.default_generator._cdata)  # type: ignore[attr-defined]
        if getattr(kwargs.get("generator"), "_cdata", None) not in ours:  # One of the hook's own, with a public seed.
            return result
        given = list({"uniform_": args[1:], "normal_": args[1:], "normal": args[:2]}.get(name, ()))
        first, second = given + [0, 1][len(given) :]  # The bounds, or the mean and the deviation.
        if name in ("rand", "rand_like", "uniform_"):
            result.copy_(first + (second - first) * self._randomness.uniform(result))
            return result.masked_fill_(result >= second, first)  # Rounding may reach the bound, which is left out.
        return result.copy_(first + second * self._randomness.normal(result))
