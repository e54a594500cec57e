"""How well a model segments the clients' held-out images: the federation's, and that of each client on its own."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...attacks.inversion.dice import dice
from ...core.apart import copied
from ...core.errors import ComputationError, InputError
from ...core.plugins import blaming, load_function
from ...core.seeds import stream
from ...core.task import Task
from ...data.candidates import highest_label
from ...federated.local import Client, use_own_statistics
from ...federated.loop import Federation
from ...federated.simulation import fresh_client, simulate
from ...settings import Trial
from .roles import Roles

PRIVATE_ROUNDS = 5  # Of the client's training, on its real pairs. What comes of them is never sent.
Scores = dict[str, Any]


def _label_maps(task: Task, outputs: Tensor, labels: int) -> Tensor:
    """With more outputs than `labels`, the first is the background's."""
    if outputs.shape[1] > labels:
        return outputs.argmax(1)
    return (task.predict(outputs)[:, 0] > 0.5) * (outputs.argmax(1) + 1)


def _users_metric(reference: str, model: nn.Module, test: Client) -> dict[str, float]:
    with blaming(f"{reference} fails when called with (model, images, labels)"):
        found = load_function(reference)(copied(model), test.images.clone(), test.labels.clone())
        figures = {
            str(name): float(value)
            for name, value in (found if isinstance(found, Mapping) else {"the metric": found}).items()
        }
    if not figures or not all(map(math.isfinite, figures.values())):
        raise InputError(f"{reference} must return a finite number, or a dict of them.")
    return figures


@torch.no_grad()
def _scores(federation: Federation, client: Client, roles: Roles, index: int, settings: Trial) -> Scores:
    """On one client's held-out images, which are never covered. `trivial_dice` is that of marking every pixel."""
    task, size = federation.task, settings.simulation.training.batch_size
    task.model.load_state_dict(federation.state)
    if federation.defence.keeps_statistics:
        use_own_statistics(task, client, size)
    task.model.eval()
    generator = stream(federation.seed, "scoring", index)
    test = fresh_client(
        roles.held_out[index], settings.simulation.updated({"images": 500}), generator, client.images.device
    )
    outputs = torch.cat([task.logits(batch) for batch in test.images.split(size)])
    marked, masks = (value[:, 0].numpy(force=True) for value in (task.predict(outputs) > 0.5, test.labels))
    labels = highest_label([*roles.priors.values(), *(holding.examples for holding in roles.training)])
    found = np.where(masks < 0, masks, _label_maps(task, outputs, labels).numpy(force=True))
    by_label = {
        str(label): float(
            2 * ((found == label) & (masks == label)).sum() / ((found == label).sum() + (masks == label).sum())
        )
        for label in np.unique(masks[masks > 0]).astype(int).tolist()
    }
    return {
        "dice": float(dice(marked, masks).mean()),
        "trivial_dice": float(dice(np.ones_like(marked), masks).mean()),
        "dice_by_label": by_label,
        "metric": _users_metric(settings.metric, task.model, test) if settings.metric else {},
    }


def _mean(scores: list[Scores]) -> Scores:
    """Of each figure, over the clients that have it."""
    names = dict.fromkeys(name for figures in scores for name in figures)
    columns = {name: [figures[name] for figures in scores if name in figures] for name in names}
    return {
        name: _mean(values) if isinstance(values[0], dict) else float(np.mean(values))
        for name, values in columns.items()
    }


def _at_home(federation: Federation, roles: Roles, index: int, settings: Trial) -> Scores:
    """After the client has trained the federation's model on its own pairs, with no defence."""
    generator, device = stream(federation.seed, "holding", index), federation.clients[0].images.device
    client = fresh_client(roles.training[index], settings.simulation, generator, device)
    federation.task.model.load_state_dict(federation.state)
    home = Federation(federation.task, [client], federation.training.updated({"defence": None}), federation.seed)
    for _ in range(PRIVATE_ROUNDS):
        home.step()
    return _scores(home, client, roles, index, settings)


def quality(federation: Federation, roles: Roles, settings: Trial) -> Scores:
    """The given clients' mean scores, and the Dice over all. Cover and the control are scored at home too."""
    scores = [_scores(federation, client, roles, at, settings) for at, client in enumerate(federation.clients)]
    result = _mean(scores[: roles.given]) | {"dice_of_all": _mean(scores)["dice"]}
    if federation.defence.cover or not federation.defence:
        result["at_home"] = _mean([_at_home(federation, roles, index, settings) for index in range(roles.given)])
    return result


def alone(roles: Roles, settings: Trial, model: nn.Module | Task | None, seed: int, device: torch.device) -> Scores:
    """The Dice of the given clients if each trains by itself for as many rounds, with and without cover.

    Each model is scored on its `own` client's images, after its private rounds, and on those of `all`. A training that
    fails has no scores.
    """

    def scored(index: int, defence: str | None) -> list[float]:
        federation = simulate(
            [roles.training[index]], settings.simulation.updated({"defence": defence}), lambda update: None, rounds=(),
            model=model, priors=roles.priors, seed=seed, device=device,
        ).federation  # fmt: skip
        everywhere = [
            _scores(federation, federation.clients[0], roles, at, settings) for at in range(len(roles.held_out))
        ]
        return [_at_home(federation, roles, index, settings)["dice"], _mean(everywhere)["dice"]]

    def of(defence: str | None) -> dict[str, float] | None:
        try:
            means = np.mean([scored(index, defence) for index in range(roles.given)], 0).tolist()
        except (ComputationError, InputError):
            return None
        return dict(zip(("own", "all"), means, strict=True))

    return {"plain": of(None), "cover": of("cover")}
