"""`pyfedpriv attack` and `pyfedpriv demo`"""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import InputError
from ..settings import PRESETS, Experiment, Simulation
from . import display, options
from .simulate import refuse_network_flags

if TYPE_CHECKING:
    from torch import nn

    from ..data.masks import Priors
    from ..scoring.result import Result


@click.command()
@click.option(
    "--priors", "folder", type=options.PATH, metavar="DIR", required=True, help="A folder of masks per class."
)
@click.option("--run", type=options.PATH, metavar="DIR", help="A folder that `simulate` wrote.")
@click.option("--client", type=click.IntRange(min=0), help="Whose update to attack.  [default: 0]")
@click.option("--round", type=click.IntRange(min=1), help="Of which round.  [default: the last]")
@options.model
@click.option("--before", type=options.PATH, metavar="FILE", help="The weights that the client started from.")
@click.option("--after", type=options.PATH, metavar="FILE", help="The weights that it sent back.")
@click.option(
    "--method",
    type=click.Choice(["auto", "inversion"]),
    default="auto",
    expose_value=False,
    help="auto is the inversion.",
)
@options.preset
@options.out("audit")
@options.seed
@options.device
@options.force
@options.settings(Experiment().inversion)
@options.settings(Simulation())
def attack(
    folder: Path,
    run: Path | None,
    client: int | None,
    round: int | None,
    model: str | None,
    before: Path | None,
    after: Path | None,
    preset: str | None,
    out: Path,
    seed: int,
    device: str,
    force: bool,
    **values: Any,
) -> None:
    """Infer which class of priors one update was trained on.

    The update comes from --run, or from --model with --before and --after. With neither, the paper's experiment is
    simulated on the priors, and the flags from --images on describe that federation.
    """
    values = options.given(values)
    settings = Experiment().updated(PRESETS.get(preset or "", {}) | values)
    if (before or after) and (run or not (before and after and model)):
        raise InputError("Give either --run, or all of --model, --before and --after.")
    if before and (client is not None or round is not None):
        raise InputError("--before and --after hold one update. Leave out --client and --round.")
    if (run or before) and (names := [name for name in Simulation().flat() if name in values and name != "size"]):
        raise InputError(f"{options.flag(names[0])} describes a simulation, but an update is given. Leave it out.")
    if model:
        refuse_network_flags(values)

    from ..data.masks import read_priors
    from ..devices import choose_device
    from ..models import load_model

    priors, module = read_priors(folder), load_model(model, seed) if model else None
    common = {"seed": seed, "device": choose_device(device)}
    if run or before:
        priors = {name: masks.resized(values.get("size")) for name, masks in priors.items()}
    if run:
        job = partial(_attack_run, run, client or 0, round)
    elif before and after:
        job = partial(_attack_checkpoints, before, after)
    else:
        if round is not None and round > settings.simulation.training.rounds:
            raise InputError(f"There is no round {round} of {settings.simulation.training.rounds}. Raise --rounds.")
        settings = settings.updated(options.given({"rounds": round}))
        job = partial(_simulate_and_attack, client or 0)
    _publish(partial(job, module, priors, settings, **common), out, force, {"preset": preset, "model": model})


@click.command()
@options.out("demo")
@options.seed
@options.device
@options.force
def demo(out: Path, seed: int, device: str, force: bool) -> None:
    """Run the whole attack on made-up cells, with nothing to download."""
    from ..data.synthetic import synthetic_priors
    from ..devices import choose_device

    priors, settings = synthetic_priors(size=48, seed=seed), Experiment().updated({"images": 40, "per_class": 20})
    client = list(priors).index("metal")
    job = partial(_simulate_and_attack, client, None, priors, settings, seed=seed, device=choose_device(device))
    _publish(job, out, force, {})


def _attack_run(
    folder: Path,
    client: int,
    round: int | None,
    model: "nn.Module | None",
    priors: "Priors",
    settings: Experiment,
    **common: Any,
) -> "Result":
    from .. import audit
    from ..federated.runs import Run
    from ..scoring.metrics import held_classes

    run = Run(folder)
    task = run.task(model)
    update = run.update(task.model, client, round)
    held = run.held(update.clients)
    result = audit.attack(task, update, priors, settings.inversion, **common)
    return dataclasses.replace(result, held=held_classes(held, priors) or None) if held else result


def _attack_checkpoints(
    before: Path, after: Path, model: "nn.Module", priors: "Priors", settings: Experiment, **common: Any
) -> "Result":
    from .. import audit
    from ..task import Task
    from ..update import Update, read_checkpoint

    update = Update(read_checkpoint(before), read_checkpoint(after))
    update.check(model, str(before), str(after))
    task = Task(model, (1, *next(iter(priors.values())).shape))
    return audit.attack(task, update, priors, settings.inversion, **common)


def _simulate_and_attack(
    client: int, model: "nn.Module | None", priors: "Priors", settings: Experiment, **common: Any
) -> "Result":
    from ..experiment import attack_client, check_client, train_clients
    from ..plugins import load_function

    check_client(client, len(priors))
    for reference in filter(None, (settings.inversion.term, settings.inversion.attack)):
        load_function(reference)
    task, updates = train_clients(priors, settings.simulation, model=model, **common)
    return attack_client(task, updates[client], priors, settings, **common)


def _publish(job: Callable[..., "Result"], out: Path, force: bool, chosen: dict[str, Any]) -> None:
    from ..outputs import staged
    from ..report.attack import attack_files

    with staged(out, marker="result.json", force=force) as stage:
        with display.showing_progress() as progress:
            result = job(progress=progress)
        result = dataclasses.replace(result, settings=result.settings | chosen)
        for name, data in attack_files(result).items():
            (stage / name).write_bytes(data)
    _print(result)
    click.echo(f"Wrote result.json, reconstructions.png and scores.png to {out}")


def _print(result: "Result") -> None:
    found, verdicts = result.reconstruction, result.verdicts
    if result.update["simulated"]:
        click.echo("Simulated: a client for each class trained on half of its cells; the attack used the other half.")
    display.table(
        ["class", "priors", "mean Dice", "above pooled mean", "verdict"],
        [
            (name, len(scores), f"{scores.mean():.3f}", (scores > found.scores.mean()).sum(), verdicts[name])
            for name, scores in result.scores.items()
        ],
    )
    click.echo(result.summary + (" That is no sign of safety." if "present" not in verdicts.values() else ""))
    if result.held:
        figures = [f"{'AUC' if name == 'auc' else name} {value:.3f}" for name, value in (result.metrics or {}).items()]
        click.echo(
            f"Truth: the client held {', '.join(result.held)}" + (f" ({', '.join(figures)})." if figures else ".")
        )
    click.echo(f"Engine: {found.engine}" + (f", {found.iterations} iterations." if found.iterations else "."))
    for name, reason in found.passed_over.items():
        click.echo(f"  Not {name}: {reason}.")
