"""The model's parameters and their gradients, laid out as the kernels read them.

The matching loss does not depend on the order of a layer's entries, nor on zeros among them. So the target is laid out
in the same way once, and no gradient is ever rearranged.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...cpu.launches import Address
from ...cpu.program import zeros
from ...objective import Objective
from ..per_prior import UnsupportedError

Layout = Callable[[Tensor], Tensor]


class Parameters:
    """Hands out addresses while the passes are built. They become valid with `lay_out`."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._matched = {id(value): name for name, value in objective.weights.items()}
        self._names = {id(value): name for name, value in objective.task.model.named_parameters()}
        self._layouts: dict[str, Layout] = {}

    def name(self, parameter: Tensor | None) -> str:
        return self._names.get(id(parameter), "")

    def is_matched(self, parameter: Tensor | None) -> bool:
        return id(parameter) in self._matched

    def values(self, parameter: Tensor, layout: Layout, moved: bool) -> Address:
        """The values in the first passes, which all priors share, or each prior's own in the moved ones."""
        if not self.is_matched(parameter):
            return layout(parameter.detach()).flatten()
        name = self._matched[id(parameter)]
        if not moved and name in self._layouts:
            raise UnsupportedError(f"{name} is used more than once")
        self._layouts[name] = layout
        return partial(self._part, name, moved)

    def gradient(self, parameter: Tensor | None) -> Address:
        """Where the gradient goes, or None if it is not needed. The moved values later take its place."""
        return partial(self._part, self._matched[id(parameter)], True) if self.is_matched(parameter) else None

    def _part(self, name: str, own: bool) -> Tensor:
        return (self.rows if own else self.origin)[..., self._places[name]]

    def lay_out(self, priors: int) -> list[Tensor]:
        """Make `origin`, the starting weights, and `rows`, a gradient for each prior. Returns the targets."""
        objective = self._objective
        if unused := [name for name in objective.target if name not in self._layouts]:
            raise UnsupportedError(f"no recorded call uses {unused[0]}")
        targets = [self._layouts[name](value) for name, value in objective.target.items()]
        ends = torch.tensor([target.numel() for target in targets]).cumsum(0).tolist()
        self._places = dict(zip(objective.target, map(slice, [0, *ends], ends), strict=False))
        self.origin, self.rows = zeros(1, ends[-1])[0], zeros(priors, ends[-1])
        for (name, value), target in zip(objective.weights.items(), targets, strict=True):
            self._part(name, False).view(target.shape).copy_(self._layouts[name](value.detach()))
        return targets
