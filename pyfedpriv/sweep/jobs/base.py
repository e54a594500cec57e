"""What a kind of job gives the sweep."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from ...errors import InputError
from ...seeds import digest
from ...settings import PRESETS, Settings
from ..code import Code

S = TypeVar("S", bound=Settings)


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

    def key(self, job: str, names: Collection[str] | None = None) -> str:
        known = self.values | {name: source.digest for name, source in self.inputs.items()}
        return digest(job, sorted((name, known.get(name)) for name in names or known))[:20]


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

    def read(self, name: str, value: Any, load: Callable[[Path], Input]) -> Input:
        path = self.path(name, value)
        try:
            return self.once((name, path), lambda: load(path))
        except InputError as error:
            raise InputError(f"{name}: {error}") from error

    def code(self, values: dict[str, Any], *names: str) -> dict[str, Input]:
        def load(path: Path) -> Input:
            code = Code.read(str(path))
            return Input(code, digest(code.reference, code.sources))

        return {name: self.read(name, values[name], load) for name in names if values.get(name) is not None}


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

    def unset(self, values: dict[str, Any]) -> dict[str, Any]:
        """TOML has no null, so false stands for it."""
        return {name: None if v is False and self.defaults[name] is None else v for name, v in values.items()}

    def plan(self, values: dict[str, Any], reader: Reader) -> Plan:
        """Check one point's values and read its inputs, before any work."""
        raise NotImplementedError

    def share(self, values: dict[str, Any], inputs: dict[str, Any], device: torch.device) -> bytes:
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
