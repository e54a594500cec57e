"""An update's change, by name and as one vector."""

from collections.abc import Mapping

import torch
from torch import Tensor


class Change(dict[str, Tensor]):
    """After less before, by name. The tensors are views of one `vector`, in which the `parameters` come first.

    With `for_sum` it goes into a real secure sum, so it must show no grid or gaps by which that could be split.
    """

    def __init__(
        self, vector: Tensor, shapes: Mapping[str, torch.Size], parameters: list[str], for_sum: bool = False
    ) -> None:
        parts = vector.split([shape.numel() for shape in shapes.values()])
        super().__init__({name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)})
        self.vector = vector
        self.parameters = parameters
        self.for_sum = for_sum
        self.trained = sum(shapes[name].numel() for name in parameters)
        """How many entries of the vector are those of parameters."""

    def holding(self, vector: Tensor) -> "Change":
        """The same tensors with other values."""
        return Change(vector, {name: value.shape for name, value in self.items()}, self.parameters, self.for_sum)

    def zeros(self) -> "Change":
        return self.holding(torch.zeros_like(self.vector))
