"""The fourth question to a defence: can an observer redraw a client's images?"""

import time
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import TensorDataset

from ...audit.recovery import recover
from ...core.errors import ComputationError, InputError
from ...core.seeds import stream
from ...core.update import Update
from ...federated.loop import Federation
from ...federated.simulation import fresh_client
from ...settings import Trial
from .roles import Roles

_ITERATIONS = (30, 150)  # With fewer there is no point in trying. A whole round does not come back with more.
_EPOCHS_AN_ITERATION = 2


def redrawn(
    federation: Federation, roles: Roles, settings: Trial, seconds: float, device: torch.device
) -> dict[str, Any] | None:
    """What `recover` makes of a fresh client's update in about so many seconds. None if it cannot be tried."""
    generator, training = stream(federation.seed, "redrawing"), federation.training
    client = fresh_client(roles.training[0], settings.simulation, generator, device)
    federation.clients = [client.prepared(federation.defence, roles.priors, generator)]
    federation.round += 1
    update = Update(federation.state, federation.train(0, training), defence=training.defence)
    task, start = federation.task, time.monotonic()
    for images, labels in zip(client.images.split(8), client.labels.split(8), strict=True):
        task.loss(task.logits(images), labels).backward()
    iterations = min(int(seconds / (_EPOCHS_AN_ITERATION * (time.monotonic() - start))), _ITERATIONS[1])
    if iterations < _ITERATIONS[0] or federation.defence.secure or len(federation.clients[0]) != len(client):
        return None
    steps: dict[str, Any] = {} if task.train else {"batch_size": training.batch_size, "epochs": training.epochs}
    with suppress(InputError, ComputationError, torch.linalg.LinAlgError):
        result = recover(
            task, update, len(client), truth=TensorDataset(client.images, client.labels.clamp_min(0)), restarts=1,
            iterations=iterations, seed=federation.seed, device=device, **steps,
        ).to_dict()  # fmt: skip
        return {name: result[name] for name in ("verdict", "scores", "iterations")} | {"images": len(client)}
    return None
