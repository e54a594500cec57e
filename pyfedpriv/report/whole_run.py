"""The page of a whole run: clients against rounds."""

from typing import Any

from ..audit.verdicts import MEANINGS
from ..core.output.folders import json_bytes
from .templates import render


def shown(cell: dict[str, Any] | None) -> list[str]:
    """The classes that are present in a round, or in pooled rounds, each with its share."""
    classes = cell["classes"] if cell else {}
    return [f"{name} {entry['share']:.2f}" for name, entry in classes.items() if entry["verdict"] == "present"]


def headline(result: dict[str, Any]) -> str:
    rows = result["clients"]
    if not (count := sum(bool(row["present"]) for row in rows)):
        return "The audit could not tell what any update was trained on"
    if len(rows) == 1:
        return "These updates give away what they were trained on"
    if count == len(rows):
        return f"Each of the {count} clients gives away what it trained on"
    gives = "gives away what it" if count == 1 else "give away what they"
    return f"{count} of {len(rows)} clients {gives} trained on. For the rest, the audit could not tell"


def whole_run_files(result: dict[str, Any], command: str | None) -> dict[str, bytes]:
    rounds = sorted({cell["round"] for row in result["clients"] for cell in row["rounds"]})
    values = {"headline": headline(result), "rounds": rounds, "shown": shown, "meanings": MEANINGS}
    page = render("whole_run.html", result=result, command=command, **values)
    return {"result.json": json_bytes(result), "report.html": page}
