"""Named tensors as one vector of ring elements."""

from collections.abc import Iterator

import numpy as np
import torch

from ..core.update import State
from .shares import SCALE, encode


def flat(tensor: torch.Tensor) -> np.ndarray:
    return (tensor if tensor.dtype == torch.float32 else tensor.double()).reshape(-1).numpy(force=True)


def _flat_parts(tensor: torch.Tensor, size: int) -> Iterator[torch.Tensor]:
    """Its entries in order. One that lies otherwise in memory must be copied, so that is done a few rows at a time."""
    parts = [tensor] if tensor.is_contiguous() else tensor.split(max(size * len(tensor) // tensor.numel(), 1))
    return (part.reshape(-1) for part in parts)


class VectorLayout:
    """Where each tensor lies in the vector: in order of name, so hosts agree however their models were built."""

    def __init__(self, like: State) -> None:
        self._forms = {name: (value.shape, value.device) for name, value in like.items()}
        self._places, self.length = {}, 0
        self.names = sorted(like)
        for name in self.names:
            self._places[name] = slice(self.length, self.length + like[name].numel())
            self.length += like[name].numel()

    def encode(self, state: State, weight: float) -> np.ndarray:
        vector = np.empty(self.length, np.uint64)
        for name, place in self._places.items():
            encode(flat(state[name]), weight, name, vector[place])
        return vector

    def pieces(self, state: State, weight: float, size: int) -> Iterator[np.ndarray]:
        """What `encode` gives, `size` values at a time. Each piece is written over the one before."""
        piece, filled = np.empty(size, np.uint64), 0
        for name, rest in ((key, part) for key in self._places for part in _flat_parts(state[key].detach(), size)):
            while count := min(len(rest), size - filled):
                encode(flat(rest[:count]), weight, name, piece[filled : filled + count])
                rest, filled = rest[count:], (filled + count) % size
                if not filled:
                    yield piece
        if filled:
            yield piece[:filled]

    def tensor(self, vector: np.ndarray, name: str, dtype: type[np.floating] = np.float64) -> torch.Tensor:
        """One tensor of an encoded vector, in float64 or straight in float32."""
        shape, device = self._forms[name]
        values = np.multiply(vector[self._places[name]].view(np.int64), 1 / SCALE, dtype=dtype, casting="unsafe")
        return torch.from_numpy(values).reshape(shape).to(device)

    def decode(self, vector: np.ndarray) -> State:
        return {name: self.tensor(vector, name) for name in self._forms}
