"""Each image's own gradient in chosen entries of the weights. Only the planes that hold them are computed."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..core.update import State
from .parameters import Arrangement, Layout, positions_of


class SampleGradients:
    """Takes the place of a plan's rows of gradients. `entries` has flat indices into each variable that is wanted."""

    def __init__(self, layout: Layout, program: Any, batch: int, entries: State) -> None:
        self._layout, self._program, self.batch, self._entries = layout, program, batch, entries
        self._results: dict[str, tuple[Tensor, Tensor]] = {}

    def _indices(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return torch.unravel_index(self._entries[self._layout.name(tensor)].cpu(), tensor.shape)

    def channels(self, tensor: Tensor, axis: int) -> Collection[int]:
        """The channels along an axis of a weight that hold wanted entries."""
        return set(self._indices(tensor)[axis].tolist())

    def address(self, tensor: Tensor, arrangement: Arrangement, channels: tuple[Tensor, ...] = ()) -> Tensor:
        """Where a layer puts its gradients, image after image. It may compute only some `channels` of each axis."""
        name = self._layout.name(tensor)
        if name not in self._results:
            indices, shape = list(self._indices(tensor)), list(tensor.shape)
            for axis, computed in enumerate(channels):
                indices[axis], shape[axis] = torch.searchsorted(computed, indices[axis].contiguous()), len(computed)
            numbers = torch.arange(1, torch.Size(shape).numel() + 1).view(shape)
            arranged = arrangement(numbers)
            columns = positions_of(arranged)[numbers[tuple(indices)] - 1].to(self._program.device)
            self._results[name] = self._program.floats(self._program.copies, self.batch * arranged.numel()), columns
        return self._results[name][0]

    def read(self) -> State:
        """For each variable that the model uses, a new tensor of (copies, batch, entries)."""
        return {
            name: memory.unflatten(1, (self.batch, -1)).index_select(2, columns)
            for name, (memory, columns) in self._results.items()
        }
