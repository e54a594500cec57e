"""`pyfedpriv defend`"""

from pathlib import Path
from typing import Any

import click

from ..core.errors import ComputationError, InputError
from ..defences import CHOICES, tidied
from ..settings import Trial
from . import display, options
from .simulate import refuse_network_flags


@click.command(cls=options.Command, settings=[Trial()], without=["defence"], first="--priors --client --defence --out")
@options.priors
@options.clients(required=False)
@click.option(
    *options.spellings("defence"),
    "defences",
    metavar="SPEC",
    multiple=True,
    help=f"A setting to try: {CHOICES}, or several joined with +. Repeat it for more. A name alone tries several "
    "strengths.  [default: a ladder of all that fit the model]",
)
@click.option(
    "--dice-loss",
    type=click.FloatRange(0, 1),
    default=0.05,
    show_default=True,
    help="A defence that costs more Dice than this ruins the model.",
)
@options.model
@options.weights
@options.workers
@options.common()
def defend(
    folder: Path,
    clients: tuple[Path, ...],
    defences: tuple[str, ...],
    dice_loss: float,
    model: str | None,
    weights: Path | None,
    out: Path,
    workers: int | None,
    seed: int,
    device: str,
    force: bool,
    **values: Any,
) -> None:
    """Find which defence stops the attack on a federation, and what it costs. Repeat the command to resume.

    Without --client, there is a client for each class of priors.
    """
    values = options.given(values)
    settings = Trial().updated(values)
    for text in defences:
        tidied(text)
    if model:
        refuse_network_flags(values)

    from ..core.devices import choose_device
    from ..core.outputs import json_bytes, locked, read_versioned, write_together
    from ..experiments.defending import advice, ladder
    from ..report.defences import defence_files
    from ..sweep import driver, executors
    from ..sweep.jobs.base import Reader
    from ..sweep.jobs.defend import DefendJob
    from ..sweep.store import Store

    choose_device(device)
    files = {
        "priors": str(folder),
        "clients": list(map(str, clients)),
        "model": model,
        "weights": weights and str(weights),
    }
    values, reader = values | files | {"seed": seed}, Reader(Path())
    _, cast, module = DefendJob().prepare(values, reader)
    chosen, notes = ladder.ladder(
        defences, module, lambda: ladder.first_length(cast, settings.simulation, module, seed)
    )
    sweep = driver.plan_points("defend", [({"defence": text}, values | {"defence": text}) for text in chosen], reader)
    about = {"points": [point.key for point in sweep.points], "dice_loss": dice_loss}
    with locked(out):
        store, marker = Store(out), out / "result.json"
        if marker.exists() and not force and not about.items() <= read_versioned(marker, advice.FORMAT).items():
            raise InputError(
                f"{out} holds the result for other settings. Give another --out, or --force to replace it; "
                "settings that are the same will not run again."
            )
        with display.showing_progress() as progress:
            errors = driver.run_sweep(sweep, store, lambda: executors.Local(device, workers, 1), progress)
        for point in sweep.points:
            if point.key in errors:
                raise ComputationError(f"Under {point.label['defence']}: {errors[point.key]} The others are kept.")
        result = advice.advise([store.result(point.key) for point in sweep.points], dice_loss) | about
        result |= {"not_tried": notes, "clients": [holding.label for holding in cast.training]}
        result["settings"] = settings.flat() | files | {"seed": seed}
        pages = {out / name: data for name, data in defence_files(result, options.command_line()).items()}
        write_together(pages | {marker: json_bytes(result)})
    _print(result)
    click.echo(f"Wrote report.html and result.json to {out}")


def _print(result: dict[str, Any]) -> None:
    from ..defences.dpsgd import privacy_text
    from ..report.defences import cells

    rows = [cells(row) for row in result["defences"]]
    display.table(list(rows[0]), [list(row.values()) for row in rows])
    for row in result["defences"]:
        if row["privacy"]:
            click.echo(f"{row['defence']}: {privacy_text(row['privacy'])}")
    for note in result["not_tried"]:
        click.echo(f"Not tried: {note}")
    click.echo(f"{result['summary']} {result['action']}")
