"""One defence on one federation: train under it, score the model, and attack it."""

import time
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from ...core.errors import ComputationError, InputError
from ...core.seeds import torch_stream
from ...core.task import Task
from ...defences import NONE
from ...federated.simulation import simulate
from ...settings import Trial
from .images import image_auc
from .quality import alone, quality
from .roles import Roles
from .trials import BrokenScoreError, Trials

FORMAT = 1


def try_defence(
    roles: Roles, settings: Trial, model: nn.Module | Task | None, seed: int, device: torch.device
) -> dict[str, Any]:
    """A point's `result.json`. A training that diverges under a defence is a finding, and no error."""
    simulation, moments = settings.simulation, []
    result: dict[str, Any] = {
        "format": FORMAT,
        "defence": simulation.training.defence or NONE,
        **dict.fromkeys(
            ["dice", "trivial_dice", "dice_of_all", "alone", "round_seconds", "bytes", "privacy", "diverged"]
        ),
        **{"trials": 0, "attacks": {}, "by_clients": None, "verdicts": None, "many_rounds": None, "images": None},
        "settings": settings.flat() | {"seed": seed, "device": str(device)},
    }
    try:
        trained = simulate(
            roles.training, simulation, lambda update: None, rounds=(), model=model, priors=roles.priors, seed=seed,
            device=device, progress=lambda *_: moments.append(time.perf_counter()),
        )  # fmt: skip
        federation = trained.federation
        result |= {"round_seconds": float(np.median(np.diff(moments))), "bytes": federation.payload.bytes_sent()}
        with torch_stream(seed, "trials"):
            result |= {"privacy": trained.privacy} | quality(federation, roles, simulation)
            result |= Trials(federation, roles, settings, device).run()
            # A model that `records` cannot read leaves that question open, and the others answered.
            with suppress(InputError, ComputationError, torch.linalg.LinAlgError):
                result["images"] = image_auc(federation, roles, settings, device)
            return (
                result
                if simulation.training.defence
                else result | {"alone": alone(roles, simulation, model, seed, device)}
            )
    except ComputationError as error:
        if not simulation.training.defence or isinstance(error, BrokenScoreError):
            raise
        return result | {"diverged": str(error)}
    except (InputError, torch.linalg.LinAlgError):
        if not simulation.training.defence or result["dice"] is None or result["dice"] > result["trivial_dice"]:
            raise
        return result  # The defence left a dead model, whose gradients give an attack nothing to work on.
