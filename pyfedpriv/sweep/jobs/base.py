"""What a kind of job gives the sweep."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from pathlib import Path
from typing import Any, TypeVar

import torch

from ...core.errors import InputError
from ...core.seeds import digest
from ...core.update import Update
from ...defences import DefenceChain, load_defence, parse_defence
from ...defences.user_defined import OBJECT, UserDefined
from ...defences.withholding import SecureAggregation
from ...settings import PRESETS, Interface, Settings
from ...settings.base import SPELLINGS
from ...settings.interface import names_code
from ..packing import Packed

S = TypeVar("S", bound=Settings)
PACKED = ("term", "attack", "method", "loss", "train", "metric", "imaging_from")  # May name the user's files.
_OURS_TOO = ("method", "loss")  # These may name something built in.
_DEFENCE = "defence "  # Before FILE.py:CLASS, as the name of the input that holds that file.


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
    unkeyed: dict[str, Any] = field(default_factory=dict)
    """Further values for the worker. A point that was finished under other ones is not run again."""

    def key(self, job: str, names: Collection[str] | None = None) -> str:
        known = self.values | {name: source.digest for name, source in self.inputs.items()}
        # Without what is unset, so that a setting which a later release adds leaves stored points valid.
        return digest(job, sorted((name, known[name]) for name in names or known if known.get(name) is not None))[:20]

    def with_defence_files(self, files: dict[str, Input]) -> "Plan":
        """With the files of the user's defences among its inputs. Its values then only name those defences."""
        if not files:
            return self
        steps = self.values["defence"].steps
        named = DefenceChain(UserDefined(str(step)) if _DEFENCE + str(step) in files else step for step in steps)
        shared = [*self.shared, *files] if "defence" in self.shared else self.shared
        return Plan(self.values | {"defence": named}, self.inputs | files, shared, self.notes)


@dataclass
class Reader:
    """Finds files from the sweep file's folder, and does each reading or check once for all points."""

    folder: Path
    data: Path | None = None
    """Where the priors, libraries and labelled data lie instead. Their paths then lose any leading `../`."""
    drawn: dict[Path, Path] = field(default_factory=dict)
    """For a folder of priors that is missing, the one that the file's `[[cells]]` drew in its place."""
    _known: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def path(self, name: str, value: Any) -> Path:
        if not isinstance(value, str) or not value:
            raise InputError(f"{name} must be a path in quotes" + ("." if value is None else f", not {value!r}."))
        if self.data and name in ("priors", "library", "clients", "data"):
            path = self.data.joinpath(*dropwhile("..".__eq__, Path(value).expanduser().parts))
        else:
            path = self.folder / Path(value).expanduser()
        return self.drawn.get(path, path)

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
            name
            for name in names
            if values.get(name) is not None and (name not in _OURS_TOO or names_code(values[name]))
        ]
        return {name: self.read(name, values[name], load, name) for name in wanted}

    def defence(self, spec: Any) -> tuple[DefenceChain | None, dict[str, Input]]:
        """A point's defence, loaded here, and its files."""
        defence = load_defence(spec, lambda text: str(self.path("defence", text)))
        references = {_DEFENCE + step.text: step.text for step in parse_defence(defence).user_defined}
        files = [name for name, text in references.items() if not text.startswith(OBJECT)]
        return defence, self.packed(references, *files)

    def interface(self, values: dict[str, Any]) -> Interface:
        """A point's interface, in which the user's own functions are found from the sweep file's folder."""
        located = {name: str(self.path(name, values[name])) for name in ("loss", "train") if names_code(values[name])}
        return Interface().updated(values | located)


def with_code(values: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    """The values, naming the user's files where a worker has unpacked them."""
    return values | {name: inputs[name] for name in PACKED if name in inputs}


def with_unpacked_defence(values: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    """The values, with the user's defences loaded from where a worker has unpacked them."""
    if not values.get("defence"):
        return values
    return values | {"defence": load_defence(values["defence"], lambda text: inputs[_DEFENCE + text])}


def naming_defence(update: Update) -> Update:
    """An update that can travel to a worker, since it only names its defence."""
    return replace(update, defence=update.defence and str(update.defence))


def with_defence(update: Update, declared: DefenceChain | None) -> Update:
    """An update that has travelled, with the user's defences as the point has loaded them."""
    named = parse_defence(update.defence)
    if not (declared and named.user_defined):
        return replace(update, defence=named or None)
    steps = [*declared.without(SecureAggregation).steps, *[SecureAggregation()] * named.secure]
    return replace(update, defence=DefenceChain(steps))


def require_whole(values: dict[str, Any], least_values: Mapping[str, int]) -> None:
    for name, least in least_values.items():
        if values[name] is not None and (type(values[name]) is not int or values[name] < least):
            raise InputError(f"{name} must be a whole number from {least}, not {values[name]!r}.")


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
        return {name: None if v is False and self.defaults[name] is None else v for name, v in values.items()}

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

    def figures(self, result: dict[str, Any]) -> dict[str, float | str | None]:
        """The columns of one `result.json` in the tables. `X_low` and `X_high` are the bounds on a figure `X`."""
        raise NotImplementedError

    def compared(self, result: dict[str, Any], undefended: dict[str, Any] | None) -> dict[str, float | str | None]:
        """Further columns, which need the result of the same point without a defence, if the sweep has it."""
        return {}
