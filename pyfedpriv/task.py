"""A model together with how it is fed and scored."""

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .errors import InputError
from .plugins import blaming
from .seeds import torch_stream


def _same(value: Any) -> Tensor:
    return value


@dataclass(frozen=True)
class Task:
    """What training and the attacks need to know about a model.

    Images are (batch, *image_shape) in 0..1. `transform` turns them into the model's input, `select` picks the
    logits from its output, `loss` takes logits and labels to a batch mean, and `predict` takes logits to 0..1.
    """

    model: nn.Module
    image_shape: tuple[int, ...]
    loss: Callable[[Tensor, Tensor], Tensor] = functional.binary_cross_entropy_with_logits
    transform: Callable[[Tensor], Tensor] = _same
    select: Callable[[Any], Tensor] = _same
    predict: Callable[[Tensor], Tensor] = torch.sigmoid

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


def _try_model(task: Task, batch: int, fits: Callable[[torch.Size], bool], wanted: str) -> None:
    """The model is left as it was."""
    model = copy.deepcopy(task.model).train()
    parameters = [value for value in model.parameters() if value.requires_grad]
    if not parameters:
        raise InputError("The model has no trainable parameters. Unfreeze those that the clients train.")
    shape, what = (batch, *task.image_shape), "an image" if batch == 1 else "images"
    with blaming(f"The model cannot take {what} of shape {shape}: check its channels, its depth and the size"):
        with torch.no_grad(), torch_stream(0, "check"):
            logits = dataclasses.replace(task, model=model).logits(torch.rand(shape, device=parameters[0].device))
        if not isinstance(logits, Tensor) or not fits(logits.shape):
            found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise InputError(f"For {what} of shape {shape} the model returns {found}. It must return {wanted} logits.")


def check_segmenter(task: Task) -> None:
    """Refuse a model that cannot turn one image into logits of a mask's size."""
    wanted = (1, 1, *task.image_shape[1:])
    _try_model(task, 1, lambda shape: shape == wanted, str(wanted))


def check_classifier(task: Task, classes: int) -> None:
    """Refuse a model that does not give each image a logit for each class."""
    _try_model(task, 2, lambda shape: len(shape) == 2 and shape[0] == 2 and shape[1] >= classes, str((2, classes)))
