"""From evidence to verdicts, and a sentence that says why."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.stats import mannwhitneyu

from ..attacks.unmixing.constants import WORST_RATIO
from ..attacks.unmixing.unmixer import Unmixed
from ..defences import parse_defence
from ..shadow.constants import LEAST_SHARE
from ..shadow.estimates import Estimate

_LEAST_RESEMBLANCE = 0.1
_SIGNIFICANCE = 0.05
_CLEAR_OF_NOISE = 2  # Deviations by which a whole class must pass what is found of it in rounds without it.
MOST_OTHER = 0.35
MOST_DISTANCE = 0.5  # Of the weights' length. Gradients at the start cannot speak for a round that went further.
_LONG_ROUND = 50  # Steps after which a poor fit by gradients is more likely due to the round than to the priors.
_LAYER_SHARE = 0.75  # That the classes of one layer must have together for the layer to be named.
_LAYER = re.compile(r"(?<![a-z])(diff(?:usion)?|active|doping|poly|gate|contact|via\d*|li\d|met(?:al)?\d*)(?![a-z])")


class Verdicts(NamedTuple):
    """Each class's verdict and the reason. Where none is present, the `nearest` class or its `layer` may be known."""

    classes: dict[str, str]
    summary: str
    nearest: str | None = None
    layer: str | None = None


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


def _mostly_other(evidence: Unmixed) -> bool:
    """Whether too much of a gradient looks like the decoys. Shadow rounds have a calibrated test in place of this."""
    return not evidence.replays and evidence.calibrated.other > MOST_OTHER


def objection(evidence: Unmixed) -> str | None:
    """Why no share of this update should be trusted."""
    if evidence.uphill:
        return "the update raises the loss, so before and after look swapped, or a difference has the wrong sign"
    if min(evidence.calibrated.ratios.values()) > WORST_RATIO:
        return "the priors explain the update badly, as it is unlike every round that was simulated on them"
    if _mostly_other(evidence):
        return (
            f"the priors explain the update badly, as {evidence.calibrated.other:.0%} of it looks like other pictures"
        )
    if evidence.distance > MOST_DISTANCE and not evidence.replays:
        return f"the weights moved by {evidence.distance:.0%} of their length, and no such round could be simulated"
    return None


def beyond_gradients(evidence: Unmixed) -> bool:
    """Whether the training may be why gradients settled nothing, so that replaying it could."""
    long = evidence.distance > MOST_DISTANCE or (evidence.steps or 0) > _LONG_ROUND or evidence.fitted.adam
    return not evidence.uphill and (long or min(evidence.calibrated.ratios.values()) > WORST_RATIO)


def _layer(shares: dict[str, float]) -> str | None:
    """The layer that several classes' names have in common, if they have most of the update and others compete."""
    layers = defaultdict(list)
    for name, share in shares.items():
        for layer in set(_LAYER.findall(name.lower())):
            layers[layer].append(share)
    whole, count = max(1.0, sum(shares.values())), len(shares)
    for layer, layer_shares in layers.items():
        by_chance = len(layer_shares) / count
        if 1 < len(layer_shares) < count and sum(layer_shares) / whole > max(_LAYER_SHARE, (1 + by_chance) / 2):
            return layer
    return None


