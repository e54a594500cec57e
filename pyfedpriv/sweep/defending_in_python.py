"""`pyfedpriv.defend`: the study of defences in the caller's process, whose model and recipe need be in no file."""

from collections.abc import Sequence
from contextlib import nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from ..chips.holdings import read_holding
from ..chips.masks import read_priors
from ..core.apart import plain_torch
from ..core.devices import choose_device
from ..core.errors import InputError
from ..core.outputs import check_output, json_bytes, staged
from ..core.progress import Progress, silent
from ..core.task import Task
from ..core.update import listing
from ..data.candidates import Priors, require_priors
from ..defences import load_defence, parse_defence
from ..models import build_segmenter
from ..models.recipe_check import check_recipe
from ..models.tasks import task_for
from ..report.defences import defence_files
from ..settings import Interface, Trial
from ..settings.base import SPELLINGS
from ..settings.conflicts import refuse_replaced, refuse_unused
from ..studies.defending.advice import advise
from ..studies.defending.applying import lines_to_apply
from ..studies.defending.ladder import first_length, ladder
from ..studies.defending.roles import assign_roles
from ..studies.defending.study import try_defence


def _settings(given: dict[str, Any], task: Task | None) -> Trial:
    given, known = {SPELLINGS.get(name, name): value for name, value in given.items()}, Trial().flat()
    if unknown := [name for name in given if name not in known or name == "defence"]:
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
    clients: Sequence[str | Path] | str | Path = (),
    defences: Sequence[str] | str = (),
    *,
    task: Task | None = None,
    out: str | Path | None = None,
    dice_loss: float = 0.05,
    seed: int = 0,
    device: str | torch.device = "auto",
    force: bool = False,
    progress: Progress = silent,
    **settings: Any,
) -> dict[str, Any]:
    """Find which defence stops the attack on a federation, and what it costs, as `pyfedpriv defend` does.

    `clients` are folders, and `task` is your model with its recipe, from `make_task`. The further `settings` are named
    as the command's flags are, such as `rounds=20`. It returns the contents of `result.json`, and with `out` writes
    that and the page. It tries one defence after another, and does not resume.
    """
    trial, chosen = _settings(settings, task), choose_device(device)
    if not isinstance(seed, Integral) or seed < 0 or not 0 <= dice_loss <= 1:
        raise InputError(f"seed must be a whole number from 0, and dice_loss in 0..1, not {seed!r} and {dice_loss!r}.")
    folders = [Path(each) for each in ([clients] if isinstance(clients, str | Path) else clients)]
    if out:
        check_output(Path(out), "defend", folders)
    source, size, seed = str(priors) if isinstance(priors, str | Path) else None, trial.simulation.size, int(seed)
    require_priors(priors := read_priors(priors, size) if isinstance(priors, str | Path) else priors)
    shape = size or next(iter(priors.values())).shape
    roles = assign_roles([read_holding(folder, shape) for folder in folders], priors, size, seed)
    own = task or task_for(build_segmenter(trial.simulation.network, seed), roles.priors, trial.simulation.interface)
    notes = [*roles.notes, *check_recipe(own, min(len(each.examples) for each in roles.training), scoring=True)]
    texts, not_tried = ladder(
        [defences] if isinstance(defences, str) else defences, own.model,
        lambda: first_length(roles, trial.simulation, own, seed), bool(own.train), roles.can_cover,
    )  # fmt: skip
    for text in texts:
        roles.check(text, own.model)
        if own.train:
            parse_defence(text).check_beside_recipe()
    with staged(Path(out), marker="result.json", force=force) if out else nullcontext() as stage:
        points: list[dict[str, Any]] = []
        for text in texts:
            progress("Defences", len(points), len(texts))
            points.append(try_defence(roles, trial.updated({"defence": load_defence(text)}), own, seed, chosen))
        progress("Defences", len(texts), len(texts))
        result, names = advise(points, dice_loss, len(folders) == 1), list(map(str, folders))
        result |= {
            "points": [],
            "dice_loss": dice_loss,
            "not_tried": not_tried,
            "clients": [holding.label for holding in roles.training],
            "warnings": [*result["warnings"], *notes],
            "settings": trial.flat() | own.about | {"priors": source, "clients": names, "seed": seed},
            "apply": lines_to_apply(result["recommended"], source or "PRIORS", names, size),
        }
        if stage:
            for name, data in (defence_files(result, "") | {"result.json": json_bytes(result)}).items():
                (stage / name).write_bytes(data)
    return result
