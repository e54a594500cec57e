"""How a defence is written: `topk:keep=0.1+noise:sigma=0.01,clip=1`."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self, TypeVar

from ..core.errors import InputError
from .base import Settings, setting, value_type

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True, kw_only=True)
class Noise(Settings):
    sigma: float = setting(0.01, "Deviation of the noise on each entry.", low=0, high=1e6)
    clip: float | None = setting(None, "The update is first shortened to this length.", above=0)


@dataclass(frozen=True, kw_only=True)
class PrivateSgd(Settings):
    sigma: float = setting(1.0, "The noise multiplier.", low=0.01, high=1e6)
    clip: float = setting(1.0, "Each image's gradient is shortened to this length.", above=0)
    delta: float = setting(1e-5, "The delta that epsilon is stated for.", above=0, high=0.5)


@dataclass(frozen=True, kw_only=True)
class TopK(Settings):
    keep: float = setting(0.01, "The share of the parameters' entries that is sent.", above=0, high=1)


@dataclass(frozen=True, kw_only=True)
class Quantise(Settings):
    bits: int = setting(8, "Bits for each entry of a parameter.", low=2, high=16)


@dataclass(frozen=True, kw_only=True)
class LocalStatistics(Settings):
    pass


@dataclass(frozen=True, kw_only=True)
class SecureMean(Settings):
    pass


KINDS: dict[str, type[Settings]] = {
    "dpsgd": PrivateSgd,
    "local-bn": LocalStatistics,
    "noise": Noise,
    "topk": TopK,
    "quantise": Quantise,
    "secure": SecureMean,
}
_SPELLINGS = {name.replace("-", ""): name for name in KINDS} | {"quantize": "quantise"}
_STAGES = {PrivateSgd: 0, LocalStatistics: 1, SecureMean: 3}  # The others run in between, in the order written.
NONE = "none"


def _written(name: str, step: Settings) -> str:
    values = ",".join(f"{key}={value:.12g}" for key, value in step.flat().items() if value is not None)
    return f"{name}:{values}" if values else name


CHOICES = ", ".join(_written(name, kind()) for name, kind in KINDS.items())


def _step(text: str) -> Settings:
    name, _, rest = (part.strip() for part in text.lower().partition(":"))
    if (known := _SPELLINGS.get(re.sub("[-_]", "", name))) is None:
        raise InputError(f"There is no defence {name!r}. Choose from {CHOICES}, and join several with +.")
    kind = KINDS[known]
    types = {field.name: value_type(field) for field, _ in kind().leaves()}
    advice = f"{known} takes {' and '.join(types) or 'no strength'}, as in {_written(known, kind())}."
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


@dataclass(frozen=True)
class Defence:
    """Steps in the order in which they run. With none it is false."""

    steps: tuple[Settings, ...] = ()

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if text is None or text.strip().lower() == NONE:
            return cls()
        steps = [_step(part) for part in re.split(r"\+(?!\d)", text)]  # Not the plus of 1e+3.
        if len(set(map(type, steps))) < len(steps):
            raise InputError(f"The defence {text!r} has one kind of step twice. Keep one strength of it.")
        return cls(tuple(sorted(steps, key=lambda step: _STAGES.get(type(step), 2))))

    def __bool__(self) -> bool:
        return bool(self.steps)

    def __str__(self) -> str:
        names = {kind: name for name, kind in KINDS.items()}
        return "+".join(_written(names[type(step)], step) for step in self.steps) or NONE

    def find(self, kind: type[S]) -> S | None:
        return next((step for step in self.steps if isinstance(step, kind)), None)

    def require_extras(self) -> None:
        if self.find(PrivateSgd) and not find_spec("opacus"):
            raise InputError(
                "dpsgd needs Opacus. Install it with `pip install '.[opacus]'` in pyfedpriv's folder, or choose from "
                f"{CHOICES.partition(', ')[2]}."
            )


def defence_setting() -> Any:
    text = f"What each client does before it sends: {CHOICES}. Repeat it, or join with +."
    return setting(None, text, metavar="SPEC", joined="+")


def tidied(text: str | None) -> str | None:
    """The one way to write that defence, so that equal ones compare equal."""
    defence = Defence.parse(text)
    defence.require_extras()
    return str(defence) if defence else None
