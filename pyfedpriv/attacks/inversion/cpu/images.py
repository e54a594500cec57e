"""How the kernels lay out an image, and its channels' parameters.

A plane holds LANES channels: one vector for each pixel, row after row. A buffer is the planes of one layer's output,
with its last plane filled up by channels that are zero. An image is a tuple of buffers, so that concatenating images
moves nothing.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from .simd import LANES, VECTOR


@dataclass(eq=False)
class Buffer:
    channels: int
    height: int
    width: int
    memory: Tensor = field(init=False, repr=False)
    """(priors, planes, height, width, LANES), once the program has been given its memory."""

    @property
    def planes(self) -> int:
        return -(-self.channels // LANES)

    @property
    def bytes(self) -> int:
        return self.planes * self.height * self.width * VECTOR

    def write(self, values: Tensor) -> None:
        """Fill the first priors from (priors, channels, height, width)."""
        memory, whole = self.memory[: len(values)].permute(0, 1, 4, 2, 3), self.channels // LANES
        if whole:
            memory[:, :whole] = values[:, : whole * LANES].unflatten(1, (whole, LANES))
        if whole < self.planes:
            memory[:, whole].zero_()[:, : self.channels % LANES] = values[:, whole * LANES :]


class Image(tuple[Buffer, ...]):
    @staticmethod
    def of(channels: int, height: int, width: int) -> "Image":
        return Image([Buffer(channels, height, width)])

    def like(self, size: tuple[int, ...] | None = None) -> "Image":
        """A new image whose channels lie as this one's do."""
        return Image(Buffer(count, *(size or self.size)) for count in self.channels)

    @property
    def channels(self) -> list[int]:
        return [buffer.channels for buffer in self]

    @property
    def size(self) -> tuple[int, int]:
        return self[0].height, self[0].width

    @property
    def pixels(self) -> int:
        return self[0].height * self[0].width

    @property
    def planes(self) -> int:
        return sum(buffer.planes for buffer in self)

    def read(self) -> Tensor:
        """A copy as (priors, channels, height, width)."""
        planes = [plane for buffer in self for plane in buffer.memory.permute(0, 1, 4, 2, 3).unbind(1)]
        counts = [min(LANES, total - first) for total in self.channels for first in range(0, total, LANES)]
        result = planes[0].new_empty((len(planes[0]), sum(counts), *self.size))
        for part, plane in zip(result.split(counts, 1), planes, strict=True):
            part.copy_(plane[:, : part.shape[1]])
        return result

    def write(self, values: Tensor) -> None:
        for buffer, part in zip(self, values.split(self.channels, 1), strict=True):
            buffer.write(part)

    def padded(self, values: Tensor, axis: int = 0) -> Tensor:
        """Values for each channel along an axis, with zeros put in for the channels that fill up planes."""
        if all(count % LANES == 0 for count in self.channels):
            return values
        parts = values.movedim(axis, -1).split(self.channels, -1)
        return torch.cat([functional.pad(part, (0, -part.shape[-1] % LANES)) for part in parts], -1).movedim(-1, axis)
