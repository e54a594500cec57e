"""Choosing among ways to do one job: the fastest that agrees with the reference on this very model."""

import gc
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from ..core.cache import cache_folder
from ..core.errors import ComputationError, InputError
from ..core.plugins import describe
from ..core.seeds import digest
from ..core.update import State
from .tracing import UnsupportedError

Way = TypeVar("Way")
Entrant = tuple[str, Callable[[], Way]]
"""A name, and a function that builds and checks that way. It raises an error that says why it cannot serve."""

# Of a tensor's length. A ReLU that rounds to the other side of zero makes about 0.01 in float32.
# A GPU's ten bits make more, which the verdicts bore when that rounding was emulated on a CPU.
_MOST_ERROR = {"cpu": 0.05, "cuda": 0.25}
_SMALL = 0.01  # Of the usual tensor's entries. A bias in front of a normalisation has no gradient but rounding noise.
_TIMED_CALLS = 3


@dataclass(frozen=True)
class Choice:
    """The `engine` that ran, and why each of the others was passed over."""

    engine: str
    passed_over: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Winner(Generic[Way]):
    way: Way | None
    """None if no entrant can serve."""
    choice: Choice


def require_agreement(results: State, expected: State) -> None:
    """Raise an error that names the first tensor that is missing, or is not the reference's."""
    if stray := sorted(results.keys() ^ expected.keys()):
        raise UnsupportedError(f"it differs from the reference in whether it computes {stray[0]}")
    sizes = {name: _size(values) for name, values in expected.items() if values.numel()}
    floor = _SMALL * torch.stack(list(sizes.values())).quantile(0.75) if sizes else 0
    for name, size in sizes.items():
        error = _size(results[name] - expected[name]) / (size + floor).clamp_min(1e-30)
        if not error <= _MOST_ERROR[size.device.type]:
            raise UnsupportedError(f"its values for {name} are off by {float(error):.0%}")


def _size(values: Tensor) -> Tensor:
    return values.detach().double().square().mean().sqrt()


def seconds_of(step: Callable[[], Any], device: torch.device) -> float:
    """The least time of a few calls."""
    times = []
    for _ in range(_TIMED_CALLS):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        step()
        torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def shapes_of(model: nn.Module) -> list[Any]:
    """What an engine's speed depends on in a model."""
    return [repr(model), *((tuple(value.shape), value.requires_grad) for value in model.parameters())]


def _record_of(job: Any, device: torch.device) -> Path:
    """The file that holds the winner's name, for this card, this software and these shapes."""
    software = (version("pyfedpriv"), torch.__version__, torch.version.cuda)
    return cache_folder("engines") / digest(torch.cuda.get_device_name(device), software, job)


def _built(entrant: Entrant[Way], passed_over: dict[str, str]) -> Way | None:
    name, build = entrant
    try:
        way = build()
    except (InputError, ComputationError):
        raise
    except Exception as error:  # Any model may do anything, and the reference has run it.
        passed_over.setdefault(name, str(error) if isinstance(error, UnsupportedError) else describe(error))
        return None
    passed_over.pop(name, None)
    return way


def _first(entrants: Iterable[Entrant[Way]], passed_over: dict[str, str]) -> Winner[Way] | None:
    for entrant in entrants:
        if (way := _built(entrant, passed_over)) is not None:
            return Winner(way, Choice(entrant[0], passed_over))
    return None


def _fastest(rivals: list[Entrant[Way]], seconds: Callable[[Way], float], passed_over: dict[str, str]) -> str | None:
    """Each is let go before the next is built, so that all have the same memory to work in."""
    times: dict[str, float] = {}
    for entrant in rivals:
        if entrant[0] not in times and (way := _built(entrant, passed_over)) is not None:
            times[entrant[0]] = seconds(way)
            del way
        gc.collect()
    fastest = min(times, key=times.__getitem__, default=None)
    for name in times:
        if fastest and name != fastest:
            passed_over[name] = f"it takes {times[name] / times[fastest]:.1f} times as long"
    return fastest


def race(
    rivals: list[Entrant[Way]],
    fallbacks: list[Entrant[Way]],
    device: torch.device,
    seconds: Callable[[Way], float],
    job: Any,
    reference: str,
) -> Winner[Way]:
    """The fastest of the `rivals` that can serve, or else the first such fallback, or else the `reference`'s name.

    On a GPU the rivals are timed by `seconds`, and the winner is remembered under `job`, which describes the shapes.
    It is checked anew every time. On a CPU the order is known, so the first one wins, and no result depends on a clock.
    Entrants of one name are tries at one way, of which the first that serves counts.
    """
    passed_over: dict[str, str] = {}

    def named(name: str | None) -> list[Entrant[Way]]:
        return [entrant for entrant in rivals if entrant[0] == name]

    if device.type == "cuda" and len(rivals) > 1:
        record = _record_of(job, device)
        if record.exists() and (winner := _first(named(record.read_text()), passed_over)):
            return winner
        if fastest := _fastest(rivals, seconds, passed_over):
            with suppress(OSError):  # Without a cache, the next run races again.
                record.parent.mkdir(parents=True, exist_ok=True)
                record.write_text(fastest)
        rivals = named(fastest)
    return _first(rivals + fallbacks, passed_over) or Winner(None, Choice(reference, passed_over))
