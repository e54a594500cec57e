"""`pyfedpriv train`"""

from functools import partial
from pathlib import Path
from typing import Any

import click

from ..core.errors import InputError
from ..settings import Fleet
from ..settings.conflicts import refuse_for_classifiers, refuse_replaced
from ..settings.interface import Interface
from . import options
from .printing import display

_SPLITTING = ("clients", "alpha", "validation", "split", "keep", "preset")
_SEEDED_NOISE = (
    "DP-SGD's noise followed the seed, in some rounds or all. Whoever knows the seed can take it out, so these weights "
    "have no guarantee. For one, train from the start without --seed."
)
data_option = click.option(
    "--data", type=options.PATH, help="An .npz file, class folders, GTSRB or BTSC.  [default: built-in made-up signs]"
)


def _fleet(values: dict[str, Any], folders: tuple[Path, ...]) -> Fleet:
    refuse_replaced(values, options.flag, fleet=True)
    if not folders:
        refuse_for_classifiers(values, options.flag)
    elif names := [name for name in _SPLITTING if name in values]:
        raise InputError(f"{options.flag(names[0])} splits --data, and each --client is one already. Leave it out.")
    return Fleet.of(values | ({"clients": len(folders)} if folders else {}))


@click.command(
    cls=options.Command,
    settings=[Fleet(), Interface()],
    first="--data --client --algorithm --clients --rounds --model --train --out",
)
@data_option
@click.option(
    "--client",
    "folders",
    type=options.PATH,
    metavar="DIR",
    multiple=True,
    help="Train a segmenter: a client's folder with images/ and masks/. Repeat it. --data is then one to score on.",
)
@options.model
@options.preset
@options.out()
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    help="Seeds every random choice.  [default: 0, with a defence's noise from the system]",
)
@options.device
@options.force
def train(
    data: Path | None,
    folders: tuple[Path, ...],
    model: str | None,
    out: Path,
    seed: int | None,
    device: str,
    force: bool,
    **values: Any,
) -> None:
    """Train a classifier or a segmenter on skewed clients. Repeat the command to resume after an interruption."""
    values = options.given(values)
    settings, interface = _fleet(values, folders), Interface().updated(values)
    secret, seed = seed is None, seed or 0

    from ..chips.holdings import read_holding
    from ..core.devices import choose_device
    from ..core.output.folders import json_bytes, staged
    from ..core.update import write_checkpoint
    from ..data.folders import read_labelled
    from ..defences.dpsgd import privacy_text
    from ..federated.fleet import train_fleet, train_workload
    from ..federated.resuming import PROGRESS
    from ..federated.workloads import segmentation
    from ..models import load_model
    from ..mpc.backends import NOTICES, check_backend
    from ..report.curves import curves_png

    check_backend(settings.secure)
    chosen, module = choose_device(device), load_model(model, seed) if model else None
    with staged(out, marker="result.json", force=force, resumes=PROGRESS) as stage:
        if (out / PROGRESS).exists() and not force:
            display.note(f"Found an unfinished training in {out}.")
        if folders:
            holdings = [read_holding(folder, settings.size) for folder in folders]
            test = read_holding(data, settings.size) if data else None
            job = partial(train_workload, segmentation(holdings, test, settings.size, module, interface, seed, chosen))
        else:
            job = partial(train_fleet, read_labelled(data, settings.size), model=module, recipe=interface.train)
        display.warn(*settings.warnings())
        with display.showing_progress() as progress:
            result, state = job(
                settings, seed=seed, device=chosen, saved=out / PROGRESS, afresh=force, secret=secret, progress=progress
            )
        if result["privacy"] and not result["secret_noise"]:
            result["privacy"] = None
            result["warnings"].append(_SEEDED_NOISE)
        display.warn(*(text for text in result["warnings"] if text not in settings.warnings()))
        result["settings"] |= {"data": data and str(data), "model": model}
        measure = "dice" if folders else "accuracy"
        curve = {entry["round"]: entry[measure] for entry in result["curve"]}
        write_checkpoint(state, stage / "model.safetensors")
        (stage / "accuracy.png").write_bytes(curves_png({settings.algorithm: curve}, measure))
        (stage / "result.json").write_bytes(json_bytes(result))
    (out / PROGRESS).unlink(missing_ok=True)
    if settings.algorithm == "ppflex":
        click.echo(NOTICES[settings.secure.backend])
    if result["privacy"]:
        click.echo(privacy_text(result["privacy"], secret=True))
    scored = result["scored_on"]
    click.echo(
        f"{settings.algorithm}, round {settings.rounds}: {measure} {result[measure]:.4f} on {scored['images']:,} "
        f"{scored['split']} images" + ("." if data or folders else " of the built-in signs.")
    )
    click.echo(f"Wrote result.json, accuracy.png and model.safetensors to {out}")
