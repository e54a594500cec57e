"""The `local` back end: the three parties' arithmetic, in one process."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from ..core.update import State
from ..settings.protocols import PROTOCOLS
from .shares import PARTIES, check_company, deal, decode, split
from .vectors import flat

_CHUNK = 2**16  # Values at a time, so that their shares stay in the cache.

Watcher = Callable[[str, tuple[np.ndarray, ...]], None]
"""Called with a tensor's name, and what party 0 got of its next chunk."""


def local_mean(
    states: Iterable[State], weights: Sequence[int], protocol: str = "replicated2k", watch: Watcher | None = None
) -> State:
    """`federated.averaging.plain_mean` through secret shares, holding one state at a time."""
    check_company(len(weights))
    sums: dict[str, np.ndarray] = {}  # (party, share that it holds, entry)
    forms: dict[str, tuple[torch.Size, torch.device]] = {}
    samples = sum(weights)
    for state, weight in zip(states, weights, strict=True):
        for name, tensor in state.items():
            values = flat(tensor)
            if name not in sums:
                sums[name] = np.zeros((PARTIES, 1 + PROTOCOLS[protocol].replicated, len(values)), np.uint64)
                forms[name] = tensor.shape, tensor.device
            for start in range(0, len(values), _CHUNK):
                dealt = deal(split(values[start : start + _CHUNK], weight / samples, name), protocol)
                for party_sum, received in zip(sums[name], dealt, strict=True):
                    for total, share in zip(party_sum, received, strict=True):
                        total[start : start + _CHUNK] += share
                if watch:
                    watch(name, dealt[0])
    return {
        name: torch.from_numpy(decode(sums.pop(name)[:, 0].sum(0))).reshape(shape).to(device)
        for name, (shape, device) in forms.items()
    }
