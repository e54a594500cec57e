"""The coordinator's training: where it stands, and the mean that led there, which it must be able to show a client."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ...core.update import State
from ...federated.loop import Federation
from ...federated.resuming import restore, save_progress
from ..config import Deployment
from ..position import PARTS, Origin, Position, contents_digest
from .rounds import Mean

_PREVIOUS, _OPENED = "previous/", "opened"  # In the file of an unfinished training, beside the federation's tensors.


def _on_cpu(state: State | None) -> State:
    return {name: value.cpu().contiguous() for name, value in (state or {}).items()}


class Course:
    """It begins at the federation's present weights, and keeps the federation up to date."""

    def __init__(self, deployment: Deployment, federation: Federation) -> None:
        self.deployment, self._federation = deployment, federation
        state, velocity, guidance = (_on_cpu(getattr(federation, part)) for part in PARTS)
        round = 0 if deployment.fleet.algorithm == "ppflex" and not guidance else federation.round + 1
        explored = [name for name, value in federation.task.model.named_parameters() if value.requires_grad]
        origin = Origin(federation.seed, round, contents_digest(state, velocity, guidance), explored)
        self.position = Position(origin, round, state, velocity, guidance)
        self.previous: Position | None = None
        self.opened: np.ndarray | None = None  # The mean that led from the previous position to this one.

    @classmethod
    def resumed(
        cls, deployment: Deployment, federation: Federation, record: dict[str, Any], tensors: State
    ) -> "Course":
        """The course that `save` wrote. If it holds no last mean, the course begins at the saved weights."""
        restore(federation, record, tensors)
        federation.seed = record["identity"]["seed"]
        course = cls(deployment, federation)
        if "previous" in record:
            earlier = {key.removeprefix(_PREVIOUS): v for key, v in tensors.items() if key.startswith(_PREVIOUS)}
            course.previous = Position.unpack(record["previous"], earlier)
            course.opened = tensors[_OPENED].numpy().view(np.uint64)
            course.position.origin = course.previous.origin
        return course

    def save(self, path: Path, identity: dict[str, Any], curve: list[Any]) -> None:
        notes, tensors = {}, {}
        if self.previous and self.opened is not None:
            notes = {"previous": self.previous.header()}
            tensors = {_PREVIOUS + key: value.clone() for key, value in self.previous.tensors().items()}
            tensors[_OPENED] = torch.from_numpy(self.opened.view(np.int64))
        save_progress(path, self._federation, identity, curve, durable=True, notes=notes, tensors=tensors)

    def key(self) -> str:
        """What the present round is filed under in `Openings`."""
        key = hashlib.sha256(json.dumps({"round": self.position.round, "seed": self.position.origin.seed}).encode())
        key.update(safetensors.torch.save(self.position.tensors(("state", "guidance"))))
        return key.hexdigest()

    def accept(self, mean: Mean) -> None:
        federation, position = self._federation, self.position
        self.previous, self.opened = position.copy(), mean.total
        position.move_on(mean.total, mean.moved, federation.task.model, self.deployment.fleet.server_momentum)
        federation.round, federation.state = position.round - 1, position.state
        federation.velocity, federation.guidance = position.velocity, position.guidance or None
