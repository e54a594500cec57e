"""A model together with how it is fed and scored."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .apart import copied
from .errors import InputError
from .plugins import blaming
from .recomputing import keeping_activations
from .seeds import torch_stream

Recipe = Callable[[nn.Module, Tensor, Tensor], object]
"""A client's round of training, as a function `(model, images, labels)` that changes the model in place."""


def _same(value: Any) -> Tensor:
    return value


@dataclass(frozen=True)
class Task:
    """What training and the attacks need to know about a model. `make_task` works it out for a segmenter.

    Images are (batch, *image_shape) in 0..1. `transform` turns them into the model's input, `select` picks the
    logits from its output, `loss` takes logits and labels to a batch mean, and `predict` takes logits to 0..1.
    A segmenter's labels are (batch, 1, height, width). `about` is stored among a result's settings.
    `train` is the clients' recipe, if it is known. It gets images in 0..1, and transforms them itself.
    """

    model: nn.Module
    image_shape: tuple[int, ...]
    loss: Callable[[Tensor, Tensor], Tensor] = functional.binary_cross_entropy_with_logits
    transform: Callable[[Tensor], Tensor] = _same
    select: Callable[[Any], Tensor] = _same
    predict: Callable[[Tensor], Tensor] = torch.sigmoid
    about: dict[str, Any] = dataclasses.field(default_factory=dict)
    train: Recipe | None = None

    @keeping_activations()
    def logits(self, images: Tensor, weights: dict[str, Tensor] | None = None) -> Tensor:
        """The model's answer, with some of its parameters replaced if `weights` are given."""
        inputs = self.transform(images)
        if weights is None:
            return self.select(self.model(inputs))
        # Tied by hand: torch's own tying never puts back the parameters of a module that is registered twice.
        given = {id(self.model.get_parameter(name)): value for name, value in weights.items()}
        everywhere = {
            name: given[id(value)]
            for prefix, module in self.model.named_modules()
            for name, value in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
            if id(value) in given
        }
        return self.select(torch.func.functional_call(self.model, everywhere, (inputs,), tie_weights=False))


def check_classifier(task: Task, classes: int) -> None:
    """Refuse a model that does not give each image a logit for each class. The model is left as it was."""
    model, shape = copied(task.model).train(), (2, *task.image_shape)
    parameters = [value for value in model.parameters() if value.requires_grad]
    if not parameters:
        raise InputError("The model has no trainable parameters. Unfreeze those that the clients train.")
    with blaming(f"The model cannot take images of shape {shape}: check its channels, its depth and the size"):
        with torch.no_grad(), torch_stream(0, "check"):
            logits = dataclasses.replace(task, model=model).logits(torch.rand(shape, device=parameters[0].device))
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != 2 or logits.shape[1] < classes:
            described = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise InputError(
                f"For images of shape {shape} the model returns {described}. It must return {(2, classes)} logits."
            )
