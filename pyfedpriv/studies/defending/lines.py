"""The five sentences with which an assessment opens, and what it did not try. They hold none of the lab's data."""

from typing import Any

from ...audit.recovery_scores import NOT_RECOVERED
from ...defences import NONE, parse_defence
from .costs import worst_loss

Row = dict[str, Any]
TITLES = ("What leaks", "What to do", "What is left", "What it costs", "Whether to join")
_LEARNS = {
    "class": "which class of images you hold",
    "client": "which lab holds which class",
    "image": "which images you used",
}
NEVER_TRIED = (
    "A server or client that changes the weights in order to learn more, and an observer with better examples than the "
    "priors."
)


def described(defence: str) -> str:
    text = ", then ".join(step.described() for step in parse_defence(defence).steps) or "no defence: the control"
    return text[0].upper() + text[1:]


def _joined(parts: list[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _findings(row: Row, questions: dict[str, Any]) -> str:
    by_verdict: dict[str, list[str]] = {"leaks": [], "held": [], "inconclusive": []}
    for name, question in questions.items():
        by_verdict[question["defences"][row["defence"]]["verdict"]].append(_LEARNS[name])
    if redrawn := row.get("redrawn"):  # A short search that fails settles nothing.
        by_verdict["inconclusive" if redrawn["verdict"] == NOT_RECOVERED else "leaks"].append(
            "what your images look like"
        )
    openings = {
        "leaks": ("the other labs and the server can learn", "and"),
        "held": ("our attacks, which prove no safety, could not tell", "or"),
        "inconclusive": ("it is not settled whether an observer can learn", "or"),
    }
    parts = (f"{text} {_joined(by_verdict[key], word)}" for key, (text, word) in openings.items() if by_verdict[key])
    return "; ".join(parts)


def _whether_to_join(result: dict[str, Any]) -> str:
    if not (worth := result["worth_federating"]):
        return "Not known. No model was good enough to compare."
    answer = "No" if "gains nothing" in worth else "Yes" if result["recommended"] else "Only if you accept the leak"
    return f"{answer}. {worth}"


def five_lines(result: dict[str, Any]) -> list[str]:
    """What leaks, what to do, what is left then, what it costs, and whether to join."""
    rows = {row["defence"]: row for row in result["defences"]}
    control, chosen, questions = rows[NONE], rows.get(result["recommended"]), result["questions"]
    first = f"Without a defence, {_findings(control, questions)}."
    if not chosen:
        hopeful = [
            name
            for name, row in rows.items()
            if row["verdict"] == "inconclusive" and row.get("cut_short") and not row["ruins_model"]
        ]
        return [
            first,
            "Train alone, or only with partners who may know this, as no defence that was tried can be recommended."
            + (f" Time ran out on {_joined(hopeful, 'and')}, so first give more --minutes." if hopeful else ""),
            "If you join, assume that whoever sees your updates learns all of that.",
            "No cost is stated, as nothing is recommended.",
            _whether_to_join(result),
        ]
    name, before, after = worst_loss(chosen, control)
    cover = parse_defence(chosen["defence"]).cover
    at_home, unwatched = cover and chosen.get("at_home"), cover and not chosen.get("many_rounds")
    advice = described(chosen["defence"])
    return [
        first,
        f"If you join, have every lab use {chosen['defence']}: {advice[0].lower()}{advice[1:]}.",
        f"With that, {_findings(chosen, questions)}."
        + (" An observer who watches many rounds was not tried." if unwatched else ""),
        f"{'No figure falls. ' * (after >= before)}The worst change is in {name}, from {before:.3f} to {after:.3f}"
        f"{', after a few private rounds on your own pairs' if at_home else ''}.",
        _whether_to_join(result),
    ]


def left_untried(result: dict[str, Any]) -> list[str]:
    """The questions that went unasked of the control or of the recommended defence."""
    notes = []
    for row in (row for row in result["defences"] if row["defence"] in (NONE, result["recommended"])):
        defence, under = parse_defence(row["defence"]), f"under {row['defence']}"
        if not row.get("images"):
            notes.append(f"Telling single images {under}, as there are too few, or records cannot read this model.")
        if not row.get("redrawn") and not defence.secure:
            notes.append(f"Redrawing the images {under}. It takes more --minutes, and a round that recover can follow.")
        if defence.cover and not row.get("many_rounds"):
            reason = "Give more --minutes" if row.get("cut_short") else "That is for cover alone, with a --pool above 1"
            notes.append(f"Watching a client over ten rounds {under}. {reason}.")
    return notes
