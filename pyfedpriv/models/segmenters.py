"""Segmenters that take grey images of any size and return one logit per pixel."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def _convolution(inputs: int, outputs: int, norm: str, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs) if norm == "batch" else nn.GroupNorm(math.gcd(4, outputs), outputs),
    ]


def _double(inputs: int, outputs: int, norm: str) -> nn.Module:
    return nn.Sequential(
        *_convolution(inputs, outputs, norm), nn.ReLU(True), *_convolution(outputs, outputs, norm), nn.ReLU(True)
    )


class UNet(nn.Module):
    """Ronneberger et al.'s U-Net with padding and normalisation. Width 64 and depth 4 give its 31 M parameters."""

    def __init__(self, width: int, depth: int, norm: str = "batch") -> None:
        super().__init__()
        channels = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(_double(a, b, norm) for a, b in pairwise([1, *channels]))
        self.up = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in pairwise(channels[::-1]))
        self.merge = nn.ModuleList(_double(a, b, norm) for a, b in pairwise(channels[::-1]))
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(functional.max_pool2d(skips[-1], 2) if skips else images))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            skip, x = skips.pop(), up(x)
            if x.shape[2:] != skip.shape[2:]:
                x = functional.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = merge(torch.cat([skip, x], 1))
        return self.head(x)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: str, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_convolution(inputs, outputs, norm, stride=stride), nn.ReLU(True), *_convolution(outputs, outputs, norm)
        )
        self.shortcut = nn.Sequential(*_convolution(inputs, outputs, norm, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.body(x) + self.shortcut(x))


class ResidualSegmenter(nn.Module):
    """An encoder and decoder with strides, residual sums and bilinear upsampling."""

    def __init__(self, width: int, depth: int, norm: str = "batch") -> None:
        super().__init__()
        channels = [width * 2**level for level in range(depth + 1)]
        self.stem = nn.Sequential(*_convolution(1, width, norm), nn.ReLU(True))
        self.down = nn.ModuleList(_Residual(a, b, norm, stride=2) for a, b in pairwise(channels))
        self.merge = nn.ModuleList(_Residual(a + b, b, norm) for a, b in pairwise(channels[::-1]))
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        skips = [self.stem(images)]
        for block in self.down:
            skips.append(block(skips[-1]))
        x = skips.pop()
        for merge in self.merge:
            skip = skips.pop()
            x = merge(torch.cat([skip, functional.interpolate(x, skip.shape[2:], mode="bilinear")], 1))
        return self.head(x)
