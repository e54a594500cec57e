"""The lab's trainers. Each takes `(model, images, labels)`, trains in place, and draws from torch's global generator.

Images and labels are N x 1 x H x W, the images in 0..1 and the labels 0 or 1. This file imports none of its
neighbours, so that an observer can load it by its path.
"""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

BATCH = 8


def batches(images: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Shuffled epochs without end. The short batch at the end of an epoch is dropped, unless it is the only one."""
    while True:
        for chosen in torch.randperm(len(images)).split(BATCH)[: max(1, len(images) // BATCH)]:
            yield images[chosen], labels[chosen].float()


def augment(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Flip and turn the batch as a whole, and jitter the brightness of each image."""
    if torch.rand(()) < 0.5:
        images, labels = images.flip(-1), labels.flip(-1)
    turns = int(torch.randint(4, ()))
    images, labels = images.rot90(turns, (-2, -1)), labels.rot90(turns, (-2, -1))
    gain = torch.empty(len(images), 1, 1, 1).uniform_(0.85, 1.15).to(images)
    return (images * gain).clamp(0, 1).contiguous(), labels.contiguous()


def step(model: nn.Module, optimiser: torch.optim.Optimizer, images: Tensor, labels: Tensor) -> None:
    optimiser.zero_grad()
    binary_cross_entropy_with_logits(model(images), labels).backward()
    optimiser.step()


def short_sgd(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    """Twelve steps of plain SGD at 0.02, with no augmentation: one epoch of 100 pieces."""
    model.train()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02)
    for batch in islice(batches(images, labels), 12):
        step(model, optimiser, *batch)


def adamw(model: nn.Module, images: Tensor, labels: Tensor, steps: int, rate: float = 1e-3) -> None:
    """AdamW with a cosine schedule and augmentation."""
    model.train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for batch in islice(batches(images, labels), steps):
        step(model, optimiser, *augment(*batch))
        schedule.step()


def adamw100(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    adamw(model, images, labels, 100)


def adamw300(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    adamw(model, images, labels, 300)


def adamw1000(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    adamw(model, images, labels, 1000)
