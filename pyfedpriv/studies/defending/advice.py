"""From the trials of several defences to a verdict on each, and one recommendation."""

from typing import Any

from ...defences import NONE
from ...defences.cover.step import GIVES_AWAY, NAIVE
from .costs import as_used, worst_loss
from .questions import HELD_BELOW, LEAKS_ABOVE, answers, bounded, cheapest, clients_needed, judged, leaks

FORMAT = 1
_GAIN = 0.01  # Of Dice. A smaller difference between two trainings is chance.
_LEARNT = 0.1  # Of the way from marking every pixel to a Dice of 1. Short of that, Dice scores differ by chance.
_MOST_WRONG = 0.05  # Of the audits: the rate of false alarms that verdicts are calibrated for.

MEANINGS = {
    "held": f"The 95% upper bound on every attack's AUC is below {HELD_BELOW}, and the undefended control leaked. "
    "Under cover that is for single rounds, and pooled ones must only show no leak. "
    "That is no proof of safety: a stronger attack, or one that watches more rounds, may succeed.",
    "leaks": f"It did not hold, and the 95% lower bound on an attack's AUC is above {LEAKS_ABOVE}.",
    "inconclusive": "The trials show neither.",
}


def _has_learnt(control: dict[str, Any]) -> bool:
    return control["dice"] > control["trivial_dice"] + _LEARNT * (1 - control["trivial_dice"])


def least_dice(control: dict[str, Any], dice_loss: float) -> float:
    """The Dice score below which a defence has ruined the model. One that has learnt nothing cannot be ruined."""
    return max(control["dice"] - dice_loss, control["trivial_dice"]) if _has_learnt(control) else 0.0


def _false_alarms(rows: list[dict[str, Any]]) -> list[str]:
    """A warning if, under any defence, the adapted attack named a wrong class more often than it should."""
    counts = {row["defence"]: row["verdicts"] for row in rows if row.get("verdicts")}
    cases = [
        f"{count['wrong']} of {count['audits']} audits under {defence} (and the right one in {count['right']})"
        for defence, count in counts.items()
        if count["wrong"] > _MOST_WRONG * count["audits"]
    ]
    text = (
        f"The adapted attack named a wrong class in {'; '.join(cases)}. That is above {_MOST_WRONG:.0%}, so do not "
        "trust the classes that it names, and a better informed observer may beat its AUCs. The priors may be unlike "
        "the clients' images: give real pairs as priors."
    )
    return [text] if cases else []


def _judged(point: dict[str, Any], control: dict[str, Any], dice_loss: float) -> dict[str, Any]:
    ruins = bool(point["diverged"])
    if not ruins and _has_learnt(control):
        _, before, after = worst_loss(point, control)
        ruins = after < before - dice_loss or as_used(point, point)["dice"] < control["trivial_dice"]
    return {key: value for key, value in point.items() if key not in ("format", "settings")} | {
        **judged(point, control),
        "ruins_model": point is not control and ruins,
    }


def _worth(control: dict[str, Any], chosen: dict[str, Any], drawn: bool) -> str | None:
    """Whether a client gains by federating under the chosen setting, against training alone, which sends nothing."""
    ways = {name: dice for name, dice in (control.get("alone") or {}).items() if dice}
    if not ways or not _has_learnt(control):
        return None
    ours = {"own": (chosen.get("at_home") or chosen)["dice"], "all": chosen["dice_of_all"]}
    best = {key: max(dice[key] for dice in ways.values()) for key in ours}
    places = {"own": "your own images", "all": f"the images of all the{' simulated' * drawn} labs together"}
    gains = [places[key] for key in ours if ours[key] > best[key] + _GAIN]
    under = "without a defence" if chosen["defence"] == NONE else f"under {chosen['defence']}"
    verdict = (
        f"gains {'only ' * (len(gains) == 1)}on {' and on '.join(gains)}"
        if gains
        else "gains nothing to speak of over training alone"
    )
    finished = " after a few private rounds" if chosen.get("at_home") else ""
    return (
        f"Joining {under} {verdict}. On your own images the Dice is {ours['own']:.3f}{finished}, and {best['own']:.3f} "
        f"if you train alone. On those of all labs it is {ours['all']:.3f}, and {best['all']:.3f} alone."
    )


def advise(points: list[dict[str, Any]], dice_loss: float, drawn: bool = False) -> dict[str, Any]:
    """Judge each defence, and recommend one that held. `drawn` says that some clients were drawn from the priors."""
    control = next(point for point in points if point["defence"] == NONE)
    rows = [_judged(point, control, dice_loss) for point in points]
    held = [row for row in rows if row["verdict"] == "held"]
    usable, best = [row for row in rows if row["dice"] is not None and not row["ruins_model"]], None
    usable = [row for row in usable if NAIVE not in row["defence"]]
    if not _has_learnt(control):
        summary = "No recommendation: the model has learnt nothing yet. Even undefended, it has not learnt to segment."
        action = (
            f"Its Dice is {control['dice']:.3f}, and marking every pixel gives {control['trivial_dice']:.3f}. Train "
            "for more rounds, or start from trained weights, and run this again."
        )
    elif not leaks(control) or bounded(control):
        summary = "No recommendation: the attacks did not succeed even without a defence, so no defence was tested."
        action = "That is no sign of safety. Check that the priors are like the clients' images, or run more trials."
    elif best := cheapest([row for row in usable if row["verdict"] == "held"]):
        summary = f"The cheapest setting that held is {best['defence']}."
        action = "If you join, have every client apply it. It held against these attacks, which is no proof of safety."
        action += "".join(f" {text}" for keep, text in GIVES_AWAY.items() if f"keep={keep}" in best["defence"])
    else:
        summary = "No defence hid the class without ruining the model." if held else "No defence hid the class."
        action = (
            "Assume that whoever sees an update can tell which of these classes its client holds. Share updates only "
            "with parties who may know that."
        )
        if sizes := [size for row in usable if (size := clients_needed(row))]:
            action += (
                " If it is enough to hide who holds a class, use secure aggregation with more clients: "
                f"at {min(sizes)}, the attack could no longer tell."
            )
        if any(row["verdict"] == "inconclusive" and not row["ruins_model"] for row in rows):
            action += " More minutes or trials may settle the inconclusive settings."
    return {
        "format": FORMAT,
        "summary": summary,
        "action": action,
        "recommended": best and best["defence"],
        "questions": answers(rows, control, usable if _has_learnt(control) else []),
        "alone": control.get("alone"),
        "worth_federating": _worth(control, best or control, drawn),
        "defences": rows,
        "warnings": _false_alarms(rows),
    }
