"""From a segmenter and what its user says of it to a Task. What is not said is found by running the model."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.apart import plain_torch
from ..core.errors import InputError
from ..core.plugins import load_function
from ..core.task import Recipe, Task
from ..core.update import listing
from ..data.candidates import Priors, highest_label, require_priors
from ..settings.interface import Interface, names_code, numbers
from .checking import check_ignored, check_parts, refuse, trying
from .losses import Head, Loss
from .recipes import load_recipe

_USUAL_KEYS = ("out", "logits")  # torchvision's and Hugging Face's.
_RESHAPING = re.compile(r"View|Reshape|Squeeze|Unsqueeze|Upsample|Clone|Permute|Slice|Select|Clamp")


def _fed(channels: int, mean: list[float], std: list[float], images: Tensor) -> Tensor:
    """With Python's numbers, as a CUDA graph cannot copy a tensor in."""
    if (channels, mean, std) == (1, [0], [1]):
        return images
    pairs = zip(mean * (channels // len(mean)), std * (channels // len(std)), strict=True)
    return torch.cat([(images - shift) / scale for shift, scale in pairs], 1)


def _parts(output: Any) -> dict[str, Any]:
    if isinstance(output, list | tuple):
        named = zip(getattr(output, "_fields", ()), output, strict=False)
        return dict(named) or {str(index): value for index, value in enumerate(output)}
    items = output.items() if isinstance(output, Mapping) else getattr(output, "__dict__", {}).items()
    return {str(key): value for key, value in items}


def _selected(key: str | None, size: tuple[int, ...], output: Any) -> Tensor:
    logits = output if key is None else _parts(output)[key]
    return logits.reshape(-1, 1, *size) if logits.ndim < 4 and logits.shape[-2:] == size else logits


def _key(output: Any, asked: str | None, size: tuple[int, ...]) -> str | None:
    if isinstance(output, Tensor):
        if asked is not None:
            raise InputError(f"output_key is {asked!r}, but the model returns one tensor. Leave it out.")
        return None
    tensors = {key: value for key, value in _parts(output).items() if isinstance(value, Tensor)}
    if not tensors:
        refuse([f"it returns a {type(output).__name__} that holds no tensor. Return the logits."])
    fitting = [key for key, value in tensors.items() if value.shape[-2:] == size] or list(tensors)
    keys = [asked] if asked is not None else [key for key in _USUAL_KEYS if key in fitting] or fitting
    if len(keys) > 1 or keys[0] not in tensors:
        raise InputError(
            f"The model returns {listing(tensors, 10)}. Name the one that was trained with --output-key"
            + ("." if asked is None else f", not {asked!r}.")
        )
    return keys[0]


def _last_operation(logits: Tensor) -> str:
    node = logits.grad_fn
    while node is not None and _RESHAPING.match(node.name()):
        node = node.next_functions[0][0]
    return node.name() if node else ""


def _first_answer(model: nn.Module, size: tuple[int, ...], interface: Interface) -> tuple[int, Any]:
    """The channels that the model takes, and its output. Of two failures, that by its first convolution is told."""
    mean, std = numbers(interface.input_mean, 0), numbers(interface.input_std, 1)
    first = next((module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)), 1)
    given, errors = interface.channels or (3 if max(len(mean), len(std)) > 1 else None), []
    for channels in [given] if given else dict.fromkeys([first, 1, 3]):
        try:
            with trying(model, (channels, *size)) as (copy, _, images):
                return channels, copy(images)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def build_task(
    model: nn.Module,
    size: tuple[int, ...],
    labels: int,
    interface: Interface,
    function: Loss | None = None,
    recipe: Recipe | None = None,
) -> Task:
    """For masks of that size with labels up to `labels`. A loss `function` and a `recipe` win over the interface."""
    check_parts(model)
    channels, output = _first_answer(model, size, interface)
    select = partial(_selected, key := _key(output, interface.output_key, size), size)
    logits = select(output)
    outputs, last = logits.shape[1] if logits.ndim == 4 else 1, _last_operation(logits)
    background = outputs > max(labels, 1)
    name = interface.loss or ("cross-entropy" if background and not last.startswith("Sigmoid") else "bce")
    terms = [] if function or names_code(name) else name.split("+")
    if "cross-entropy" in terms and 1 < outputs == labels:
        refuse([f"labels up to {labels} need {labels + 1} outputs for cross-entropy, and it has {outputs}. Try bce."])
    squashed = last.startswith(("Sigmoid", "Softmax"))
    softmax = last.startswith("Softmax") if squashed else background and "bce" not in terms
    head = Head(outputs, background, softmax, squashed)
    loss = head.loss(function or (load_function(name) if names_code(name) else name))
    transform = partial(_fed, channels, numbers(interface.input_mean, 0), numbers(interface.input_std, 1))
    found = dataclasses.replace(interface, loss=name, channels=channels, output_key=key).flat()
    own = {"loss": function, "train": recipe}
    about = found | {name: getattr(each, "__name__", type(each).__name__) for name, each in own.items() if each}
    if recipe is None and interface.train is not None:
        recipe = load_recipe(interface.train, model)
    return Task(model, (1, *size), loss, transform, select, head.foreground, about, recipe)


def task_for(
    model: nn.Module, priors: Priors, interface: Interface, function: Loss | None = None, recipe: Recipe | None = None
) -> Task:
    require_priors(priors)
    size, labels = next(iter(priors.values())).shape, highest_label(priors.values())
    check_ignored(task := build_task(model, size, labels, interface, function, recipe), priors)
    return task


@plain_torch()
def make_task(
    model: nn.Module,
    priors: Priors,
    *,
    loss: str | Loss | None = None,
    channels: int | None = None,
    input_mean: float | Sequence[float] | None = None,
    input_std: float | Sequence[float] | None = None,
    output_key: str | int | None = None,
    train: str | Recipe | None = None,
) -> Task:
    """The task of segmenting images like these priors. The arguments are the command line's flags of those names.

    A `loss` that is a function gets the model's outputs, and one-hot masks of the same shape. `train` is a function
    `(model, images, labels)` that trains the model in place for one round, as a client does.
    """
    function, recipe = loss if callable(loss) else None, train if callable(train) else None
    given = {"channels": channels, "input_mean": input_mean, "input_std": input_std, "output_key": output_key}
    named = {"loss": None if function else loss, "train": None if recipe else train}
    return task_for(model, priors, Interface().updated(given | named), function, recipe)
