"""Training on skewed clients with FedAvg, FedLEx or PPFLex."""

import ssl
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..core.errors import InputError
from ..core.progress import Progress, silent
from ..core.seeds import digest, stream, torch_stream
from ..core.update import State, checkpoint_bytes, snapshot
from ..data.labelled import Labelled
from ..data.partitions import authors_partition, dirichlet_partition, thinned
from ..mpc.backends import secure_mean
from ..settings import Fleet
from .averaging import check_averageable
from .classification import accuracy, as_client, classifier_task
from .guidance import explore, guide_from, guide_from_drift, head_start, schedule
from .local import use_own_statistics
from .loop import Federation
from .resuming import read_progress, restore, resumed_warnings, save_progress
from .workloads import Workload, recipe_notes, with_recipe

FORMAT = 1
_CURVE_IMAGES = 2000


def classification(
    data: Labelled,
    settings: Fleet,
    model: nn.Module | None = None,
    recipe: str | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Workload:
    """A classifier, and the labelled images split over clients."""
    train, test, scored_on = data.for_scoring(settings.validation)
    partition = authors_partition if settings.split == "paper" else dirichlet_partition
    parts = partition(train.labels, settings.clients, settings.alpha, stream(seed, "partition"))
    if settings.keep:
        parts = thinned(parts, settings.keep, stream(seed, "keep"))
    task = with_recipe(classifier_task(data, model, seed, device), recipe)
    clients = [as_client(train[part], device) for part in parts]
    sample = as_client(test[stream(0, "curve").permutation(len(test))[:_CURVE_IMAGES]], device)

    def score(whole: bool) -> float:
        return accuracy(task, as_client(test, device) if whole else sample)

    scored = {"split": scored_on, "images": len(test)}
    about = {"scored_on": scored, "image_shape": data.image_shape, "classes": data.classes}
    return Workload(task, clients, "accuracy", score, data.digest, about, recipe_notes(task, min(clients, key=len)))


def _federation(work: Workload, settings: Fleet, seed: int, secret: bool = False) -> Federation:
    return Federation(
        work.task,
        work.clients,
        settings.training(guided=settings.algorithm != "fedavg"),
        seed,
        per_round=settings.per_round,
        server_momentum=settings.server_momentum,
        rate_decay=settings.rate_decay,
        guide=settings.guide or "step",
        secret=ssl.RAND_bytes if secret else None,
    )


def _explorers(settings: Fleet, seed: int) -> list[int]:
    return sorted(stream(seed, "explorers").permutation(settings.clients)[: settings.explorers].tolist())


def after_head_start(work: Workload, settings: Fleet, seed: int) -> State:
    """The weights that the head start leaves, for trainings that differ only in their rounds."""
    federation = _federation(work, settings, seed)
    head_start(federation, _explorers(settings, seed), settings.exploration())
    return federation.state


def train_fleet(
    data: Labelled,
    settings: Fleet,
    *,
    model: nn.Module | None = None,
    recipe: str | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    **options: Any,
) -> tuple[dict[str, Any], State]:
    """Split labelled images over clients, and train a classifier on them with `train_workload`."""
    work = classification(data, settings, model, recipe, seed, device)
    return train_workload(work, settings, seed=seed, device=device, **options)


def train_workload(
    work: Workload,
    settings: Fleet,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    saved: Path | None = None,
    afresh: bool = False,
    started: State | None = None,
    secret: bool = False,
    progress: Progress = silent,
) -> tuple[dict[str, Any], State]:
    """Train, and return the contents of `result.json` and the final weights.

    It keeps its progress in the file `saved`, and resumes from that unless it is to start `afresh`.
    `started` is what `after_head_start` returned, if the head start has been run already.
    With `secret`, a defence's random numbers come from the system and not from the seed.
    """
    federation = _federation(work, settings, seed, secret)
    explorers = _explorers(settings, seed)
    task, guided = work.task, settings.algorithm != "fedavg"
    secure, rounds = settings.algorithm == "ppflex", settings.rounds
    check_averageable(federation.state, secure=secure)
    if secure and federation.defence.having("aggregate"):
        raise InputError(f"ppflex's servers only add shares, so they cannot aggregate as {federation.defence} does.")
    free = {"rounds", *settings.secure.flat()}  # Every back end and protocol gives the same bits.
    identity = {name: value for name, value in settings.flat().items() if name not in free} | {"seed": seed}
    if saved:
        identity |= {"data": work.digest(), "model": digest(checkpoint_bytes(federation.state), repr(task.model))}
        identity |= {"train": None} | task.about
        identity |= {"defence": federation.defence.fingerprint()} if federation.defence else {}
    earlier = read_progress(saved, identity, rounds) if saved and saved.exists() and not afresh else None
    curve = earlier[0]["curve"] if earlier else []
    normalise = settings.normaliser()
    if earlier:  # It goes on as it began. One that did not record this began when only PPFLex's clients normalised.
        normalise = earlier[0]["identity"].get("normaliser", settings.normalise or ("client" if secure else "server"))
    identity["normaliser"] = normalise
    # One round with seeded noise voids the guarantee. To refresh, each start explores again, and pays again.
    began = earlier[0]["identity"] if earlier else {"secret_noise": True}
    identity["secret_noise"] = secret and began.get("secret_noise", False)
    identity["explorations"] = began.get("explorations", 0) + 1 if secret and settings.refresh else 1

    def load() -> State:
        """Load the global weights into the model. If BatchNorm's statistics stay local, then with client 0's."""
        task.model.load_state_dict(federation.state)
        if federation.defence.keeps_statistics:
            with torch_stream(seed, "statistics"):
                use_own_statistics(task, federation.clients[0], settings.batch_size)
        return snapshot(task.model)

    with secure_mean(settings.secure, keeps=settings.refresh) as mean:
        if secure:
            federation.aggregate = mean
        if settings.head_start:
            guide = guide_from_drift(federation)
        else:
            matrices = explore(federation, explorers, settings.exploration(), progress)
            guide = guide_from(federation, matrices, len(explorers), normalise, settings.refresh, owners=secure)
        if earlier:  # Only now, since the matrices that are kept for refreshing come from the first weights.
            restore(federation, *earlier)
        elif started:
            task.model.load_state_dict(started)
            federation.state = snapshot(task.model)
        elif settings.head_start:
            head_start(federation, explorers, settings.exploration(), progress)
        progress("Training", federation.round, rounds)
        for round in schedule(federation, rounds, guide if guided else None, settings.refresh):
            if round and round % settings.every == 0:
                load()
                curve.append({"round": round, work.measure: work.score(False)})
            if round and saved:
                save_progress(saved, federation, identity, curve)
            progress("Training", federation.round, rounds)

    final, sizes, turns = load(), np.array(list(map(len, federation.clients))), np.zeros(len(work.clients), int)
    for round in range(rounds):
        turns[federation.participants(round + 1)] += 1
    explorations = np.isin(np.arange(len(sizes)), explorers) * int(guided or bool(settings.head_start))
    ways = (federation.training, turns), (settings.exploration(), explorations * identity["explorations"])
    spent = federation.defence.privacy(sizes.tolist(), *ways, secret=identity["secret_noise"])
    processed = int(sizes @ (turns * settings.epochs + explorations * settings.explore_epochs))
    used = {"rate": federation.training.rate, "explore_rate": settings.exploration().rate, "normalise": normalise}
    result = {
        "format": FORMAT,
        work.measure: work.score(True),
        **work.about,
        "images_processed": None if task.train else processed,
        "parameters": sum(value.numel() for value in task.model.parameters()),
        "privacy": spent,
        "secret_noise": identity["secret_noise"] and federation.defence.random,
        "warnings": [*settings.warnings(), *work.notes, *(resumed_warnings(earlier[0]) if earlier else [])],
        "settings": settings.flat() | used | task.about | {"seed": seed, "device": str(device)},
        "curve": curve,
    }
    return result, final
