"""Who has which examples: the clients, their held-out images, and the observer."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...attacks.unmixing.requirements import check_priors
from ...audit.metrics import held_classes
from ...chips.holdings import Holding, labelled_alike
from ...chips.layout.tiled import Tiles
from ...chips.scales import cut_priors
from ...core.errors import InputError
from ...core.seeds import stream
from ...core.task import Task
from ...core.update import listing
from ...data.candidates import Batch, Pairs, Priors, highest_label
from ...data.images.files import require_one_size
from ...defences import DefenceChain
from ...defences.cover.drawing import check_labels
from ...defences.cover.family import Lookalike
from ...defences.cover.likeness import nearest_class
from ...federated.truth import Held
from ...settings import Attack

_HELD_OUT = 0.2


@dataclass(frozen=True)
class Roles:
    """The observer's priors, and each client's examples to train on and to be scored on.

    Each holding's label is its class among the priors, and no prior is an example that a client has. The first
    `given` clients are the user's, and any others were drawn from the priors.
    """

    priors: Priors
    training: list[Holding]
    held_out: list[Holding]
    given: int
    notes: list[str]

    @property
    def can_cover(self) -> bool:
        return highest_label(holding.examples for holding in self.training) <= highest_label(self.priors.values())

    def check(self, defence: DefenceChain, task: Task) -> None:
        """Refuse a defence that does not fit the model, its recipe or these clients."""
        defence.check(task.model, bool(task.train))
        for holding in self.training if defence.cover else ():
            check_labels(holding.examples, list(self.priors.values()), str(holding.source))


def _part(holding: Holding, chosen: Sequence[int] | np.ndarray) -> Holding:
    return dataclasses.replace(holding, examples=holding.examples[sorted(map(int, chosen))])


def _labelled(holding: Holding, priors: Priors, size: int | None, notes: list[str]) -> Holding:
    """With its class: that of its folder's name, or of its masks that are priors, or else the nearest."""
    classes = held_classes([Held([holding.label], [], holding.examples.fingerprints(), None)], priors)
    if len(classes) > 1:
        raise InputError(
            f"To score the attack, each client needs one class, and {holding.source} matches {len(classes)}. "
            f"Name its folder after one of: {listing(priors, 20)}."
        )
    if not classes:
        masks, resized = (
            holding.examples.resized(size),
            {name: candidates.resized(size) for name, candidates in priors.items()},
        )
        require_one_size(
            {Path("the priors"): next(iter(resized.values())).shape, Path(str(holding.source)): masks.shape}
        )
        classes = [nearest_class(masks.pixels, resized)]
        notes.append(
            f"The client '{holding.source}' is taken to hold {classes[0]}, the class that its masks are most like. If "
            "it holds another, name the folder after that class."
        )
    return dataclasses.replace(holding, label=classes[0])


def _imaged_like(lab: Holding, other: Holding, size: int | None, seed: int) -> Holding:
    """A client drawn from the priors gets images like the lab's, so that they differ by their class alone."""
    if other.examples.real or not isinstance(pairs := lab.examples, Pairs):
        return other
    generator, masks = stream(seed, "drawn client", other.label), other.examples.resized(size)
    images = Lookalike.fitted(Batch(pairs.photographs, pairs.pixels), generator).groups(masks.pixels, generator)
    return dataclasses.replace(other, examples=Pairs(masks.names, masks.pixels, np.concatenate(list(images))))


def _apart(holdings: list[Holding], priors: Priors, seed: int) -> tuple[list[Holding], Priors]:
    """Take the clients' examples out of the priors. Where they are over half of a class, the two sides halve it."""
    priors = dict(priors)
    for name, masks in priors.items():
        held = {mark for holding in holdings for mark in holding.examples.fingerprints()}
        tiled = isinstance(masks, Tiles)
        sources = masks.sources() if masks.real else masks.fingerprints()  # A real image is given up whole.
        taken = {source for source, mark in zip(sources, masks.fingerprints(), strict=True) if mark in held}
        free = [index for index, source in enumerate(sources) if source not in taken]
        if len(free) == len(masks) or (2 * len(free) >= len(masks) and not tiled):
            priors[name] = masks[free]
            continue
        tiles, priors[name] = masks.group_k_fold(2, seed, "split")
        known = set((masks if tiled else priors[name]).fingerprints())
        for index, holding in enumerate(holdings):
            kept = [at for at, mark in enumerate(holding.examples.fingerprints()) if mark not in known]
            relaid = tiled and not kept and not holding.examples.real
            holdings[index] = dataclasses.replace(holding, examples=tiles) if relaid else _part(holding, kept)
    return holdings, priors


def assign_roles(holdings: Sequence[Holding], priors: Priors, size: int | None, seed: int) -> Roles:
    """Divide the examples between the observer and the clients.

    Without holdings, each class has a client. Beside a single one, each other class has.
    """
    (holdings, priors), notes = labelled_alike(holdings, priors), list[str]()
    if real := [holding.examples for holding in holdings if holding.examples.real]:
        priors = cut_priors(priors, real[0].shape)
    labelled = [_labelled(holding, priors, size, notes) for holding in holdings]
    if len(labelled) < 2:
        others = [name for name in priors if name not in (holding.label for holding in labelled)]
        labelled += [Holding(name, priors[name], source=name) for name in others]
    if len({holding.label for holding in labelled}) < 2:
        raise InputError(
            f"Every client holds {labelled[0].label}, so there is nothing to tell apart. Add another class."
        )
    labelled, priors = _apart(labelled, priors, seed)
    if len(holdings) == 1:
        labelled[1:] = [_imaged_like(labelled[0], other, size, seed) for other in labelled[1:]]
        notes.append(
            f"The other labs are simulated from the priors, and hold {listing(others, 20)}. The model's Dice is "
            "measured on your images."
        )
    priors = {name: masks.resized(size) for name, masks in priors.items()}
    check_priors(priors, Attack(method="unmix"))
    training, held_out = [], []
    for index, holding in enumerate(labelled):
        if len(holding.examples) < 3:
            raise InputError(
                f"{holding.source} has {len(holding.examples)} masks that are not priors, and needs 3. Add more."
            )
        order = stream(seed, "held out", index).permutation(len(holding.examples))
        cut = max(1, round(_HELD_OUT * len(order)))
        held_out.append(_part(holding, order[:cut]))
        training.append(_part(holding, order[cut:]))
    shapes = {Path(str(h.source)): h.examples[:1].resized(size).shape for h in training}
    require_one_size({Path("the priors"): next(iter(priors.values())).shape} | shapes)
    return Roles(priors, training, held_out, len(holdings) or len(training), notes)
