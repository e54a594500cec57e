"""What a fleet trains: a classifier or a segmenter, by the built-in training or by the user's recipe."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..chips.holdings import Holding, labelled_alike
from ..chips.sem.plain import renderer
from ..core.apart import copied
from ..core.seeds import digest, stream
from ..core.task import Task
from ..data.candidates import highest_label
from ..data.images.files import require_one_size
from ..models import build_segmenter
from ..models.checking import check_ignored, check_segmenter
from ..models.recipe_check import check_recipe
from ..models.recipes import load_recipe
from ..models.tasks import build_task
from ..settings import Imaging, Network
from ..settings.interface import Interface
from .local import Client

_BATCH = 32


@dataclass(frozen=True)
class Workload:
    task: Task
    clients: Sequence[Client]
    measure: str
    """What the model is scored by: `accuracy` or `dice`."""
    score: Callable[[bool], float]
    """Scores the task's model: on all the test images, or else on as many as a point of a curve needs."""
    digest: Callable[[], str]
    """Of the data, to recognise an unfinished training by."""
    about: dict[str, Any]
    """For `result.json`."""
    notes: Sequence[str] = ()
    """Warnings about the recipe."""


def with_recipe(task: Task, reference: str | None) -> Task:
    """A classifier's task with the recipe that FILE.py:FUNCTION names."""
    if reference is None:
        return task
    return dataclasses.replace(task, train=load_recipe(reference, task.model), about={"train": reference})


def recipe_notes(task: Task, client: Client, *, scoring: bool = False) -> list[str]:
    """Try the recipe, if there is one, on a client's own images, and return the warnings about it."""
    return check_recipe(task, len(client), scoring=scoring, examples=(client.images, client.labels))


def checked_segmenter(
    model: nn.Module, holdings: Sequence[Holding], labels: int, interface: Interface, device: torch.device | str
) -> Task:
    """The task of segmenting such images, with labels up to `labels`, on a copy of the model."""
    task = build_task(copied(model).to(device), holdings[0].examples.shape, labels, interface)
    check_segmenter(task, labels)
    check_ignored(task, {holding.source or holding.label: holding.examples for holding in holdings})
    return task


def holder(holding: Holding, device: torch.device | str) -> Client:
    """A client with all of a holding. Masks that come without images get simulated ones, always the same."""
    images = holding.examples.images(renderer(Imaging()), stream(0, "images", holding.examples.pixels))
    pair = images, holding.examples.pixels
    return Client(*(torch.from_numpy(values)[:, None].to(device, torch.float32) for values in pair))


@torch.no_grad()
def dice(task: Task, *clients: Client) -> float:
    """The Dice score over all their pixels. Every label is foreground, and ignored pixels are left out."""
    task.model.eval()
    both = either = 0
    for client in clients:
        for images, labels in zip(client.images.split(_BATCH), client.labels.split(_BATCH), strict=True):
            predicted, masks = (task.predict(task.logits(images)) > 0.5) & (labels >= 0), labels > 0
            both, either = both + int((predicted & masks).sum()), either + int(predicted.sum() + masks.sum())
    return 2 * both / max(either, 1)


def segmentation(
    holdings: Sequence[Holding],
    test: Holding | None,
    size: int | None,
    model: nn.Module | None,
    interface: Interface,
    seed: int,
    device: torch.device | str,
) -> Workload:
    """A client for each holding. Without a `test`, the model is scored on the clients' own images."""
    every = labelled_alike([*holdings, test] if test else holdings, {})[0]
    every = [dataclasses.replace(holding, examples=holding.examples.resized(size)) for holding in every]
    require_one_size({Path(holding.source or holding.label): holding.examples.shape for holding in every})
    labels = highest_label(holding.examples for holding in every)
    model = build_segmenter(Network(), seed) if model is None else model
    task = checked_segmenter(model, every, labels, interface, device)
    held = [holder(holding, device) for holding in every]
    clients, scored = held[: len(holdings)], held[len(holdings) :] or held
    about = {
        "scored_on": {"split": "test" if test else "training", "images": sum(map(len, scored))},
        "image_shape": task.image_shape,
        "samples": list(map(len, clients)),
    }
    return Workload(
        task,
        clients,
        "dice",
        lambda whole: dice(task, *scored),
        lambda: digest(*(array for holding in every for array in holding.examples.arrays())),
        about,
        recipe_notes(task, min(clients, key=len), scoring=True),
    )
