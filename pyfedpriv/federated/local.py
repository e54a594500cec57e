"""What one client does in a round."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..settings import Training
from ..task import Task


@dataclass(frozen=True)
class Client:
    """Images as the task takes them, and their labels."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.images)

    def to(self, device: torch.device) -> "Client":
        return Client(self.images.to(device), self.labels.to(device))


def train_locally(task: Task, client: Client, training: Training, generator: np.random.Generator) -> None:
    """Train the task's model in place for one round."""
    task.model.train()
    parameters = [value for value in task.model.parameters() if value.requires_grad]
    optimiser: torch.optim.Optimizer
    if training.optimiser == "adam":
        optimiser = torch.optim.Adam(parameters, training.rate, foreach=True)
    else:
        optimiser = torch.optim.SGD(parameters, training.rate, training.momentum, foreach=True)
    one_step = training.algorithm == "fedsgd"
    for _ in range(1 if one_step else training.epochs):
        batches = torch.from_numpy(generator.permutation(len(client))).split(training.batch_size)
        for step in [batches] if one_step else [(batch,) for batch in batches]:
            for batch in step:
                loss = task.loss(task.logits(client.images[batch]), client.labels[batch])
                (loss * (len(batch) / sum(map(len, step)))).backward()
            optimiser.step()
            optimiser.zero_grad()
