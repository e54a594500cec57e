"""The feature maps that pass between kernels, and how their channels are padded.

A buffer is one layer's output for one batch. Its channels are padded with zeros to whole planes, a plane being as many
channels as the kernels take at once. An image is a tuple of buffers, so that concatenating images moves nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(eq=False)
class Buffer:
    channels: int
    batch: int
    height: int
    width: int
    lanes: int
    """The channels in a plane."""
    whole: "Buffer | None" = None
    """The buffer that this one is a part of. The part starts at `first_plane` and `first_image`."""
    first_plane: int = 0
    first_image: int = 0
    memory: Tensor = field(default=torch.empty(0), repr=False)
    """(copies, batch, height, width, planes, lanes), once the program is linked. The strides are the program's."""

    @property
    def planes(self) -> int:
        return -(-self.channels // self.lanes)

    @property
    def padded_channels(self) -> int:
        return self.planes * self.lanes

    @property
    def values(self) -> int:
        return self.batch * self.height * self.width * self.padded_channels

    def some_planes(self, first: int, count: int) -> "Buffer":
        channels = min(count * self.lanes, self.channels - first * self.lanes)
        return replace(self, channels=channels, whole=self.whole or self, first_plane=self.first_plane + first)

    def one_image(self, index: int) -> "Buffer":
        return replace(self, batch=1, whole=self.whole or self, first_image=self.first_image + index)


class Image(tuple[Buffer, ...]):
    def like(self, size: tuple[int, ...] | None = None) -> "Image":
        """A new image whose channels lie as this one's do."""
        height, width = size or self.size
        return Image(Buffer(count, self.batch, height, width, self[0].lanes) for count in self.channels)

    @property
    def channels(self) -> list[int]:
        return [buffer.channels for buffer in self]

    @property
    def batch(self) -> int:
        return self[0].batch

    @property
    def size(self) -> tuple[int, int]:
        return self[0].height, self[0].width

    @property
    def pixels(self) -> int:
        """Of one picture of the batch."""
        return self[0].height * self[0].width

    @property
    def planes(self) -> int:
        return sum(buffer.planes for buffer in self)

    @property
    def padded_channels(self) -> int:
        return sum(buffer.padded_channels for buffer in self)

    def with_offsets(self) -> list[tuple[Buffer, int]]:
        """Each buffer, and where its first channel lies among the padded ones."""
        return [(buffer, Image(self[:index]).padded_channels) for index, buffer in enumerate(self)]

    def padded(self, values: Tensor, axis: int = 0) -> Tensor:
        """Values for each channel along an axis, with zeros put in for the channels that fill up planes."""
        if sum(self.channels) == self.padded_channels:
            return values
        parts = values.movedim(axis, -1).split(self.channels, -1)
        padded = [functional.pad(part, (0, -part.shape[-1] % self[0].lanes)) for part in parts]
        return torch.cat(padded, -1).movedim(-1, axis)

    def unpadded(self, values: Tensor) -> Tensor:
        """The reverse of `padded`, along the last axis."""
        return torch.cat([values[..., start : start + buffer.channels] for buffer, start in self.with_offsets()], -1)

    def planes_holding(self, channels: Collection[int]) -> list[int]:
        numbers = self.padded(torch.arange(1, sum(self.channels) + 1)).view(self.planes, -1).tolist()
        return [plane for plane, held in enumerate(numbers) if any(number - 1 in channels for number in held)]

    def channels_in(self, planes: list[int]) -> Tensor:
        numbers = self.padded(torch.arange(1, sum(self.channels) + 1)).view(self.planes, -1)[planes]
        return numbers[numbers > 0] - 1

    def some_planes(self, planes: Collection[int]) -> "Image":
        """A view of these planes alone."""
        parts = []
        for buffer, offset in self.with_offsets():
            chosen = [offset // buffer.lanes + plane in planes for plane in range(buffer.planes)]
            for is_chosen, group in groupby(range(buffer.planes), chosen.__getitem__):
                if is_chosen and (run := list(group)):
                    parts.append(buffer.some_planes(run[0], len(run)))
        return Image(parts)

    def one_image(self, index: int) -> "Image":
        """A view of one picture of the batch."""
        return Image(buffer.one_image(index) for buffer in self)
