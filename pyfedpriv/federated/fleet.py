"""Training a classifier on skewed clients with FedAvg, FedLEx or PPFLex."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..core.progress import Progress, silent
from ..core.seeds import digest, stream, torch_stream
from ..core.update import State, checkpoint_bytes, snapshot
from ..data.labelled import Labelled
from ..data.partitions import dirichlet_partition
from ..mpc.backends import SecureMean, secure_mean
from ..settings import Fleet
from ..settings.defences import LocalStatistics
from .classification import accuracy, as_client, classifier_task
from .guidance import combined, explore
from .local import use_own_statistics
from .loop import Federation, plain_mean
from .private import privacy_spent
from .resuming import read_progress, restore, save_progress

FORMAT = 1
_CURVE_IMAGES = 2000


def train_fleet(
    data: Labelled,
    settings: Fleet,
    *,
    model: nn.Module | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    saved: Path | None = None,
    progress: Progress = silent,
) -> tuple[dict[str, Any], State]:
    """The contents of `result.json`, and the final weights. It resumes from the file `saved`, and updates it."""
    with secure_mean(settings.secure, keeps=settings.refresh) as mean:
        return _train(data, settings, model, seed, device, saved, progress, mean)


def _train(
    data: Labelled,
    settings: Fleet,
    model: nn.Module | None,
    seed: int,
    device: torch.device | str,
    saved: Path | None,
    progress: Progress,
    mean: SecureMean,
) -> tuple[dict[str, Any], State]:
    train, test, scored_on = data.for_scoring(settings.validation)
    parts = dirichlet_partition(train.labels, settings.clients, settings.alpha, stream(seed, "partition"))
    task, guided = classifier_task(data, model, seed, device), settings.algorithm != "fedavg"
    secure = settings.algorithm == "ppflex"
    federation = Federation(
        task,
        [as_client(train[part], device) for part in parts],
        settings.training(guided),
        seed,
        aggregate=mean if secure else plain_mean,
        per_round=settings.per_round,
        server_momentum=settings.server_momentum,
        rate_decay=settings.rate_decay,
    )
    normalise = settings.normalise or ("client" if secure else "server")
    combine = partial(combined, normalise=normalise, aggregate=federation.aggregate, like=federation.state)
    explorers = sorted(stream(seed, "explorers").permutation(settings.clients)[: settings.explorers].tolist())

    def explored() -> Iterator[State]:
        progress("Exploring", 0, len(explorers))
        for done, client in enumerate(explorers, 1):
            matrix = explore(federation, client, settings.exploration())
            progress("Exploring", done, len(explorers))
            yield matrix

    free = {"rounds", *settings.secure.flat()}  # Every back end and protocol gives the same bits.
    identity = {name: value for name, value in settings.flat().items() if name not in free} | {"seed": seed}
    if saved:
        identity |= {"data": data.digest(), "model": digest(checkpoint_bytes(federation.state), repr(task.model))}
    earlier = read_progress(saved, identity, settings.rounds) if saved and saved.exists() else None
    matrices = list(explored()) if settings.refresh else []
    if earlier:
        restore(federation, *earlier)
    elif guided and not settings.refresh:
        federation.guidance = combine(explored(), len(explorers))

    curve = earlier[0]["curve"] if earlier else []
    sample = as_client(test[stream(0, "curve").permutation(len(test))[:_CURVE_IMAGES]], device)

    def load() -> State:
        """The global model. If BatchNorm's statistics stay local, then as client 0 holds it."""
        task.model.load_state_dict(federation.state)
        if federation.payload.defence.find(LocalStatistics):
            with torch_stream(seed, "statistics"):
                use_own_statistics(task, federation.clients[0], settings.batch_size)
        return snapshot(task.model)

    progress("Training", federation.round, settings.rounds)
    while federation.round < settings.rounds:
        if settings.refresh and federation.round:
            previous = federation.participants(federation.round)
            again = partial(mean, owners=previous) if secure else plain_mean
            federation.guidance = combine((matrices[client] for client in previous), len(previous), aggregate=again)
        federation.step()
        if federation.round % settings.every == 0:
            load()
            curve.append({"round": federation.round, "accuracy": accuracy(task, sample)})
        if saved:
            save_progress(saved, federation, identity, curve)
        progress("Training", federation.round, settings.rounds)

    final, sizes, turns = load(), np.array([len(part) for part in parts]), np.zeros(len(parts), int)
    for round in range(settings.rounds):
        turns[federation.participants(round + 1)] += 1
    explorations = np.isin(np.arange(len(parts)), explorers) * int(guided)
    spent = privacy_spent(sizes.tolist(), (federation.training, turns), (settings.exploration(), explorations))
    used = {"rate": federation.training.rate, "explore_rate": settings.exploration().rate, "normalise": normalise}
    result = {
        "format": FORMAT,
        "accuracy": accuracy(task, as_client(test, device)),
        "scored_on": {"split": scored_on, "images": len(test)},
        "images_processed": int(sizes @ (turns * settings.epochs + explorations * settings.explore_epochs)),
        "parameters": sum(value.numel() for value in task.model.parameters()),
        "image_shape": data.image_shape,
        "classes": data.classes,
        "privacy": spent,
        "warnings": settings.warnings(),
        "settings": settings.flat() | used | {"seed": seed, "device": str(device)},
        "curve": curve,
    }
    return result, final
