"""A lab's own model and training loop, with nothing of pyfedpriv in it.

    python examples/own_model.py MASKS OUT

trains on images made from a folder of masks, and saves OUT/before.pt and OUT/after.pt around the last round.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn


def build() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    return nn.Sequential(*block(3, 8), *block(8, 16, 2), *block(16, 16), nn.ConvTranspose2d(16, 1, 2, 2))


def train(model: nn.Module, folder: Path) -> int:
    """One round, with BCE and Dice, on inputs in -1..1. Returns the number of images."""
    pixels = np.stack([Image.open(path).convert("L") for path in sorted(folder.glob("*.png"))[:60]])
    masks = torch.from_numpy(pixels)[:, None] / 255
    images = (0.3 + 0.25 * masks + 0.1 * torch.randn_like(masks)).expand(-1, 3, -1, -1)
    optimiser = torch.optim.SGD(model.train().parameters(), 0.01, momentum=0.9)
    for batch in torch.randperm(len(masks)).split(10):
        optimiser.zero_grad()
        loss(model((images[batch] - 0.5) / 0.5), masks[batch]).backward()
        optimiser.step()
    return len(masks)


def loss(logits: Tensor, masks: Tensor) -> Tensor:
    found = logits.sigmoid()
    dice = 2 * (found * masks).sum() / (found + masks).sum()
    return nn.functional.binary_cross_entropy_with_logits(logits, masks) + 1 - dice


if __name__ == "__main__":
    torch.manual_seed(0)
    model, (folder, out) = build(), map(Path, sys.argv[1:])
    out.mkdir(parents=True, exist_ok=True)
    for _ in range(10):
        torch.save(model.state_dict(), out / "before.pt")
        train(model, folder)
    torch.save(model.state_dict(), out / "after.pt")
