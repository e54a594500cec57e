"""Tables on standard output, and progress on standard error."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...core.output.written import PRIVATE
from ...core.progress import Progress

_SECONDS_BETWEEN_LINES = 10
_SECONDS_TO_AN_ESTIMATE = 2  # After a stage's first step, which often starts workers or compiles kernels.


def note(text: str) -> None:
    click.echo(text, err=True)


def warn(*texts: str) -> None:
    for text in texts:
        note(f"Warning: {text}")


def private_folder(out: Path) -> None:
    """Say where a result has pictures that must not be forwarded, if it has any."""
    if (out / PRIVATE).is_dir():
        click.echo(f"Pictures that come from your data are in {out / PRIVATE}. Leave it out of what you forward.")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        result.add_column(Text(heading), overflow="fold")
    for row in rows:
        result.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(result)


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """Bars on a terminal. In a log, a line now and then."""
    console = Console(stderr=True)
    if not console.is_terminal:
        printed: dict[str, float] = {}
        begun: dict[str, tuple[float, int]] = {}
        estimated: set[str] = set()

        def log(stage: str, done: int, total: int) -> None:
            now, left = time.monotonic(), None
            if done:
                start, first = begun.setdefault(stage, (now, done))
                if first < done < total and now - start > _SECONDS_TO_AN_ESTIMATE:
                    left = (now - start) * (total - done) / (done - first)
            is_first_estimate = left is not None and stage not in estimated
            if (
                stage not in printed
                or done == total
                or is_first_estimate
                or now - printed[stage] > _SECONDS_BETWEEN_LINES
            ):
                printed[stage] = now
                estimated.update([stage] * is_first_estimate)
                note(f"{stage}: {done}/{total}" + (f", about {left:.0f} s left" if left else ""))

        yield log
        return
    columns = ["{task.description}", progress.BarColumn(), progress.MofNCompleteColumn()]
    remaining = progress.TimeRemainingColumn(elapsed_when_finished=True)
    with progress.Progress(*columns, remaining, console=console, redirect_stdout=False) as bars:  # type: ignore[arg-type]
        tasks: dict[str, progress.TaskID] = {}

        def draw(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage)
            bars.update(tasks[stage], completed=done, total=total)

        yield draw
