"""One defence on one federation: train under it, score the model, and attack it."""

import time
from typing import Any

import numpy as np
import torch
from torch import nn

from ...attacks.inversion.dice import dice
from ...core.errors import ComputationError, InputError
from ...core.seeds import stream, torch_stream
from ...defences import NONE
from ...federated.local import use_own_statistics
from ...federated.loop import Federation
from ...federated.simulation import fresh_client, simulate
from ...settings import Simulation, Trial
from .roles import Roles
from .trials import BrokenScoreError, Trials

FORMAT = 1


@torch.no_grad()
def _quality(federation: Federation, roles: Roles, settings: Simulation, device: torch.device) -> dict[str, float]:
    """The mean Dice on the clients' held-out images, and that of marking every pixel."""
    task, scores, size = federation.task, [], settings.training.batch_size
    for index, (own, holding) in enumerate(zip(federation.clients, roles.held_out, strict=True)):
        task.model.load_state_dict(federation.state)
        if federation.payload.defence.keeps_statistics:
            use_own_statistics(task, own, size)
        task.model.eval()
        test = fresh_client(holding, settings, stream(federation.seed, "scoring", index), device)
        marked = torch.cat([task.predict(task.logits(batch)) > 0.5 for batch in test.images.split(size)])
        found, masks = (value[:, 0].numpy(force=True) for value in (marked, test.labels))
        scores.append([dice(found, masks).mean(), dice(np.ones_like(found), masks).mean()])
    return dict(zip(("dice", "trivial_dice"), np.mean(scores, 0).tolist(), strict=True))


def try_defence(
    roles: Roles, settings: Trial, model: nn.Module | None, seed: int, device: torch.device
) -> dict[str, Any]:
    """A point's `result.json`. A training that diverges under a defence is a finding, and no error."""
    simulation, moments = settings.simulation, []
    result: dict[str, Any] = {
        "format": FORMAT,
        "defence": simulation.training.defence or NONE,
        **dict.fromkeys(["dice", "trivial_dice", "round_seconds", "bytes", "privacy", "diverged"]),
        **{"trials": 0, "attacks": {}, "by_clients": None, "verdicts": None},
        "settings": settings.flat() | {"seed": seed, "device": str(device)},
    }
    try:
        trained = simulate(
            roles.training, simulation, lambda update: None, rounds=(), model=model, seed=seed, device=device,
            progress=lambda *_: moments.append(time.perf_counter()),
        )  # fmt: skip
        federation = trained.federation
        result |= {"round_seconds": float(np.median(np.diff(moments))), "bytes": federation.payload.bytes_sent()}
        with torch_stream(seed, "trials"):
            result |= {"privacy": trained.privacy} | _quality(federation, roles, simulation, device)
            return result | Trials(federation, roles, settings, device).run()
    except ComputationError as error:
        if not simulation.training.defence or isinstance(error, BrokenScoreError):
            raise
        return result | {"diverged": str(error)}
    except (InputError, torch.linalg.LinAlgError):
        if not simulation.training.defence or result["dice"] is None or result["dice"] > result["trivial_dice"]:
            raise
        return result  # The defence left a dead model, whose gradients give an attack nothing to work on.
