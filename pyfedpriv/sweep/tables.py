"""A sweep's results: a row for each point, and means over seeds."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from scipy import stats

from .driver import Sweep
from .jobs import JOBS
from .store import Store


@dataclass(frozen=True)
class Mean:
    """A mean over seeds. `margin` is half the width of Student's 95% interval, which one value does not have."""

    value: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Mean":
        n = len(values)
        return cls(fmean(values), float(stats.t.ppf(0.975, n - 1)) * stdev(values) / n**0.5 if n > 1 else None)

    def __str__(self) -> str:
        return f"{self.value:.3f}" + ("" if self.margin is None else f" +-{self.margin:.3f}")


@dataclass(frozen=True)
class Group:
    """The points that differ only in their seed."""

    label: dict[str, Any]
    seeds: int
    means: dict[str, Mean]


def text(value: Any) -> str:
    """A value as the sweep file spells it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def tabulate(sweep: Sweep, store: Store, errors: dict[str, str]) -> tuple[list[dict[str, Any]], list[Group]]:
    rows = []
    groups: dict[str, tuple[dict[str, Any], list[dict[str, Any]]]] = {}
    for point in sweep.points:
        figures = {} if point.key in errors else JOBS[sweep.job].figures(store.result(point.key))
        # A figure may share its name with a setting that varies, as iterations does.
        named = {f"{name}_result" if name in point.label else name: value for name, value in figures.items()}
        seed = point.plan.values["seed"]
        rows.append({**point.label, "seed": seed, **named, "point": point.key, "error": errors.get(point.key)})
        groups.setdefault(repr(point.label), (point.label, []))[1].extend([named] if named else [])
    summary = []
    for label, members in groups.values():
        columns = {name: [m[name] for m in members if m[name] is not None] for name in (members[0] if members else ())}
        summary.append(
            Group(label, len(members), {name: Mean.of(values) for name, values in columns.items() if values})
        )
    return rows, summary


def caption(label: dict[str, Any]) -> str:
    return ", ".join(("" if key == "case" else f"{key} ") + text(value)[-60:] for key, value in label.items())


def mean_curves(sweep: Sweep, store: Store, errors: dict[str, str]) -> dict[str, dict[int, float]]:
    """For jobs that record accuracy by round: its mean over the seeds."""
    curves: dict[str, dict[int, list[float]]] = {}
    for point in sweep.points:
        for entry in [] if point.key in errors else store.result(point.key).get("curve", []):
            curves.setdefault(caption(point.label), {}).setdefault(entry["round"], []).append(entry["accuracy"])
    return {name: {round: fmean(values) for round, values in curve.items()} for name, curve in curves.items()}


def summary_rows(groups: list[Group]) -> list[dict[str, Any]]:
    rows = []
    for group in groups:
        rows.append({**group.label, "seeds": group.seeds})
        for name, mean in group.means.items():
            rows[-1] |= {name: mean.value, f"{name}_margin": mean.margin}
    return rows


def _cell(value: Any) -> Any:
    """A value as a CSV cell. Text that a spreadsheet would take for a formula gets an apostrophe."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return text(value) if isinstance(value, bool) else value


def csv_bytes(rows: list[dict[str, Any]]) -> bytes:
    buffer = io.StringIO()
    names = sorted(dict.fromkeys(name for row in rows for name in row), key=lambda name: name in ("point", "error"))
    writer = csv.DictWriter(buffer, names)
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return buffer.getvalue().encode()
