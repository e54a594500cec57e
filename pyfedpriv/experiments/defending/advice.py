"""From the trials of several defences to a verdict on each, and one recommendation."""

from typing import Any

from ...defences import NONE

FORMAT = 1
HELD_BELOW = 0.65
LEAKS_ABOVE = 0.55
_SAME_DICE = 0.01
_LEARNT = 0.1  # Of the way from marking every pixel to a Dice of 1. Short of that, Dice scores differ by chance.
_MOST_WRONG = 0.05  # Of the audits: the rate of false alarms that verdicts are calibrated for.

MEANINGS = {
    "held": f"The 95% upper bound on every attack's AUC is below {HELD_BELOW}, and the undefended control leaked. "
    "That is no proof of safety: a stronger attack, or one that watches more rounds, may succeed.",
    "leaks": f"It did not hold, and the 95% lower bound on an attack's AUC is above {LEAKS_ABOVE}.",
    "inconclusive": "The trials show neither.",
}


def _leaks(point: dict[str, Any]) -> bool:
    return any(attack["low"] > LEAKS_ABOVE for attack in point["attacks"].values())


def _bounded(point: dict[str, Any]) -> bool:
    return bool(point["attacks"]) and all(attack["high"] < HELD_BELOW for attack in point["attacks"].values())


def _has_learnt(control: dict[str, Any]) -> bool:
    return control["dice"] > control["trivial_dice"] + _LEARNT * (1 - control["trivial_dice"])


def least_dice(control: dict[str, Any], dice_loss: float) -> float:
    """The Dice score below which a defence has ruined the model. One that has learnt nothing cannot be ruined."""
    return max(control["dice"] - dice_loss, control["trivial_dice"]) if _has_learnt(control) else 0.0


def _false_alarms(rows: list[dict[str, Any]]) -> list[str]:
    """A warning if, under any defence, the adapted attack named a wrong class more often than it should."""
    counts = {row["defence"]: row["verdicts"] for row in rows if row.get("verdicts")}
    cases = [
        f"{own['wrong']} of {own['audits']} audits under {defence} (and the right one in {own['right']})"
        for defence, own in counts.items()
        if own["wrong"] > _MOST_WRONG * own["audits"]
    ]
    text = (
        f"The adapted attack named a wrong class in {'; '.join(cases)}. That is above {_MOST_WRONG:.0%}, so do not "
        "trust the classes that it names, and a better informed observer may beat its AUCs. The priors may be unlike "
        "the clients' images: give real pairs as priors."
    )
    return [text] if cases else []


def _judged(point: dict[str, Any], control: dict[str, Any], dice_loss: float) -> dict[str, Any]:
    held = _bounded(point) and _leaks(control) and not _bounded(control)
    name = max(point["attacks"], key=lambda name: point["attacks"][name]["auc"], default=None)
    worst = least_dice(control, dice_loss)
    return {key: value for key, value in point.items() if key not in ("format", "settings")} | {
        "verdict": "held" if held else "leaks" if _leaks(point) and not _bounded(point) else "inconclusive",
        "strongest": name and {"attack": name, **point["attacks"][name]},
        "ruins_model": point is not control and (bool(point["diverged"]) or point["dice"] < worst),
    }


def advise(points: list[dict[str, Any]], dice_loss: float) -> dict[str, Any]:
    """Judge each defence, and recommend one that held: with the best Dice or, if nearly tied, the fewest bytes."""
    control = next(point for point in points if point["defence"] == NONE)
    rows = [_judged(point, control, dice_loss) for point in points]
    held = [row for row in rows if row["verdict"] == "held"]
    usable, best = [row for row in held if not row["ruins_model"]], None
    if not _has_learnt(control):
        summary = "No recommendation: the model has learnt nothing yet. Even undefended, it has not learnt to segment."
        action = (
            f"Its Dice is {control['dice']:.3f}, and marking every pixel gives {control['trivial_dice']:.3f}. Train "
            "for more rounds, or start from trained weights, and run this again."
        )
    elif not _leaks(control) or _bounded(control):
        summary = "No recommendation: the attacks did not succeed even without a defence, so no defence was tested."
        action = "That is no sign of safety. Check that the priors are like the clients' images, or run more trials."
    elif usable:
        top = max(row["dice"] for row in usable)
        best = min((row for row in usable if row["dice"] >= top - _SAME_DICE), key=lambda r: (r["bytes"], -r["dice"]))
        summary = f"The cheapest setting that held is {best['defence']}."
        action = (
            f"Have every client apply it. The model's Dice goes from {control['dice']:.3f} to {best['dice']:.3f}. "
            "It held against these attacks, which is no proof of safety."
        )
    else:
        summary = "No defence held without ruining the model." if held else "No defence held."
        action = (
            "Assume that whoever sees an update can tell which of these classes its client holds. Share updates only "
            "with parties who may know that."
        )
        means = (size for row in rows if not row["ruins_model"] for size in row.get("by_clients") or [])
        if sizes := [size["clients"] for size in means if size["attacks"].get("which", {}).get("high", 1) < HELD_BELOW]:
            action += (
                " If it is enough to hide who holds a class, use secure aggregation with more clients: "
                f"at {min(sizes)}, the attack could no longer tell."
            )
        if any(row["verdict"] == "inconclusive" and not row["ruins_model"] for row in rows):
            action += " More trials may settle the inconclusive settings."
    return {
        "format": FORMAT,
        "summary": summary,
        "action": action,
        "recommended": best and best["defence"],
        "defences": rows,
        "warnings": _false_alarms(rows),
    }
