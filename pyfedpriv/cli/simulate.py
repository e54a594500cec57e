"""`pyfedpriv simulate`"""

from pathlib import Path
from typing import Any

import click

from ..core.errors import InputError
from ..defences import parse_defence
from ..settings import PRESETS, Simulation
from ..settings.conflicts import refuse_replaced, refuse_unused
from . import options
from .printing import display


@click.command(cls=options.Command, settings=[Simulation()], first="--client --out --rounds --defence --model --train")
@options.clients(required=True)
@click.option("--priors", type=options.PATH, metavar="DIR", help="For --defence cover: a folder for each public class.")
@click.option("--keep", type=click.IntRange(min=1), default=1, show_default=True, help="Keep this many last rounds.")
@options.model
@options.weights
@options.preset
@options.common()
def simulate(
    clients: tuple[Path, ...],
    priors: Path | None,
    out: Path,
    keep: int,
    model: str | None,
    weights: Path | None,
    preset: str | None,
    seed: int,
    device: str,
    force: bool,
    **values: Any,
) -> None:
    """Train a federation to segment SEM images, and save what an observer sees."""
    values = options.given(values)
    settings = Simulation().updated(PRESETS.get(preset or "", {}) | values)
    refuse_unused(values, model, spell=options.flag)
    refuse_replaced(values, options.flag)
    defence = parse_defence(settings.training.defence)
    if (defence.cover and not priors) or (priors and not defence.having("prepare_data")):
        raise InputError("--defence cover draws its public layouts from --priors. Give both, or neither.")

    from ..chips.holdings import read_holding
    from ..chips.masks import read_priors
    from ..core.devices import choose_device
    from ..core.output.folders import staged
    from ..data.images.files import size_text
    from ..defences.dpsgd import privacy_text
    from ..federated import runs, simulation
    from ..models import load_model

    holdings, last = [read_holding(folder, settings.size) for folder in clients], settings.training.rounds
    module, chosen = load_model(model, seed) if model else None, choose_device(device)
    module = simulation.starting_model(settings.network, module, weights, seed)
    public = read_priors(priors, settings.size or holdings[0].examples.shape) if priors else None
    with staged(out, marker=runs.MANIFEST, force=force) as stage, display.showing_progress() as progress:
        writer = runs.RunWriter(stage)
        simulated = simulation.simulate(
            holdings,
            settings,
            writer.add,
            rounds=range(last - keep + 1, last + 1),
            remember=writer.remember,
            model=module,
            priors=public,
            seed=seed,
            device=chosen,
            progress=progress,
        )
        writer.finish(simulated, None if model else settings.network)
    size = size_text(simulated.task.image_shape)
    rows = [(index, held.source, len(held.cells), size) for index, held in enumerate(simulated.truth.clients)]
    display.table(["client", "folder", "images", "pixels"], rows)
    for note in simulated.notes:
        display.note(f"Warning: {note}")
    if simulated.privacy:
        click.echo(privacy_text(simulated.privacy))
    click.echo(f"Trained to round {last}. Wrote {out}")
