"""`pyfedpriv labels`"""

from pathlib import Path
from typing import Any

import click

from ..core.errors import InputError
from ..settings import Leak
from . import options
from .printing import display
from .train import data_option

_SHOWN = 10


@click.command(
    cls=options.Command,
    settings=[Leak()],
    first="--data --clients --classes-per-client --alpha --model --before --after --out",
)
@data_option
@options.model
@click.option("--before", type=options.PATH, metavar="FILE", help="The weights that a real client started from.")
@click.option("--after", type=options.PATH, metavar="FILE", help="The weights that it sent back.")
@options.common()
def labels(
    data: Path | None,
    model: str | None,
    before: Path | None,
    after: Path | None,
    out: Path,
    seed: int,
    device: str,
    force: bool,
    **values: Any,
) -> None:
    """Estimate which classes a classifier's clients hold, and in what shares.

    With --model, --before and --after it reads one real update, and --data only names the classes. Otherwise it
    simulates a fleet, and attacks what a FedLEx server sees and what a PPFLex server sees.
    """
    settings = Leak().updated(values := options.given(values))
    if (before or after) and not (before and after and model):
        raise InputError("To read an update, give all of --model, --before and --after.")
    if before and (unused := sorted(values.keys() - {"size"})):
        raise InputError(f"{options.flag(unused[0])} describes a simulation, but an update is given. Leave it out.")

    from ..core.devices import choose_device
    from ..core.output.folders import json_bytes, staged
    from ..data.folders import read_labelled
    from ..federated.updates import read_update
    from ..models import load_model
    from ..studies.labels import labels_of, measure_leak

    chosen, module = choose_device(device), load_model(model, seed) if model else None
    with staged(out, marker="result.json", force=force) as stage:
        if before and module is not None:
            update = read_update(module, before, after)
            result = labels_of(module, update, read_labelled(data, settings.size) if data else None, settings.size)
        else:
            labelled = read_labelled(data, settings.size)
            with display.showing_progress() as progress:
                result = measure_leak(labelled, settings, model=module, seed=seed, device=chosen, progress=progress)
        result["settings"] |= {"data": data and str(data), "model": model}
        (stage / "result.json").write_bytes(json_bytes(result))
    (_print_histogram if before else _print_leak)(result)
    click.echo(f"Wrote result.json to {out}")


def _print_histogram(result: dict[str, Any]) -> None:
    click.echo(f"The client's commonest class seems to be {result['dominant']}.")
    first = sorted(result["histogram"].items(), key=lambda item: -item[1])[:_SHOWN]
    display.table(["class", "share"], [[name, f"{share:.2f}"] for name, share in first if share >= 0.005])
    click.echo("These are the classes that it holds more of than the model expected. It may hold others too.")


def _print_leak(result: dict[str, Any]) -> None:
    click.echo(f"Share of {result['settings']['clients']} simulated clients whose commonest class is named:")
    names = ("forest", "direct", "histogram_error")
    display.table(
        ["server", "sees", "named by the forest", "named directly", "error"],
        [[view["server"], view["view"], *(f"{view[name]:.0%}" for name in names)] for view in result["views"]],
    )
    click.echo(
        f"A guess at the fleet's commonest class gets {result['commonest_class']:.0%}. The forest learns from clients "
        "whose classes it knows, and the direct attack needs none. The error is the share of a client's images that "
        "the direct attack puts in a wrong class."
    )
