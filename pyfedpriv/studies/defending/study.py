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
from ...core.update import State
from ...defences import NONE, parse_defence
from ...federated.simulation import simulate
from ...settings import Trial
from .budget import Allowance
from .images import image_auc
from .quality import alone, quality
from .redrawing import redrawn
from .roles import Roles
from .scores import BrokenScoreError
from .trials import WATCHED_ROUNDS, Trials

FORMAT = 1


def try_defence(
    roles: Roles,
    settings: Trial,
    model: nn.Module | Task | None,
    seed: int,
    device: torch.device,
    seconds: float | None = None,
) -> dict[str, Any]:
    """A point's `result.json`. A training that diverges under a defence is a finding, and no error.

    With `seconds`, the attacks are fitted into about that time, and what is left goes to redrawing a client's images.
    """
    simulation, moments, allowance = settings.simulation, [], Allowance(seconds)
    checkpoints: dict[int | None, State] = {}
    watched = (
        range(simulation.training.rounds + 1)[-WATCHED_ROUNDS:]
        if parse_defence(simulation.training.defence).cover
        else ()
    )
    result: dict[str, Any] = {
        "format": FORMAT,
        "defence": simulation.training.defence or NONE,
        **dict.fromkeys(
            ["dice", "trivial_dice", "dice_of_all", "alone", "round_seconds", "bytes", "privacy", "diverged"]
        ),
        **{"trials": 0, "attacks": {}, "by_clients": None, "verdicts": None, "many_rounds": None, "images": None},
        **dict.fromkeys(["dice_by_label", "metric", "at_home", "redrawn"]),
        **{"seconds": seconds, "cut_short": False},
        "settings": settings.flat() | {"seed": seed, "device": str(device)},
    }
    try:
        trained = simulate(
            roles.training, simulation, lambda update: checkpoints.update({update.round: update.before}),
            rounds=watched, model=model, priors=roles.priors, seed=seed, device=device,
            progress=lambda *_: moments.append(time.perf_counter()),
        )  # fmt: skip
        federation = trained.federation
        result |= {"round_seconds": float(np.median(np.diff(moments))), "bytes": federation.payload.bytes_sent()}
        with torch_stream(seed, "trials"):
            result |= {"privacy": trained.privacy} | quality(federation, roles, settings)
            if not simulation.training.defence:
                result["alone"] = alone(roles, settings, model, seed, device)
            pace = result["round_seconds"] / len(roles.training)
            result |= Trials(federation, roles, settings, device, allowance, pace).run(list(checkpoints.values()))
            # A model that `records` cannot read leaves that question open, and the others answered.
            with suppress(InputError, ComputationError, torch.linalg.LinAlgError):
                result["images"] = image_auc(federation, roles, settings, device, allowance)
            if seconds:
                result["redrawn"] = redrawn(federation, roles, settings, allowance.left(), device)
            return result
    except ComputationError as error:
        if not simulation.training.defence or isinstance(error, BrokenScoreError):
            raise
        return result | {"diverged": str(error)}
    except (InputError, torch.linalg.LinAlgError):
        if not simulation.training.defence or result["dice"] is None or result["dice"] > result["trivial_dice"]:
            raise
        return result  # The defence left a dead model, whose gradients give an attack nothing to work on.
