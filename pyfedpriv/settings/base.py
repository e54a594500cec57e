"""How a setting is declared and checked."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass
from typing import Any, Self, get_args

from ..core.errors import InputError
from ..core.references import is_reference

SPELLINGS = {"lr": "rate", "optimizer": "optimiser", "defense": "defence"}  # Also taken as flags and sweep keys.


def setting(
    default: Any,
    text: str,
    *,
    low: float | None = None,
    high: float | None = None,
    above: float | None = None,
    choices: tuple[str, ...] = (),
    metavar: str | None = None,
    or_users: bool = False,
) -> Any:
    """A field of a settings class, with its help text and its valid values.

    With `or_users`, a user's own class can stand in for the `choices`: as FILE.py:CLASS, or as an object.
    """
    rules = {"help": text, "low": low, "high": high, "above": above, "choices": choices, "metavar": metavar}
    return dataclasses.field(default=default, metadata=rules | {"or_users": or_users})


def value_type(field: Field[Any]) -> Any:
    """The field's type, without its `| None`."""
    return (get_args(field.type) or (field.type,))[0]


def plain(value: Any) -> Any:
    """NumPy's and torch's numbers as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _checked(field: Field[Any], value: Any) -> Any:
    kind, rules, value = value_type(field), field.metadata, plain(value)
    if value is None and get_args(field.type):
        return None
    if rules["or_users"] and (is_reference(value) or not isinstance(value, str | int | float | None)):
        return value  # Whatever runs it checks it, as that needs torch.
    if kind is float and type(value) is int:
        value = float(value)
    if rules["choices"] and type(value) is str and value.lower() in rules["choices"]:  # As the flags take them.
        value = value.lower()
    fits = type(value) is kind or (kind is str and isinstance(value, str))  # A parsed defence is text too.
    if not fits or (kind is float and not math.isfinite(value)):
        wanted = {int: "a whole number", float: "a finite number", str: "text", bool: "true or false"}[kind]
    elif rules["choices"] and value not in rules["choices"]:
        wanted = "one of " + ", ".join(rules["choices"]) + ", or FILE.py:CLASS" * rules["or_users"]
    elif rules["low"] is not None and value < rules["low"]:
        wanted = f"at least {rules['low']}"
    elif rules["above"] is not None and value <= rules["above"]:
        wanted = f"above {rules['above']}"
    elif rules["high"] is not None and value > rules["high"]:
        wanted = f"at most {rules['high']}"
    else:
        return value
    raise InputError(f"{field.name} must be {wanted}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings, which may hold other groups. Names are unique throughout, so users see one flat list."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, kind = getattr(self, field.name), value_type(field)
            if field.metadata:
                object.__setattr__(self, field.name, _checked(field, value))
            elif not isinstance(value, kind):
                raise InputError(f"{field.name} must be of type {kind.__name__}, not {type(value).__name__}.")

    def leaves(self) -> Iterator[tuple[Field[Any], Any]]:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            yield from value.leaves() if isinstance(value, Settings) else [(field, value)]

    def flat(self) -> dict[str, Any]:
        return {field.name: value for field, value in self.leaves()}

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A copy with those of the values that are this group's."""
        changes = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            changes[field.name] = (
                value.updated(values) if isinstance(value, Settings) else values.get(field.name, value)
            )
        return dataclasses.replace(self, **changes)
