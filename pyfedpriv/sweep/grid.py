"""Reading a sweep file, and listing its points."""

import itertools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import limits
from ..core.errors import InputError
from ..settings.base import SPELLINGS
from ..settings.files import read_toml, refuse_unknown

_TOP = ("job", "seeds", "settings", "grid", "cases", "cells")


@dataclass(frozen=True)
class Grid:
    """What a sweep file says. Every case is crossed with every combination of the axes, and with every seed."""

    job: str
    seeds: list[int]
    settings: dict[str, Any]
    axes: dict[str, list[Any]]
    cases: list[dict[str, Any]]
    cells: list[dict[str, Any]]

    def require_keys(self, known: Collection[str]) -> None:
        if any("seed" in table for table in (self.settings, self.axes, *self.cases)):
            raise InputError("seed does not go in a table. List the seeds at the top of the file: seeds = [0, 1, 2].")
        refuse_unknown(self.settings, known, "in [settings]")
        refuse_unknown(self.axes, known, "in [grid]")
        for case in self.cases:
            refuse_unknown(case, [*known, "name"], "in [[cases]]")

    def points(self) -> Iterable[tuple[dict[str, Any], dict[str, Any]]]:
        """For each point: what sets it apart, apart from its seed, and all its values."""
        for case, combination, seed in itertools.product(
            self.cases, itertools.product(*self.axes.values()), self.seeds
        ):
            varied = dict(zip(self.axes, combination, strict=True))
            fixed = {key: value for key, value in case.items() if key != "name"}
            label = {"case": case["name"]} if "name" in case else fixed
            yield label | varied, self.settings | fixed | varied | {"seed": seed}


def _require_list(name: str, values: Any) -> None:
    if not isinstance(values, list) or not values:
        raise InputError(f"{name} must be a list with at least one value, as in {name} = [1, 2].")
    seen = set()
    for value in values:
        if (key := repr(float(value) if type(value) is int and abs(value) < 2**53 else value)) in seen:
            raise InputError(f"{name} lists {value!r} twice. Remove one.")
        seen.add(key)


def _respelled(table: Any, refusal: str) -> dict[str, Any]:
    """A table of the file, with our spelling of each key."""
    if not isinstance(table, dict):
        raise InputError(refusal)
    if twice := [other for other, ours in SPELLINGS.items() if other in table and ours in table]:
        raise InputError(f"{twice[0]} is another spelling of {SPELLINGS[twice[0]]}. Keep one of them.")
    return {SPELLINGS.get(key) or key: value for key, value in table.items()}


def read_parts(path: Path) -> dict[str, Path]:
    """The files that a file lists as its `sweeps`, by the name of each one's folder. A plain sweep is its only part."""
    top = read_toml(path)
    if "sweeps" not in top:
        return {"": path}
    refuse_unknown(top, ["sweeps"], "in a file that lists other sweeps")
    names = top["sweeps"]
    if not names or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError('sweeps must list files, as in sweeps = ["first.toml", "second.toml"].')
    parts = {Path(name).stem: path.parent / name for name in names}
    if len(parts) < len(names):
        raise InputError("sweeps lists two files of one name, which would share a folder. Rename one.")
    if parts.keys() & {"", ".", ".."}:
        raise InputError("sweeps lists a file whose name cannot name a folder. Rename it.")
    return parts


def read_grid(path: Path) -> Grid:
    top = read_toml(path)
    refuse_unknown(top, _TOP, "at the top of the file, outside [settings] and [grid]")
    settings, axes = (
        _respelled(top.get(name, {}), f"{name} must be a table, opened by a line [{name}].")
        for name in ("settings", "grid")
    )
    tables = listed if isinstance(listed := top.get("cases", [{}]), list) else [None]
    cases = [_respelled(case, "cases must be tables, each opened by a line [[cases]].") for case in tables]
    cells = top.get("cells", [])
    if not isinstance(cells, list) or not all(isinstance(table, dict) for table in cells):
        raise InputError("cells must be tables, each opened by a line [[cells]].")
    grid = Grid(top.get("job", "attack"), top.get("seeds", [0]), settings, axes, cases, cells)
    lists: dict[str, list[Any]] = {"seeds": grid.seeds, "cases": grid.cases, **grid.axes}
    for name, values in lists.items():
        _require_list(name, values)
    if any(type(seed) is not int or seed < 0 for seed in grid.seeds):
        raise InputError("seeds must be whole numbers from 0.")
    if names := [case["name"] for case in grid.cases if "name" in case]:
        _require_list("name", names)
    for name in grid.axes:
        if name in grid.settings or any(name in case for case in grid.cases):
            raise InputError(f"{name} is in [grid] and is also given a fixed value. Keep one of them.")
    if (count := math.prod(map(len, lists.values()))) > limits.SWEEP_POINTS:
        factors = " x ".join(f"{len(values)} {name}" for name, values in lists.items() if len(values) > 1)
        raise InputError(
            f"{factors} make {count:,} points, past the limit of {limits.SWEEP_POINTS:,}. Split the sweep."
        )
    return grid
