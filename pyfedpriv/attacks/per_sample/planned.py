"""Per-sample gradients on the engine's kernels. Each batch is a copy of the model, and all share its weights."""

import dataclasses

import torch
from torch import Tensor, nn

from ...core.apart import copied
from ...core.update import State
from ...engine.losses import loss_slopes
from ...engine.parameters import Rows
from ...engine.plan import Plan
from ...engine.tracing import trace
from .by_rules import ImageGradients

_KEPT_PLANS = 3  # Each is for one size of batch.


class _Passes:
    """A plan for batches like the `images`, which have a first axis of copies."""

    def __init__(self, owner: "PlannedGradients", images: Tensor, copies: int) -> None:
        variables: State = dict(owner.task.model.named_parameters())
        recorded = trace(owner.task.logits, images[0], variables.values())
        wanted = [name for name, entries in owner.entries.items() if len(entries)]
        plan = Plan(recorded, variables, wanted, copies, images.device, steady=owner.steady)
        plan.require_mostly_kernels()
        self.weights, self.gradients = plan.weights(shared=True), plan.sample_gradients(owner.entries)
        self.passes = plan.add_passes("per-sample", self.weights, self.gradients, observed=owner.scales.values())
        if owner.weights:
            self.weights.memory = owner.weights.memory  # Their layout does not depend on the batch.
        plan.link()


class PlannedGradients:
    """Gives what `plain` gives, for up to so many batches at once. Weights that are not `steady` may be reloaded."""

    def __init__(self, plain: ImageGradients, names: list[str], copies: int, steady: bool) -> None:
        self.task = dataclasses.replace(plain.task, model=copied(plain.task.model, share_weights=True))
        self.steady = steady
        self.entries = {name: plain.entries(name) for name in names}
        self.scales = {name: _scale_of(self.task.model.get_submodule(name)) for name in plain.norms}
        self.weights: Rows | None = None
        self._copies = copies
        self._plans: dict[int, _Passes] = {}

    def reload(self) -> None:
        """Take the weights that the model has now."""
        if self.weights:
            self.weights.load(dict(self.task.model.named_parameters()))

    def _passes_for(self, images: Tensor) -> _Passes:
        planned = self._plans.pop(images.shape[1], None) or _Passes(self, images, self._copies)
        if len(self._plans) == _KEPT_PLANS:
            del self._plans[next(iter(self._plans))]  # The one that has waited longest.
        self._plans[images.shape[1]] = planned
        if self.weights is None:
            self.weights = planned.weights
            self.reload()
        return planned

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[State, State]:
        """The gradients and the moments. All tensors have a first axis of batches, and a second of their images."""
        planned, (count, batch) = self._passes_for(images), images.shape[:2]
        (logits,) = planned.passes.forward(images)
        planned.passes.backward([loss_slopes(self.task.loss, logits, labels) * batch])
        gradients, moments = planned.gradients.read(), {}
        for name, scale in self.scales.items():
            if observed := planned.passes.moments.get(id(scale)):
                image, padded = observed
                mean, variance = image.unpadded(padded[:count]).unbind(2)
                values = batch * image.pixels
                spread = variance + (mean - mean.mean(1, keepdim=True)).square()
                moments[name] = torch.cat([mean, spread * (values / (values - 1))], 2)
        nothing = images.new_empty((count, batch, 0))
        return {name: gradients.get(name, nothing)[:count] for name in self.entries}, moments


def _scale_of(norm: nn.Module) -> Tensor:
    """A plan knows a normalisation by its weight, so one that has none is given ones."""
    if norm.weight is None:
        del norm.weight
        norm.weight = torch.ones(norm.num_features)
    return norm.weight  # type: ignore[return-value]
