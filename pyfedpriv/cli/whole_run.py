"""`attack --client all --round all`: many updates of a run, each kept as soon as it is audited."""

import dataclasses
import json
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from ..audit.observed import Observed
from ..audit.result import Result
from ..audit.whole_run import Audit, Place, drowned, rates, whole_run
from ..core.errors import InputError
from ..core.output.folders import staged, write_files, write_together
from ..core.output.written import PRIVATE
from ..core.references import locate
from ..core.release import release
from ..core.seeds import digest
from ..federated.runs import Run
from ..report.attack import attack_files
from ..report.whole_run import headline, shown, whole_run_files
from ..settings import Attack, Inversion
from ..settings.interface import names_code
from . import options
from .printing import display

_UNFINISHED = ".pyfedpriv.unfinished"


def chosen_places(run: Run, clients: Collection[int | str], round: int | str | None, pool: int | None) -> list[Place]:
    """Round by round, as the updates of one round share their simulations."""
    if pool and pool > 1:
        raise InputError("--pool is for single clients. Leave it out: --round all pools each client's rounds.")
    kept, numbers = run.kept(), [client for client in clients if isinstance(client, int)]
    last = run.last_round if round is None else round
    places = [Place(*pair) for pair in kept if last in ("all", pair[0])]
    for client in numbers if places else [0]:
        if not any(client in place.clients for place in places):
            run.rounds(client, last if isinstance(last, int) else None)  # It says what the run has instead.
    return [place for place in places if "all" in clients or set(numbers) & set(place.clients)]


def for_each_update(settings: Attack, given: Collection[str], places: list[Place]) -> Attack:
    """The false alarms are divided. Reconstructions decide no verdict, so they are made only if they are asked for."""
    if settings.method == "inversion":
        raise InputError("The inversion's verdicts are not calibrated, as a whole run needs. Give --method unmix.")
    asked = {"method", *Inversion().flat()} - {"memory"}
    rate, _ = rates(places, settings.unmixing.false_alarms)
    return settings.updated({"false_alarms": rate} | ({"method": "unmix"} if asked.isdisjoint(given) else {}))


def _key(command: str) -> str:
    """It changes with the command, with our code, and with any file that the command names."""
    given = click.get_current_context().params
    named, out = (
        [Path(given[name]) for name in ("folder", "run", "imaging_from") if given[name]],
        given["out"].resolve(),
    )
    named += [
        locate(given[name]).file for name in ("model", "loss", "train", "term", "attack") if names_code(given.get(name))
    ]
    files = sorted(file for path in named for file in [path, *path.resolve().rglob("*")] if file.is_file())
    stats = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if out not in file.parents]
    return digest(command, release(), stats)[:16]


def audit_run(
    places: list[Place],
    read: Callable[[Place], Iterable[Observed]],
    attack: Callable[..., Iterator[Result]],
    false_alarms: float,
    out: Path,
    force: bool,
    chosen: dict[str, Any],
) -> dict[str, Any]:
    """Write and print the result, and return the contents of its `result.json`. The same command resumes.

    Finished audits wait in a hidden folder, so an earlier result stays whole until the last one is done.
    """
    command, audits = options.command_line(), dict[Place, Audit]()
    waiting = out / _UNFINISHED / _key(command)

    def audit(wanted: list[Place]) -> None:
        left = [place for place in wanted if not (waiting / place.folder / "result.json").exists()]
        if len(left) < len(wanted):
            display.note(f"Resuming: {len(wanted) - len(left)} of {len(wanted)} updates were audited earlier.")
        results = attack(observed for place in left for observed in read(place))
        for done, place in enumerate(left, len(wanted) - len(left)):
            progress("Auditing updates", done, len(wanted))
            result = next(results)
            files = attack_files(dataclasses.replace(result, settings=result.settings | chosen), command)
            order = sorted(files, key=lambda name: name == "result.json")  # It marks the audit as finished.
            write_together({waiting / place.folder / name: files[name] for name in order})
        audits.update({place: json.loads((waiting / place.folder / "result.json").read_bytes()) for place in wanted})

    with staged(out, marker="result.json", force=force) as stage, display.showing_progress() as progress:
        audit(places)
        audit(drowned(audits))
        progress("Auditing updates", len(places), len(places))
        shutil.copytree(waiting, stage, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        write_files(stage, whole_run_files(summary := whole_run(audits, false_alarms), command))
    shutil.rmtree(out / _UNFINISHED)
    click.echo(f"{headline(summary)}. {summary['summary']}")
    display.table(
        ["updates of", "present", "in rounds", "pooled"],
        [
            [
                row["name"].replace("-", " "),
                ", ".join(row["present"]) or "could not tell",
                f"{sum(bool(shown(cell)) for cell in row['rounds'])} of {len(row['rounds'])}",
                ", ".join(shown(row["pooled"])),
            ]
            for row in summary["clients"]
        ],
    )
    display.warn(*summary["warnings"])
    click.echo(f"Wrote report.html and result.json to {out}, and a report for each update in its folders")
    if any(out.glob(f"*/*/{PRIVATE}")):
        click.echo(f"Pictures that come from your data are in their {PRIVATE}/. Leave those out of what you forward.")
    return summary
