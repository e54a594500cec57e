"""What a kind of job gives the sweep."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from ...core.errors import InputError
from ...core.seeds import digest
from ...defences import load_defence
from ...settings import PRESETS, Interface, Settings
from ...settings.base import SPELLINGS
from ...settings.interface import names_code
from ..packing import Packed

S = TypeVar("S", bound=Settings)
PACKED = ("term", "attack", "loss", "train", "imaging_from")  # The settings that may name files of the user's.


@dataclass(frozen=True)
class Input:
    """Something read from the user's disk. Workers get the content, and its digest stands for it in a point's key."""

    content: Any
    digest: str


@dataclass(frozen=True)
class Plan:
    """One point. Points that agree on all `shared` keys have that part of their work done once."""

    values: dict[str, Any]
    inputs: dict[str, Input]
    shared: Collection[str] = ()
    notes: Collection[str] = ()
    """Warnings from checking its inputs."""

    def key(self, job: str, names: Collection[str] | None = None) -> str:
        known = self.values | {name: source.digest for name, source in self.inputs.items()}
        # Without what is unset, so that a setting which a later release adds leaves stored points valid.
        return digest(job, sorted((name, known[name]) for name in names or known if known.get(name) is not None))[:20]


@dataclass
class Reader:
    """Finds files from the sweep file's folder, and does each reading or check once for all points."""

    folder: Path
    _known: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def path(self, name: str, value: Any) -> Path:
        if not isinstance(value, str) or not value:
            raise InputError(f"{name} must be a path in quotes" + ("." if value is None else f", not {value!r}."))
        return self.folder / Path(value).expanduser()

    def read(self, name: str, value: Any, load: Callable[..., Input], *arguments: Hashable) -> Input:
        path = self.path(name, value)
        try:
            return self.once((name, path, arguments), lambda: load(path, *arguments))
        except InputError as error:
            raise InputError(f"{name}: {error}") from error

    def packed(self, values: dict[str, Any], *names: str) -> dict[str, Input]:
        """The files that those settings name, ready to travel."""

        def load(path: Path, name: str) -> Input:
            files = Packed.pairs(path) if name == "imaging_from" else Packed.code(path)
            return Input(files, files.digest())

        wanted = [
            name for name in names if values.get(name) is not None and (name != "loss" or names_code(values[name]))
        ]
        return {name: self.read(name, values[name], load, name) for name in wanted}

    def interface(self, values: dict[str, Any]) -> Interface:
        """A point's interface, in which the user's own functions are found from the sweep file's folder."""
        own = {name: str(self.path(name, values[name])) for name in ("loss", "train") if names_code(values[name])}
        return Interface().updated(values | own)


def with_code(values: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    """The values, naming the user's files where a worker has unpacked them."""
    return values | {name: inputs[name] for name in PACKED if name in inputs}


def resolved(defaults: S, values: dict[str, Any]) -> S:
    """The settings from a preset, if one is named, and the values."""
    if (preset := values.get("preset")) not in (None, *PRESETS):
        raise InputError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}.")
    return defaults.updated(PRESETS.get(preset or "", {}) | values)


class Job:
    defaults: dict[str, Any]
    """Every key that a sweep file may set."""
    headlines: tuple[str, ...]
    """The figures to print and plot."""
    rates: tuple[str, ...] = ()
    """The figures that are 0 or 1 for each point. Over seeds they are counted."""

    def __init_subclass__(cls) -> None:
        cls.defaults = cls.defaults | {other: None for other, ours in SPELLINGS.items() if ours in cls.defaults}

    def unset(self, values: dict[str, Any]) -> dict[str, Any]:
        """The values in the form that points are filed under. TOML has no null, so false stands for it."""
        values = {name: None if v is False and self.defaults[name] is None else v for name, v in values.items()}
        return values | ({"defence": load_defence(values["defence"])} if isinstance(values.get("defence"), str) else {})

    def plan(self, values: dict[str, Any], reader: Reader) -> Plan:
        """Check one point's values and read its inputs, before any work."""
        raise NotImplementedError

    def share(self, values: dict[str, Any], inputs: dict[str, Any], device: torch.device) -> bytes:
        """The work that points have in common, as a safetensors file whose metadata name the `release`."""
        raise NotImplementedError

    def run(
        self, values: dict[str, Any], inputs: dict[str, Any], shared: bytes | None, device: torch.device
    ) -> dict[str, bytes]:
        """The point's files, `result.json` among them."""
        raise NotImplementedError

    def warnings(self, values: dict[str, Any]) -> list[str]:
        return []

    def figures(self, result: dict[str, Any]) -> dict[str, float | None]:
        """The numbers of one `result.json` that go in the tables."""
        raise NotImplementedError

    def details(self, result: dict[str, Any]) -> dict[str, float | str | None]:
        """Further columns, which the points that release 0.1.0 stored do not get."""
        return {}
