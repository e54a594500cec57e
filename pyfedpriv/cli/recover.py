"""`pyfedpriv recover`"""

import dataclasses
from pathlib import Path
from typing import Any

import click

from ..core.errors import InputError
from ..defences import load_defence
from ..settings import Interface, Recovering
from ..settings.conflicts import refuse_sources
from . import options
from .printing import display


@click.command(
    cls=options.Command, settings=[Recovering(), Interface()], first="--model --before --after --count --size --truth"
)
@options.model
@click.option("--before", type=options.PATH, metavar="FILE", help="The weights that the client started from.")
@click.option("--after", type=options.PATH, metavar="FILE", help="The weights that it sent back.")
@click.option("--difference", type=options.PATH, metavar="FILE", help="In place of --after: after less before.")
@click.option("--gradient", type=options.PATH, metavar="FILE", help="In place of --after: the gradient that it sent.")
@click.option("--run", type=options.PATH, metavar="DIR", help="A folder that `simulate` or Flower wrote.")
@click.option("--client", type=click.IntRange(min=0), help="Whose update to read from it.  [default: 0]")
@click.option("--round", type=click.IntRange(min=1), help="Of which round.  [default: the last]")
@click.option("--count", type=click.IntRange(min=1), required=True, help="The number of images in the update.")
@click.option("--size", type=click.IntRange(min=1), metavar="PX", help="Their side. A run folder may know it.")
@click.option("--priors", type=options.PATH, metavar="DIR", help="Public examples by class. They are never needed.")
@click.option("--truth", type=options.PATH, metavar="DIR", help="The client's images, for the scores alone.")
@click.option("--others", type=options.PATH, metavar="DIR", help="Other pictures of that source, as their control.")
@click.option("--defence", "--defense", metavar="SPEC", multiple=True, help="What the client did before it sent.")
@options.common("recovered")
def recover(count: int, out: Path, seed: int, device: str, force: bool, **flags: Any) -> None:
    """Redraw a client's own images, and their masks, from one update.

    The update comes from --run, or from --model with --before and --after. The model is a segmenter or a classifier.
    """
    given = options.given(flags)
    refuse_sources(given, options.flag)
    if not given.keys() & {"run", "before"}:
        raise InputError("Give either --run, or all of --model, --before and --after (or --difference, or --gradient).")
    settings, interface = Recovering().updated(given), Interface().updated(given)
    defence = load_defence(flags["defence"])

    from ..audit.observed import read_priors
    from ..audit.recovery import recover as redraw
    from ..audit.recovery import task_of
    from ..core.output.folders import staged, write_files
    from ..federated.runs import Run
    from ..federated.updates import read_update
    from ..models import load_model
    from ..report.recovery import recovery_files, scores_table

    model, size = load_model(flags["model"], seed) if flags["model"] else None, flags["size"] and (flags["size"],) * 2
    if flags["run"]:
        run, client = Run(flags["run"], defence), flags["client"] or 0
        model, interface, size = run.model(model), run.interface(interface), size or run.mask_shape
        update = run.update(model, client, run.rounds(client, flags["round"], 1)[0])
    else:
        assert model is not None
        sent = {name: given[name] for name in ("after", "difference", "gradient") if name in given}
        update = read_update(model, flags["before"], **sent, defence=defence)
    if not size:
        raise InputError("Give the side of the client's images as --size.")
    priors = read_priors(flags["priors"], size) if flags["priors"] else None
    with staged(out, marker="result.json", force=force) as stage:
        with display.showing_progress() as progress:
            result = redraw(
                task_of(model, size, interface), update, count, priors=priors, truth=flags["truth"],
                others=flags["others"], seed=seed, device=device, progress=progress, **settings.flat(),
            )  # fmt: skip
        result = dataclasses.replace(result, settings=result.settings | {"model": flags["model"]})
        write_files(stage, recovery_files(result, options.command_line()))
    heading, *rows = scores_table(result)
    display.table(heading, rows)
    click.echo(f"{result.summary}\nWrote report.html and result.json to {out}")
    display.private_folder(out)
