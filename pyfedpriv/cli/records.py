"""`pyfedpriv records`"""

import dataclasses
from pathlib import Path
from typing import Any

import click

from ..core.errors import InputError
from ..defences import load_defence
from ..settings import Experiment, Interface
from ..settings.conflicts import refuse_sources
from . import options
from .printing import display

_SHOWN = 5


@click.command(
    cls=options.Command, settings=[Interface()], first="--candidates --model --before --after --run --train --members"
)
@click.option(
    "--candidates",
    "folder",
    type=options.PATH,
    metavar="DIR",
    required=True,
    help="The images to ask about: in images/ and masks/, or in a folder for each class. Subfolders are groups.",
)
@click.option("--members", type=options.PATH, metavar="FILE", help="Those that the client held, for the metrics alone.")
@options.model
@click.option("--before", type=options.PATH, metavar="FILE", multiple=True, help="The weights that a round began with.")
@click.option(
    "--after", type=options.PATH, metavar="FILE", multiple=True, help="Those sent. Repeat both for more rounds."
)
@click.option("--run", type=options.PATH, metavar="DIR", help="A folder that `simulate` or Flower wrote.")
@click.option("--client", type=click.IntRange(min=0), help="Whose updates to read from it.  [default: 0]")
@click.option("--round", type=options.NumberOrAll(1), metavar="R|all", help="Of which round.  [default: all]")
@click.option(
    "--size", type=click.IntRange(8), help="Cut a segmenter's images, or resize a classifier's, to this side."
)
@click.option("--client-size", type=int, metavar="N", help="Images that the client holds.  [default: 100]")
@click.option("--defence", "--defense", metavar="SPEC", multiple=True, help="What the client did before it sent.")
@options.common("records")
def records(
    folder: Path,
    members: Path | None,
    model: str | None,
    before: tuple[Path, ...],
    after: tuple[Path, ...],
    run: Path | None,
    client: int | None,
    round: int | str | None,
    size: int | None,
    client_size: int | None,
    defence: tuple[str, ...],
    out: Path,
    seed: int,
    device: str,
    force: bool,
    **values: Any,
) -> None:
    """Score each candidate image by how likely it is that a client trained on it.

    The updates come from --run, or from --model with --before and --after. The model is a segmenter or a classifier.
    """
    given = {"run": run, "model": model, "before": before or None, "after": after or None}
    refuse_sources(options.given(given | {"client": client, "round": round}), options.flag)
    if len(before) != len(after) or not (run or before):
        raise InputError("Give either --run, or --model with one --after for each --before.")
    interface = Experiment().updated(options.given(values | {"client_size": client_size})).simulation.interface
    declared = load_defence(defence)

    from ..audit.records import read_candidates
    from ..audit.records import records as score
    from ..core.output.folders import staged, write_files
    from ..federated.runs import Run
    from ..federated.updates import read_update
    from ..models import load_model
    from ..models.tasks import task_for_examples
    from ..report.records import findings, headline, records_files, share_text

    module, kept = load_model(model, seed) if model else None, Run(run, declared) if run else None
    if kept:
        module, interface = kept.model(module), kept.interface(interface)
        updates: Any = kept.updates(module, client or 0, round if isinstance(round, int) else None)
    else:
        assert module is not None
        updates = [read_update(module, *pair, defence=declared) for pair in zip(before, after, strict=True)]
    candidates = read_candidates(folder, module, size or (kept.mask_shape if kept else None))
    task = task_for_examples(module, candidates, interface)
    if kept:
        kept.check_size(task.image_shape[1:])
    with staged(out, marker="result.json", force=force) as stage:
        with display.showing_progress() as progress:
            result = score(
                task, updates, candidates, members=members, client_size=client_size, seed=seed, device=device,
                progress=progress,
            )  # fmt: skip
        result = dataclasses.replace(result, settings=result.settings | {"model": model, "candidates": str(folder)})
        write_files(stage, records_files(result, options.command_line()))
    data = result.to_dict()
    click.echo(f"{headline(data)}.")
    for title, text in findings(data["metrics"]).items() if data["metrics"] else ():
        click.echo(f"{title}: {text}")
    first = sorted(data["records"], key=lambda record: -record["score"])[:_SHOWN]
    display.table(["likeliest images", "score"], [[Path(e["folder"], e["name"]), f"{e['score']:.1f}"] for e in first])
    click.echo("A higher score makes an image likelier. It is a ranking, and a low score does not clear an image.")
    if groups := list(result.groups.items())[:_SHOWN]:
        rows = [[name, share_text(share)] for name, share in groups]
        display.table(["folder or large image", "share of the update"], rows)
    display.warn(*result.warnings)
    click.echo(f"Wrote report.html and result.json to {out}")
    display.private_folder(out)
