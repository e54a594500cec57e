"""Where a deployed training stands, and how an opened mean moves it on.

The coordinator and every client each work that out for themselves, on the CPU, and get the same bits.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor, nn

from ..core.seeds import digest
from ..core.update import State, rounded_like
from ..defences.randomness import tensor_bytes
from ..federated.averaging import momentum_step
from ..federated.guidance import normalised
from ..mpc.vectors import VectorLayout
from .config import Deployment
from .statements import Start

PARTS = ("state", "velocity", "guidance")  # The global weights, the server's momentum, and FedLEx's factors.


def state_digest(state: Mapping[str, Tensor]) -> str:
    total = blake3()  # Every host hashes the model in every round, and SHA-256 takes four times as long.
    for name, value in sorted(state.items()):
        total.update(repr((name, str(value.dtype), tuple(value.shape))).encode())
        total.update(tensor_bytes(value))
    return total.hexdigest()


def contents_digest(state: State, velocity: State, guidance: State) -> str:
    """What `first_weights` is set to in a client's file."""
    return digest(*map(state_digest, (state, velocity, guidance)))


class Origin(NamedTuple):
    """How a training began. It stays the same from round to round."""

    seed: int
    round: int
    """The first: 0 for an exploration, 1 for FedAvg, and later if an earlier release trained the rounds before."""
    contents: str
    """The `contents_digest` before that round."""
    explored: list[str]
    """The tensors that the guidance has factors for."""


class Position:
    """All that a round starts from. Moving on puts new tensors into its dicts, and never changes a tensor."""

    def __init__(self, origin: Origin, round: int, state: State, velocity: State, guidance: State) -> None:
        self.origin, self.round = origin, round
        self.state, self.velocity, self.guidance = dict(state), dict(velocity), dict(guidance)
        self._digests = {part: state_digest(getattr(self, part)) for part in PARTS}

    @classmethod
    def unpack(cls, header: dict[str, Any], tensors: State) -> Self:
        parts: dict[str, State] = {part: {} for part in PARTS}
        for key, value in tensors.items():
            part, _, name = key.partition("/")
            parts[part][name] = value
        seed, first_round, contents, explored = header["origin"]
        # In one spelling each, or 1 and 1.0 would be two trainings.
        origin = Origin(int(seed), int(first_round), str(contents), list(map(str, explored)))
        return cls(origin, int(header["round"]), **parts)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.state, twin.velocity, twin.guidance = dict(self.state), dict(self.velocity), dict(self.guidance)
        twin._digests = dict(self._digests)
        return twin

    def header(self) -> dict[str, Any]:
        return {"origin": self.origin, "round": self.round}

    def tensors(self, parts: tuple[str, ...] = PARTS) -> State:
        return {f"{part}/{name}": value for part in parts for name, value in getattr(self, part).items()}

    def is_first(self) -> bool:
        return (self.round, digest(*self._digests.values())) == (self.origin.round, self.origin.contents)

    def start(self, deployment: Deployment) -> Start:
        shapes = sorted((name, tuple(value.shape)) for name, value in self.state.items())
        training = digest(deployment.training_terms(), self.origin.seed, shapes)
        return Start(training, self.round, self._digests["state"], digest(self.origin, self._digests))

    def layout(self) -> VectorLayout:
        """Where this round's tensors lie in the shared vector: a whole state, or in round 0 the explored ones."""
        return VectorLayout(self.state if self.round else {name: self.state[name] for name in self.origin.explored})

    def move_on(self, total: np.ndarray, moved: str, model: nn.Module, momentum: float) -> None:
        """Take this round's opened mean. Only the `moved` tensors take it, and only the model's parameters momentum."""
        parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        layout = self.layout()
        for name, flag in zip(layout.names, moved, strict=True):
            weights = self.state[name]
            if not self.round:
                self.guidance |= rounded_like(normalised({name: layout.tensor(total, name)}), self.state)
            elif momentum and name in parameters:
                mean = layout.tensor(total, name) if flag == "1" else weights
                self.state[name], self.velocity[name] = momentum_step(weights, mean, self.velocity.get(name), momentum)
            elif flag == "1":
                precision = np.float32 if weights.dtype == torch.float32 else np.float64
                self.state |= rounded_like({name: layout.tensor(total, name, precision)}, self.state)
        for part in ("state", "velocity") if self.round else ("guidance",):
            self._digests[part] = state_digest(getattr(self, part))
        self.round += 1
