"""A whole defence, and how it is written: `topk:keep=0.1+noise:sigma=0.01,clip=1`."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

from ..core.errors import InputError
from ..settings import value_type
from .compression import Quantise, TopK
from .cover.step import Covering
from .dpsgd import PrivateSgd
from .noise import Noise
from .step import Step
from .withholding import LocalStatistics, SecureAggregation

if TYPE_CHECKING:
    from torch import nn

KINDS: list[type[Step]] = [Covering, PrivateSgd, LocalStatistics, Noise, TopK, Quantise, SecureAggregation]
CHOICES = ", ".join(str(kind()) for kind in KINDS)
NONE = "none"
_SPELLINGS = {kind.name.replace("-", ""): kind for kind in KINDS} | {"quantize": Quantise}


def _step(text: str) -> Step:
    name, _, rest = (part.strip() for part in text.lower().partition(":"))
    if (kind := _SPELLINGS.get(re.sub("[-_]", "", name))) is None:
        raise InputError(f"There is no defence {name!r}. Choose from {CHOICES}, and join several with +.")
    types = {field.name: value_type(field) for field, _ in kind().leaves()}
    advice = f"{kind.name} takes {' and '.join(types) or 'no strength'}, as in {kind()}."
    values: dict[str, Any] = {}
    for pair in rest.split(",") if rest else ():
        key, _, number = (part.strip() for part in pair.partition("="))
        try:
            if key in values:
                raise KeyError(key)
            values[key] = types[key](number)
        except (KeyError, ValueError):
            raise InputError(f"The defence {text.strip()!r} cannot be read at {pair.strip()!r}. {advice}") from None
    try:
        return kind(**values)
    except InputError as error:
        raise InputError(f"In the defence {text.strip()!r}, {error} {advice}") from error


def _any_step(flag: str) -> Any:
    return property(lambda defence: any(getattr(step, flag) for step in defence.steps))


@dataclass(frozen=True)
class Defence:
    """Steps in the order in which they run. With none it is false. It has each flag of `Step` that a step has."""

    steps: tuple[Step, ...] = ()

    changes_entries, random, trains = _any_step("changes_entries"), _any_step("random"), _any_step("trains")
    keeps_statistics, keeps_counters = _any_step("keeps_statistics"), _any_step("keeps_counters")
    secure = _any_step("secure")

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if not isinstance(text, str | None):
            raise InputError(f"A defence is text such as 'noise:sigma=0.01', not of type {type(text).__name__}.")
        if text is None or text.strip().lower() == NONE:
            return cls()
        steps = [_step(part) for part in re.split(r"\+(?!\d)", text)]  # Not the plus of 1e+3.
        if len(set(map(type, steps))) < len(steps):
            raise InputError(f"The defence {text!r} has one kind of step twice. Keep one strength of it.")
        return cls(tuple(sorted(steps, key=lambda step: step.stage)))

    @property
    def cover(self) -> str | None:
        """What the client keeps of its own data, if it trains on cover."""
        return next((step.keep for step in self.steps if isinstance(step, Covering)), None)

    def refuse_cover(self) -> None:
        """For whatever would take the word and leave the data as it is."""
        if self.cover:
            raise InputError(
                "cover changes the data that a segmenter trains on, and cannot be applied here. Write that data with "
                "`pyfedpriv cover`, train on it, and leave cover out of the defence."
            )

    def __bool__(self) -> bool:
        return bool(self.steps)

    def __str__(self) -> str:
        return "+".join(map(str, self.steps)) or NONE

    def check(self, model: "nn.Module") -> None:
        for step in self.steps:
            step.check(model)

    def privacy(self, *arguments: Any, **named: Any) -> dict[str, Any] | None:
        return next(filter(None, (step.privacy(*arguments, **named) for step in self.steps)), None)


def tidied(text: str | None) -> str | None:
    """The one way to write that defence, so that equal ones compare equal. One that cannot run here is refused."""
    defence = Defence.parse(text)
    for step in defence.steps:
        if step.extra and not find_spec(step.extra):
            raise InputError(
                f"{step.name} needs {step.extra.title()}. Install it with `pip install '.[{step.extra}]'` in "
                f"pyfedpriv's folder, or choose from {', '.join(str(kind()) for kind in KINDS if not kind.extra)}."
            )
    return str(defence) if defence else None
