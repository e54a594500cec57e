"""Simulated federations that learn to segment SEM images."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..core.apart import copied
from ..core.errors import InputError
from ..core.progress import Progress, silent
from ..core.seeds import stream
from ..core.task import Task
from ..core.update import State, Update
from ..data.holdings import Holding
from ..data.masks import Priors, highest_label, require_one_size
from ..data.sem import render
from ..models import build_segmenter
from ..models.checking import check_segmenter
from ..models.checkpoints.matching import load_state
from ..models.tasks import build_task
from ..mpc.local import local_mean
from ..mpc.shares import check_company
from ..settings import Network, Simulation
from ..settings.defences import Defence, SecureMean
from .local import Client
from .loop import Federation, plain_mean
from .private import privacy_spent
from .truth import Held, Truth


def split_classes(priors: Priors, seed: int) -> tuple[list[Holding], Priors]:
    """The paper's experiment: half of each class goes to a client of its own, and the observer gets the rest."""
    holdings, kept = [], {}
    for name, masks in priors.items():
        if masks.distinct_cells < 2:
            raise InputError(f"The class {name} has one distinct mask. A simulation splits it in two, so add more.")
        held, kept[name] = masks.dealt(2, seed, "split")
        holdings.append(Holding(name, held))
    return holdings, kept


def _sampled(holding: Holding, settings: Simulation, generator: np.random.Generator) -> Holding:
    chosen = sorted(generator.permutation(len(holding.masks))[: settings.images].tolist())
    masks = holding.masks[chosen].resized(settings.size)
    if holding.images is None:
        images = render(masks.pixels, settings.imaging, generator).astype(np.float32) / 255
    else:
        images = holding.images[chosen]
    return dataclasses.replace(holding, masks=masks, images=images)


def _as_client(holding: Holding, device: torch.device | str) -> Client:
    images, masks = torch.as_tensor(holding.images), torch.as_tensor(holding.masks.pixels).float()
    return Client(images[:, None], masks[:, None]).to(torch.device(device))


def fresh_client(
    holding: Holding, settings: Simulation, generator: np.random.Generator, device: torch.device
) -> Client:
    return _as_client(_sampled(holding, settings, generator), device)


def starting_model(network: Network, model: nn.Module | None, weights: Path | None, seed: int) -> nn.Module | None:
    """The user's model or ours, with the user's weights. None if neither was given."""
    if weights is not None:
        model = build_segmenter(network, seed) if model is None else model
        model.load_state_dict(load_state(weights, model)[0])
    return model


@dataclass(frozen=True)
class Simulated:
    federation: Federation
    truth: Truth
    privacy: dict[str, Any] | None

    @property
    def task(self) -> Task:
        return self.federation.task

    @property
    def final(self) -> State:
        return self.federation.state


def simulate(
    holdings: Sequence[Holding],
    settings: Simulation,
    observe: Callable[[Update], None],
    *,
    rounds: Collection[int],
    remember: Callable[[Update, float], None] = lambda update, weight: None,
    model: nn.Module | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> Simulated:
    """Train a federation, handing `observe` every client's update of the given rounds.

    Under secure aggregation it gets only their mean. `remember` then gets what each client knows besides: its own
    update, and its weight in that mean.
    """
    labels, training = highest_label(holding.masks for holding in holdings), settings.training
    holdings = [_sampled(holding, settings, stream(seed, "holding", index)) for index, holding in enumerate(holdings)]
    require_one_size({Path(holding.source or holding.label): holding.masks.shape for holding in holdings})
    model = build_segmenter(settings.network, seed) if model is None else copied(model)
    task = build_task(model.to(device, torch.float32), holdings[0].masks.shape, labels, settings.interface)
    check_segmenter(task, labels)
    clients, samples = [_as_client(each, device) for each in holdings], [len(each.masks) for each in holdings]
    if secure := bool(Defence.parse(training.defence).find(SecureMean)):
        check_company(len(clients))
    federation = Federation(task, clients, training, seed, local_mean if secure else plain_mean)

    def sent(update: Update) -> None:
        if update.round in rounds and secure:
            remember(update, samples[update.clients[0]] / sum(samples))
        elif update.round in rounds:
            observe(update)

    for done in range(training.rounds):
        progress("Training", done, training.rounds)
        before = federation.state
        federation.step(sent)
        if federation.round in rounds and secure:
            observe(Update(before, federation.state, federation.round, tuple(range(len(clients))), training.defence))
    progress("Training", training.rounds, training.rounds)
    held = [Held([h.label], list(h.masks.names), h.masks.fingerprints(), h.source) for h in holdings]
    spent = privacy_spent(samples, (training, [training.rounds] * len(clients)))
    return Simulated(federation, Truth(held, {**settings.flat(), "seed": seed}), spent)
