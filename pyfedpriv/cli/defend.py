"""`pyfedpriv defend`"""

from pathlib import Path
from typing import Any

import click

from ..defences import CHOICES, load_defence
from ..settings import Trial
from ..settings.conflicts import refuse_replaced, refuse_unused
from . import options
from .printing import display

# The page has more.
_COLUMNS = ("defence", "verdict", "strongest AUC", "which client", "which image", "wrong class named", "Dice", "model")


@click.command(
    cls=options.Command,
    settings=[Trial()],
    without=["defence"],
    first="--priors --client --model --train --minutes --out",
)
@options.priors
@options.clients(required=False)
@click.option(
    *options.spellings("defence"),
    "defences",
    metavar="SPEC",
    multiple=True,
    help=f"A setting to try: {CHOICES}, or several joined with +. Repeat it for more. A name alone tries several "
    "strengths.  [default: cover, noise, secure, topk and dpsgd]",
)
@click.option(
    "--dice-loss",
    type=click.FloatRange(0, 1),
    default=0.05,
    show_default=True,
    help="A defence that costs any label more Dice than this, or as much of --metric, ruins the model.",
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, 100_000, min_open=True),
    default=10,
    show_default=True,
    help="The budget. Most of it goes to the defences whose verdict is still open.",
)
@options.model
@options.weights
@options.workers
@options.common()
def defend(folder: Path, **flags: Any) -> None:
    """Assess a federation: what others learn, what stops it, and whether to join.

    Repeat the command to resume. With one --client, the others are drawn from the priors. With none, there is a
    client for each class.
    """
    values = options.given({name: flags.pop(name, None) for name in Trial().flat()})
    settings = Trial().updated(values)
    defences = flags["defences"]
    for text in defences:
        load_defence(text)
    refuse_unused(values, flags["model"], spell=options.flag)
    refuse_replaced(values, options.flag)

    from ..sweep import executors
    from ..sweep.defending import compare_defences

    workers = len(executors.local_devices(flags["device"], flags["workers"], 1))
    inputs = {
        "priors": str(folder),
        "clients": list(map(str, flags["clients"])),
        "model": flags["model"],
        "weights": flags["weights"] and str(flags["weights"]),
        "seed": flags["seed"],
    }
    with display.showing_progress() as progress:
        result = compare_defences(
            settings,
            inputs,
            defences,
            flags["out"],
            lambda: executors.Local(flags["device"], flags["workers"], 1),
            dice_loss=flags["dice_loss"],
            minutes=flags["minutes"],
            workers=workers,
            announce=display.note,
            force=flags["force"],
            command=options.command_line(),
            progress=progress,
        )
    _print(result)
    click.echo(f"Wrote report.html and result.json to {flags['out']}")


def _print(result: dict[str, Any]) -> None:
    from ..defences.dpsgd import privacy_text
    from ..report.defences import answer, cells
    from ..studies.defending.lines import TITLES

    rows = [cells(row, result) for row in result["defences"]]
    columns = [name for name in _COLUMNS if any(row.get(name) for row in rows)]
    display.table(columns, [[row[name] for name in columns] for row in rows])
    for row in result["defences"]:
        if row["privacy"]:
            click.echo(f"{row['defence']}: {privacy_text(row['privacy'])}")
    for note in result["warnings"]:
        display.note(f"Note: {note}")
    for note in result["not_tried"]:
        click.echo(f"Not tried: {note}")
    for line in filter(None, map(answer, result["questions"].values())):
        click.echo(line)
    click.echo("\n".join([f"{result['summary']} {result['action']}", *result["apply"], ""]))
    for title, line in zip(TITLES, result["lines"], strict=True):
        click.echo(f"{title}: {line}")
