"""A user's own defence as a step. Its hooks get copies, and what they return is checked."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from numbers import Number
from typing import TYPE_CHECKING, Any

from ..core.errors import ComputationError, InputError
from ..core.plugins import blaming, load_function
from .hooks import Defence
from .step import Step

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ..core.task import Recipe
    from ..data.candidates import Priors
    from .change import Change

CLIENT_HOOKS = ("prepare_data", "wrap_training", "transform_update")
HOOKS = (*CLIENT_HOOKS, "aggregate")
OBJECT = "object:"  # Before the name of a defence that was given as an object, and so is in no file.


def _object_text(defence: Defence) -> str:
    """Such as `object:Noisy(sigma=0.1)`. It has no plus sign, which would join two steps."""
    attributes = getattr(defence, "__dict__", {}).items()
    shown = [f"{name}={value}" for name, value in attributes if name[0] != "_" and isinstance(value, Number | str)]
    arguments = f"({','.join(shown)})" if shown else ""
    return f"{OBJECT}{type(defence).__name__}{arguments}".replace("+", "")


class UserDefined(Step):
    """A user's `defence`, and the `text` that names it. Without the defence it is only that name, and cannot run."""

    def __init__(self, text: str, defence: Defence | None = None) -> None:
        self.text = text
        self.defence = defence
        self.changes_entries = any(map(self.has, CLIENT_HOOKS))
        self.random = self.has("wrap_training") or self.has("transform_update")

    @classmethod
    def of(cls, defence: Defence, text: str | None = None) -> UserDefined:
        step = cls(text or _object_text(defence), defence)
        if not any(map(step.has, HOOKS)):
            raise InputError(f"The defence {step} overrides none of {', '.join(HOOKS)}. Check their spelling.")
        return step

    def loaded(self, reference: str) -> UserDefined:
        """Run the file that holds this defence, at `reference`, and make an object of its class."""
        from ..models.recipes import contained

        if self.text.startswith(OBJECT):
            raise InputError(f"{self} only names an object. Give the object itself, or its class as FILE.py:CLASS.")
        with contained(f"The file of {self}", 0):
            kind = load_function(reference)
            if not (isinstance(kind, type) and issubclass(kind, Defence)):
                raise InputError(f"{self} must name a subclass of pyfedpriv.Defence.")
            with blaming(f"{self} cannot be made without arguments"):
                return self.of(kind(), self.text)

    def __str__(self) -> str:
        return self.text

    @property
    def class_name(self) -> str:
        return self.text.removeprefix(OBJECT).partition("(")[0] if OBJECT in self.text else self.text.split(":")[-1]

    def has(self, hook: str) -> bool:
        if self.defence is None:
            return hook in CLIENT_HOOKS
        return getattr(getattr(self.defence, hook), "__func__", None) is not getattr(Defence, hook)

    def described(self) -> str:
        return f"apply your defence {self.class_name}"

    def check(self, model: nn.Module) -> None:
        self._required()

    def _required(self) -> Defence:
        if self.defence is None:
            raise InputError(
                f"The defence {self} is code of your own, which runs only where you name it. Give it with --defence, "
                "or to read_update."
            )
        return self.defence

    @contextmanager
    def _running(self, hook: str, generator: Any) -> Iterator[Defence]:
        title = f"{self.class_name}.{hook}"
        with generator.serving(title), blaming(f"{title} fails"):
            yield self._required()

    def prepare_data(self, images: Tensor, labels: Tensor, priors: Priors, generator: Any) -> tuple[Tensor, Tensor]:
        with self._running("prepare_data", generator) as defence:
            copies = images.to("cpu", copy=True), labels.to("cpu", copy=True)
            new_images, new_labels = defence.prepare_data(*copies, priors, generator)
            alike = new_images.shape[1:] == images.shape[1:] and new_labels.shape[1:] == labels.shape[1:]
        if not (alike and len(new_images) == len(new_labels) > 0):
            raise InputError(
                f"{self.class_name}.prepare_data turns the shapes {tuple(images.shape)} and {tuple(labels.shape)} into "
                f"{tuple(new_images.shape)} and {tuple(new_labels.shape)}. It may change only the number of samples."
            )
        return new_images.detach().to(images), new_labels.detach().to(labels)

    def wrap_training(self, train: Recipe, generator: Any) -> Recipe:
        from ..core.apart import copied

        def train_a_copy(model: nn.Module, images: Tensor, labels: Tensor) -> None:
            """Hooks that it adds to the model, and layers that it freezes, do not reach the next round."""
            with self._running("wrap_training", generator) as defence:
                trained = copied(model)
                defence.wrap_training(train, generator)(trained, images.clone(), labels.clone())
                model.load_state_dict(trained.state_dict())

        return train_a_copy

    def transform_update(self, change: Any, generator: Any) -> Change:
        with self._running("transform_update", generator) as defence:
            returned = defence.transform_update(_copy_on_cpu(change), generator)
        return self._checked("transform_update", returned, change)

    def aggregate(self, changes: Sequence[Any], weights: Sequence[int], generator: Any) -> Change:
        with self._running("aggregate", generator) as defence:
            returned = defence.aggregate(list(map(_copy_on_cpu, changes)), list(weights), generator)
        return self._checked("aggregate", returned, changes[0])

    def _checked(self, hook: str, returned: object, like: Change) -> Change:
        """What a hook returned, as a change with the tensors of `like`."""
        import torch

        title = f"{self.class_name}.{hook}"
        if not isinstance(returned, Mapping):
            raise InputError(f"{title} must return a dict of tensors by name, not a {type(returned).__name__}.")
        change = like.zeros()
        for name, value in returned.items():
            if name not in like:
                raise InputError(f"{title} returns {name!r}, which it was not given. Keep the names as they are.")
            if not isinstance(value, torch.Tensor) or value.shape != like[name].shape:
                raise InputError(f"{title} must return a tensor of shape {tuple(like[name].shape)} for {name}.")
            if not change[name].copy_(value.detach()).isfinite().all() and like[name].isfinite().all():
                raise ComputationError(f"{title} returns NaN or infinity for {name}. Check it for a division by 0.")
        return change

    def fingerprint(self) -> str:
        """A hash of its name and, where Python has it, the source of its class."""
        from ..core.seeds import digest  # It needs NumPy, which `--help` does without.

        with suppress(OSError, TypeError):
            return digest(self.text, inspect.getsource(type(self._required())))
        return digest(self.text)


def _copy_on_cpu(change: Change) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in change.items()}
