"""A classifier as a task, and labelled images as clients."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from ..core.apart import copied
from ..core.task import Task, check_classifier
from ..data.labelled import Labelled, Split
from ..models import build_classifier
from .local import Client

_BATCH = 128


def classifier_task(data: Labelled, model: nn.Module | None, seed: int, device: torch.device | str) -> Task:
    return checked_classifier(data.image_shape, len(data.classes), model, seed, device)


def checked_classifier(
    image_shape: tuple[int, ...], classes: int, model: nn.Module | None, seed: int, device: torch.device | str
) -> Task:
    model = build_classifier(image_shape[0], classes, seed) if model is None else copied(model)
    task = Task(model.to(device), image_shape, functional.cross_entropy, predict=partial(torch.softmax, dim=1))
    check_classifier(task, classes)
    return task


def as_client(split: Split, device: torch.device | str) -> Client:
    images = torch.from_numpy(split.images).to(device).permute(0, 3, 1, 2).contiguous() / 255
    return Client(images, torch.from_numpy(split.labels).to(device))


@torch.no_grad()
def accuracy(task: Task, client: Client) -> float:
    task.model.eval()
    guesses = torch.cat([task.logits(batch).argmax(1) for batch in client.images.split(_BATCH)])
    return int((guesses == client.labels).sum()) / len(client)
