"""The five passes on the engine's kernels. Each prior is a copy of the model, with a batch of one image."""

from typing import Any

import torch
from torch import Tensor

from ....engine.passes import Passes
from ....engine.plan import Plan
from ....engine.tracing import trace
from ..objective import Objective
from .five_pass import STEP, FivePass


class _Logits(torch.autograd.Function):
    """The first or the moved passes, as one operation from the images to the logits."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, passes: Passes) -> Tensor:
        ctx.passes = passes
        return passes.forward(images[:, None])[0][:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.passes.backward([gradient[:, None]])[:, 0], None


class _Passes:
    """A plan for up to as many priors as there are `images`. Priors do not mix, so fewer take some of its rows."""

    def __init__(self, objective: Objective, images: Tensor) -> None:
        weights = objective.weights
        recorded = trace(objective.task.logits, images[:1], weights.values())
        self.plan = Plan(recorded, weights, weights, len(images), images.device, steady=True)
        # The first passes write each prior's gradient where its moved weights will then lie.
        self.origin, self.rows = self.plan.weights(shared=True), self.plan.weights()
        self.first = self.plan.add_passes("first", self.origin, self.rows, to_images=True, keeps_choices=True)
        self.moved = self.plan.add_passes("moved", self.rows, None, to_images=True, replayed=self.first)
        self.plan.link()
        self.origin.load(weights)


class Planned(FivePass):
    """`FivePass` for a model that makes the same calls every time."""

    footprint = (1.2, 1)
    thread_bytes = 150e6  # A thread takes one prior at a time, so a larger chunk only spreads Python's share.

    def __init__(self, objective: Objective, step: float = STEP) -> None:
        super().__init__(objective, step)
        self.passes: _Passes | None = None

    def _first_passes(self, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.passes is None or len(images) > self.passes.rows.copies:
            self.release()
            self.passes = _Passes(self.objective, images)
            targets = [self.passes.plan.layout.arranged(*item) for item in self.objective.target.items()]
            self._match(targets, self.passes.origin.memory)
        logits = _Logits.apply(images, self.passes.first)
        (first,) = torch.autograd.grad(self._losses(logits, masks).sum(), images)
        return logits, first, self.passes.rows.memory[: len(images)]

    def _moved_logits(self, images: Tensor, rows: Tensor) -> Tensor:
        assert self.passes is not None
        return _Logits.apply(images, self.passes.moved)

    def release(self) -> None:
        self.passes = None
