"""Finding the logits in a model's output: under a key, in a stack of heads, or at a fraction of the image's size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..core.errors import InputError
from ..core.update import listing
from .checking import refuse, trying

USUAL_KEYS = ("out", "logits")  # torchvision's and Hugging Face's.


def parts_of(output: Any) -> dict[str, Any]:
    if isinstance(output, list | tuple):
        named = zip(getattr(output, "_fields", ()), output, strict=False)
        return dict(named) or {str(index): value for index, value in enumerate(output)}
    items = output.items() if isinstance(output, Mapping) else getattr(output, "__dict__", {}).items()
    return {str(key): value for key, value in items}


@dataclass(frozen=True)
class Selection:
    """Takes a segmenter's output to (images, outputs, height, width) logits.

    `key` names a part of the output. `head` is the axis and the place of the main head in a stack of them. `zoom`
    enlarges the height and the width, as the loss of a model such as SegFormer does.
    """

    key: str | None
    head: tuple[int, int] | None = None
    zoom: tuple[float, ...] | None = None

    def part(self, output: Any) -> Tensor:
        return output if self.key is None else parts_of(output)[self.key]

    def planes(self, part: Tensor) -> Tensor:
        """The main head, before it is enlarged."""
        if self.head and part.ndim == 5:  # Most models stack their heads only in training.
            part = part.select(*self.head)
        return part.reshape(-1, 1, *part.shape[-2:]) if part.ndim in (2, 3) else part

    def __call__(self, output: Any) -> Tensor:
        logits = self.planes(self.part(output))
        if self.zoom is None:
            return logits
        size = [round(side * zoom) for side, zoom in zip(logits.shape[2:], self.zoom, strict=True)]
        return functional.interpolate(logits, size, mode="bilinear")


def is_strided(shape: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Whether maps of that shape have one value for every 2, 4, 8, 16 or 32 pixels along both sides."""
    if len(shape) < 3 or min(shape[-2:]) < 2:
        return False
    sides = list(zip(shape[-2:], size, strict=True))
    return any(all(abs(side - whole / stride) < 1 for side, whole in sides) for stride in (2, 4, 8, 16, 32))


def output_key(output: Any, asked: str | None, size: tuple[int, ...]) -> str | None:
    if isinstance(output, Tensor):
        if asked is not None and output.ndim != 5:
            raise InputError(f"output_key is {asked!r}, but the model returns one tensor. Leave it out.")
        return None
    tensors = {key: value for key, value in parts_of(output).items() if isinstance(value, Tensor)}
    if not tensors:
        refuse([f"it returns a {type(output).__name__} that holds no tensor. Return the logits."])
    full_size = [key for key, value in tensors.items() if value.shape[-2:] == size]
    strided = [key for key, value in tensors.items() if is_strided(value.shape, size)]
    fitting = full_size or strided or list(tensors)
    keys = [asked] if asked is not None else [key for key in USUAL_KEYS if key in fitting + strided] or fitting
    if len(keys) > 1 or keys[0] not in tensors:
        raise InputError(
            f"The model returns {listing(tensors, 10)}. Name the one that was trained with --output-key"
            + ("." if asked is None else f", not {asked!r}.")
        )
    return keys[0]


def reached_parameters(model: nn.Module, output: Tensor) -> set[str]:
    """The trained parameters that an output depends on."""
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    if not output.requires_grad or output.is_meta:
        return set()
    marker = torch.full_like(output, torch.nan)  # Unlike a number, it passes through weights that are zero.
    gradients = torch.autograd.grad(output, list(trained.values()), marker, retain_graph=True, materialize_grads=True)
    return {name for name, gradient in zip(trained, gradients, strict=True) if gradient.isnan().any()}


def _main_head(model: nn.Module, shape: tuple[int, ...], key: str | None, asked: str | None) -> tuple[int, int]:
    """Unless it is asked for, the head of a stack that depends on the most parameters. Side heads branch off early."""
    with trying(model, shape) as (copy, _, images):
        of_two, of_three = (Selection(key).part(copy(batch)) for batch in (images, images[[0, 1, 0]]))
        axis = int(of_two.shape[0] != of_three.shape[0])
        heads = of_three.unbind(axis)
        if asked is None:
            depths = [len(reached_parameters(copy, head)) for head in heads]
            return axis, depths.index(max(depths))
    if asked not in map(str, range(len(heads))):
        raise InputError(f"The model stacks {len(heads)} heads. Give --output-key as a place from 0, not {asked!r}.")
    return axis, int(asked)


def _cuts_borders(model: nn.Module, shape: tuple[int, ...], selection: Selection, width: int) -> bool:
    """Whether small maps come from unpadded convolutions. They then lose as many pixels of a larger image."""
    try:
        with trying(model, (shape[0], shape[1], 2 * shape[2])) as (copy, _, images), torch.no_grad():
            return selection(copy(images)).shape[-1] > 2 * width + 1
    except InputError:  # It takes one size only.
        return False


def find_selection(model: nn.Module, shape: tuple[int, ...], output: Any, asked: str | None) -> Selection:
    """For a model that returned `output` for images of that (channels, height, width)."""
    size = shape[1:]
    selection = Selection(key := output_key(output, asked, size))
    if selection.part(output).ndim == 5:
        selection = Selection(key, _main_head(model, shape, key, asked if key is None else None))
    logits = selection(output)
    if is_strided(logits.shape, size) and not _cuts_borders(model, shape, selection, logits.shape[-1]):
        zoom = tuple(whole / side for whole, side in zip(size, logits.shape[-2:], strict=True))
        return Selection(key, selection.head, zoom)
    return selection
