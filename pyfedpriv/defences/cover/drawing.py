"""Cover data: a training set that looks like the same public mixture of classes, whatever the client holds.

A class is a property of a whole set, so no noise on the update hides it cheaply. Cover changes the set. Its masks come
from every class of priors in equal parts, and all its images are drawn, by the microscopes of `family.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from scipy.optimize import linear_sum_assignment

from ...core.errors import InputError
from ...data.candidates import Batch, Candidates, highest_label
from ...data.images.files import size_text
from .family import Family
from .likeness import distances

_MATCHED = 256  # Own masks that are matched with public ones at a time. The work grows with the cube of this.


def _mirrored(masks: Sequence[np.ndarray], generator: np.random.Generator) -> np.ndarray:
    ways = generator.choice([1, -1], (len(masks), 2))
    return np.stack([mask[::y, ::x] for mask, (y, x) in zip(masks, ways, strict=True)])


def _public(classes: Sequence[Candidates], count: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """So many masks in random order, from the classes in equal parts, and the class of each. Each may be mirrored."""
    class_of_pair = generator.permutation(np.resize(generator.permutation(len(classes)), count))
    turns = [cycle(generator.permutation(len(priors)).tolist()) for priors in classes]
    return _mirrored([classes[index].pixels[next(turns[index])] for index in class_of_pair], generator), class_of_pair


def _places(private: np.ndarray, public: np.ndarray) -> np.ndarray:
    """For each own mask, a public one that is like it. Swapping them changes the mixture least, whatever the class."""
    parts = -(-len(private) // _MATCHED)
    pairs = zip(np.array_split(private, parts), np.array_split(np.arange(len(public)), parts), strict=True)
    return np.concatenate([free[linear_sum_assignment(distances(some, public[free]))[1]] for some, free in pairs])


def check_labels(client: Candidates, classes: Sequence[Candidates], source: str) -> None:
    if (theirs := highest_label(classes)) < (ours := highest_label([client])):
        raise InputError(
            f"The masks of {source} have labels up to {ours}, and the priors only up to {theirs}, so a model would "
            "not learn the others from the cover. Give priors with the same labels, or join them in a pixels.toml."
        )


def check_cover(client: Candidates, classes: list[Candidates], source: str) -> None:
    """Refuse priors that cannot stand in for a client's examples."""
    if len(classes) < 2:
        raise InputError("Cover mixes the classes of the priors. Give at least two.")
    if other := next((priors.shape for priors in classes if priors.shape != client.shape), None):
        raise InputError(
            f"The masks of {source} are {size_text(client.shape)} pixels, and the priors {size_text(other)}. Draw the "
            "priors at the client's size and scale."
        )
    check_labels(client, classes, source)


def usual_count(pairs: int, classes: int, keep: str) -> int:
    """The size of a cover unless told: that of the client's set, or enough for that to be one class's part."""
    return max(pairs, classes) if keep == "imaging" else pairs * classes


@dataclass(frozen=True)
class Cover:
    """The masks of a cover, which of the client's pairs it `kept` at which `places`, and what draws its images."""

    masks: np.ndarray
    kept: np.ndarray
    places: np.ndarray
    family: Family

    @classmethod
    def planned(
        cls, client: Batch, classes: Sequence[Candidates], keep: str, count: int | None, generator: np.random.Generator
    ) -> "Cover":
        """`keep` is imaging or layouts. Own layouts never take more than one class's part of the `count`."""
        count = count or usual_count(len(client.masks), len(classes), keep)
        masks, class_of_pair = _public(classes, count, generator)
        family = Family.chosen(client, classes, class_of_pair, generator)
        kept = generator.permutation(len(client.masks))[: 0 if keep == "imaging" else count // len(classes)]
        places = kept
        if len(kept):
            places = _places(ours := client.masks[kept], masks)
            ours = ours if keep == "pairs" else _mirrored(list(ours), generator)
            masks[places] = ours > 0 if masks.dtype == bool else ours
        # A drawn image shows what its mask says, so nothing is left unlabelled.
        return cls(masks if masks.dtype == bool else masks.clip(0), kept, places, family)

    def images(self, generator: np.random.Generator, part: slice = slice(None)) -> np.ndarray:
        return self.family.images(self.masks, part, generator)


def covered(
    client: Batch, classes: Sequence[Candidates], keep: str, generator: np.random.Generator, count: int | None = None
) -> Batch:
    """A client's cover. Keeping its `pairs` leaves its real images among the drawn ones, which is the naive way."""
    cover = Cover.planned(client, classes, keep, count, generator)
    images = cover.images(generator)
    if keep == "pairs":
        images[cover.places] = client.images[cover.kept]
    return Batch(images, cover.masks)
