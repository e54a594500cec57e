"""A program on a GPU: launches that neither allocate nor wait, so that a CUDA graph can replay them.

An image has its channels last, in float16. Gradients would underflow in that, so a backward pass works on them times
a power of two, which each copy chooses from the gradient that it starts with.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..images import Buffer, Image
from ..operands import Address, resolved
from ..program import BaseProgram, Step
from .copying import copy_planes

LANES = 16  # The least that `tl.dot` takes.
_LARGEST_GRADIENT = 16  # At the start. Normalisations can then magnify it 4,000 times before float16 saturates.


class Rows(NamedTuple):
    """An address as a kernel's argument: a pair of the first row and the stride between copies' rows."""

    address: Address


@triton.jit
def row_of(rows: tl.tuple, copy: tl.tensor) -> tl.tensor:
    """Where a copy's part of an image or of some `Rows` starts."""
    return rows[0] + copy.to(tl.int64) * rows[1]


@triton.jit
def store_saturated(places: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    if places.dtype.element_ty == tl.float16:
        values = tl.clamp(values, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(places, values.to(places.dtype.element_ty), inside)


def channel_block(channels: int, most: int) -> int:
    """The largest power of two, up to `most`, that divides a number of padded channels."""
    return min(most, channels & -channels)


class Program(BaseProgram):
    lanes = LANES
    _copy_planes = staticmethod(copy_planes)
    folds = False
    dtype = torch.float16

    def __init__(self, copies: int, device: torch.device) -> None:
        super().__init__(copies, device)
        self.unscale = torch.ones(copies, device=device)
        """For each copy, what takes the gradients in its images back to their true size."""

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Add a kernel. A buffer becomes a pair as `Rows` do, and other tensors are moved to the device."""
        self._steps.append(Step(self.stage, self.label, partial(self._bound, kernel, grid, constants), arguments))

    def _bound(
        self, kernel: Any, grid: tuple[int, ...], constants: dict[str, Any], *arguments: Any
    ) -> Callable[[], Any]:
        return partial(kernel[grid], *map(self._argument, arguments), **constants)

    def call(self, function: Callable[[], Any], *images: Image) -> None:
        super().call(lambda *_: function, *images)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Buffer):
            return value.memory, value.memory.stride(0)
        if isinstance(value, Rows):
            if value.address is None:
                return None
            rows = resolved(value.address).to(self.device)
            return rows, rows.stride(0) if rows.ndim > 1 else 0
        if isinstance(value, Image):
            return tuple(map(self._argument, value))
        return value.to(self.device) if isinstance(value, Tensor) else value

    def _arena(self, values: int) -> Tensor:
        return torch.zeros((self.copies, values), dtype=self.dtype, device=self.device)

    def _shaped(self, memory: Tensor, buffer: Buffer) -> Tensor:
        return memory.unflatten(1, (buffer.batch, buffer.height, buffer.width, buffer.planes, LANES))

    def link(self) -> None:
        self._allocate()
        self._linked = [(step.stage, step.action(*step.fields)) for step in self._steps]

    def run(self, stage: str, copies: int) -> None:
        with torch.cuda.device_of(self.unscale):
            for step_stage, action in self._linked:
                if step_stage == stage:
                    action()

    def scale_gradients(self, gradients: Sequence[Tensor]) -> None:
        largest = torch.stack([gradient.flatten(1).abs().amax(1) for gradient in gradients]).amax(0)
        torch.exp2((largest.clamp_min(1e-30) / _LARGEST_GRADIENT).log2().ceil(), out=self.unscale)

    def read(self, image: Image, channels_last: bool = False, gradient: bool = False) -> Tensor:
        values = super().read(image, channels_last)
        return values.mul_(self.unscale.view(-1, 1, 1, 1, 1)) if gradient else values

    def write(self, image: Image, values: Tensor, gradient: bool = False) -> None:
        super().write(image, values / self.unscale.view(-1, 1, 1, 1, 1) if gradient else values)
