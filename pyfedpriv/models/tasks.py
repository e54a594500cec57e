"""From a model and what its user says of it to a Task. What is not said is found by running the model."""

import dataclasses
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..core.apart import plain_torch
from ..core.errors import InputError
from ..core.plugins import load_function
from ..core.task import Recipe, Task, check_classifier
from ..data.candidates import Priors, highest_label, require_priors
from ..data.datasets import Items
from ..data.examples import Examples
from ..settings.interface import Interface, names_code, numbers
from .checking import check_ignored, check_parts, refuse, trying
from .losses import Head, Loss
from .outputs import USUAL_KEYS, find_selection, is_strided, output_key, parts_of
from .recipes import load_recipe

_RESHAPING = re.compile(r"View|Reshape|Squeeze|Unsqueeze|Upsample|Clone|Permute|Slice|Select|Stack|Clamp")


def _fed(channels: int, mean: list[float], std: list[float], images: Tensor) -> Tensor:
    """With Python's numbers, as a CUDA graph cannot copy a tensor in."""
    if (channels, mean, std) == (images.shape[1], [0], [1]):
        return images
    planes = images.split(1, 1) if images.shape[1] > 1 else [images] * channels
    steps = zip(planes, mean * (channels // len(mean)), std * (channels // len(std)), strict=True)
    return torch.cat([(plane - shift) / scale for plane, shift, scale in steps], 1)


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
    select = find_selection(model, (channels, *size), output, interface.output_key)
    key = select.key or interface.output_key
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
    fitted = dataclasses.replace(interface, loss=name, channels=channels, output_key=key).flat()
    users_functions = {"loss": function, "train": recipe}
    about = fitted | {
        name: getattr(given, "__name__", type(given).__name__) for name, given in users_functions.items() if given
    }
    if recipe is None and interface.train is not None:
        recipe = load_recipe(interface.train, model)
    return Task(model, (1, *size), loss, transform, select, head.foreground, about, recipe)


def _task_for_inputs(
    model: nn.Module,
    inputs: np.ndarray,
    classifies: bool,
    labels: int,
    interface: Interface,
    function: Loss | None,
    recipe: Recipe | None,
) -> Task:
    """For inputs of (count, channels, height, width), and masks with labels up to `labels` unless it `classifies`."""
    shape = inputs.shape[1:]
    if classifies:
        return build_classifier_task(model, shape, interface, function, recipe)
    if shape[0] > 1:
        if interface.channels not in (None, shape[0]):
            raise InputError(f"The inputs have {shape[0]} channels, not {interface.channels}. Leave channels out.")
        interface = dataclasses.replace(interface, channels=shape[0])
    return dataclasses.replace(build_task(model, shape[1:], labels, interface, function, recipe), image_shape=shape)


def task_for(
    model: nn.Module, priors: Priors, interface: Interface, function: Loss | None = None, recipe: Recipe | None = None
) -> Task:
    require_priors(priors)
    first, labels = next(iter(priors.values())), highest_label(priors.values())
    if isinstance(first, Items):
        task = _task_for_inputs(model, first.inputs, first.pixels.ndim == 1, labels, interface, function, recipe)
        if first.pixels.ndim == 1:
            answering = dataclasses.replace(task, select=lambda output: task.predict(task.select(output)))
            check_classifier(answering, 1 + max(int(items.pixels.max()) for items in priors.values()))
        return task
    check_ignored(task := build_task(model, first.shape, labels, interface, function, recipe), priors)
    return task


def classifier_shape(model: nn.Module, size: tuple[int, ...], interface: Interface) -> tuple[int, int] | None:
    """The channels that a classifier takes, and its number of classes. None for a segmenter."""
    check_parts(model)
    channels, output = _first_answer(model, size, interface)
    parts = [output] if isinstance(output, Tensor) else [v for v in parts_of(output).values() if isinstance(v, Tensor)]
    maps = [part.shape[-2:] == size and part.ndim > 2 for part in parts]
    if not parts or any(maps) or all(is_strided(part.shape, size) for part in parts):
        return None
    logits = _class_outputs(
        output_key(output, None if isinstance(output, Tensor) else interface.output_key or _first(output), size), output
    )
    if channels not in (1, 3):
        refuse([f"it takes {channels} channels. Give a classifier of grey or of colour images."])
    return channels, max(2, logits.shape[1])


def _first(output: Any) -> str:
    keys = [key for key, value in parts_of(output).items() if isinstance(value, Tensor)]
    return next((key for key in USUAL_KEYS if key in keys), keys[0])


def _class_outputs(key: str | None, output: Any) -> Tensor:
    outputs = output if key is None else parts_of(output)[key]
    return outputs.reshape(len(outputs), -1)


def _class_logits(head: Head, outputs: Tensor) -> Tensor:
    """A single output is the logit of class 1 against class 0."""
    return functional.pad(head.logits(outputs), (int(head.outputs == 1), 0))


def build_classifier_task(
    model: nn.Module, shape: tuple[int, ...], interface: Interface, function: Loss | None = None,
    recipe: Recipe | None = None,
) -> Task:  # fmt: skip
    """For images of that (channels, height, width). A loss of the user's own gets the outputs and class numbers."""
    name, mean, std = (
        interface.loss or "cross-entropy",
        numbers(interface.input_mean, 0),
        numbers(interface.input_std, 1),
    )
    if name not in ("cross-entropy", "bce") and not names_code(name):
        raise InputError(f"A classifier's loss is cross-entropy or FILE.py:FUNCTION, not {name!r}.")
    if max(len(mean), len(std)) > shape[0] or interface.channels not in (None, shape[0]):
        raise InputError(f"The model takes {shape[0]} channel(s). Give so many in channels, input_mean and input_std.")
    _, output = _first_answer(model, shape[1:], dataclasses.replace(interface, channels=shape[0]))
    select = partial(_class_outputs, key := output_key(output, interface.output_key, shape[1:]))
    last = _last_operation(outputs := select(output))
    head = Head(outputs.shape[1], True, last.startswith("Softmax"), last.startswith(("Sigmoid", "Softmax")))
    if name == "bce" and head.outputs > 1:
        raise InputError("bce suits a classifier with one output. Leave out the loss, or give it as FILE.py:FUNCTION.")

    def cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(_class_logits(head, outputs), labels)

    def chances(outputs: Tensor) -> Tensor:
        return _class_logits(head, outputs).softmax(1)

    loss = function or (load_function(name) if names_code(name) else cross_entropy)
    # Without `channels`, since a recipe gets the images as they are, and not a grey one repeated.
    about = dataclasses.replace(interface, loss=name, channels=None, output_key=key).flat()
    about |= {"loss": getattr(function, "__name__", type(function).__name__)} if function else {}
    if recipe is None and interface.train is not None:
        recipe = load_recipe(interface.train, model)
    return Task(model, shape, loss, partial(_fed, shape[0], mean, std), select, chances, about, recipe)


def task_for_examples(
    model: nn.Module, examples: Examples, interface: Interface, function: Loss | None = None,
    recipe: Recipe | None = None,
) -> Task:  # fmt: skip
    if examples.images is not None and (examples.labels.ndim == 1 or examples.images.shape[1] > 1):
        labels = highest_label([examples.masks])
        return _task_for_inputs(model, examples.images, examples.labels.ndim == 1, labels, interface, function, recipe)
    return task_for(model, {"the candidates": examples.masks}, interface, function, recipe)


@plain_torch()
def make_task(
    model: nn.Module,
    priors: Priors | Examples,
    *,
    loss: str | Loss | None = None,
    channels: int | None = None,
    input_mean: float | Sequence[float] | None = None,
    input_std: float | Sequence[float] | None = None,
    output_key: str | int | None = None,
    train: str | Recipe | None = None,
) -> Task:
    """The task of segmenting or classifying images like these priors, or like these candidates.

    The arguments are the command line's flags of those names.
    A `loss` that is a function gets the model's outputs, and one-hot masks of the same shape. `train` is a function
    `(model, images, labels)` that trains the model in place for one round, as a client does.
    """
    function, recipe = loss if callable(loss) else None, train if callable(train) else None
    given = {"channels": channels, "input_mean": input_mean, "input_std": input_std, "output_key": output_key}
    named = {"loss": None if function else loss, "train": None if recipe else train}
    if isinstance(priors, Examples):
        return task_for_examples(model, priors, Interface().updated(given | named), function, recipe)
    return task_for(model, priors, Interface().updated(given | named), function, recipe)
