"""A sweep's plots: one for each headline figure."""

import csv
from pathlib import Path

from matplotlib.figure import Figure

from ..report.figures import drawing, png
from .jobs import JOBS
from .tables import Group, caption

_MOST_LINES = 10
_MOST_ROWS = 100


def sweep_plots(groups: list[Group], names: tuple[str, ...]) -> dict[str, bytes]:
    """A plot for each of these figures that was measured, and one of all classes' shares."""
    shares = [
        Group(group.label | {"class": name.partition(":")[2]}, group.seeds, {"share": mean}, {})
        for group in groups
        for name, mean in group.means.items()
        if name.startswith("share:")
    ]
    plots = {}
    with drawing():
        for name in (*names, "share"):
            if measured := [group for group in (*groups, *shares) if name in group.means]:
                plots[f"{name}.png"] = png(_lines(measured, name) or _rows(measured, name))
    return plots


def earlier_plots(summary: Path) -> set[str]:
    """The plots that were drawn with this summary.csv, as its columns tell. Any other picture is the user's."""
    lines = summary.read_text("utf-8", errors="replace").splitlines() if summary.exists() else []
    columns = {name.partition(":")[0] for name in next(csv.reader(lines), [])}
    drawn = columns & {"share", *(name for job in JOBS.values() for name in job.headlines)}
    return {f"{name}.png" for name in drawn} | ({"curves.png"} if "images_processed" in columns else set())


def _title(groups: list[Group], name: str) -> str:
    return f"{name}, as a part of the seeds" if name in groups[0].counts else f"{name}, with 95% interval"


def _lines(groups: list[Group], name: str) -> Figure | None:
    """A line plot along the numeric setting with the most values, if it has three and the lines are few."""
    numeric = [key for key in groups[0].label if all(type(g.label.get(key)) in (int, float) for g in groups)]
    counts = {key: len({group.label[key] for group in groups}) for key in numeric}
    axis = max(counts, key=counts.__getitem__, default="")
    lines: dict[str, list[Group]] = {}
    for group in groups:
        lines.setdefault(caption({k: v for k, v in group.label.items() if k != axis}), []).append(group)
    if counts.get(axis, 0) < 3 or len(lines) > _MOST_LINES:
        return None
    figure = Figure((7, 3.6 + 0.2 * len(lines)), layout="constrained")
    plot = figure.subplots()
    for title, line in lines.items():
        line.sort(key=lambda group: group.label[axis])
        means = [group.means[name] for group in line]
        plot.errorbar(
            [group.label[axis] for group in line],
            [mean.value for mean in means],
            [mean.margin or 0 for mean in means],
            marker="o",
            capsize=3,
            label=title,
        )
    values = [group.label[axis] for group in groups]
    plot.set(xlabel=axis, ylabel=_title(groups, name))
    plot.set_xscale("log" if 0 < 20 * min(values) <= max(values) else "linear")
    if len(lines) > 1:
        figure.legend(loc="outside lower center", frameon=False)
    return figure


def _rows(groups: list[Group], name: str) -> Figure:
    shown = groups[:_MOST_ROWS]
    figure = Figure((8, 1 + 0.25 * len(shown)), layout="constrained")
    plot, means = figure.subplots(), [group.means[name] for group in shown]
    plot.errorbar(
        [mean.value for mean in means], range(len(shown)), xerr=[mean.margin or 0 for mean in means], fmt="o", capsize=3
    )
    plot.set_yticks(range(len(shown)), [caption(group.label) for group in shown])
    plot.invert_yaxis()
    plot.set_xlabel(_title(groups, name) + (f" (first {_MOST_ROWS} rows)" if groups[_MOST_ROWS:] else ""))
    return figure
