"""An attack's result on standard output."""

from typing import TYPE_CHECKING, Any

import click

from . import display

if TYPE_CHECKING:
    from ..audit.result import Result

_CELLS = 5


def _figures(metrics: dict[str, float] | None) -> str:
    labels = {"auc": "AUC", "cell_auc": "AUC", "tpr_at_1_percent": "true positives at 1% false ones"}
    return ", ".join(f"{labels.get(name, name)} {value:.3f}" for name, value in (metrics or {}).items())


def _row(name: str, entry: dict[str, Any], result: "Result") -> dict[str, object]:
    row: dict[str, object] = {"class": name}
    if result.unmixed:
        row |= {"share": f"{entry['share']:.2f}", "interval": "{:.2f} to {:.2f}".format(*entry["interval"])}
    if found := result.reconstruction:
        row |= {"priors inverted": len(result.scores[name]), "mean Dice": f"{entry['score']:.3f}"}
        row |= {} if result.unmixed else {"above pooled mean": (result.scores[name] > found.scores.mean()).sum()}
    return row | {"verdict": entry["verdict"]}


def print_result(result: "Result") -> None:
    data, verdicts = result.to_dict(), result.verdicts.values()
    if result.update["simulated"]:
        click.echo("Simulated: a client for each class trained on half of its cells; the attack used the other half.")
    rows = [_row(name, entry, result) for name, entry in data["classes"].items()]
    display.table(list(rows[0]), [list(row.values()) for row in rows])
    caveat = "A library that is not listed can pass for its neighbour." if "present" in verdicts else None
    click.echo(f"{result.summary} {caveat or 'That is no sign of safety.'}")
    if "absent" in verdicts:
        click.echo("absent means a share below 0.10 of this update.")
    for warning in data["warnings"]:
        click.echo(warning)
    if unmixing := data["unmixing"]:
        fitted = (f"{name} {v if isinstance(v, str) else round(v, 2)}" for name, v in unmixing["fitted"].items())
        click.echo(f"Fitted: {', '.join(fitted)}.")
    if result.held:
        click.echo(f"Truth: the client held {', '.join(result.held)}.")
    if result.metrics:
        click.echo(f"  The priors ranked by Dice: {_figures(result.metrics)}.")
    if cells := data["single_cells"]:
        click.echo(f"Likeliest cells of {cells['class']}: {', '.join(c['name'] for c in cells['cells'][:_CELLS])}.")
        if cells["cell_metrics"]:
            click.echo(f"  The cells against the truth: {_figures(cells['cell_metrics'])}.")
    if found := result.reconstruction:
        click.echo(f"Engine: {found.engine}" + (f", {found.iterations} iterations." if found.iterations else "."))
        for name, reason in found.passed_over.items():
            click.echo(f"  Not {name}: {reason}.")
