"""The paper's experiment: a client for each class trains on half of it, and the observer attacks with the rest."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import nn

from ..audit.observer import Observer
from ..audit.result import Result
from ..core.errors import InputError
from ..core.progress import Progress, silent
from ..core.seeds import stream
from ..core.task import Task
from ..core.update import Update
from ..data.candidates import Priors
from ..defences import parse_defence
from ..defences.cover.drawing import usual_count
from ..federated.simulation import simulate, split_classes
from ..settings import Experiment, Simulation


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
    holdings, public = split_classes(priors, seed)
    trained = simulate(
        holdings,
        settings,
        updates.append,
        rounds=[settings.training.rounds],
        model=model,
        priors=public,
        seed=seed,
        device=device,
        progress=progress,
    )
    return trained.task, updates


def attack_clients(
    task: Task,
    updates: Sequence[Update],
    priors: Priors,
    settings: Experiment,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> Iterator[Result]:
    """Attack updates that `train_clients` made from the same priors and seed.

    The observer is told how many images the client held, as a FedAvg server is, unless the settings say otherwise.
    """
    holdings, rest = split_classes(priors, seed)
    kept = {name: masks.resized(settings.simulation.size) for name, masks in rest.items()}
    sizes = [min(len(holding.examples), settings.simulation.images) for holding in holdings]
    if keep := parse_defence(settings.simulation.training.defence).cover:
        sizes = [usual_count(size, len(kept), keep) for size in sizes]
    for told, group in groupby(updates, lambda update: settings.knowing_size([sizes[at] for at in update.clients])):
        observer = Observer(task, kept, told, seed=seed, device=device)
        for update in group:
            result, held = observer.attack(update, progress=progress), [list(priors)[at] for at in update.clients]
            yield dataclasses.replace(result, update=result.update | {"simulated": True}, held=held)


def attack_client(task: Task, update: Update, priors: Priors, settings: Experiment, **options: Any) -> Result:
    return next(attack_clients(task, [update], priors, settings, **options))


def as_noise(update: Update, seed: int) -> Update:
    """A control: each tensor moves as far as it did, in a random direction."""
    sent = dict(update.sent)
    for name, value in update.sent.items():
        if value.is_floating_point():
            noise = torch.from_numpy(stream(seed, "control", update.clients, name).standard_normal((value.numel(),)))
            step = (noise / noise.norm()).to(value).view(value.shape) * (value - update.before[name]).norm()
            sent[name] = update.before[name] + step
    return dataclasses.replace(update, sent=sent)
