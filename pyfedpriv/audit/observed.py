"""What `attack` and its sweeps read: from a run folder or two checkpoints to the task, the update and the truth."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..chips import masks
from ..core.errors import InputError
from ..core.progress import Progress, silent
from ..core.task import Task
from ..core.update import Update
from ..data.candidates import Priors
from ..data.datasets import priors_from
from ..federated.runs import Run
from ..federated.truth import Held
from ..federated.updates import read_update
from ..models import build_segmenter
from ..models.tasks import task_for
from ..settings import Attack, Experiment, Interface, Network
from .observer import Observer
from .result import Result


@dataclass(frozen=True)
class Observed:
    """An update, with what is known of the model that made it. It holds no model, so it can travel to a worker."""

    update: Update
    interface: Interface
    network: Network | None = None
    """The shape of the built-in model, or None for the user's own."""
    held: list[Held] | None = None
    """The truth, if there is any. Only the metrics read it."""
    earlier: Iterable[Update] = ()

    def task(self, model: nn.Module | None, priors: Priors) -> Task:
        if model is None:
            assert self.network
            model = build_segmenter(self.network)
        return task_for(model, priors, self.interface)


def read_priors(folder: str | Path | Mapping[str, Any], size: int | tuple[int, ...] | None = None) -> Priors:
    """Read the observer's examples of each class: from a folder, or from a dict with a `Dataset` for each class.

    A folder has a folder for each class, which holds masks, or real pairs in `images/` and `masks/`. As with `--size`,
    masks are resized to `size` pixels a side, and real pairs are cut into such pieces. A height and a width only cut
    the pairs. Without a size, pairs take that of the masks.

    A dataset's items are pairs of an image and its mask or class number, and are taken at the size that they have.
    Raises `InputError` for anything that cannot be read so.
    """
    if isinstance(folder, Mapping):
        if size is not None:
            raise InputError("size applies to a folder. Let each dataset give its images at the model's size.")
        return priors_from(folder)
    side = int(size) if isinstance(size, Integral) else None
    return {name: examples.resized(side) for name, examples in masks.read_priors(folder, size).items()}


def from_checkpoints(model: nn.Module, settings: Experiment, before: Path, **sent: Path) -> Observed:
    """The update between two files of weights. `sent` is `after`, `difference` or `gradient`."""
    rate, defence = settings.inversion.assumed_rate, settings.simulation.training.defence
    return Observed(read_update(model, before, **sent, rate=rate, defence=defence), settings.simulation.interface)


def from_run(
    folder: Path,
    model: nn.Module | None,
    priors: Priors,
    given: Interface,
    clients: Sequence[int],
    round: int | None = None,
    pool: int = 1,
    participant: int | None = None,
    defence: str | None = None,
) -> Iterator[Observed]:
    """Each client's update in a run folder, read when it is asked for, with `pool` - 1 earlier ones.

    A `participant` of a secure mean takes its own update out of it. `defence` declares one that the run does not.
    """
    run = Run(folder, defence)
    model, rounds = run.model(model), {client: run.rounds(client, round, pool) for client in clients}
    run.check_size(next(iter(priors.values())).shape)
    interface = run.interface(given)

    def seen(update: Update) -> Update:
        return update if participant is None else run.less_own(update, participant)

    for client, (last, *others) in rounds.items():
        update = seen(sent := run.update(model, client, last))
        earlier = map(seen, map(partial(run.update, model, client), others)) if others else ()
        yield Observed(update, interface, run.network, run.held(update.clients), earlier)
        if len(sent.clients) > 1:
            return  # A secure mean is every client's update.


def attack_observed(
    observed: Iterable[Observed],
    model: nn.Module | None,
    priors: Priors,
    settings: Attack,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> Iterator[Result]:
    """Attack updates of one model, which share their simulations, and set each result beside its truth."""
    observer = None
    for one_update in observed:
        observer = observer or Observer(one_update.task(model, priors), priors, settings, seed=seed, device=device)
        yield observer.attack(one_update.update, one_update.earlier, progress=progress).beside(one_update.held, priors)
