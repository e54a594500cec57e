"""The paper's experiment: a client for each class trains on half of it, and the observer attacks with the rest."""

import dataclasses

import torch
from torch import nn

from .audit import attack
from .data.masks import Priors
from .errors import InputError
from .federated.simulation import simulate, split_classes
from .progress import Progress, silent
from .scoring.result import Result
from .seeds import stream
from .settings import Experiment, Simulation
from .task import Task
from .update import Update


def check_client(client: int, count: int) -> None:
    if not 0 <= client < count:
        raise InputError(f"There is no client {client}: the {count} classes give clients 0 to {count - 1}.")


def train_clients(
    priors: Priors,
    settings: Simulation,
    *,
    model: nn.Module | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> tuple[Task, list[Update]]:
    """Each client's update of the last round."""
    updates: list[Update] = []
    holdings, _ = split_classes(priors, seed)
    trained = simulate(
        holdings,
        settings,
        updates.append,
        rounds=[settings.training.rounds],
        model=model,
        seed=seed,
        device=device,
        progress=progress,
    )
    return trained.task, updates


def attack_client(
    task: Task,
    update: Update,
    priors: Priors,
    settings: Experiment,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> Result:
    """Attack an update that `train_clients` made from the same priors and seed."""
    _, kept = split_classes(priors, seed)
    kept = {name: masks.resized(settings.simulation.size) for name, masks in kept.items()}
    result = attack(task, update, kept, settings.inversion, seed=seed, device=device, progress=progress)
    return dataclasses.replace(
        result,
        settings=settings.flat() | result.settings,
        update=result.update | {"simulated": True},
        held=[list(priors)[client] for client in update.clients],
    )


def as_noise(update: Update, seed: int) -> Update:
    """A control: each tensor moves as far as it did, in a random direction."""
    sent = dict(update.sent)
    for name, value in update.sent.items():
        if value.is_floating_point():
            noise = torch.from_numpy(stream(seed, "control", update.clients, name).standard_normal((value.numel(),)))
            step = (noise / noise.norm()).to(value).view(value.shape) * (value - update.before[name]).norm()
            sent[name] = update.before[name] + step
    return dataclasses.replace(update, sent=sent)
