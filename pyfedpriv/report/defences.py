"""What `defend` shows: leakage against quality, and a page for whoever must decide."""

import textwrap
from typing import Any

from matplotlib.figure import Figure

from ..defences import NONE
from ..defences.dpsgd import privacy_text
from ..studies.defending.advice import MEANINGS, least_dice
from ..studies.defending.costs import worst_loss
from ..studies.defending.lines import NEVER_TRIED, TITLES, described
from ..studies.defending.questions import HELD_BELOW
from .figures import drawing, png
from .templates import data_uri, render

_COLOURS = {"held": "#1b7f4b", "leaks": "#b3261e", "inconclusive": "#b07d00"}


def bounds(auc: dict[str, Any] | None) -> str:
    return "{auc:.2f} ({low:.2f} to {high:.2f})".format(**auc) if auc else ""


def answer(question: dict[str, Any]) -> str:
    """One question, and what stopped the observer from answering it."""
    verdicts, text = question["defences"], "Nothing that was tried held without ruining the model."
    sizes = {name: verdict["clients_needed"] for name, verdict in verdicts.items() if verdict.get("clients_needed")}
    if question["recommended"]:
        text = f"{question['recommended']} held against our attack, which is no proof of safety."
    elif not verdicts[NONE]["strongest"]:
        text = "Not tried."
    elif verdicts[NONE]["verdict"] != "leaks":
        text = "The attack did not succeed even without a defence, which is no sign of safety."
    return f"{question['asks']} {text}" + "".join(
        f" Under {name}, our attack could not tell among {size} clients." for name, size in sizes.items()
    )


def cells(row: dict[str, Any], result: dict[str, Any]) -> dict[str, str]:
    """One defence's line in a table."""
    trained, control = row["dice"] is not None, result["defences"][0]
    return {
        "defence": row["defence"],
        "verdict": row["verdict"],
        "strongest AUC": bounds(row["strongest"]),
        **{
            f"which {name}": question["defences"][row["defence"]]["verdict"]
            for name, question in result["questions"].items()
        },
        "wrong class named": "{wrong} of {audits}".format(**row["verdicts"]) if row["verdicts"] else "",
        "Dice": f"{row['dice']:.3f}" if trained else "",
        "worst figure": "{}: {:.3f} to {:.3f}".format(*worst_loss(row, control))
        if trained and row is not control
        else "",
        "model": "diverged" if row["diverged"] else "ruined" if row["ruins_model"] else "",
        "s a round": f"{row['round_seconds']:.2g}" if trained else "",
        "kB sent": f"{row['bytes'] / 1000:,.0f}" if trained else "",
    }


def trade_off(result: dict[str, Any]) -> bytes:
    """Settings are numbered as in the table. Those that would overlap share one label."""
    rows = [(number, row) for number, row in enumerate(result["defences"], 1) if row["strongest"]]
    control = rows[0][1]
    worst = least_dice(control, result["dice_loss"])
    shown = [row["dice"] for _, row in rows] + [worst] * bool(worst)
    left, right = min(shown), max(shown)
    margin = 0.1 * (right - left) + 0.005
    with drawing():
        figure = Figure((6.4, 3.8), layout="constrained")
        plot = figure.subplots()
        if worst:
            plot.axvspan(left - margin, worst, color="#f0f1f3")
            plot.text(worst, 0.31, "ruins the model  ", ha="right", color="#566070")
        plot.axhline(HELD_BELOW, color="#566070", linestyle="--", linewidth=0.8)
        plot.text(right + margin, HELD_BELOW - 0.01, "held: whole bar below", ha="right", va="top", color="#566070")
        labels: dict[tuple[float, float], list[str]] = {}
        for number, row in rows:
            x, (y, low, high) = row["dice"], (row["strongest"][key] for key in ("auc", "low", "high"))
            plot.errorbar(x, y, [[y - low], [high - y]], fmt="o", color=_COLOURS[row["verdict"]], linewidth=1)
            near = (place for place in labels if abs(place[0] - x) < 1.3 * margin and abs(place[1] - y) < 0.03)
            labels.setdefault(next(near, (x, y)), []).append(str(number))
        for place, numbers in labels.items():
            lines = textwrap.fill(", ".join(numbers), 14)
            plot.annotate(
                lines, place, (-5, 6), textcoords="offset points", ha="center" if len(numbers) > 1 else "right"
            )
        plot.set(xlim=(left - margin, right + margin), ylim=(0.3, 1.15))
        plot.set(xlabel="The model's Dice (higher is better)", ylabel="Strongest attack's AUC (0.5 is guessing)")
        return png(figure, 150)


def defence_files(result: dict[str, Any], command: str) -> dict[str, bytes]:
    picture = trade_off(result)
    helpers = {"answer": answer, "bounds": bounds, "cells": cells, "described": described, "privacy_text": privacy_text}
    page = render(
        "defences.html",
        result=result,
        picture=data_uri(picture),
        meanings=MEANINGS,
        never_tried=NEVER_TRIED,
        titles=TITLES,
        command=command,
        **helpers,
    )
    return {"trade-off.png": picture, "report.html": page}