def _joined(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _leans(estimate: Estimate, evidence: Unmixed) -> bool:
    """Whether a class of a covered update is nearer to standing out than to its equal part.

    Under a microscope that the observer does not know, a client that ignored its cover can fall just short of the
    threshold that shadow rounds give.
    """
    standing_out = 1.0 if estimate.twins else estimate.present_above
    return bool(evidence.replays) and estimate.share > (1 / len(evidence.classes) + standing_out) / 2


def judge(evidence: Unmixed) -> Verdicts:
    """The calibrated verdicts."""
    estimates = evidence.estimates
    if reason := objection(evidence):
        return Verdicts(dict.fromkeys(estimates, "undecided"), f"Undecided: {reason}.")
    classes = {
        name: "present" if e.share > e.present_above else "absent" if e.share < e.absent_below else "undecided"
        for name, e in estimates.items()
    }
    ranked = sorted(estimates, key=lambda name: -estimates[name].share)
    present = [f"{name} (share {estimates[name].share:.2f})" for name in ranked if classes[name] == "present"]
    if parse_defence(evidence.defence).cover and evidence.calibrated.listed:
        if not present and (leaning := [name for name in ranked if _leans(estimates[name], evidence)]):
            return Verdicts(classes, f"Undecided: the update leans to {leaning[0]} more than a cover should.")
        summary = f"{_joined(present)} stands out from the mixture that cover gives." if present else NONE_STANDS_OUT
        return Verdicts(classes, f"In this update, {summary}" if present else summary)
    if present and evidence.calibrated.listed:
        return Verdicts(
            classes, f"The update points to {_joined(present)}: the closest of these classes, and a good fit."
        )
    top, layer = estimates[ranked[0]], _layer({name: e.share for name, e in estimates.items()})
    is_unlisted = not evidence.calibrated.listed and bool(present or evidence.replays)
    if is_unlisted:
        classes = dict.fromkeys(estimates, "undecided")
        reason = (
            f"this is probably not a listed class. The update is closest to {ranked[0]}, but does not fit it. Imaging "
            "or training unlike that of the simulation can cause this too"
        )
    elif top.twins:
        alike = _joined([ranked[0], *(evidence.classes[place] for place in top.twins)])
        reason = f"the update is closest to {alike}, which even the simulated rounds could not tell apart"
    else:
        reason = (
            f"the largest share is {top.share:.2f}, for {ranked[0]}, and an update without that class could show up "
            f"to {min(top.present_above, 1):.2f}"
        )
    summary = f"Undecided: {reason}." + (f" The layer is {layer}." if layer else "")
    return Verdicts(classes, summary, ranked[0] if is_unlisted else None, layer)


def _could_stand_out(estimate: Estimate, replays: int) -> bool:
    """Whether a client that trained on this class alone, and not on its cover, would have been found."""
    if not replays or estimate.twins:
        return estimate.present_above < 1
    # Under replays the threshold moves with the update, so the spread of the replays' own shares decides.
    whole_class = float((estimate.least - estimate.without).mean()) / LEAST_SHARE
    return whole_class > float(estimate.without.mean()) + _CLEAR_OF_NOISE * estimate.deviation


def cleared(unmixed: Unmixed | None, verdicts: Verdicts) -> set[str]:
    """The classes that the audit could have seen, and that did not stand out. Only these let a gate pass.

    The inversion alone is not calibrated, and clears none. Under cover no class is absent, as all are in the mixture.
    """
    if unmixed and verdicts.summary == NONE_STANDS_OUT:
        return {name for name, estimate in unmixed.estimates.items() if _could_stand_out(estimate, unmixed.replays)}
    return {name for name, verdict in verdicts.classes.items() if verdict == "absent"}


def next_step(evidence: Unmixed | None, verdicts: Verdicts, *, recipe: bool, real: bool, imaging: bool) -> str:
    """The one thing to do next. The flags say whether the observer had the recipe, real pairs, or the imaging."""
    covered = evidence and parse_defence(evidence.defence).cover
    if "present" in verdicts.classes.values():
        if covered:
            return "Check that the client trained on its cover alone, and that the cover was made from these priors."
        return (
            "Share this client's updates only with those who may know this. To stop the leak, train on the data that "
            "'pyfedpriv cover' writes. 'pyfedpriv defend' shows what that and other defences cost."
        )
    if verdicts.summary == NONE_STANDS_OUT:
        return "One audit cannot show that a defence holds. Try it on many updates with 'pyfedpriv defend'."
    if evidence is None:
        return "Run the audit again with --method auto, whose verdicts are calibrated."
    if evidence.uphill:
        return "Check which checkpoint is the earlier one, and give that as --before."
    if evidence.rounds == 1 and parse_defence(evidence.defence).random:
        return "The defence's noise hides much of one round. Combine several rounds with --pool, as an observer would."
    if max(evidence.estimates.values(), key=lambda estimate: estimate.share).twins and not evidence.defence:
        return "Join the classes that cannot be told apart into one, and run the audit again."
    add_classes = "Add every library or kind of sample that the client may hold to the priors"
    if verdicts.nearest and not (imaging or real or evidence.replays):
        return f"{add_classes}. If they are all there, give --train, and real images as --imaging-from."
    if (verdicts.nearest and (imaging or real)) or _mostly_other(evidence):
        return f"{add_classes}, and run the audit again."
    if not recipe:
        return "Give the clients' training function as --train FILE.py:FUNCTION, so that simulated clients can run it."
    if not (real or imaging):
        return "Give a few real images with their masks as --imaging-from DIR, or real pairs as the priors."
    return "Add priors from more designs or images, and every class that the client may hold."


NONE_STANDS_OUT = "No class has clearly more of the update than cover gives it, whatever the client holds."
MEANINGS = {
    "present": "The closest of these classes, and a good fit. A library that is not listed can still pass for it.",
    "absent": "Less than the stated share of this update. The client may still have trained on it.",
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
