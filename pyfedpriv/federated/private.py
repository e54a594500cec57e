"""DP-SGD, with Opacus's optimiser and accountant."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.task import Task
from ..settings import Training
from ..settings.defences import Defence, PrivateSgd

PROTECTS = (
    "Epsilon bounds what the updates tell about any one image of a client. It does not hide which class a client "
    "holds, since all its images share that."
)


def schedule(samples: int, training: Training) -> tuple[float, int]:
    """The chance that a step sees an image, and the steps in a round."""
    if training.algorithm == "fedsgd":
        return 1.0, 1
    steps = -(-samples // training.batch_size)
    return 1 / steps, steps * training.epochs


def image_gradients(task: Task, images: Tensor, labels: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """For each parameter, a row for each image. One image at a time, so that any model's are right."""
    rows = [value.new_zeros(len(images), *value.shape) for value in parameters]
    for index in range(len(images)):
        loss = task.loss(task.logits(images[index, None]), labels[index, None])
        for row, gradient in zip(rows, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True):
            row[index] = gradient
    return rows


def private_steps(
    task: Task,
    images: Tensor,
    labels: Tensor,
    optimiser: torch.optim.Optimizer,
    training: Training,
    private: PrivateSgd,
    generator: np.random.Generator,
) -> Iterator[None]:
    """Yields after each step. Batches are Poisson samples, as the accountant assumes; an empty one still gets noise."""
    from opacus.optimizers import DPOptimizer

    chance, steps = schedule(len(images), training)
    noisy = DPOptimizer(
        optimiser, noise_multiplier=private.sigma, max_grad_norm=private.clip, expected_batch_size=chance * len(images)
    )
    for _ in range(steps):
        batch = torch.from_numpy(np.flatnonzero(generator.random(len(images)) < chance))
        for value, rows in zip(
            noisy.params, image_gradients(task, images[batch], labels[batch], noisy.params), strict=True
        ):
            value.grad_sample = rows
        noisy.step()
        noisy.zero_grad(set_to_none=True)
        yield


def privacy_spent(samples: Sequence[int], *ways: tuple[Training, Sequence[int] | np.ndarray]) -> dict[str, Any] | None:
    """The worst client's epsilon. Each way of training comes with how often each client trained so."""
    if (private := Defence.parse(ways[0][0].defence).find(PrivateSgd)) is None:
        return None
    from opacus.accountants import RDPAccountant

    def history_of(client: int) -> Iterator[tuple[float, float, int]]:
        for training, rounds in ways:
            chance, steps = schedule(samples[client], training)
            if rounds[client]:
                yield private.sigma, chance, steps * int(rounds[client])

    histories = {tuple(history_of(client)) for client in range(len(samples))}
    accountant, found = RDPAccountant(), []
    with warnings.catch_warnings(action="ignore"):  # That other orders might give a smaller epsilon.
        for history in histories:
            accountant.history = list(history)
            found.append(float(accountant.get_epsilon(private.delta)))
    return {"epsilon": max(found), "delta": private.delta, "protects": PROTECTS}


def privacy_text(spent: dict[str, Any]) -> str:
    return f"DP-SGD spent epsilon {spent['epsilon']:.3g} at delta {spent['delta']:g}, over all rounds. {PROTECTS}"
