"""The engine that runs the program."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...cpu.program import Program
from ...objective import Objective
from ..five_pass import STEP, FivePass
from ..switches import Switches
from .layers import layers
from .parameters import Parameters
from .passes import Passes
from .tracing import trace


class Plan:
    """The program for batches up to the size of `images`. Priors do not mix, so a smaller batch takes some rows."""

    def __init__(self, objective: Objective, images: Tensor, switches: Switches) -> None:
        self.program, self.parameters = Program(len(images)), Parameters(objective)
        recorded = trace(objective.task.logits, images)
        found, passes, self.slots = layers(recorded), None, {}
        for name in ("first", "moved"):
            passes = Passes(self.program, self.parameters, switches, passes)
            self.program.stage = f"{name} forward"
            self.slots[name] = passes.forward(recorded, found)
            self.program.stage = f"{name} backward"
            passes.backward()
        self.targets = self.parameters.lay_out(len(images))
        self.program.link()

    def logits(self, images: Tensor, passes: str) -> Tensor:
        """Run the "first" or the "moved" forward pass. Differentiating the result runs its backward pass."""
        return _Logits.apply(images, self, passes)

    def filled(self, batch: Tensor) -> Tensor:
        missing = self.program.priors - len(batch)
        return functional.pad(batch, (0, 0) * (batch.ndim - 1) + (0, missing)) if missing else batch


class _Logits(torch.autograd.Function):
    """The first or the moved passes, as one operation from the images to the logits."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, plan: Plan, name: str) -> Tensor:
        ctx.plan, ctx.name, (start, end) = plan, name, plan.slots[name]
        start.value = plan.filled(images)
        with torch.enable_grad():
            plan.program.run(f"{name} forward", len(images))
        return end.value.detach()[: len(images)]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        plan, (start, end) = ctx.plan, ctx.plan.slots[ctx.name]
        end.add_gradient(plan.filled(gradient))
        plan.program.run(f"{ctx.name} backward", len(gradient))
        return start.take_gradient()[: len(gradient)], None, None


class Planned(FivePass):
    """`FivePass` on a CPU, for a model that makes the same calls every time and uses each parameter once."""

    name = "five-pass with CPU kernels"
    footprint = (1.2, 1)
    thread_bytes = 150e6  # A thread takes one prior at a time, so a larger chunk only spreads Python's share.

    def __init__(self, objective: Objective, step: float = STEP) -> None:
        super().__init__(objective, step)
        self.plan: Plan | None = None

    def _first_passes(self, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.plan is None or len(images) > self.plan.program.priors:
            self.release()
            self.plan = Plan(self.objective, images, self._switches)
            self._match(self.plan.targets, self.plan.parameters.origin)
        logits = self.plan.logits(images, "first")
        (first,) = torch.autograd.grad(self._losses(logits, masks).sum(), images)
        return logits, first, self.plan.parameters.rows[: len(images)]

    def _moved_logits(self, images: Tensor, rows: Tensor) -> Tensor:
        assert self.plan is not None
        return self.plan.logits(images, "moved")

    def release(self) -> None:
        self.plan = None
