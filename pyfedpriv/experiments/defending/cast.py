"""Who has which cells: the clients, their held-out images, and the observer."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...attacks.unmixing.checkpoint import check_priors
from ...audit.metrics import held_classes
from ...core.errors import InputError
from ...core.seeds import stream
from ...core.update import listing
from ...data.holdings import Holding
from ...data.masks import Priors, require_one_size
from ...federated.truth import Held
from ...settings import Attack

_HELD_OUT = 0.2


@dataclass(frozen=True)
class Cast:
    """Each holding's label is its class among the priors, and no prior is a mask that a client has."""

    priors: Priors
    training: list[Holding]
    held_out: list[Holding]


def _part(holding: Holding, chosen: Sequence[int] | np.ndarray) -> Holding:
    indices = sorted(map(int, chosen))
    images = None if holding.images is None else holding.images[indices]
    return dataclasses.replace(holding, masks=holding.masks[indices], images=images)


def _labelled(holding: Holding, priors: Priors) -> Holding:
    classes = held_classes([Held([holding.label], [], holding.masks.fingerprints(), None)], priors)
    if len(classes) != 1:
        raise InputError(
            f"To score the attack, each client needs one class, and {holding.source} matches {len(classes)}. "
            f"Name its folder after one of: {listing(priors, 20)}."
        )
    return dataclasses.replace(holding, label=classes[0])


def _apart(holdings: list[Holding], priors: Priors, seed: int) -> tuple[list[Holding], Priors]:
    """The observer gives up the clients' cells. Where that is over half of a class, the two sides halve it."""
    priors = dict(priors)
    for name, masks in priors.items():
        held = {mark for holding in holdings for mark in holding.masks.fingerprints()}
        free = [index for index, mark in enumerate(masks.fingerprints()) if mark not in held]
        if len(free) == len(masks) or (2 * len(free) >= len(masks) and not masks.cells):
            priors[name] = masks[free]
            continue
        tiles, priors[name] = masks.dealt(2, seed, "split")
        known = set((masks if masks.cells else priors[name]).fingerprints())
        for index, holding in enumerate(holdings):
            kept = [at for at, mark in enumerate(holding.masks.fingerprints()) if mark not in known]
            relaid = masks.cells and not kept and holding.images is None
            holdings[index] = dataclasses.replace(holding, masks=tiles) if relaid else _part(holding, kept)
    return holdings, priors


def cast_roles(holdings: Sequence[Holding], priors: Priors, size: int | None, seed: int) -> Cast:
    """Without holdings, there is a client for each class."""
    given = holdings or [Holding(name, masks, source=name) for name, masks in priors.items()]
    labelled = [_labelled(holding, priors) for holding in given]
    if len({holding.label for holding in labelled}) < 2:
        raise InputError(
            f"Every client holds {labelled[0].label}, so there is nothing to tell apart. Add another class."
        )
    labelled, priors = _apart(labelled, priors, seed)
    priors = {name: masks.resized(size) for name, masks in priors.items()}
    check_priors(priors, Attack(method="unmix"))
    training, held_out = [], []
    for index, holding in enumerate(labelled):
        if len(holding.masks) < 3:
            raise InputError(
                f"{holding.source} has {len(holding.masks)} masks that are not priors, and needs 3. Add more."
            )
        order = stream(seed, "held out", index).permutation(len(holding.masks))
        cut = max(1, round(_HELD_OUT * len(order)))
        held_out.append(_part(holding, order[:cut]))
        training.append(_part(holding, order[cut:]))
    shapes = {Path(str(h.source)): (h.masks[:1].resized(size) if h.images is None else h.masks).shape for h in training}
    require_one_size({Path("the priors"): next(iter(priors.values())).shape} | shapes)
    return Cast(priors, training, held_out)
