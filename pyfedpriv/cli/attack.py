"""`pyfedpriv attack` and `pyfedpriv demo`"""

import dataclasses
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import InputError
from ..progress import Progress
from ..settings import PRESETS, Attack, Experiment, Simulation
from . import display, options
from .findings import print_result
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
@click.option(
    "--client",
    type=click.IntRange(min=0),
    multiple=True,
    help="Whose update to attack. Repeat it for more, which share their simulations.  [default: 0]",
)
@click.option("--round", type=click.IntRange(min=1), help="Of which round.  [default: the last]")
@click.option("--pool", type=click.IntRange(min=1), metavar="N", help="Combine N rounds of --run for --single-cells.")
@options.model
@click.option("--before", type=options.PATH, metavar="FILE", help="The weights that the client started from.")
@click.option("--after", type=options.PATH, metavar="FILE", help="The weights that it sent back.")
@options.preset
@options.out("audit")
@options.seed
@options.device
@options.force
@options.settings(Attack())
@options.settings(Simulation())
def attack(
    folder: Path,
    run: Path | None,
    client: tuple[int, ...],
    round: int | None,
    pool: int | None,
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
    if before and (client or round is not None):
        raise InputError("--before and --after hold one update. Leave out --client and --round.")
    if (run or before) and (names := [name for name in Simulation().flat() if name in values and name != "size"]):
        raise InputError(f"{options.flag(names[0])} describes a simulation, but an update is given. Leave it out.")
    if pool and not (run and settings.unmixing.single_cells):
        raise InputError("--pool combines rounds of a run for single cells. Give --run and --single-cells.")
    if model:
        refuse_network_flags(values)

    from ..data.masks import read_priors
    from ..devices import choose_device
    from ..models import load_model

    priors, module = read_priors(folder), load_model(model, seed) if model else None
    common = {"seed": seed, "device": choose_device(device)}
    clients = sorted(set(client or [0]))
    if run or before:
        priors = {name: masks.resized(values.get("size")) for name, masks in priors.items()}
    if run:
        job = partial(_attack_run, run, clients, round, pool or 1)
    elif before and after:
        job = partial(_attack_checkpoints, before, after)
    else:
        if round is not None and round > settings.simulation.training.rounds:
            raise InputError(f"There is no round {round} of {settings.simulation.training.rounds}. Raise --rounds.")
        settings = settings.updated(options.given({"rounds": round}))
        job = partial(_simulate_and_attack, clients)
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

    priors, settings = synthetic_priors(size=48, seed=seed), Experiment().updated({"images": 40})
    client = list(priors).index("metal")
    job = partial(_simulate_and_attack, [client], None, priors, settings, seed=seed, device=choose_device(device))
    _publish(job, out, force, {})


def _attack_run(
    folder: Path,
    clients: list[int],
    round: int | None,
    pool: int,
    model: "nn.Module | None",
    priors: "Priors",
    settings: Experiment,
    progress: Progress,
    **common: Any,
) -> Iterator["Result"]:
    from ..audit import Observer
    from ..federated.runs import Run

    run = Run(folder)
    task, rounds = run.task(model), {client: run.rounds(client, round, pool) for client in clients}
    observer = Observer(task, priors, settings.attack_alone(), **common)
    for client, (last, *others) in rounds.items():
        update, earlier = run.update(task.model, client, last), (run.update(task.model, client, n) for n in others)
        held = run.held(update.clients)
        yield observer.attack(update, earlier, progress=progress).beside(held, priors)


def _attack_checkpoints(
    before: Path, after: Path, model: "nn.Module", priors: "Priors", settings: Experiment, **common: Any
) -> Iterator["Result"]:
    from .. import audit
    from ..task import Task
    from ..update import Update, read_checkpoint

    update = Update(read_checkpoint(before), read_checkpoint(after))
    update.check(model, str(before), str(after))
    task = Task(model, (1, *next(iter(priors.values())).shape))
    yield audit.attack(task, update, priors, settings.attack_alone(), **common)


def _simulate_and_attack(
    clients: list[int], model: "nn.Module | None", priors: "Priors", settings: Experiment, **common: Any
) -> Iterator["Result"]:
    from ..attacks.unmixing.checkpoint import check_priors
    from ..experiment import attack_clients, check_client, train_clients
    from ..plugins import load_function

    check_client(max(clients), len(priors))
    check_priors(priors, settings, simulated=True)
    for reference in filter(None, (settings.inversion.term, settings.inversion.attack)):
        load_function(reference)
    task, updates = train_clients(priors, settings.simulation, model=model, **common)
    yield from attack_clients(task, [updates[client] for client in clients], priors, settings, **common)


def _command() -> str:
    """This command as it could be typed again, without where it wrote to."""
    context = click.get_current_context()
    words = ["pyfedpriv", str(context.command.name)]
    for option in context.command.params:
        value, flag = context.params[str(option.name)], option.opts[0]
        if option.name in ("out", "force") or value is None or (option.name, value) == ("device", "auto"):
            continue
        if isinstance(value, bool):
            words.append(flag if value else option.secondary_opts[0])
        else:
            words += [word for each in (value if option.multiple else [value]) for word in (flag, str(each))]
    return shlex.join([*words, "--out", "repeated"])


def _publish(job: Callable[..., Iterator["Result"]], out: Path, force: bool, chosen: dict[str, Any]) -> None:
    """Several clients get a folder each."""
    from ..outputs import staged
    from ..report.attack import PICTURES, attack_files

    with staged(out, marker="result.json", force=force) as stage:
        with display.showing_progress() as progress:
            results = [dataclasses.replace(each, settings=each.settings | chosen) for each in job(progress=progress)]
        folders = [f"client-{each.update['clients'][0]}" if len(results) > 1 else "" for each in results]
        for folder, result in zip(folders, results, strict=True):
            (stage / folder).mkdir(exist_ok=True)
            for name, data in attack_files(result, _command()).items():
                (stage / folder / name).write_bytes(data)
    for folder, result in zip(folders, results, strict=True):
        for name in () if result.reconstruction else PICTURES:
            (out / folder / name).unlink(missing_ok=True)  # Of the result that this one replaced.
        print_result(result)
        click.echo(f"Wrote report.html and result.json to {out / folder}")
