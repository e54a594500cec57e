"""`pyfedpriv attack` and `pyfedpriv demo`"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..core.errors import InputError
from ..settings import PRESETS, Attack, Experiment, Simulation
from ..settings.conflicts import refuse_replaced, refuse_sources, refuse_unused
from ..settings.segmentation import METHODS
from . import options
from .printing import display
from .printing.findings import check_gate, gate, print_result

if TYPE_CHECKING:
    from torch import nn

    from ..audit.observed import Observed
    from ..audit.result import Result
    from ..data.candidates import Priors


@click.command(
    cls=options.Command, settings=[Attack(), Simulation()], first="--priors --model --before --after --train --run"
)
@options.priors
@click.option("--run", type=options.PATH, metavar="DIR", help="A folder that `simulate` or Flower wrote.")
@click.option(
    "--client",
    type=options.NumberOrAll(0),
    metavar="K|all",
    multiple=True,
    help="Whose update to attack. Repeat it for more, which share their simulations.  [default: 0]",
)
@click.option(
    "--round",
    type=options.NumberOrAll(1),
    metavar="R|all",
    help="Of which round. With all, here or for --client, one page shows the whole run.  [default: the last]",
)
@click.option(
    "--pool",
    type=click.IntRange(min=1),
    metavar="N",
    help="Combine N rounds of --run, for --single-cells or against noise.",
)
@click.option(
    "--participant",
    type=options.NumberOrFile(),
    metavar="K|FILE",
    help="Attack a mean as a client, who knows its own update: client K of --run, or the one that sent FILE.",
)
@click.option(
    "--participant-share",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="With a FILE there: that client's weight in the mean, which --after then holds.",
)
@options.model
@click.option("--before", type=options.PATH, metavar="FILE", help="The weights that the client started from.")
@click.option("--after", type=options.PATH, metavar="FILE", help="The weights that it sent back.")
@click.option("--difference", type=options.PATH, metavar="FILE", help="In place of --after: after less before.")
@click.option("--gradient", type=options.PATH, metavar="FILE", help="In place of --after: the gradient that it sent.")
@click.option(
    "--fail-if-present",
    is_flag=False,
    flag_value="",
    multiple=True,
    metavar="[CLASS]",
    help="Exit with 3 if any class, or this one, is present, and with 4 if the audit cannot tell.",
)
@options.preset
@options.common("audit")
def attack(
    folder: Path,
    run: Path | None,
    client: tuple[int | str, ...],
    round: int | str | None,
    pool: int | None,
    participant: int | Path | None,
    participant_share: float | None,
    model: str | None,
    before: Path | None,
    after: Path | None,
    difference: Path | None,
    gradient: Path | None,
    fail_if_present: tuple[str, ...],
    preset: str | None,
    out: Path,
    seed: int,
    device: str,
    force: bool,
    **values: Any,
) -> None:
    """Infer which class of priors one update was trained on.

    The update comes from --run, or from --model with --before and --after. With neither, the paper's experiment is
    simulated on the priors. Of the flags for simulated clients, --size applies to any update, and --defence
    declares what a real client applied.
    """
    values = options.given(values)
    settings = Experiment().updated(PRESETS.get(preset or "", {}) | values)
    sent = options.given({"after": after, "difference": difference, "gradient": gradient})
    own, participant = (participant, None) if isinstance(participant, Path) else (None, participant)
    if (own is None) != (participant_share is None) or (own and not after):
        raise InputError("Give --participant FILE with --participant-share, and the mean that came back as --after.")
    picks = {"client": client or None, "round": round, "pool": pool, "participant": participant}
    refuse_sources(options.given({"run": run, "model": model, "before": before} | sent | picks), options.flag)
    refuse_unused(values, model, run or before, options.flag)
    refuse_replaced(values, options.flag)

    from ..audit.observed import attack_observed, from_checkpoints, from_run
    from ..chips.masks import read_priors
    from ..core.devices import choose_device
    from ..federated.runs import Run
    from ..models import load_model

    size = values.get("size") if run or before else settings.simulation.size  # A preset's is for its simulation.
    priors, module = (
        read_priors(folder, size or (Run(run).mask_shape if run else None)),
        load_model(model, seed) if model else None,
    )
    check_gate(fail_if_present, priors)
    common: dict[str, Any] = {"seed": seed, "device": choose_device(device)}
    chosen = {"preset": preset, "model": model}
    clients = sorted({choice for choice in client or [0] if isinstance(choice, int)})
    interface, defence = settings.simulation.interface, values.get("defence")
    if run or before:
        priors = {name: masks.resized(size) for name, masks in priors.items()}
    if run and "all" in (*client, round):
        from .whole_run import Place, audit_run, chosen_places, for_each_update

        def read(place: Place) -> Iterator["Observed"]:
            first = place.clients[:1]
            return from_run(run, module, priors, interface, first, place.round, place.pool, participant, defence)

        places = chosen_places(Run(run), client or [0], round, pool)
        update_settings = for_each_update(settings.attack_alone(), values, places)
        job: Any = partial(attack_observed, model=module, priors=priors, settings=update_settings, **common)
        return gate(fail_if_present, [audit_run(places, read, job, settings.unmixing.false_alarms, out, force, chosen)])
    if isinstance(round, str):
        raise InputError("--round all reads a run folder. Give --run, from `simulate --keep N`.")
    if run:
        updates = from_run(run, module, priors, interface, clients, round, pool or 1, participant, defence)
        job = partial(attack_observed, updates, module, priors, settings.attack_alone())
    elif before and module is not None:
        update = from_checkpoints(module, settings, before, **sent)
        if own and participant_share:
            mine = from_checkpoints(module, settings, before, after=own).update.sent
            update = dataclasses.replace(update, update=update.update.less_own(mine, participant_share))
        job = partial(attack_observed, [update], module, priors, settings.attack_alone())
    else:
        if round is not None and round > settings.simulation.training.rounds:
            raise InputError(f"There is no round {round} of {settings.simulation.training.rounds}. Raise --rounds.")
        settings = settings.updated(options.given({"rounds": round}))
        everyone = list(range(len(priors)))
        job = partial(_simulate_and_attack, everyone if "all" in client else clients, module, priors, settings)
    results = _publish(partial(job, **common), out, force, chosen)
    gate(fail_if_present, [result.to_dict() for result in results])


@click.command()
@options.common("demo")
def demo(out: Path, seed: int, device: str, force: bool) -> None:
    """Run the whole attack on made-up cells, with nothing to download."""
    from ..chips.synthetic import synthetic_priors
    from ..core.devices import choose_device

    priors, settings = synthetic_priors(size=48, seed=seed), Experiment().updated({"images": 40})
    client = list(priors).index("metal")
    job = partial(_simulate_and_attack, [client], None, priors, settings, seed=seed, device=choose_device(device))
    _publish(job, out, force, {})


def _simulate_and_attack(
    clients: list[int], model: "nn.Module | None", priors: "Priors", settings: Experiment, **common: Any
) -> Iterator["Result"]:
    from ..attacks.unmixing.requirements import check_priors
    from ..core.plugins import load_function
    from ..data.images.pairs import check_pairs
    from ..shadow.method import load_method
    from ..studies.layers import attack_clients, check_client, train_clients

    check_client(max(clients), len(priors))
    check_priors(priors, settings, simulated=True)
    for reference in filter(None, (settings.inversion.term, settings.inversion.attack)):
        load_function(reference)
    if settings.method not in METHODS:
        load_method(settings.method)
    if settings.unmixing.imaging_from is not None:
        check_pairs(Path(settings.unmixing.imaging_from))
    task, updates = train_clients(priors, settings.simulation, model=model, **common)
    yield from attack_clients(task, [u for u in updates if set(u.clients) & set(clients)], priors, settings, **common)


def _publish(job: Callable[..., Iterator["Result"]], out: Path, force: bool, chosen: dict[str, Any]) -> list["Result"]:
    """Write and print the results, and return them. Several clients get a folder each."""
    from ..core.output.folders import staged, write_files
    from ..report.attack import attack_files

    with staged(out, marker="result.json", force=force) as stage:
        with display.showing_progress() as progress:
            results = [
                dataclasses.replace(result, settings=result.settings | chosen) for result in job(progress=progress)
            ]
        folders = [f"client-{result.update['clients'][0]}" if len(results) > 1 else "" for result in results]
        for folder, result in zip(folders, results, strict=True):
            write_files(stage / folder, attack_files(result, options.command_line()))
    for folder, result in zip(folders, results, strict=True):
        print_result(result)
        click.echo(f"Wrote report.html and result.json to {out / folder}")
        display.private_folder(out / folder)
    return results
