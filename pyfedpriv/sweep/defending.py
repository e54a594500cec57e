"""The study of defences: a sweep with a point for each, and the advice that their results give together."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.devices import choose_device
from ..core.errors import ComputationError, InputError
from ..core.outputs import json_bytes, locked, read_versioned, write_together
from ..core.progress import Progress, silent
from ..report.defences import defence_files
from ..settings import Trial
from ..studies.defending import advice
from ..studies.defending.applying import lines_to_apply
from ..studies.defending.ladder import first_length, ladder
from . import driver, executors
from .jobs.base import Reader
from .jobs.defend import DefendJob
from .store import Store


def defend(
    priors: Path,
    out: Path,
    settings: Trial,
    *,
    dice_loss: float,
    clients: Sequence[Path] = (),
    defences: Sequence[str] = (),
    model: str | None = None,
    weights: Path | None = None,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    force: bool = False,
    command: str = "",
    progress: Progress = silent,
) -> dict[str, Any]:
    """Try each defence, write the report to `out`, and return the contents of `result.json`. A second call resumes.

    Without `defences` it tries the usual ones that fit the model. One that costs more Dice than `dice_loss` ruins the
    model. The report quotes `command` as the way to repeat it.
    """
    choose_device(device)
    sources = {"priors": str(priors), "clients": list(map(str, clients)), "model": model}
    named = sources | {"weights": weights and str(weights), "seed": seed}
    values, reader = dict(settings.flat().items() - Trial().flat().items()) | named, Reader(Path())
    plan, roles, module = DefendJob().prepare(values, reader)
    chosen, notes = ladder(
        defences,
        module,
        lambda: first_length(roles, settings.simulation, module, seed),
        "train" in plan.inputs,
        roles.can_cover,
    )

    def planned(texts: list[str]) -> driver.Sweep:
        return driver.plan_points("defend", [({"defence": text}, values | {"defence": text}) for text in texts], reader)

    sweep, marker = planned(chosen), out / "result.json"
    if marker.exists() and not (defences or force):  # It keeps its list, as the usual one changes with the release.
        stored = read_versioned(marker, advice.FORMAT)
        with suppress(InputError, KeyError, TypeError):
            earlier = planned([row["defence"] for row in stored["defences"]])
            sweep = earlier if [point.key for point in earlier.points] == stored["points"] else sweep
    about = {"points": [point.key for point in sweep.points], "dice_loss": dice_loss}
    with locked(out):
        store = Store(out)
        if marker.exists() and not force and not about.items() <= read_versioned(marker, advice.FORMAT).items():
            raise InputError(
                f"{out} holds the result for other settings. Give another --out, or --force to replace it; "
                "settings that are the same will not run again."
            )
        errors = driver.run_sweep(sweep, store, lambda: executors.Local(device, workers, 1), progress)
        for point in sweep.points:
            if point.key in errors:
                raise ComputationError(f"Under {point.label['defence']}: {errors[point.key]} The others are kept.")
        result = advice.advise([store.result(point.key) for point in sweep.points], dice_loss, len(clients) == 1)
        result |= about
        result |= {"not_tried": notes, "clients": [holding.label for holding in roles.training]}
        result["warnings"] += [*plan.notes, *store.warnings(point.key for point in sweep.points)]
        result["settings"] = settings.flat() | named
        result["apply"] = lines_to_apply(
            result["recommended"], str(priors), list(map(str, clients)), settings.simulation.size
        )
        pages = {out / name: data for name, data in defence_files(result, command).items()}
        write_together(pages | {marker: json_bytes(result)})
    return result
