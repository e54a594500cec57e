"""The model and the data, as the coordinator and the clients both build them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..data.folders import read_labelled
from ..data.labelled import Split
from ..federated.classification import checked_classifier
from ..federated.local import Client
from ..federated.loop import Federation
from ..models import load_model
from ..mpc.vectors import VectorLayout
from .config import Deployment


def read_images(deployment: Deployment, path: Path, test: bool = False) -> Split:
    """A host's images, in colour and numbered by the deployment's classes, of which it may have only some."""
    data = read_labelled(path, deployment.fleet.size, deployment.classes)
    split = data.test if test and data.test is not None else data.train
    return dataclasses.replace(split, images=np.repeat(split.images, 3 // split.images.shape[3], 3))


def build_federation(deployment: Deployment, clients: Sequence[Client], seed: int, device: torch.device) -> Federation:
    fleet, model = deployment.fleet, load_model(deployment.model, seed) if deployment.model else None
    assert fleet.size
    task = checked_classifier((3, fleet.size, fleet.size), len(deployment.classes), model, seed, device)
    training = fleet.training(guided=fleet.algorithm == "ppflex")
    return Federation(task, clients, training, seed, server_momentum=fleet.server_momentum, rate_decay=fleet.rate_decay)


def layout_of(federation: Federation, round: int) -> VectorLayout:
    """Where a round's tensors lie in the shared vector: a whole state, or in round 0 the trained parameters."""
    trained = [name for name, value in federation.task.model.named_parameters() if value.requires_grad]
    return VectorLayout(federation.state if round else {name: federation.state[name] for name in trained})
