"""From evidence to verdicts, and a sentence that says why."""

from typing import NamedTuple

import numpy as np
from scipy.stats import mannwhitneyu

from ..attacks.unmixing.constants import LEAST_SHARE, WORST_RATIO
from ..attacks.unmixing.unmixer import Unmixed

_LEAST_RESEMBLANCE = 0.1
_SIGNIFICANCE = 0.05
MOST_OTHER = 0.35
MOST_STEPS = 200
MOST_DISTANCE = 0.5


class Verdicts(NamedTuple):
    classes: dict[str, str]
    summary: str


def decide(scores: dict[str, np.ndarray], resemblance: dict[str, float], tried: int = 1) -> tuple[str | None, str]:
    """The class that the inversion finds present, if any. Dice scores are not calibrated, so none is called absent.

    The scores are the best of `tried` settings, and the test allows for that.
    """
    first, second = sorted(scores, key=lambda name: -scores[name].mean())[:2]
    if max(resemblance.values()) < _LEAST_RESEMBLANCE:
        return None, "Undecided: the update does not resemble the gradient of any class of priors."
    if not mannwhitneyu(scores[first], scores[second], alternative="greater").pvalue < _SIGNIFICANCE / tried:
        return None, f"Undecided: the scores of {first} and {second} are too close, or too few, to tell apart."
    if (nearest := max(resemblance, key=resemblance.__getitem__)) != first:
        return None, f"Undecided: {first} reconstructs best, but the update is nearer the gradient of {nearest}."
    return first, f"The update points to {first}, the closest of these classes."


def objection(found: Unmixed) -> str | None:
    """Why no share of this update should be trusted."""
    if found.uphill:
        return "the update raises the loss, so before and after look swapped, or a difference has the wrong sign"
    if (ratio := min(found.calibrated.ratios.values())) > WORST_RATIO:
        how = "no mixture of these classes comes near it" if ratio > 100 else f"{ratio:.0f} times as badly"
        return f"the priors explain the update badly ({how}{'' if ratio > 100 else ' as a simulated one'})"
    if found.calibrated.other > MOST_OTHER:
        return f"the priors explain the update badly ({found.calibrated.other:.0%} of it looks like other pictures)"
    if (found.steps or 0) > MOST_STEPS:
        return f"the client took {found.steps} steps, and the thresholds are not trusted past {MOST_STEPS}"
    if found.distance > MOST_DISTANCE:
        return (
            f"the weights moved by {found.distance:.0%} of their length, as after very many or very large steps, and "
            f"the thresholds are not trusted past {MOST_DISTANCE:.0%}"
        )
    return None


def _joined(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def judge(found: Unmixed) -> Verdicts:
    """The calibrated verdicts."""
    estimates = found.estimates
    if reason := objection(found):
        return Verdicts(dict.fromkeys(estimates, "undecided"), f"Undecided: {reason}.")
    classes = {
        name: "present" if e.share > e.present_above else "absent" if e.share < e.absent_below else "undecided"
        for name, e in estimates.items()
    }
    ranked = sorted(estimates, key=lambda name: -estimates[name].share)
    if present := [f"{name} (share {estimates[name].share:.2f})" for name in ranked if classes[name] == "present"]:
        return Verdicts(
            classes, f"The update points to {_joined(present)}: the closest of these classes, and a good fit."
        )
    top = estimates[ranked[0]]
    return Verdicts(
        classes,
        f"Undecided: the largest share is {top.share:.2f}, for {ranked[0]}, and an update without that class could "
        f"show up to {min(top.present_above, 1):.2f}.",
    )


MEANINGS = {
    "present": "The closest of these classes, and a good fit. A library that is not listed can pass for its neighbour.",
    "absent": f"A share below {LEAST_SHARE:.2f} of this update. The client may still have trained on it.",
    "undecided": "The evidence does not settle it. That is no sign of safety.",
}
MIXED_KINDS = (
    "Only some classes have real images ({}), and the others are rendered from masks. The attack allows for what sets "
    "real images apart, but a real class may still gain by its microscope. Give real pairs for all classes or none."
)
ONE_LIBRARY = (
    "Only the listed classes were compared. If they come from one library, they can show the layer, but never the "
    "node or the vendor."
)
