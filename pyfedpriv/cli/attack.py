"""`pyfedpriv attack` and `pyfedpriv demo`"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..core.errors import InputError
from ..core.progress import Progress
from ..defences import Defence
from ..settings import PRESETS, Attack, Experiment, Interface, Simulation
from . import display, options
from .findings import print_result
from .simulate import refuse_network_flags

if TYPE_CHECKING:
    from torch import nn

    from ..audit.result import Result
    from ..core.update import Update
    from ..data.candidates import Priors


@click.command(cls=options.Command, settings=[Attack(), Simulation()], first="--priors --model --before --after --run")
@options.priors
@click.option("--run", type=options.PATH, metavar="DIR", help="A folder that `simulate` or Flower wrote.")
@click.option(
    "--client",
    type=click.IntRange(min=0),
    multiple=True,
    help="Whose update to attack. Repeat it for more, which share their simulations.  [default: 0]",
)
@click.option("--round", type=click.IntRange(min=1), help="Of which round.  [default: the last]")
@click.option(
    "--pool",
    type=click.IntRange(min=1),
    metavar="N",
    help="Combine N rounds of --run, for --single-cells or against noise.",
)
@click.option(
    "--participant",
    type=click.IntRange(min=0),
    metavar="K",
    help="Attack a secure mean as client K, who knows its own update.",
)
@options.model
@click.option("--before", type=options.PATH, metavar="FILE", help="The weights that the client started from.")
@click.option("--after", type=options.PATH, metavar="FILE", help="The weights that it sent back.")
@click.option("--difference", type=options.PATH, metavar="FILE", help="In place of --after: after less before.")
@click.option("--gradient", type=options.PATH, metavar="FILE", help="In place of --after: the gradient that it sent.")
@options.preset
@options.common("audit")
def attack(
    folder: Path,
    run: Path | None,
    client: tuple[int, ...],
    round: int | None,
    pool: int | None,
    participant: int | None,
    model: str | None,
    before: Path | None,
    after: Path | None,
    difference: Path | None,
    gradient: Path | None,
    preset: str | None,
    out: Path,
    seed: int,
    device: str,
    force: bool,
    **values: Any,
) -> None:
    """Infer which class of priors one update was trained on.

    The update comes from --run, or from --model with --before and --after. With neither, the paper's experiment is
    simulated on the priors. Of the flags for simulated clients, --size applies to any update.
    """
    values = options.given(values)
    settings = Experiment().updated(PRESETS.get(preset or "", {}) | values)
    sent = options.given({"after": after, "difference": difference, "gradient": gradient})
    if (before or sent) and (run or not (before and len(sent) == 1 and model)):
        raise InputError("Give either --run, or all of --model, --before and --after (or --difference, or --gradient).")
    if before and (client or round is not None):
        raise InputError("--before and --after hold one update. Leave out --client and --round.")
    declared = {"size", *Interface().flat(), *(["defence"] if before else [])}
    if (run or before) and (names := [name for name in Simulation().flat() if name in values.keys() - declared]):
        raise InputError(f"{options.flag(names[0])} describes a simulation, but an update is given. Leave it out.")
    if (pool or participant is not None) and not run:
        raise InputError(f"{'--pool' if pool else '--participant'} reads a run folder. Give --run.")
    if model:
        refuse_network_flags(values)

    from ..core.devices import choose_device
    from ..data.masks import read_priors
    from ..models import load_model

    priors, module = read_priors(folder, settings.simulation.size), load_model(model, seed) if model else None
    common = {"seed": seed, "device": choose_device(device)}
    clients = sorted(set(client or [0]))
    if run or before:
        priors = {name: masks.resized(values.get("size")) for name, masks in priors.items()}
    if run:
        job = partial(_attack_run, run, clients, round, pool or 1, participant)
    elif before:
        job = partial(_attack_checkpoints, before, *sent.popitem())
    else:
        if round is not None and round > settings.simulation.training.rounds:
            raise InputError(f"There is no round {round} of {settings.simulation.training.rounds}. Raise --rounds.")
        settings = settings.updated(options.given({"rounds": round}))
        job = partial(_simulate_and_attack, clients)
    _publish(partial(job, module, priors, settings, **common), out, force, {"preset": preset, "model": model})


@click.command()
@options.common("demo")
def demo(out: Path, seed: int, device: str, force: bool) -> None:
    """Run the whole attack on made-up cells, with nothing to download."""
    from ..core.devices import choose_device
    from ..data.synthetic import synthetic_priors

    priors, settings = synthetic_priors(size=48, seed=seed), Experiment().updated({"images": 40})
    client = list(priors).index("metal")
    job = partial(_simulate_and_attack, [client], None, priors, settings, seed=seed, device=choose_device(device))
    _publish(job, out, force, {})


def _attack_run(
    folder: Path,
    clients: list[int],
    round: int | None,
    pool: int,
    participant: int | None,
    model: "nn.Module | None",
    priors: "Priors",
    settings: Experiment,
    progress: Progress,
    **common: Any,
) -> Iterator["Result"]:
    from ..audit.observer import Observer
    from ..federated.runs import Run
    from ..models.tasks import task_for

    run = Run(folder)
    model, rounds = run.model(model), {client: run.rounds(client, round, pool) for client in clients}
    run.check_size(next(iter(priors.values())).shape)
    task = task_for(model, priors, run.interface(settings.simulation.interface))
    observer = Observer(task, priors, settings.attack_alone(), **common)

    def seen(client: int, round: int) -> "Update":
        update = run.update(task.model, client, round)
        return update if participant is None else run.less_own(update, participant)

    for client, (last, *others) in rounds.items():
        update, earlier = seen(client, last), map(partial(seen, client), others)
        if others and not (settings.unmixing.single_cells or Defence.parse(update.defence).changes_entries):
            raise InputError(
                "--pool helps with --single-cells, and against a defence that changes entries. Leave it out."
            )
        held = run.held(update.clients)
        yield observer.attack(update, earlier, progress=progress).beside(held, priors)
        if len(run.update(task.model, client, last).clients) > 1:
            return  # A secure mean is every client's update.


def _attack_checkpoints(
    before: Path, form: str, other: Path, model: "nn.Module", priors: "Priors", settings: Experiment, **common: Any
) -> Iterator["Result"]:
    from ..audit import observer as audit
    from ..federated.updates import read_update
    from ..models.tasks import task_for

    rate, defence = settings.inversion.assumed_rate, settings.simulation.training.defence
    update = read_update(model, before, **{form: other}, rate=rate, defence=defence)
    task = task_for(model, priors, settings.simulation.interface)
    yield audit.attack(task, update, priors, settings.attack_alone(), **common)


def _simulate_and_attack(
    clients: list[int], model: "nn.Module | None", priors: "Priors", settings: Experiment, **common: Any
) -> Iterator["Result"]:
    from ..attacks.unmixing.requirements import check_priors
    from ..core.plugins import load_function
    from ..experiments.layers import attack_clients, check_client, train_clients

    check_client(max(clients), len(priors))
    check_priors(priors, settings, simulated=True)
    for reference in filter(None, (settings.inversion.term, settings.inversion.attack)):
        load_function(reference)
    task, updates = train_clients(priors, settings.simulation, model=model, **common)
    yield from attack_clients(task, [u for u in updates if set(u.clients) & set(clients)], priors, settings, **common)


def _publish(job: Callable[..., Iterator["Result"]], out: Path, force: bool, chosen: dict[str, Any]) -> None:
    """Several clients get a folder each."""
    from ..core.outputs import staged
    from ..report.attack import attack_files, drop_old_pictures

    with staged(out, marker="result.json", force=force) as stage:
        with display.showing_progress() as progress:
            results = [dataclasses.replace(each, settings=each.settings | chosen) for each in job(progress=progress)]
        folders = [f"client-{each.update['clients'][0]}" if len(results) > 1 else "" for each in results]
        for folder, result in zip(folders, results, strict=True):
            (stage / folder).mkdir(exist_ok=True)
            for name, data in attack_files(result, options.command_line()).items():
                (stage / folder / name).write_bytes(data)
    for folder, result in zip(folders, results, strict=True):
        drop_old_pictures(result, out / folder)
        print_result(result)
        click.echo(f"Wrote report.html and result.json to {out / folder}")
