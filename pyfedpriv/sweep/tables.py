"""A sweep's results: a row for each point, and means over seeds."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from scipy import stats

from ..core.release import UNSTAMPED
from .driver import Point, Sweep
from .jobs import JOBS
from .store import Store

_MOST_CLASSES = 4  # On the terminal. The files have all.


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
    """The points that differ only in their seed. `counts` has their rates and verdicts in words, as "1 of 3"."""

    label: dict[str, Any]
    seeds: int
    means: dict[str, Mean]
    counts: dict[str, str]

    @classmethod
    def of(cls, label: dict[str, Any], members: list[dict[str, Any]], rates: Sequence[str]) -> "Group":
        """A rate has no margin: Student's interval for a few zeros and ones would reach far past both."""
        means, counts = {}, {}
        for name in dict.fromkeys(name for member in members for name in member):
            if not (values := [member[name] for member in members if member.get(name) is not None]):
                continue
            if isinstance(values[0], str):
                counts[name] = ", ".join(f"{word} {n} of {len(values)}" for word, n in Counter(values).most_common())
            elif name in rates:
                means[name], counts[name] = Mean(fmean(values), None), f"{sum(values):.0f} of {len(values)}"
            else:
                means[name] = Mean.of(values)
        return cls(label, len(members), means, counts)

    def cell(self, column: str) -> str:
        """For the terminal. A figure that has bounds is shown with their means."""
        if column not in self.means or column in self.counts:
            return self.counts.get(column, "")
        figure, colon, name = column.partition(":")
        low, high = (self.means.get(f"{figure}_{end}{colon}{name}") for end in ("low", "high"))
        if low and high:
            return f"{self.means[column].value:.3f} ({low.value:.2f} to {high.value:.2f})"
        return str(self.means[column])


def text(value: Any) -> str:
    """A value as the sweep file spells it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _apart_from_defence(point: Point) -> str:
    return repr(sorted((name, value) for name, value in point.plan.values.items() if name != "defence"))


def tabulate(sweep: Sweep, store: Store, errors: dict[str, str]) -> tuple[list[dict[str, Any]], list[Group]]:
    """A row for each point, and the groups of points that differ only in their seed."""
    job = JOBS[sweep.job]
    finished = [point for point in sweep.points if point.key not in errors]
    controls = {_apart_from_defence(point): point.key for point in finished if not point.plan.values.get("defence")}
    rows = []
    groups: dict[str, tuple[dict[str, Any], list[dict[str, Any]]]] = {}
    for point in sweep.points:
        row = {**point.label, "seed": point.plan.values["seed"]}
        _, members = groups.setdefault(repr(point.label), (point.label, []))
        if point.key not in errors:
            result = store.result(point.key)
            control = controls.get(_apart_from_defence(point))
            figures = job.compared(result, store.result(control) if control else None) | job.figures(result)
            # A figure may share its name with a setting that varies, as iterations does.
            members.append({name + "_result" * (name in point.label): value for name, value in figures.items()})
            row |= members[-1] | {"release": result.get("release", UNSTAMPED)}
        rows.append(row | {"point": point.key, "error": errors.get(point.key)})
    return rows, [Group.of(label, members, job.rates) for label, members in groups.values()]


def shown_columns(groups: list[Group], headlines: Sequence[str]) -> list[str]:
    """For the terminal: any verdict and headline figures, and the leading classes' verdicts and shares."""
    measured = {name for group in groups for name in (*group.means, *group.counts)}
    sizes = [
        (-mean.value, name.partition(":")[2])
        for group in groups
        for name, mean in group.means.items()
        if name.startswith(("share:", "score:"))
    ]
    columns = ["verdict", *headlines]
    for name in sorted(list(dict.fromkeys(name for _, name in sorted(sizes)))[:_MOST_CLASSES]):
        columns += [f"verdict:{name}", f"share:{name}" if f"share:{name}" in measured else f"score:{name}"]
    return [name for name in columns if name in measured]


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
        rows[-1] |= {f"{name}_count": count for name, count in group.counts.items()}
    return rows


def _cell(value: Any) -> Any:
    """A value as a CSV cell. Text that a spreadsheet would take for a formula gets an apostrophe."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return text(value) if isinstance(value, bool) else value


def csv_bytes(rows: list[dict[str, Any]]) -> bytes:
    buffer = io.StringIO()
    names = sorted(
        dict.fromkeys(name for row in rows for name in row), key=lambda name: name in ("release", "point", "error")
    )
    writer = csv.DictWriter(buffer, names)
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return buffer.getvalue().encode()
