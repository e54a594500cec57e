"""Choosing between the two ways of unmixing: by gradients, which is quick, and by replayed rounds."""

from collections.abc import Sequence
from dataclasses import replace

from ..attacks.replay.replayer import Replayer
from ..attacks.replay.under_cover import against_the_mixture
from ..attacks.unmixing.calibration import Reading
from ..attacks.unmixing.unmixer import Fitted, Unmixed, Unmixer
from ..core.errors import InputError
from ..core.progress import Progress
from ..core.update import Update
from ..data.datasets import Items
from ..defences import parse_defence
from .verdicts import beyond_gradients, judge


def _settles(evidence: Unmixed | None) -> bool:
    return evidence is not None and "present" in judge(evidence).classes.values()


def _by_shadow_rounds_alone(replayer: Replayer, update: Update, progress: Progress) -> Unmixed:
    """For a user's method or defence, and for datasets, whose skewed labels no threshold of gradients allows for."""
    if parse_defence(update.defence).trains:
        raise InputError("Shadow rounds cannot run dpsgd, and this audit has no other evidence. Audit it with records.")
    has_rounds = replayer.unmixer.settings.unmixing.replays != 0
    if evidence := has_rounds and replayer.unmix(update, progress, insist=True):
        return evidence
    raise InputError(
        "This audit needs shadow rounds, and those of a standard recipe would take too long or diverge. Give the "
        "clients' training function as train, and leave replays above 0."
    )


def gather(
    replayer: Replayer, update: Update, earlier: Sequence[list[Reading]], fit: tuple[Fitted, bool] | None,
    progress: Progress,
) -> Unmixed:  # fmt: skip
    """The evidence on one update.

    Gradients suit short rounds on plainly rendered cells. Replays come first where the observer has more than that:
    the recipe, the imaging, a declared cover, real pairs or real designs. Otherwise they follow where gradients fail.
    """
    unmixer: Unmixer = replayer.unmixer
    task, settings, defence = unmixer.task, unmixer.settings.unmixing, parse_defence(update.defence)
    if replayer.method or defence.opaque or isinstance(unmixer.classes[0], Items):
        return _by_shadow_rounds_alone(replayer, update, progress)
    # A defence's noise hides the rate, which a guessed recipe needs. Pooled rounds and single cells need gradients.
    can_replay = (
        settings.replays != 0 and (task.train or not defence.changes_entries) and not (earlier or defence.trains)
    )
    informed = (
        task.train or defence.cover or settings.imaging_from or any(examples.realistic for examples in unmixer.classes)
    )
    replayed = replayer.unmix(update, progress) if can_replay and informed else None
    # Gradients do better under noise, and can tell apart the several classes in a mean of clients.
    if replayed and (_settles(replayed) or not (defence.changes_entries or len(update.clients) > 1)):
        return replayed
    by_gradients = unmixer.unmix(update, earlier, fit, progress)
    if defence.cover:
        by_gradients = replace(by_gradients, calibrated=against_the_mixture(by_gradients.calibrated))
    if _settles(by_gradients) or not can_replay or informed:
        return by_gradients if _settles(by_gradients) else replayed or by_gradients
    # Tiles stand for real designs, under whose imaging gradients fit only roughly.
    worth_it = beyond_gradients(by_gradients) or ("scale" in unmixer.axes and not by_gradients.uphill)
    return (replayer.unmix(update, progress) if worth_it else None) or by_gradients
