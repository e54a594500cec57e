"""Choosing between the two kinds of evidence on the class: gradients at the start, and shadow rounds.

Each has a solver and a calibration of its own, since neither can do the other's work. Gradients say little about a
long round. After a short one they are the more precise. For clients under the paper's plain imaging, with four
classes at 32 pixels, both ways found all 24 single classes. But gradients found both classes of a 70:30 mixture in 24
of 24 and shadow rounds in 2, their shares were off by half as much, and they took a seventh of the time.
"""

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
from ..defences import DefenceChain, parse_defence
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


def _can_train_shadows(unmixer: Unmixer, defence: DefenceChain) -> bool:
    """A defence's noise hides the rate, which a guessed recipe needs."""
    knows_the_recipe = bool(unmixer.task.train) or not defence.changes_entries
    return unmixer.settings.unmixing.replays != 0 and knows_the_recipe and not defence.trains


def _is_informed(unmixer: Unmixer, defence: DefenceChain) -> bool:
    """Whether the observer has more than gradients can use: a recipe, a cover, the imaging, real pairs or designs."""
    has_real_data = any(examples.realistic for examples in unmixer.classes)
    return bool(unmixer.task.train or defence.cover or unmixer.settings.unmixing.imaging_from or has_real_data)


def gather(
    replayer: Replayer, update: Update, earlier: Sequence[list[Reading]], fit: tuple[Fitted, bool] | None,
    progress: Progress,
) -> Unmixed:  # fmt: skip
    """The evidence on one update. One way goes first, and the other follows if that settles nothing and it could."""
    unmixer = replayer.unmixer
    defence = parse_defence(update.defence)

    def by_gradients() -> Unmixed:
        evidence = unmixer.unmix(update, earlier, fit, progress)
        return replace(evidence, calibrated=against_the_mixture(evidence.calibrated)) if defence.cover else evidence

    if replayer.method or defence.opaque or isinstance(unmixer.classes[0], Items):
        return _by_shadow_rounds_alone(replayer, update, progress)
    if earlier or not _can_train_shadows(unmixer, defence):  # Only gradients pool rounds.
        return by_gradients()

    if _is_informed(unmixer, defence):
        first = replayer.unmix(update, progress)
        # Gradients do better under noise, and can tell apart the several classes in a mean of clients.
        gradients_may_help = defence.changes_entries or len(update.clients) > 1
        if first and (_settles(first) or not gradients_may_help):
            return first
        second = by_gradients()
        return second if _settles(second) else first or second

    quick = by_gradients()
    # Tiles stand for real designs, under whose imaging gradients fit only roughly.
    rounds_may_help = beyond_gradients(quick) or ("scale" in unmixer.axes and not quick.uphill)
    if _settles(quick) or not rounds_may_help:
        return quick
    return replayer.unmix(update, progress) or quick
