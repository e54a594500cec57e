"""Defences in the order in which they run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from ..core.errors import InputError
from .cover.step import Covering
from .step import Step
from .user_defined import UserDefined

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ..core.task import Recipe
    from ..data.candidates import Priors
    from .change import Change
    from .randomness import Randomness, Source

NONE = "none"


def _any_step(flag: str) -> Any:
    return property(lambda chain: any(getattr(step, flag) for step in chain.steps))


def _randomness(source: Source) -> Randomness:
    from .randomness import Randomness

    return Randomness(source)


class DefenceChain(str):
    """A parsed defence: its `steps`, and each flag of `Step` that one of them has. With no steps it is false.

    It is also its own text, such as `topk:keep=0.1+noise:sigma=0.01`. So settings and updates carry it as it is, and
    results, manifests and keys store it as text.
    """

    steps: tuple[Step, ...]

    changes_entries = _any_step("changes_entries")
    random = _any_step("random")
    trains = _any_step("trains")
    keeps_statistics = _any_step("keeps_statistics")
    keeps_counters = _any_step("keeps_counters")
    secure = _any_step("secure")

    def __new__(cls, steps: Iterable[Step] = ()) -> Self:
        ordered = tuple(sorted(steps, key=lambda step: step.stage))
        chain = super().__new__(cls, "+".join(map(str, ordered)) or NONE)
        chain.steps = ordered
        return chain

    def __bool__(self) -> bool:
        return bool(self.steps)

    def __reduce__(self) -> tuple[type, tuple[tuple[Step, ...]]]:
        return DefenceChain, (self.steps,)

    def having(self, hook: str) -> list[Step]:
        """The steps that override the hook of that name."""
        return [step for step in self.steps if step.has(hook)]

    def without(self, kind: type[Step]) -> DefenceChain:
        return DefenceChain(step for step in self.steps if not isinstance(step, kind))

    @property
    def user_defined(self) -> list[UserDefined]:
        return [step for step in self.steps if isinstance(step, UserDefined)]

    @property
    def opaque(self) -> bool:
        """Whether a user's code acts on the client. No formula describes that, so only shadow rounds can adapt."""
        return any(step.changes_entries for step in self.user_defined)

    @property
    def cover(self) -> str | None:
        """What the client keeps of its own data, if it trains on cover."""
        return next((step.keep for step in self.steps if isinstance(step, Covering)), None)

    def fingerprint(self) -> str:
        """Its text, with a hash in place of each user's defence, for work that is kept on disk."""
        return "+".join(s.fingerprint() if isinstance(s, UserDefined) else str(s) for s in self.steps) or NONE

    def check(self, model: nn.Module, recipe: bool = False) -> None:
        """Refuse a model that a step cannot protect. `recipe` says whether clients train with a user's function."""
        if recipe:
            self.check_beside_recipe()
        for step in self.steps:
            step.check(model)

    def check_beside_recipe(self) -> None:
        """Refuse a defence that would have to take the place of the user's recipe."""
        if self.trains:
            raise InputError(
                "dpsgd replaces the clients' training, and so does --train. Leave one of them out, or choose a defence "
                "that applies to the update, such as noise."
            )

    def refuse_cover(self) -> None:
        """For whatever would take the word and leave the data as it is."""
        if self.cover:
            raise InputError(
                "cover changes the data that a segmenter trains on, and cannot be applied here. Write that data with "
                "`pyfedpriv cover`, train on it, and leave cover out of the defence."
            )

    def privacy(self, *arguments: Any, **named: Any) -> dict[str, Any] | None:
        return next(filter(None, (step.privacy(*arguments, **named) for step in self.steps)), None)

    def prepare_data(self, images: Tensor, labels: Tensor, priors: Priors, source: Source) -> tuple[Tensor, Tensor]:
        for step in self.having("prepare_data"):
            images, labels = step.prepare_data(images, labels, priors, _randomness(source))
        return images, labels

    def wrap_training(self, train: Recipe, source: Source) -> Recipe:
        for step in self.having("wrap_training"):
            train = step.wrap_training(train, _randomness(source))
        return train

    def transform_update(self, change: Any, source: Source) -> Change:
        for step in self.having("transform_update"):
            change = step.transform_update(change, _randomness(source))
        return change

    def aggregate(self, changes: Sequence[Change], weights: Sequence[int], source: Source) -> Any:
        """For a chain in which a step has this hook. Only one can."""
        (step,) = self.having("aggregate")
        return step.aggregate(changes, weights, _randomness(source))
