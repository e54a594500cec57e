"""`pyfedpriv sweep`"""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..core.errors import ComputationError
from . import options
from .printing import display

if TYPE_CHECKING:
    from ..sweep.driver import Sweep
    from ..sweep.executors import Executor


@click.command()
@click.argument("file", type=options.PATH)
@options.out()
@click.option(
    "--data", type=options.PATH, metavar="DIR", help="Where the priors, libraries and data that the file names lie."
)
@click.option("--ray", "address", metavar="ADDRESS", help="Run on the Ray cluster whose head is at HOST:PORT, or auto.")
@options.workers
@click.option(
    "--threads", type=click.IntRange(1, 1024), default=1, show_default=True, help="CPU threads for each point."
)
@options.device
def sweep(
    file: Path, out: Path, data: Path | None, address: str | None, workers: int | None, threads: int, device: str
) -> None:
    """Run the grid of experiments in a TOML file. Run it again to resume."""
    from ..sweep import driver, executors

    def start() -> executors.Executor:
        if address is None:
            return executors.Local(device, workers, threads)
        return executors.Cluster(address, device, workers, threads, display.note)

    errors = [
        error for name, planned in driver.plan_parts(file, data).items() for error in _run(planned, out / name, start)
    ]
    if failed := [error for error in errors if error]:
        raise ComputationError(
            f"{len(failed)} of {len(errors)} points failed; results.csv has each cause, and running again retries "
            f"them. The first: {failed[0]}"
        )


def _run(planned: "Sweep", out: Path, start: Callable[[], "Executor"]) -> list[str | None]:
    """Run one sweep, and write and print its tables. Returns each point's error, if it has one."""
    from ..core.output.folders import locked, write_together
    from ..report.curves import curves_png
    from ..sweep import driver, tables
    from ..sweep.jobs import JOBS
    from ..sweep.plots import earlier_plots, sweep_plots
    from ..sweep.store import Store

    headlines = JOBS[planned.job].headlines
    plans = [point.plan for point in planned.points]
    for warning in dict.fromkeys(
        text for plan in plans for text in (*JOBS[planned.job].warnings(plan.values), *plan.notes)
    ):
        display.note(warning)
    with locked(out):
        store = Store(out)
        with redirect_stdout(sys.stderr), display.showing_progress() as progress:  # Ray prints its warnings.
            errors = driver.run_sweep(planned, store, start, progress)
        rows, groups = tables.tabulate(planned, store, errors)
        files = {"results.csv": tables.csv_bytes(rows), "summary.csv": tables.csv_bytes(tables.summary_rows(groups))}
        if curves := tables.mean_curves(planned, store, errors):
            files["curves.png"] = curves_png(curves)
        files |= sweep_plots(groups, headlines)
        stale = earlier_plots(out / "summary.csv") - files.keys()
        write_together({out / name: data for name, data in files.items()})
        for name in stale:
            (out / name).unlink(missing_ok=True)
        display.warn(*store.warnings(point.key for point in planned.points))
    keys = list(dict.fromkeys(key for group in groups for key in group.label))
    columns = tables.shown_columns(groups, headlines)
    display.table(
        [*keys, "seeds", *columns],
        [
            [tables.text(group.label.get(key, "")) for key in keys] + [group.seeds, *map(group.cell, columns)]
            for group in groups
        ],
    )
    click.echo("Counts or means over seeds, with a 95% interval (+-) or the mean of each point's bounds (to).")
    click.echo(f"Wrote results.csv, summary.csv and plots to {out}")
    return [row["error"] for row in rows]
