"""The model and the data, as the coordinator and the clients both build them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ..chips.holdings import read_holding
from ..core.errors import InputError
from ..core.seeds import global_streams
from ..core.task import Task
from ..data.candidates import highest_label
from ..data.folders import read_labelled
from ..data.labelled import Split
from ..federated.averaging import check_averageable
from ..federated.classification import as_client, checked_classifier
from ..federated.local import Client
from ..federated.loop import Federation
from ..federated.workloads import checked_segmenter, holder, with_recipe
from ..models import build_classifier, load_model
from ..models.checking import check_parts
from .config import Deployment


def read_images(deployment: Deployment, path: Path, test: bool = False) -> Split:
    """A host's images, in colour and numbered by the deployment's classes, of which it may have only some."""
    data = read_labelled(path, deployment.fleet.size, deployment.classes)
    split = data.test if test and data.test is not None else data.train
    return dataclasses.replace(split, images=np.repeat(split.images, 3 // split.images.shape[3], 3))


def first_model(deployment: Deployment, seed: int) -> nn.Module:
    """The file's model, with the weights that follow from the seed on any host."""
    if deployment.model:
        with global_streams(seed, "weights"):
            return load_model(deployment.model, seed)
    if not deployment.classes:
        raise InputError("The file does not give classes, as a classifier needs. Give them, or your own --model.")
    return build_classifier(3, len(deployment.classes), seed)


def prepare(
    deployment: Deployment, data: Path | None, seed: int, device: torch.device, *, scoring: bool = False
) -> tuple[Task, Client | None]:
    """The task, and this host's examples. A host that is only `scoring` needs no recipe, and perhaps has no data.

    With classes, the model is a classifier. Without, it is a segmenter, or of any kind if it is never run here.
    """
    size, model = deployment.fleet.size, first_model(deployment, seed)
    check_parts(model)
    check_averageable(model.state_dict(), secure=True)
    interface = dataclasses.replace(deployment.interface, train=None) if scoring else deployment.interface
    assert size
    if deployment.classes:
        examples = as_client(read_images(deployment, data, test=scoring), device) if data else None
        task = checked_classifier((3, size, size), len(deployment.classes), model, seed, device)
        return with_recipe(task, interface.train), examples
    if data is None:
        return Task(model.to(device), ()), None
    holding = read_holding(data, size)
    holding = dataclasses.replace(holding, examples=holding.examples.resized(size))
    if (highest := highest_label([holding.examples])) > deployment.labels:
        raise InputError(f"The masks in {data} hold labels up to {highest}. Set labels in every host's file to that.")
    return checked_segmenter(model, [holding], deployment.labels, interface, device), holder(holding, device)


def build_federation(deployment: Deployment, task: Task, clients: Sequence[Client], seed: int) -> Federation:
    fleet = deployment.fleet
    training = fleet.training(guided=fleet.algorithm == "ppflex")
    return Federation(task, clients, training, seed, server_momentum=fleet.server_momentum, rate_decay=fleet.rate_decay)
