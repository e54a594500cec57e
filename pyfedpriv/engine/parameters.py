"""A model's variables and their gradients, laid out as the kernels read them: all of one copy's in one row.

Neither the matching loss nor a standard optimiser depends on the order of a layer's entries, nor on zeros among them.
So they work on these rows directly, and nothing is rearranged between steps.
"""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..core.update import State
from ..kernels.operands import Address

Arrangement = Callable[[Tensor], Tensor]
"""Takes one of torch's tensors to the order of its entries in a kernel, with zeros as padding."""

_ALIGNMENT = 16  # Floats. Every variable starts at a multiple of this, so that kernels can load whole vectors.


def flattened(values: Tensor) -> Tensor:
    """The arrangement of a variable that only torch reads."""
    return functional.pad(values.flatten(), (0, -values.numel() % _ALIGNMENT))


class Layout:
    """Where each variable lies in a row. The `trained` ones come first, so a row of gradients is the start of one.

    Layers `arrange` their variables while the passes are built. All else is known only after that.
    """

    def __init__(self, variables: State, trained: Collection[str]) -> None:
        self.variables = variables
        self._names = {id(value): name for name, value in variables.items()}
        self._trained = set(trained)
        self._arrangements: dict[str, Arrangement] = {}

    def name(self, tensor: Tensor | None) -> str:
        """The name of a variable, or nothing for a constant."""
        return self._names.get(id(tensor), "")

    def is_trained(self, tensor: Tensor | None) -> bool:
        return self.name(tensor) in self._trained

    def arrange(self, name: str, arrangement: Arrangement) -> None:
        self._arrangements.setdefault(name, arrangement)

    def arranged(self, name: str, values: Tensor) -> Tensor:
        return self._arrangements[name](values)

    @cached_property
    def trained(self) -> list[str]:
        """The trained variables that the model uses."""
        return [name for name in self.variables if name in self._arrangements and name in self._trained]

    @cached_property
    def places(self) -> dict[str, slice]:
        names = self.trained + [name for name in self._arrangements if name not in self._trained]
        ends = list(accumulate(self.arranged(name, self.variables[name].detach()).numel() for name in names))
        return dict(zip(names, map(slice, [0, *ends], ends), strict=False))

    def length(self, names: Collection[str]) -> int:
        return max((self.places[name].stop for name in names), default=0)

    @cached_property
    def positions(self) -> State:
        """For each variable, where in a row each of its entries lies."""
        positions = {}
        for name, place in self.places.items():
            like = self.variables[name]
            numbers = torch.arange(1, like.numel() + 1, dtype=torch.int32, device=like.device).view(like.shape)
            positions[name] = (place.start + positions_of(self.arranged(name, numbers))).view(like.shape)
        return positions


def positions_of(arranged_numbers: Tensor) -> Tensor:
    """Where the numbers 1, 2, 3 and so on lie among the zeros of an arrangement."""
    numbers = arranged_numbers.flatten()
    positions = numbers.new_empty(int(numbers.max()) + 1)
    positions[numbers] = torch.arange(len(numbers), dtype=numbers.dtype, device=numbers.device)
    return positions[1:]


class Rows:
    """The variables' values, or the gradients of the trained ones: a row for each copy, or one that is `shared`."""

    def __init__(self, layout: Layout, program: Any, *, shared: bool = False, trained_only: bool = False) -> None:
        self.layout = layout
        self.shared = shared
        self.copies: int = program.copies
        self._program = program
        self._trained_only = trained_only

    @cached_property
    def memory(self) -> Tensor:
        length = self.layout.length(self.layout.trained if self._trained_only else self.layout.places)
        rows = self._program.floats(1 if self.shared else self._program.copies, length)
        return rows[0] if self.shared else rows

    def part(self, name: str) -> Tensor:
        return self.memory[..., self.layout.places[name]]

    def address(self, tensor: Tensor, arrangement: Arrangement) -> Address:
        """Where a layer finds a variable or a constant, or puts a variable's gradient."""
        if not (name := self.layout.name(tensor)):
            return arrangement(tensor.detach()).flatten().contiguous()
        self.layout.arrange(name, arrangement)
        return partial(self.part, name)

    def load(self, state: State) -> None:
        """Give every copy these values."""
        for name in self.layout.places.keys() & state.keys():
            values = self.layout.arranged(name, state[name].detach())
            self.part(name).unflatten(-1, values.shape).copy_(values)

    def state(self, copy: int) -> State:
        """One copy's values, in torch's shapes."""
        row = self.memory[copy]
        return {name: row.index_select(0, at.flatten()).view(at.shape) for name, at in self.layout.positions.items()}
