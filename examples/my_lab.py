"""A lab's segmenter of three labels, and one round of its training. It uses nothing of pyfedpriv."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


def build() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(*block(1, 8), *block(8, 8), nn.Conv2d(8, 3, 1))


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    """`images` are floats in 0..1, and `labels` whole numbers as floats. Both are (N, 1, height, width)."""
    optimiser = torch.optim.AdamW(model.parameters(), 0.01)
    for batch, masks in DataLoader(TensorDataset(images, labels), batch_size=8, shuffle=True):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(batch), masks[:, 0].long()).backward()
        optimiser.step()
