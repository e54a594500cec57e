"""The lab's trainers. Each takes `(model, images, labels)`, trains in place, and draws from torch's global generator.

Images and labels are N x 1 x H x W, the images in 0..1 and the labels 0 or 1. A classifier's labels are N class
numbers. This file imports none of its neighbours, so that an observer can load it by its path.
"""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

BATCH = 8


def batches(images: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Shuffled epochs without end. The short batch at the end of an epoch is dropped, unless it is the only one."""
    while True:
        for chosen in torch.randperm(len(images)).split(BATCH)[: max(1, len(images) // BATCH)]:
            yield images[chosen], labels[chosen]


def augment(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Flip and turn the batch as a whole, or shift each sign by up to 2 pixels. Then jitter each image's brightness."""
    if labels.ndim == 1:
        framed, corners = pad(images, [2] * 4, "replicate"), torch.randint(5, (len(images), 2)).tolist()
        images = torch.stack([own[:, y:, x:][:, :32, :32] for own, (y, x) in zip(framed, corners, strict=True)])
    else:
        if torch.rand(()) < 0.5:
            images, labels = images.flip(-1), labels.flip(-1)
        turns = int(torch.randint(4, ()))
        images, labels = images.rot90(turns, (-2, -1)), labels.rot90(turns, (-2, -1))
    gain = torch.empty(len(images), 1, 1, 1).uniform_(0.85, 1.15).to(images)
    return (images * gain).clamp(0, 1).contiguous(), labels.contiguous()


def loss(logits: Tensor, labels: Tensor) -> Tensor:
    return (
        cross_entropy(logits, labels) if labels.ndim == 1 else binary_cross_entropy_with_logits(logits, labels.float())
    )


def step(model: nn.Module, optimiser: torch.optim.Optimizer, images: Tensor, labels: Tensor) -> None:
    optimiser.zero_grad()
    loss(model(images), labels).backward()
    optimiser.step()


def short_sgd(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    """Twelve steps of plain SGD at 0.02, with no augmentation: one epoch of 100 pieces."""
    model.train()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02)
    for batch in islice(batches(images, labels), 12):
        step(model, optimiser, *batch)


def epochs(model: nn.Module, optimiser: torch.optim.Optimizer, images: Tensor, labels: Tensor, count: int) -> None:
    """Whole epochs in batches of 10, so that every image is used."""
    model.train()
    for _ in range(count):
        for chosen in torch.randperm(len(images)).split(10):
            step(model, optimiser, images[chosen], labels[chosen])


def sgd_epoch(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    epochs(model, torch.optim.SGD(model.parameters(), lr=0.02), images, labels, 1)


def adam_epochs(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    epochs(model, torch.optim.Adam(model.parameters(), lr=1e-3), images, labels, 2)


def private_epoch(model: nn.Module, images: Tensor, labels: Tensor, sigma: float = 1.0) -> None:
    """`sgd_epoch` as DP-SGD: ten steps on Poisson samples of a tenth, with each gradient clipped to a length of 1."""
    weights = list(model.train().parameters())
    for _ in range(10):
        totals = [sigma * torch.randn_like(weight) for weight in weights]
        for index in torch.nonzero(torch.rand(len(images)) < 0.1):
            parts = torch.autograd.grad(loss(model(images[index]), labels[index]), weights)
            length = max(1.0, float(torch.cat([part.flatten() for part in parts]).norm()))
            totals = [total + part / length for total, part in zip(totals, parts, strict=True)]
        for weight, total in zip(weights, totals, strict=True):
            weight.data -= 0.02 * total / (0.1 * len(images))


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
