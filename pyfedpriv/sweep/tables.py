"""A sweep's results: a row for each point, and means over seeds."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from scipy import stats

from .driver import Sweep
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
    """The points that differ only in their seed. `counts` has their rates and verdicts in words, as "1 of 3".

    It is `stamped` if any of them says which release made it, and only then gets the columns that 0.1.0 lacked.
    """

    label: dict[str, Any]
    seeds: int
    means: dict[str, Mean]
    counts: dict[str, str]
    stamped: bool = True

    @classmethod
    def of(cls, label: dict[str, Any], members: list[dict[str, Any]], rates: Sequence[str]) -> "Group":
        """A rate has no margin: Student's interval for a few zeros and ones would reach far past both."""
        means, counts = {}, {}
        for name in dict.fromkeys(name for member in members for name in member if name != "release"):
            if not (values := [member[name] for member in members if member.get(name) is not None]):
                continue
            if isinstance(values[0], str):
                counts[name] = ", ".join(f"{word} {n} of {len(values)}" for word, n in Counter(values).most_common())
            elif name in rates:
                means[name], counts[name] = Mean(fmean(values), None), f"{sum(values):.0f} of {len(values)}"
            else:
                means[name] = Mean.of(values)
        return cls(label, len(members), means, counts, any("release" in member for member in members))


def text(value: Any) -> str:
    """A value as the sweep file spells it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def tabulate(sweep: Sweep, store: Store, errors: dict[str, str]) -> tuple[list[dict[str, Any]], list[Group]]:
    rows, job = [], JOBS[sweep.job]
    groups: dict[str, tuple[dict[str, Any], list[dict[str, Any]]]] = {}
    for point in sweep.points:
        figures: dict[str, Any] = {}
        if point.key not in errors:
            figures |= job.figures(result := store.result(point.key))
            figures |= {**job.details(result), "release": result["release"]} if "release" in result else {}
        # A figure may share its name with a setting that varies, as iterations does.
        named = {f"{name}_result" if name in point.label else name: value for name, value in figures.items()}
        seed = point.plan.values["seed"]
        rows.append({**point.label, "seed": seed, **named, "point": point.key, "error": errors.get(point.key)})
        groups.setdefault(repr(point.label), (point.label, []))[1].extend([named] if named else [])
    return rows, [Group.of(label, members, job.rates) for label, members in groups.values()]


def shown_columns(groups: list[Group], headlines: Sequence[str]) -> list[str]:
    """The headline figures that any group has. If the truth is missing, the leading classes' verdicts and shares."""
    columns = [name for name in headlines if any(name in group.means for group in groups)]
    blind = [group for group in groups if group.means.keys().isdisjoint(headlines)]
    sizes = [(-mean.value, name.partition(":")[2]) for g in blind for name, mean in g.means.items() if ":" in name]
    classes = list(dict.fromkeys(name for _, name in sorted(sizes)))[:_MOST_CLASSES]
    for name in sorted(classes):
        shared = any(f"share:{name}" in group.means for group in blind)
        columns += [f"verdict:{name}", f"share:{name}" if shared else f"score:{name}"]
    return columns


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
        rows[-1] |= {f"{name}_count": count for name, count in group.counts.items() if group.stamped}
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
