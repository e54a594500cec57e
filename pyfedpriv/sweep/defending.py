"""The study of defences: a sweep with a point for each, and the advice that their results give together."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.utils.data import Dataset

from ..chips.holdings import holding_from
from ..core.apart import plain_torch
from ..core.devices import choose_device
from ..core.errors import ComputationError, InputError
from ..core.output.folders import check_output, json_bytes, locked, read_versioned, write_together
from ..core.progress import Progress, silent
from ..core.task import Task
from ..core.update import listing
from ..data.candidates import Priors
from ..defences import Defence, DefenceChain, DefenceSpec, parse_defence
from ..report.defences import defence_files
from ..settings import Interface, Trial
from ..settings.base import SPELLINGS
from ..settings.conflicts import refuse_replaced, refuse_unused
from ..studies.defending import advice
from ..studies.defending.applying import lines_to_apply
from ..studies.defending.budget import affordable, allowances, deserves_more, least_seconds
from ..studies.defending.ladder import first_length, ladder, round_seconds
from ..studies.defending.lines import five_lines, left_untried
from . import driver, executors
from .jobs.base import Reader
from .jobs.defend import DefendJob
from .store import Store

_RESULT = "result.json"


def _planned(values: dict[str, Any], defences: Sequence[DefenceChain], reader: Reader) -> driver.Sweep:
    points = [({"defence": defence}, values | {"defence": defence}) for defence in defences]
    return driver.plan_points("defend", points, reader)


def _stored_sweep(stored: dict[str, Any], values: dict[str, Any], reader: Reader) -> driver.Sweep | None:
    """The sweep of a stored result, if it has these values. Code that only the result names is never run."""
    with suppress(InputError, KeyError, TypeError):
        defences = [parse_defence(row["defence"]) for row in stored["defences"]]
        if not any(defence.user_defined for defence in defences):
            sweep = _planned(values, defences, reader)
            return sweep if [point.key for point in sweep.points] == stored["points"] else None
    return None


def _run_within(
    sweep: driver.Sweep, allowed: list[float], store: Store, start: Callable[[], executors.Executor], progress: Progress
) -> dict[str, str]:
    """Run each point within its seconds, and again if it was cut short before and now has more."""
    points, again = [], []
    for point, seconds in zip(sweep.points, allowed, strict=True):
        points.append(replace(point, plan=replace(point.plan, unkeyed={"seconds": seconds})))
        if store.finished(point.key) and deserves_more(store.result(point.key), seconds):
            again.append(point.key)
    return driver.run_sweep(replace(sweep, points=points), store, start, progress, again)


def compare_defences(
    settings: Trial,
    inputs: dict[str, Any],
    defences: Sequence[DefenceSpec],
    out: Path,
    start: Callable[[], executors.Executor],
    *,
    dice_loss: float,
    minutes: float,
    workers: int = 1,
    force: bool = False,
    command: str = "",
    announce: Callable[[str], None] = lambda plan: None,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Try each defence and write the report, for the command and for Python alike. A second call resumes.

    Args:
        settings: The federation and its trials.
        inputs: The `priors`, `clients` and `seed`, and perhaps a `model` and its `weights`, or a `task`.
            Clients that are in no folder are `holdings`.
        defences: What to try. Without any, it tries the usual ones that fit the model.
        out: The folder of the points and the report.
        start: Starts whatever runs the points.
        dice_loss: A defence that costs any label more Dice than this ruins the model.
        minutes: The budget. Usual defences that do not fit are left out, and attacks are cut short.
        workers: How many points run at a time.
        force: Whether to replace a result for other settings.
        command: What the report quotes as the way to repeat it.
        announce: Is told the plan before the work starts.
        progress: Is told of each finished point.

    Returns:
        The contents of `result.json`.
    """
    values = dict(settings.flat().items() - Trial().flat().items()) | inputs
    reader = Reader(Path())
    plan, roles, task = DefendJob().prepare(values, reader)
    chosen, not_tried = ladder(
        defences,
        task.model,
        lambda: first_length(roles, settings.simulation, task, inputs["seed"]),
        bool(task.train),
        roles.can_cover,
    )
    pace = round_seconds(roles, settings.simulation, task, inputs["seed"])
    least = least_seconds(pace, len(roles.training), settings.simulation.training.rounds)
    fitting = chosen if defences else affordable(chosen, least, minutes, workers)
    sweep = _planned(values, fitting, reader)
    with locked(out):
        stored = read_versioned(out / _RESULT, advice.FORMAT) if (out / _RESULT).exists() and not force else None
        # A result keeps its list, as the usual one changes with the release. More minutes may lengthen it.
        has_more_time = stored is not None and minutes > stored.get("minutes", math.inf)
        if stored and not defences and not has_more_time:
            sweep = _stored_sweep(stored, values, reader) or sweep
        keys = [point.key for point in sweep.points]
        same = keys[: len(stored.get("points", ()))] if stored and has_more_time and not defences else keys
        if stored and (stored.get("points"), stored.get("dice_loss")) != (same, dice_loss):
            raise InputError(
                f"{out} holds the result for other settings. Give another --out, or --force to replace it; "
                "settings that are the same will not run again."
            )
        tried = [parse_defence(point.label["defence"]) for point in sweep.points]
        not_tried += [
            f"{defence}, for lack of time. Give more --minutes."
            for defence in chosen
            if defence not in tried and (not stored or "minutes" in stored)
        ]
        not_tried += ["Any defence but those that were named."] * bool(defences)
        needed = max(minutes, least * math.ceil(len(tried) / workers) / 60)
        announce(
            f"Trying {listing(tried[1:], 10)} beside no defence. On an idle machine that takes up to about "
            f"{math.ceil(needed)} minutes."
        )
        store = Store(out, beside_files=force)
        errors = _run_within(sweep, allowances(tried, minutes, workers), store, start, progress)
        for point in sweep.points:
            if point.key in errors:
                raise ComputationError(f"Under {point.label['defence']}: {errors[point.key]} The others are kept.")
        result = advice.advise(list(map(store.result, keys)), dice_loss, roles.given == 1)
        named = {name: plan.values[name] for name in ("priors", "clients", "model", "weights", "seed")}
        result |= {
            "points": keys,
            "dice_loss": dice_loss,
            "minutes": minutes,
            "lines": five_lines(result),
            "not_tried": [*not_tried, *left_untried(result)],
            "clients": [holding.label for holding in roles.training],
            "warnings": [*result["warnings"], *plan.notes, *store.warnings(keys)],
            "settings": settings.flat() | (task.about if inputs.get("task") else {}) | named,
            "apply": lines_to_apply(
                result["recommended"], named["priors"] or "PRIORS", named["clients"], settings.simulation
            ),
        }
        files = defence_files(result, command) | {_RESULT: json_bytes(result)}
        write_together({out / name: data for name, data in files.items()})
    return result


