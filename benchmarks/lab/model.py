"""The lab's small models. The segmenter is a residual encoder-decoder from N x 1 x 32 x 32 images in 0..1 to logits.

This file imports none of its neighbours, so that an observer can load it by its path.
"""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, cat, nn
from torch.nn import functional

Norm = Callable[[int], nn.Module]


def convolution(inputs: int, outputs: int, norm: Norm, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs))


class Residual(nn.Module):
    def __init__(self, channels: int, norm: Norm) -> None:
        super().__init__()
        self.body = convolution(channels, channels, norm)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.body(x)).relu()


class Segmenter(nn.Module):
    """Two halvings and two doublings, with the encoder's features added back at each size."""

    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.stem = nn.Sequential(convolution(1, 8, norm), nn.ReLU())
        self.down1 = nn.Sequential(convolution(8, 16, norm, 2), nn.ReLU(), Residual(16, norm))
        self.down2 = nn.Sequential(convolution(16, 24, norm, 2), nn.ReLU(), Residual(24, norm))
        self.up2 = convolution(24, 16, norm)
        self.up1 = convolution(16, 8, norm)
        self.head = nn.Sequential(Residual(8, norm), nn.Conv2d(8, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        full = self.stem(images * 4 - 2)
        half = self.down1(full)
        half = (half + functional.interpolate(self.up2(self.down2(half)), scale_factor=2)).relu()
        return self.head((full + functional.interpolate(self.up1(half), scale_factor=2)).relu())


def batch() -> nn.Module:
    """The segmenter with BatchNorm."""
    return Segmenter(nn.BatchNorm2d)


def group() -> nn.Module:
    """The segmenter with GroupNorm."""
    return Segmenter(lambda channels: nn.GroupNorm(2, channels))


class UNet(nn.Module):
    """The second segmenter: it pools, doubles by transposed convolutions, concatenates, and has leaky ReLUs."""

    def __init__(self, norm: Norm) -> None:
        super().__init__()

        def block(*widths: int) -> nn.Sequential:
            layers = [(convolution(*pair, norm), nn.LeakyReLU(0.1)) for pair in pairwise(widths)]
            return nn.Sequential(*(layer for pair in layers for layer in pair))

        self.full, self.half_size, self.quarter = block(1, 8, 8), block(8, 16), block(16, 32, 32)
        self.up2, self.join2 = nn.ConvTranspose2d(32, 16, 2, 2), block(32, 16)
        self.up1, self.join1 = nn.ConvTranspose2d(16, 8, 2, 2), block(16, 8)
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        full = self.full(images)
        half = self.half_size(functional.max_pool2d(full, 2))
        half = self.join2(cat([half, self.up2(self.quarter(functional.max_pool2d(half, 2)))], 1))
        return self.head(self.join1(cat([full, self.up1(half)], 1)))


def unet_batch() -> nn.Module:
    return UNet(nn.BatchNorm2d)


def unet_group() -> nn.Module:
    return UNet(lambda channels: nn.GroupNorm(2, channels))


class WideUNet(nn.Module):
    """Ronneberger et al.'s, with 16 channels and two halvings."""

    def __init__(self, norm: Norm) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(
                convolution(inputs, outputs, norm), nn.ReLU(), convolution(outputs, outputs, norm), nn.ReLU()
            )

        self.full, self.half_size, self.quarter = block(1, 16), block(16, 32), block(32, 64)
        self.up2, self.join2 = nn.ConvTranspose2d(64, 32, 2, 2), block(64, 32)
        self.up1, self.join1 = nn.ConvTranspose2d(32, 16, 2, 2), block(32, 16)
        self.head = nn.Conv2d(16, 1, 1)

    forward = UNet.forward


def wide_batch() -> nn.Module:
    return WideUNet(nn.BatchNorm2d)


def wide_group() -> nn.Module:
    return WideUNet(lambda channels: nn.GroupNorm(4, channels))


def classifier(norm: Norm) -> nn.Module:
    """From N x 3 x 32 x 32 images in 0..1 to the logits of 43 traffic signs."""
    blocks = [(convolution(*widths, norm), nn.ReLU(), nn.MaxPool2d(2)) for widths in ((3, 16), (16, 32), (32, 48))]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(48 * 16, 43))


def signs_batch() -> nn.Module:
    return classifier(nn.BatchNorm2d)


def signs_group() -> nn.Module:
    return classifier(lambda channels: nn.GroupNorm(2, channels))


def signs_plain() -> nn.Module:
    """With biases in place of a normalisation."""
    blocks = [
        (nn.Conv2d(*widths, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for widths in ((3, 16), (16, 32), (32, 48))
    ]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(48 * 16, 43))
