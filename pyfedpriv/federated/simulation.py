"""Simulated federations that learn to segment SEM images."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..chips.holdings import Holding, labelled_alike
from ..chips.scales import cut_priors
from ..chips.sem.plain import renderer
from ..core.apart import copied
from ..core.errors import InputError
from ..core.progress import Progress, silent
from ..core.seeds import stream
from ..core.task import Task
from ..core.update import State, Update
from ..data.candidates import Priors, highest_label
from ..data.images.files import require_one_size
from ..defences import parse_defence
from ..models import build_segmenter
from ..models.checking import check_ignored, check_segmenter
from ..models.checkpoints.matching import load_state
from ..models.recipe_check import check_recipe
from ..models.tasks import build_task
from ..mpc.local import local_mean
from ..mpc.shares import check_company
from ..settings import Network, Simulation
from .averaging import plain_mean
from .local import Client
from .loop import Federation
from .truth import Held, Truth


def split_classes(priors: Priors, seed: int) -> tuple[list[Holding], Priors]:
    """The paper's experiment: half of each class goes to a client of its own, and the observer gets the rest."""
    holdings, kept = [], {}
    for name, masks in priors.items():
        if masks.most_parts < 2:
            unit = "image" if masks.real else "mask"
            raise InputError(f"The class {name} has one distinct {unit}. A simulation splits it in two, so add more.")
        held, kept[name] = masks.group_k_fold(2, seed, "split")
        holdings.append(Holding(name, held))
    return holdings, kept


def _sampled(holding: Holding, settings: Simulation, generator: np.random.Generator) -> Holding:
    chosen = sorted(generator.permutation(len(holding.examples))[: settings.images].tolist())
    return dataclasses.replace(holding, examples=holding.examples[chosen].resized(settings.size))


def _as_client(
    holding: Holding, settings: Simulation, generator: np.random.Generator, device: torch.device | str
) -> Client:
    images, masks = holding.examples.images(renderer(settings.imaging), generator), holding.examples.pixels
    return Client(*(torch.from_numpy(values)[:, None].to(device, torch.float32) for values in (images, masks)))


def fresh_client(
    holding: Holding, settings: Simulation, generator: np.random.Generator, device: torch.device | str
) -> Client:
    """A client with a random choice of the holding's examples."""
    return _as_client(_sampled(holding, settings, generator), settings, generator, device)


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
    notes: Sequence[str] = ()
    """Warnings about the recipe."""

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
    model: nn.Module | Task | None = None,
    priors: Priors | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> Simulated:
    """Train a federation, handing `observe` every client's update of the given rounds.

    Under secure aggregation it gets only their mean. `remember` then gets what each client knows besides: its own
    update, and its weight in that mean. The defence prepares data with the `priors`. A `model` that is a whole task
    replaces the settings' interface.
    """
    defence = parse_defence(settings.training.defence)
    holdings, priors = labelled_alike(holdings, priors if priors and defence.having("prepare_data") else {})
    labels, training = highest_label([*priors.values(), *(holding.examples for holding in holdings)]), settings.training
    streams = [stream(seed, "holding", index) for index in range(len(holdings))]
    holdings = [_sampled(holding, settings, generator) for holding, generator in zip(holdings, streams, strict=True)]
    require_one_size({Path(holding.source or holding.label): holding.examples.shape for holding in holdings})
    if isinstance(model, Task):
        task = dataclasses.replace(model, model=copied(model.model).to(device, torch.float32))
    else:
        model = build_segmenter(settings.network, seed) if model is None else copied(model)
        task = build_task(model.to(device, torch.float32), holdings[0].examples.shape, labels, settings.interface)
    check_segmenter(task, labels)
    check_ignored(task, {holding.source or holding.label: holding.examples for holding in holdings})
    clients = [
        _as_client(holding, settings, generator, device) for holding, generator in zip(holdings, streams, strict=True)
    ]
    if any(holding.examples.real for holding in holdings):
        priors = cut_priors(priors, holdings[0].examples.shape)
    priors = {name: masks.resized(settings.size) for name, masks in priors.items()}
    clients = [client.prepared(defence, priors, draws) for client, draws in zip(clients, streams, strict=True)]
    samples = list(map(len, clients))
    if secure := defence.secure:
        check_company(len(clients))
    federation = Federation(task, clients, training, seed, local_mean if secure else plain_mean, prepared=True)
    notes = check_recipe(task, min(samples))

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
    held = [Held([h.label], list(h.examples.names), h.examples.fingerprints(), h.source) for h in holdings]
    spent = defence.privacy(samples, (training, [training.rounds] * len(clients)))
    return Simulated(federation, Truth(held, {**settings.flat(), "seed": seed}), spent, notes)
