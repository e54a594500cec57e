"""The three questions that an observer may ask, and how each defence does on each.

A defence that leaks the class may still do its own job: DP-SGD hides single images, and secure aggregation hides who
sent what.
"""

from typing import Any

HELD_BELOW = 0.65
LEAKS_ABOVE = 0.55
ASKS = {
    "class": "Which class does the update hold?",
    "client": "Which client holds that class?",
    "image": "Was this image in the client's data?",
}
_SAME_DICE = 0.01

Point = dict[str, Any]
Aucs = dict[str, dict[str, float]]


def aucs_for(point: Point, question: str | None = None) -> Aucs:
    """The attacks that bear on a question, by name. Without one, those on the class and the client together.

    Without secure aggregation the server knows who sent an update, so its class also answers which client has that.
    """
    if question == "image":
        return {"records": point["images"]} if point.get("images") else {}
    if question and point.get("by_clients"):
        return {name: auc for name, auc in point["attacks"].items() if (name == "which") == (question == "client")}
    # Few clients are watched for many rounds: enough to show a leak, but not to rule one out.
    watched = point.get("many_rounds")
    return point["attacks"] | ({"pooled": watched} if watched and watched["low"] > LEAKS_ABOVE else {})


def leaks(point: Point, question: str | None = None) -> bool:
    return any(auc["low"] > LEAKS_ABOVE for auc in aucs_for(point, question).values())


def bounded(point: Point, question: str | None = None) -> bool:
    aucs = aucs_for(point, question).values()
    return bool(aucs) and all(auc["high"] < HELD_BELOW for auc in aucs)


def judged(point: Point, control: Point, question: str | None = None) -> dict[str, Any]:
    """The verdict, and the strongest attack. A defence holds only where the undefended control did not."""
    aucs, inside = aucs_for(point, question), bounded(point, question)
    held = inside and leaks(control, question) and not bounded(control, question)
    name = max(aucs, key=lambda name: aucs[name]["auc"], default=None)
    return {
        "verdict": "held" if held else "leaks" if leaks(point, question) and not inside else "inconclusive",
        "strongest": name and {"attack": name, **aucs[name]},
    }


def cheapest(rows: list[Point]) -> Point | None:
    """The one with the best Dice or, if nearly tied, the fewest bytes."""
    top = max((row["dice"] for row in rows), default=0)
    near = [row for row in rows if row["dice"] >= top - _SAME_DICE]
    return min(near, key=lambda row: (row["bytes"], -row["dice"]), default=None)


def clients_needed(point: Point) -> int | None:
    """The smallest federation tried in which secure aggregation hid who holds a class."""
    sizes = point.get("by_clients") or []
    return min(
        (row["clients"] for row in sizes if row["attacks"].get("which", {}).get("high", 1) < HELD_BELOW), default=None
    )


def answers(rows: list[Point], control: Point, usable: list[Point]) -> dict[str, Any]:
    """For each question: every defence's verdict, and the cheapest of the `usable` ones that held."""
    by_question: dict[str, Any] = {}
    for question, asks in ASKS.items():
        verdicts = {row["defence"]: judged(row, control, question) for row in rows}
        best = cheapest([row for row in usable if verdicts[row["defence"]]["verdict"] == "held"])
        by_question[question] = {"asks": asks, "recommended": best and best["defence"], "defences": verdicts}
    for row in rows:
        by_question["client"]["defences"][row["defence"]]["clients_needed"] = clients_needed(row)
    return by_question