def _trial(given: dict[str, Any], task: Task | None) -> Trial:
    given = {SPELLINGS.get(name, name): value for name, value in given.items()}
    if unknown := [name for name in given if name not in Trial().flat() or name == "defence"]:
        raise InputError(f"defend has no setting {listing(unknown)}. They are named as its flags are, such as rounds.")
    if task is not None and not isinstance(task, Task):
        raise InputError(f"task must be a Task, from make_task, not of type {type(task).__name__}.")
    if task and (names := [name for name in Interface().flat() if name in given]):
        raise InputError(f"{names[0]} describes the model, which the task does. Give it to make_task.")
    refuse_unused(given, task)
    refuse_replaced({"train": task and task.train} | given)
    return Trial().updated(given)


@plain_torch()
def defend(
    priors: Priors | str | Path,
    clients: Sequence[str | Path] | str | Path | Dataset | Mapping[str, Dataset] = (),
    defences: Sequence[DefenceSpec] | str | Defence = (),
    *,
    task: Task | None = None,
    out: str | Path | None = None,
    dice_loss: float = 0.05,
    minutes: float = 10,
    seed: int = 0,
    device: str | torch.device = "auto",
    force: bool = False,
    progress: Progress = silent,
    **settings: Any,
) -> dict[str, Any]:
    """Find which defence stops the attack on a federation, and what it costs, as `pyfedpriv defend` does.

    It tries one defence after another in this process. With `out`, a second call resumes.

    Args:
        priors: The observer's classes, from `read_priors`, or their folder.
        clients: The clients' folders, one client's `Dataset`, or a dict of those by class. With one client, the others
            are drawn from the priors, and with none all are.
        defences: What to try, each as text or a `Defence`. A list among them is one defence of several steps.
        task: Your model with its recipe, from `make_task`. Without it, the built-in segmenter is trained.
        out: A folder for `result.json`, the page and each defence's trials.
        dice_loss: A defence that costs any label more Dice than this ruins the model.
        minutes: The budget of time.
        seed: Seeds every random choice.
        device: Where to compute.
        force: Whether to replace a result for other settings in `out`.
        progress: Is told of each finished defence.
        settings: Named as the command's flags are, such as `rounds=20`.

    Returns:
        The contents of `result.json`.

    Raises:
        InputError: An input, a setting or a defence is refused, or `out` holds other work.
        ComputationError: The undefended training diverges, or an attack fails.
    """
    trial = _trial(settings, task)
    executor = executors.InProcess(choose_device(device))
    if not isinstance(seed, Integral) or seed < 0 or not 0 <= dice_loss <= 1:
        raise InputError(f"seed must be a whole number from 0, and dice_loss in 0..1, not {seed!r} and {dice_loss!r}.")
    if not isinstance(minutes, Real) or not 0 < minutes < math.inf:
        raise InputError(f"minutes must be a number above 0, not {minutes!r}.")
    holdings = []
    if isinstance(clients, Dataset | Mapping):
        datasets = clients if isinstance(clients, Mapping) else {"the client": clients}
        holdings, clients = [holding_from(dataset, name) for name, dataset in datasets.items()], ()
        if any((trial.simulation.size,) * 2 not in ((None, None), holding.examples.shape) for holding in holdings):
            raise InputError("size cuts the images of folders. Let the dataset give its images at the model's size.")
    folders = [Path(folder) for folder in ([clients] if isinstance(clients, str | Path) else clients)]
    if out:
        check_output(Path(out), "defend", folders)
    inputs = {
        "priors": str(priors) if isinstance(priors, Path) else priors,
        "clients": list(map(str, folders)),
        "holdings": holdings,
        "task": task,
        "seed": int(seed),
    }
    asked = [defences] if isinstance(defences, str | Defence) else defences
    with nullcontext(str(out)) if out else TemporaryDirectory() as folder:
        return compare_defences(
            trial,
            inputs,
            asked,
            Path(folder),
            lambda: executor,
            dice_loss=dice_loss,
            minutes=float(minutes),
            force=force,
            progress=progress,
        )
