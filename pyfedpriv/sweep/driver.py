"""Planning a sweep, and running those of its points that are not finished."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..core.errors import InputError
from ..core.output.folders import write_whole
from ..core.plugins import describe
from ..core.progress import Progress, silent
from .executors import Executor
from .grid import read_grid, read_parts
from .jobs import JOBS
from .jobs.base import Plan, Reader
from .store import Store
from .worker import SHARED, Order, Outcome

_TRIES = 2  # For work whose process died. Work that raised an error would only raise it again.


@dataclass(frozen=True)
class Point:
    label: dict[str, Any]
    plan: Plan
    key: str
    shared_key: str | None


@dataclass(frozen=True)
class Sweep:
    job: str
    points: list[Point]


def plan_points(job: str, labelled: Iterable[tuple[dict[str, Any], dict[str, Any]]], reader: Reader) -> Sweep:
    """Check each point, given as its label and its values, and read its inputs."""
    points = []
    for label, values in labelled:
        values = JOBS[job].unset(values)
        defence, files = reader.defence(values.get("defence"))
        if "defence" in values:
            values["defence"] = defence
        plan = JOBS[job].plan(values, reader).with_defence_files(files)
        points.append(Point(label, plan, plan.key(job), plan.key(job, plan.shared) if plan.shared else None))
    return Sweep(job, points)


def plan_sweep(path: Path, data: Path | None = None) -> Sweep:
    """Check the whole file and read all its inputs."""
    try:
        grid = read_grid(path)
        if not isinstance(grid.job, str) or grid.job not in JOBS:
            raise InputError(f"job must be one of {', '.join(JOBS)}, not {grid.job!r}.")
        grid.require_keys(JOBS[grid.job].defaults)
        reader = Reader(path.parent, data)
        with TemporaryDirectory() as scratch:
            if grid.cells:
                from .libraries import draw_missing_priors  # Only this needs gdstk.

                reader.drawn = draw_missing_priors(grid.cells, reader, Path(scratch))
            return plan_points(grid.job, grid.points(), reader)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def plan_parts(path: Path, data: Path | None = None) -> dict[str, Sweep]:
    """Plan a file's sweep, or all the sweeps that it lists, by the names of their folders."""
    try:
        parts = read_parts(path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return {name: plan_sweep(part, data) for name, part in parts.items()}


def run_sweep(
    sweep: Sweep, store: Store, start: Callable[[], Executor], progress: Progress = silent, again: Collection[str] = ()
) -> dict[str, str]:
    """Run the unfinished points, and return each failure by its point's key. With none left, no worker starts.

    Points whose keys are in `again` run anew, and keep their results until the new ones are there.
    """
    points = {point.key: point for point in sweep.points}
    left = {key: point for key, point in points.items() if key in again or not store.finished(key)}
    progress("Experiments", len(points) - len(left), len(points))
    if not left:
        return {}
    errors: dict[str, str] = {}
    tries: Counter[str] = Counter()
    running: dict[Future[Outcome], str] = {}
    release = version("pyfedpriv")

    def next_work() -> tuple[str, Point] | None:
        busy = set(running.values())
        for point in left.values():
            ready = point.shared_key is None or store.shared(point.shared_key).exists()
            if (key := point.key if ready else point.shared_key) and key not in busy:
                return key, point
        return None

    with closing(start()) as executor:
        while left:
            while executor.has_room() and (work := next_work()):
                key, point = work
                order = Order(
                    sweep.job,
                    point.plan.values | point.plan.unkeyed,
                    tuple(point.plan.inputs),
                    key != point.key,
                    release,
                )
                shared = store.shared(point.shared_key).read_bytes() if point.shared_key and key == point.key else None
                running[executor.submit(order, shared, list(point.plan.inputs.values()))] = key
                tries[key] += 1
            for future in wait(running, timeout=10, return_when=FIRST_COMPLETED).done:
                key, death = running.pop(future), future.exception()
                if death and tries[key] < _TRIES:
                    continue
                outcome = Outcome({}, f"Its worker died ({describe(death)}).") if death else future.result()
                if outcome.error is not None:
                    errors |= {
                        point.key: outcome.error for point in left.values() if key in (point.key, point.shared_key)
                    }
                    left = {key: point for key, point in left.items() if key not in errors}
                elif key in left:
                    store.add(key, outcome.files, left[key].shared_key)
                    del left[key]
                else:
                    write_whole(store.shared(key), outcome.files[SHARED])
                    continue
                progress("Experiments", len(points) - len(left), len(points))
    return errors
