"""A fixed sequence of kernel launches and Python calls, with all of its memory laid out in advance.

Running it allocates nothing, and a buffer takes over the memory of the last one that fell out of use, which is still
in the cache. Each side's `program.py` says how its kernels are launched and its images lie.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .images import Buffer, Image


class Step(NamedTuple):
    stage: str
    label: str
    action: Any
    fields: Sequence[Any]

    def buffers(self) -> Iterator[Buffer]:
        for value in self.fields:
            for part in value if isinstance(value, tuple) else [value]:
                if isinstance(part, Buffer):
                    yield part


class BaseProgram:
    """Add steps, `link` once, and then `run` its stages, in the order in which they were added.

    Every step does the same work for each of `copies` copies of a model.
    """

    lanes: int
    _copy_planes: Callable[..., None]
    folds: bool
    """Whether a convolution can apply a ReLU and stored statistics to its output."""

    def __init__(self, copies: int, device: torch.device) -> None:
        self.copies = copies
        self.device = device
        self.stage = self.label = ""
        """What the steps that are added next belong to."""
        self._steps: list[Step] = []

    def image(self, batch: int, channels: int, height: int, width: int) -> Image:
        return Image([Buffer(channels, batch, height, width, self.lanes)])

    def floats(self, rows: int, count: int) -> Tensor:
        """A matrix of zeros that the kernels can work on."""
        return torch.zeros((rows, count), device=self.device)

    def call(self, function: Callable[[], Any], *images: Image) -> None:
        """Add a Python call that reads or writes these images."""
        self._steps.append(Step(self.stage, self.label, function, images))

    def link(self) -> None:
        raise NotImplementedError

    def run(self, stage: str, copies: int) -> None:
        """Run a stage. Only the first copies have to be computed."""
        raise NotImplementedError

    def scale_gradients(self, gradients: Sequence[Tensor]) -> None:
        """Prepare for a backward pass that starts from these gradients, each with a first axis of copies."""

    def read(self, image: Image, channels_last: bool = False, gradient: bool = False) -> Tensor:
        """A copy of the image, or of the `gradient` that it holds, as (copies, batch, channels, height, width)."""
        shape = (self.copies, image.batch, sum(image.channels), *image.size)
        order = (0, 1, 3, 4, 2) if channels_last else range(5)
        result = torch.empty_permuted(shape, list(order), device=self.device)
        for buffer, values in zip(image, result.split(image.channels, 2), strict=True):
            self._copy_planes(buffer.memory, values, reading=True)
        return result

    def write(self, image: Image, values: Tensor, gradient: bool = False) -> None:
        """The reverse of `read`."""
        for buffer, part in zip(image, values.split(image.channels, 2), strict=True):
            self._copy_planes(buffer.memory, part, reading=False)

    def _arena(self, values: int) -> Tensor:
        """Memory for that many values of each copy's images."""
        raise NotImplementedError

    def _spaced(self, values: int) -> int:
        """How far apart to put buffers of that size."""
        return values

    def _shaped(self, memory: Tensor, buffer: Buffer) -> Tensor:
        """A part of the arena as `Buffer.memory`."""
        raise NotImplementedError

    def _allocate(self) -> None:
        uses = [list(dict.fromkeys(part.whole or part for part in step.buffers())) for step in self._steps]
        last_use = {buffer: index for index, used in enumerate(uses) for buffer in used}
        free: defaultdict[int, list[int]] = defaultdict(list)
        starts: dict[Buffer, int] = {}
        end = 0
        for index, used in enumerate(uses):
            for buffer in used:
                if buffer not in starts and free[buffer.values]:
                    starts[buffer] = free[buffer.values].pop()
                elif buffer not in starts:
                    starts[buffer] = end
                    end += self._spaced(buffer.values)
            for buffer in used:
                if last_use[buffer] == index:
                    free[buffer.values].append(starts[buffer])
        arena = self._arena(self._spaced(end))
        for buffer, start in starts.items():
            buffer.memory = self._shaped(arena[:, start : start + buffer.values], buffer)
        for part in (part for step in self._steps for part in step.buffers()):
            if part.whole is not None:
                pictures = part.whole.memory.narrow(1, part.first_image, part.batch)
                part.memory = pictures.narrow(4, part.first_plane, part.planes)
