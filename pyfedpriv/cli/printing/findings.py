"""An attack's result on standard output, and in the exit status."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import click

from ...core.errors import InputError
from . import display

if TYPE_CHECKING:
    from ...audit.result import Result

_CELLS = 5
_TRIPPED, _COULD_NOT_TELL = 3, 4  # The exit statuses of a gate.


def _figures(metrics: dict[str, float] | None) -> str:
    labels = {"auc": "AUC", "cell_auc": "AUC", "tpr_at_1_percent": "true positives at 1% false ones"}
    return ", ".join(f"{labels.get(name, name)} {value:.3f}" for name, value in (metrics or {}).items())


def _row(name: str, entry: dict[str, Any], result: "Result", ranked: bool) -> dict[str, object]:
    row: dict[str, object] = {"class": name}
    if result.unmixed and ranked:
        row |= {"share": f"{entry['share']:.2f}", "interval": "{:.2f} to {:.2f}".format(*entry["interval"])}
    if (reconstruction := result.reconstruction) and not result.unmixed:  # Only then do the verdicts rest on these.
        row |= {"priors inverted": len(result.scores[name]), "mean Dice": f"{entry['score']:.3f}"}
        row |= {f"Dice of {picture}": f"{score:.3f}" for picture, score in entry["trivial_scores"].items()}
        row["above the mean of all"] = (result.scores[name] > reconstruction.scores.mean()).sum()
    bound = f" (below {entry['absent_means']:.2f} of this update)" if entry["verdict"] == "absent" else ""
    return row | {"verdict": entry["verdict"] + bound}


def print_result(result: "Result") -> None:
    from ...report.wording import about_cover, headline, is_ranked, layouts_table, subject

    data = result.to_dict()
    click.echo(f"{subject(data)}\n{headline(data)}.")
    if result.update["simulated"]:
        click.echo("Simulated: a client for each class trained on half of its cells; the attack used the other half.")
    rows = [_row(name, entry, result, is_ranked(data)) for name, entry in data["classes"].items()]
    display.table(list(rows[0]), [list(row.values()) for row in rows])
    if layouts := layouts_table(data):
        display.table(layouts[0], layouts[1:])
    caveat = (
        "A library that is not listed can pass for its neighbour." if "present" in result.verdicts.values() else None
    )
    click.echo(f"{result.summary} {caveat or 'That is no sign of safety.'}\nNext: {data['next_step']}")
    for warning in filter(None, [about_cover(data), *data["warnings"]]):
        click.echo(warning)
    if (unmixing := data["unmixing"]) and unmixing["replays"]:
        recipe = unmixing["guessed_recipe"] or data["settings"]["train"]
        click.echo(
            f"The verdicts rest on {unmixing['replays']} shadow rounds, in which simulated clients ran {recipe}."
        )
    if result.imaging:
        click.echo(
            f"The learnt microscope explains {max(result.imaging.explained, 0):.0%} of the variance in the images "
            "that were kept back to test it."
        )
    if result.held:
        click.echo(f"Truth: the client held {', '.join(result.held)}.")
    if result.metrics and not result.unmixed:
        click.echo(f"  The priors ranked by Dice: {_figures(result.metrics)}.")
    if cells := data["single_cells"]:
        click.echo(f"Likeliest cells of {cells['class']}: {', '.join(c['name'] for c in cells['cells'][:_CELLS])}.")
        if cells["cell_metrics"]:
            click.echo(f"  The cells against the truth: {_figures(cells['cell_metrics'])}.")
    if unmixing and unmixing["engine"]:
        _print_engine(f"the verdicts: {unmixing['engine']}", unmixing["engines_passed_over"])
    if reconstruction := result.reconstruction:
        iterations = f", {reconstruction.iterations} iterations" if reconstruction.iterations else ""
        _print_engine(f"the inversion: {reconstruction.engine}{iterations}", reconstruction.passed_over)


def _print_engine(what: str, passed_over: dict[str, str]) -> None:
    click.echo(f"Engine of {what}.")
    for name, reason in passed_over.items():
        click.echo(f"  Not {name}: {reason}.")


def check_gate(watched: Collection[str], classes: Collection[str]) -> None:
    """Refuse a misspelt class, at which the gate could never trip."""
    if unknown := [name for name in watched if name and name not in classes]:
        raise InputError(
            f"--fail-if-present names {unknown[0]!r}, which is no class. Choose from: {', '.join(classes)}."
        )


def gate(watched: Collection[str], results: Sequence[dict[str, Any]]) -> None:
    """Pass only if every result clears every watched class. The empty name watches every class.

    The `results` are the contents of `result.json`.
    """
    if not watched:
        return
    entries = [
        (name, entry)
        for result in results
        for name, entry in result["classes"].items()
        if name in watched or "" in watched
    ]
    if present := sorted({name for name, entry in entries if entry["verdict"] == "present"}):
        click.echo(f"The gate tripped. Present: {', '.join(present)}.")
        raise click.exceptions.Exit(_TRIPPED)
    if undecided := sorted({name for name, entry in entries if not entry["cleared"]}):
        click.echo(f"The gate could not tell, and so did not pass. Undecided: {', '.join(undecided)}.")
        raise click.exceptions.Exit(_COULD_NOT_TELL)
    click.echo(
        f"The gate passed: the audit could read what was sent, and no {'' if '' in watched else 'watched '}class stood "
        "out. That proves no safety, as a better informed observer may succeed."
    )
