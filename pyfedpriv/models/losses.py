"""Segmentation losses, for models with one output or with one for each label."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor], Tensor]
_TINY = 1e-7
_SMOOTHING = 1e-5


@dataclass(frozen=True)
class Head:
    """What a model's outputs mean. With a `background`, output 0 stands for label 0; without, for label 1."""

    outputs: int
    background: bool
    softmax: bool
    squashed: bool  # The model ends in its own sigmoid or softmax.

    def targets(self, labels: Tensor) -> Tensor:
        """One-hot, in the shape of the outputs."""
        if self.outputs == 1:
            return labels
        output_labels = torch.arange(self.outputs, device=labels.device) + (not self.background)
        return (labels == output_labels[:, None, None]).to(labels.dtype)

    def logits(self, outputs: Tensor) -> Tensor:
        if not self.squashed:
            return outputs
        return outputs.clamp_min(_TINY).log() - (0 if self.softmax else (1 - outputs).clamp_min(_TINY).log())

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs if self.squashed else outputs.softmax(1) if self.softmax else outputs.sigmoid()

    def foreground(self, outputs: Tensor) -> Tensor:
        """The probability of any label but 0."""
        probabilities = self.probabilities(outputs)
        if self.background:
            return 1 - probabilities[:, :1]
        return probabilities if self.outputs == 1 else probabilities.amax(1, keepdim=True)

    def term(self, name: str, outputs: Tensor, targets: Tensor, known: Tensor) -> Tensor:
        """One named loss, over the pixels where `known` is 1."""
        if name == "dice":
            probabilities = self.probabilities(outputs) * known
            both, either = (probabilities * targets).sum((2, 3)), (probabilities + targets).sum((2, 3))
            return 1 - ((2 * both + _SMOOTHING) / (either + _SMOOTHING)).mean()
        if name == "raw-mse":
            errors = (outputs - targets).square()
        elif name == "mse":
            errors = (self.probabilities(outputs) - targets).square()
        elif name == "cross-entropy" and self.outputs > 1:
            errors = -(self.logits(outputs).log_softmax(1) * targets).sum(1, keepdim=True)
        else:
            errors = functional.binary_cross_entropy_with_logits(self.logits(outputs), targets, reduction="none")
        return (errors * known).sum() / (known.sum().clamp_min(1) * errors.shape[1])

    def loss(self, given: str | Loss) -> Loss:
        """Of outputs and label maps. `given` is a sum of names, or a function of outputs and one-hot targets."""
        if isinstance(given, str):
            return NamedLoss(self, given)
        return lambda outputs, labels: given(outputs, self.targets(labels))


@dataclass(frozen=True)
class NamedLoss:
    """A sum of built-in losses. It leaves ignored pixels out, as torch's `ignore_index` does."""

    head: Head
    names: str

    def __call__(self, outputs: Tensor, labels: Tensor) -> Tensor:
        known = (labels >= 0).to(labels.dtype)
        targets = self.head.targets(labels) * known
        first, *others = (self.head.term(name, outputs, targets, known) for name in self.names.split("+"))
        return sum(others, first)
