"""How a defence is written: `topk:keep=0.1+noise:sigma=0.01,clip=1`, FILE.py:CLASS, an object, or a list of these."""

import re
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

from ..core.errors import InputError
from ..core.references import is_reference
from ..settings import value_type
from .chain import NONE, DefenceChain
from .compression import Quantise, TopK
from .cover.step import Covering
from .dpsgd import PrivateSgd
from .hooks import Defence
from .noise import Noise
from .step import BuiltIn, Step
from .user_defined import OBJECT, UserDefined
from .withholding import LocalStatistics, SecureAggregation

KINDS: list[type[BuiltIn]] = [Covering, PrivateSgd, LocalStatistics, Noise, TopK, Quantise, SecureAggregation]
CHOICES = ", ".join([*(str(kind()) for kind in KINDS), "FILE.py:CLASS"])
_SPELLINGS = {kind.name.replace("-", ""): kind for kind in KINDS} | {"quantize": Quantise}

DefenceSpec = str | Defence | Sequence[str | Defence] | None
"""A defence as users give it. The members of a list are joined, as by a plus sign."""


def _kind(text: str) -> type[BuiltIn] | None:
    return _SPELLINGS.get(re.sub("[-_]", "", text.partition(":")[0].strip().lower()))


def _parts(text: str) -> Iterator[str]:
    """The text of each step. The plus of 1e+3, or of a folder such as c++, joins no steps."""
    parts = re.split(r"\+(?!\d)", text)
    while parts:
        part = parts.pop(0)
        while not _kind(part) and ":" not in part and any(".py:" in later for later in parts):
            part += "+" + parts.pop(0)
        yield part.strip()


def _step(text: str) -> Step:
    name, _, strength = (part.strip() for part in text.lower().partition(":"))
    if (kind := _kind(text)) is None:
        if text.startswith(OBJECT) or is_reference(text):
            return UserDefined(text)
        raise InputError(f"There is no defence {name!r}. Choose from {CHOICES}, and join several with +.")
    types = {field.name: value_type(field) for field, _ in kind().leaves()}
    advice = f"{kind.name} takes {' and '.join(types) or 'no strength'}, as in {kind()}."
    values: dict[str, Any] = {}
    for pair in strength.split(",") if strength else ():
        key, _, number = (part.strip() for part in pair.partition("="))
        try:
            if key in values:
                raise KeyError(key)
            values[key] = types[key](number)
        except (KeyError, ValueError):
            raise InputError(f"The defence {text!r} cannot be read at {pair.strip()!r}. {advice}") from None
    try:
        return kind(**values)
    except InputError as error:
        raise InputError(f"In the defence {text!r}, {error} {advice}") from error


def _steps(spec: DefenceSpec) -> list[Step]:
    if isinstance(spec, DefenceChain):
        return list(spec.steps)
    if isinstance(spec, Defence):
        return [spec if isinstance(spec, Step) else UserDefined.of(spec)]
    if isinstance(spec, str):
        return [] if spec.strip().lower() == NONE else list(map(_step, _parts(spec)))
    if isinstance(spec, list | tuple):
        return [step for member in spec for step in _steps(member)]
    if isinstance(spec, type) and issubclass(spec, Defence):
        raise InputError(f"{spec.__name__} is a class. Give an object of it as the defence: {spec.__name__}().")
    if spec is not None:
        raise InputError(
            "A defence is text such as 'noise:sigma=0.01', or an object of a subclass of pyfedpriv.Defence, not of "
            f"type {type(spec).__name__}."
        )
    return []


def parse_defence(spec: DefenceSpec) -> DefenceChain:
    """A defence as an object. One that is parsed already is returned as it is.

    No code is run, so the text may come from a stored file: FILE.py:CLASS stays a name until `load_defence`.

    Raises:
        InputError: It cannot be read, or has one kind of step twice.
    """
    if isinstance(spec, DefenceChain):
        return spec
    chain = DefenceChain(_steps(spec))
    kinds = [type(step) for step in chain.without(UserDefined).steps]
    if len(set(kinds)) < len(kinds):
        raise InputError(f"The defence {spec!r} has one kind of step twice. Keep one strength of it.")
    return chain


def load_defence(spec: DefenceSpec, locate: Callable[[str], str] = str) -> DefenceChain | None:
    """A defence that the user has named, ready to run. This runs the files that it names.

    Args:
        spec: The defence, as the user gave it.
        locate: Takes each FILE.py:CLASS to where the file now lies.

    Returns:
        The defence, or None if it has no steps.

    Raises:
        InputError: It cannot be read, its steps do not go together, or one of them cannot run here.
    """
    steps: list[Step] = []
    for step in parse_defence(spec).steps:
        if isinstance(step, BuiltIn) and step.extra and not find_spec(step.extra):
            raise InputError(
                f"{step.name} needs {step.extra.title()}. Install it with `pip install 'pyfedpriv[{step.extra}]'`, "
                f"or choose from {', '.join(str(kind()) for kind in KINDS if not kind.extra)}."
            )
        if isinstance(step, UserDefined) and step.defence is None:
            steps.append(step.loaded(locate(step.text)))
        else:
            steps.append(step)
    chain = DefenceChain(steps)
    if len(chain.having("aggregate")) + chain.secure > 1:
        raise InputError(f"Two steps of {chain} would each combine the clients' updates. Keep one of them.")
    if chain.trains and any(step.has("prepare_data") or step.has("wrap_training") for step in chain.user_defined):
        raise InputError(
            f"In {chain}, your own defence changes the data or the training, so dpsgd's epsilon would not hold. Leave "
            "one of them out."
        )
    return chain or None
