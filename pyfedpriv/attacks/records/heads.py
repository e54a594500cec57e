"""Deep supervision: side heads whose losses the client adds to that of the main head, with weights that are unknown.

The weights change from pass to pass. What a side head adds to a candidate's gradient is then among its deviations, of
which the regression takes as much as it needs.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from ...core.task import Task
from ...core.update import State, Update
from ...models.checking import trying
from ...models.outputs import Selection, parts_of, reached_parameters
from .constants import SIDE_WEIGHTS


def _heads(task: Task, output: Any) -> list[Tensor]:
    """Every tensor in the model's output, with a stack taken apart."""
    parts = [output] if isinstance(output, Tensor) else tree_leaves(parts_of(output))
    axis = task.select.head[0] if isinstance(task.select, Selection) and task.select.head else 1
    tensors = [part for part in parts if isinstance(part, Tensor)]
    return [head for part in tensors for head in (part.unbind(axis) if part.ndim == 5 else [part])]


class SideHeads:
    """`task` is the given one, with the losses of the side heads that the update has trained, if there are any.

    Such a head has as many outputs as the main one, and a parameter of its own that moved. The logits of all heads lie
    side by side along the channels.
    """

    def __init__(self, task: Task, update: Update, input_shape: tuple[int, ...]) -> None:
        self.task = self._main = task
        self._places: list[int] = []
        with trying(task.model, input_shape) as (model, _, images):
            logits = task.select(output := model(task.transform(images)))
            if len(heads := _heads(task, output)) > 1:
                beside = set(update.moved(task.model)) - reached_parameters(model, logits)
                for place, head in enumerate(heads):
                    alike = head.ndim == logits.ndim and head.shape[:2] == logits.shape[:2]
                    if alike and beside & reached_parameters(model, head):
                        self._places.append(place)
        self._weights = torch.full([len(self._places)], sum(SIDE_WEIGHTS) / 2, device=logits.device)
        if self._places:
            self.task = dataclasses.replace(task, select=self._select, loss=self._loss)

    def _select(self, output: Any) -> Tensor:
        logits, heads = self._main.select(output), _heads(self._main, output)
        sides = [heads[place] for place in self._places]
        if logits.ndim == 4:
            sides = [functional.interpolate(side, logits.shape[2:], mode="bilinear") for side in sides]
        return torch.cat([logits, *sides], 1)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        main, *sides = (self._main.loss(head.contiguous(), labels) for head in logits.chunk(1 + len(self._places), 1))
        return main + torch.stack(sides) @ self._weights

    def varied(self, points: Iterable[State], count: int) -> Iterator[State]:
        """The same points. Before each, the side heads get other weights."""
        steps = torch.linspace(*SIDE_WEIGHTS, count)
        orders = [torch.randperm(count) for _ in self._places]
        for number, point in enumerate(points):
            self._weights.copy_(torch.tensor([steps[order[number]] for order in orders]))
            yield point
