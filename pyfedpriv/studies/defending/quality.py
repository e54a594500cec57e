"""How well a model segments the clients' held-out images: the federation's, and that of each client on its own."""

from typing import Any

import numpy as np
import torch
from torch import nn

from ...attacks.inversion.dice import dice
from ...core.errors import ComputationError, InputError
from ...core.seeds import stream
from ...core.task import Task
from ...federated.local import Client, use_own_statistics
from ...federated.loop import Federation
from ...federated.simulation import fresh_client, simulate
from ...settings import Simulation
from .roles import Roles


@torch.no_grad()
def _scores(federation: Federation, client: Client, roles: Roles, index: int, settings: Simulation) -> list[float]:
    """The Dice on one client's held-out images, and that of marking every pixel. They are never covered."""
    task, size = federation.task, settings.training.batch_size
    task.model.load_state_dict(federation.state)
    if federation.defence.keeps_statistics:
        use_own_statistics(task, client, size)
    task.model.eval()
    test = fresh_client(
        roles.held_out[index], settings, stream(federation.seed, "scoring", index), client.images.device
    )
    marked = torch.cat([task.predict(task.logits(batch)) > 0.5 for batch in test.images.split(size)])
    predicted, masks = (value[:, 0].numpy(force=True) for value in (marked, test.labels))
    return [dice(predicted, masks).mean(), dice(np.ones_like(predicted), masks).mean()]


def quality(federation: Federation, roles: Roles, settings: Simulation) -> dict[str, float]:
    """The mean Dice over the clients that were given, that of marking every pixel, and the Dice over all clients."""
    scores = np.array(
        [_scores(federation, client, roles, at, settings) for at, client in enumerate(federation.clients)]
    )
    given, trivial = scores[: roles.given].mean(0).tolist()
    return {"dice": given, "trivial_dice": trivial, "dice_of_all": float(scores[:, 0].mean())}


def alone(
    roles: Roles, settings: Simulation, model: nn.Module | Task | None, seed: int, device: torch.device
) -> dict[str, Any]:
    """The Dice of the given clients if each trains by itself for as many rounds, with and without cover.

    Each model is scored on its `own` client's images, and on those of `all`. A training that fails has no scores.
    """

    def scored(index: int, defence: str | None) -> list[float]:
        federation = simulate(
            [roles.training[index]], settings.updated({"defence": defence}), lambda update: None, rounds=(),
            model=model, priors=roles.priors, seed=seed, device=device,
        ).federation  # fmt: skip
        dices = [
            _scores(federation, federation.clients[0], roles, at, settings)[0] for at in range(len(roles.held_out))
        ]
        return [dices[index], float(np.mean(dices))]

    def of(defence: str | None) -> dict[str, float] | None:
        try:
            means = np.mean([scored(index, defence) for index in range(roles.given)], 0).tolist()
        except (ComputationError, InputError):
            return None
        return dict(zip(("own", "all"), means, strict=True))

    return {"plain": of(None), "cover": of("cover")}
