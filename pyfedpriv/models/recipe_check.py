"""Trying a recipe before any long work. The model and the random state are left as they were."""

import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..core.apart import copied, plain_torch
from ..core.errors import InputError
from ..core.seeds import digest, stream
from ..core.task import Task
from ..core.update import listing
from .recipes import call_recipe, contained, recipe_title, take_weights

_STEPS = 3  # Enough to get past a schedule's first step, and for a rate that is far too high to show.
_MOST_IMAGES = 1024  # More than a batch, so that a loader that drops its last short batch still has one.
_SHIFT = (
    2.5  # Deviations. A jitter of the brightness moves the mean grey by less, and the usual normalisations by more.
)
_ADVICE = "It must train the model that it is given, in place."


class _Enough(BaseException):
    """Ends a trial from inside the optimiser. It is no Exception, so that the recipe's own handlers let it pass."""


@contextmanager
def _stopping(seen_enough: Callable[[], bool]) -> Iterator[None]:
    """End what runs inside after a few steps of any torch optimiser, once `seen_enough`."""
    steps = count(1)

    def after_step(*_: object) -> None:
        if next(steps) >= _STEPS and seen_enough():
            raise _Enough

    with register_optimizer_step_post_hook(after_step), suppress(_Enough):
        yield


class _Watched:
    """A model, with a copy of its tensors to compare it with."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = [(value, value.detach().clone()) for value in model.parameters() if _has_values(value)]
        self._buffers = [(value, value.clone()) for value in model.buffers() if _has_values(value)]

    def moved(self) -> bool:
        """Whether a parameter changed by more than a cast to another precision would."""
        return any(_differs(now, old) for now, old in self._parameters)

    @torch.no_grad()
    def put_back(self) -> None:
        for now, old in (*self._parameters, *self._buffers):
            if _differs(now, old):
                now.copy_(old)


def _has_values(value: Tensor) -> bool:
    return not (nn.parameter.is_lazy(value) or value.is_meta)


def _differs(now: Tensor, old: Tensor) -> bool:
    return now.shape == old.shape and not torch.allclose(now, old.to(now), 0, 0, equal_nan=True)


def _models_in_reach(function: object) -> dict[str, nn.Module]:
    """The models that a function can name without being given them: in its globals, closure, defaults or object."""
    named: dict[str, object] = {}
    while isinstance(function, functools.partial):
        named, function = named | function.keywords, function.func
    owner = getattr(function, "__self__", function)
    named |= {"self": owner, **getattr(owner, "__dict__", {})}
    if inspect.isroutine(function) and hasattr(function := inspect.unwrap(function), "__globals__"):
        defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
        named |= getattr(function, "__globals__", {}) | defaults
        with suppress(ValueError):  # A variable of the closure that has no value yet.
            named |= inspect.getclosurevars(function).nonlocals
    return {name: value for name, value in named.items() if issubclass(type(value), nn.Module)}  # type: ignore[misc]


def _check_signature(task: Task) -> None:
    assert task.train
    try:
        signature = inspect.signature(task.train)
    except ValueError:  # Compiled functions may have none.
        return
    try:
        signature.bind("model", "images", "labels")
    except TypeError as error:
        raise InputError(
            f"{recipe_title(task)} takes ({', '.join(signature.parameters)}), and is called with (model, images, "
            "labels). Give its further parameters defaults, or wrap it in a function of those three."
        ) from error


def _made_up(task: Task, size: int) -> tuple[Tensor, Tensor]:
    """Noisy images of upright bars, and their masks."""
    generator, (height, width) = stream(0, "recipe check"), task.image_shape[1:]
    masks = (np.arange(width) + generator.integers(8, size=(size, 1, 1, 1))) % 8 < 3
    greys = 0.25 + 0.25 * masks + 0.2 * generator.random((size, 1, height, width), np.float32)
    device = next(task.model.parameters()).device
    images, labels = (torch.from_numpy(values).to(device, torch.float32) for values in (greys, masks))
    return images, labels.expand_as(images)


def _trial(task: Task, images: Tensor, labels: Tensor, seed: int) -> dict[str, str]:
    """Start a round on a copy, refuse what is wrong with it, and return the state that it left each generator in."""
    title, start, returned = recipe_title(task), copied(task.model).float(), None
    model = copied(start)
    others = {name: _Watched(reached) for name, reached in _models_in_reach(task.train).items()}

    def trained() -> bool:
        return any(map(_differs, model.parameters(), start.parameters()))

    def written() -> list[str]:
        return [name for name, other in others.items() if other.moved()]

    try:
        with contained(title, seed):
            with _stopping(lambda: trained() or bool(written())):
                returned = call_recipe(task, model, images, labels)
            states = {
                "torch": digest(torch.get_rng_state().numpy()),
                "NumPy": digest(*np.random.get_state()),
                "random": digest(random.getstate()),
            }
        if names := written():
            raise InputError(
                f"{title} changes another model, `{names[0]}`, so one round would carry over into the next. {_ADVICE} "
                "Build its optimiser inside it, from that model's parameters."
            )
    finally:
        for other in others.values():
            other.put_back()
    moved = trained()
    take_weights(task, model, start)
    if broken := [name for name, value in start.state_dict().items() if not value.isfinite().all()]:
        raise InputError(
            f"{title} makes {listing(broken, 2)} infinite or NaN. Lower its learning rate, and check that its loss "
            "suits images in 0..1 and the model's outputs."
        )
    weights = isinstance(returned, Mapping) and not start.state_dict().keys().isdisjoint(returned)
    if not moved and (weights or (isinstance(returned, nn.Module) and returned is not model)):
        raise InputError(
            f"{title} returns a new model, and leaves the given one as it was. {_ADVICE} End it with "
            "`model.load_state_dict(trained.state_dict())`."
        )
    if not moved:
        raise InputError(
            f"{title} changes no parameter, given {len(images)} images. {_ADVICE} Check that each call builds its "
            "optimiser from that model's parameters, has a batch to train on, and calls `backward()` and `step()`."
        )
    return states


def _fed_otherwise(task: Task, images: Tensor, labels: Tensor) -> bool:
    """Whether the recipe's first batch lies far from where the task's own transform puts those images."""
    means: list[float] = []

    def look(module: nn.Module, inputs: tuple[object, ...]) -> None:
        if not means and type(module) is type(task.model) and inputs and isinstance(inputs[0], Tensor):
            means.append(float(inputs[0].detach().float().mean()))

    with register_module_forward_pre_hook(look):
        _trial(task, images, labels, 0)
    expected = task.transform(images)
    return any(abs(mean - expected.mean()) > _SHIFT * expected.std() for mean in means)


@plain_torch()
def check_recipe(
    task: Task, client_size: int | None = None, *, scoring: bool = False, examples: tuple[Tensor, Tensor] | None = None
) -> list[str]:
    """Refuse a `task.train` that does not train the model, and return warnings about one that does.

    It is started twice on made-up images, as many as a client holds (100 unless told), and stopped after its first
    few optimiser steps. A generator that ends in the same state from two different seeds was seeded by the recipe.
    With `scoring`, the task will run the trained model by itself, and so must feed it as the recipe does.
    `examples` are images and labels to use in place of the made-up ones.
    """
    if task.train is None:
        return []
    _check_signature(task)
    size = min(client_size or 100, _MOST_IMAGES)
    images, labels = (values[:size] for values in examples or _made_up(task, size))
    first, second = (_trial(task, images, labels, seed) for seed in range(2))
    notes = []
    if seeded := [name for name in first if first[name] == second[name]]:
        notes.append(
            f"{recipe_title(task)} seeds {' and '.join(seeded)} itself, so every replay of it shuffles and augments "
            "alike, and hides how much rounds vary. Remove the seeding from the function: --seed makes it repeatable."
        )
    if scoring and _fed_otherwise(task, images, labels):
        notes.append(
            f"{recipe_title(task)} seems to normalise its images otherwise than they are when the model is scored, "
            "which would spoil the Dice. Give its mean and deviation as --input-mean and --input-std."
        )
    return notes
