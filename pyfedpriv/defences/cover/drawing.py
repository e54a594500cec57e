"""Cover data: a training set that looks like the same public mixture of classes, whatever the client holds.

A class is a property of a whole set, so no noise on the update hides it cheaply. Cover changes the set. Its masks come
from every class of priors in equal parts, and all its images are drawn, by a microscope fitted to the client's own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from ...chips.sem.microscope import Microscope
from ...core.errors import InputError
from ...data.candidates import Batch, Candidates, highest_label
from ...data.images.files import size_text
from .likeness import distances

KEPT = ("ground", "contrast", "blur", "noise")  # Of the fitted microscope.
_PIECES, _SIDE = 32, 32  # What the fit reads. More would only make it finer than the secret blur that follows.
_GROUP = 4  # Images that are drawn under the same conditions.
_EDGES = (0.3, 1.2)  # The brightness of rims, over the contrast.
_BENEATH = 0.7  # Of the usual range for the layer that shows through, which is wide enough for an observer's guesses.
_MIXED = 0.15  # The share of pieces with the opposite contrast from which that is no accident.
_MATCHED = 256  # Own masks that are matched with public ones at a time. The work grows with the cube of this.


def shows_outline(masks: np.ndarray) -> np.ndarray:
    """Whether each mask has both foreground and background. Ignored pixels are neither."""
    return (masks > 0).any((-2, -1)) & (masks == 0).any((-2, -1))


def _pieces(client: Batch, generator: np.random.Generator) -> Batch:
    """Small pieces that show an outline, from pairs at random."""
    height, width = client.masks.shape[1:]
    pieces = []
    for index in np.resize(generator.permutation(len(client.masks)), max(len(client.masks), 100 * _PIECES)):
        y, x = (generator.integers(max(side - _SIDE, 0) + 1) for side in (height, width))
        where = index, slice(y, y + _SIDE), slice(x, x + _SIDE)
        if shows_outline(client.masks[where]):
            pieces.append((client.images[where], client.masks[where]))
        if len(pieces) == _PIECES:
            break
    if not pieces:
        raise InputError("The client's masks show no outline, so its imaging cannot be fitted. Check the masks.")
    return Batch(*map(np.stack, zip(*pieces, strict=True)))


def _mixed_contrast(pieces: Batch) -> float:
    """The usual step in brightness at an outline, if shapes are brighter in some pieces and darker in others. Else 0.

    A fit cancels such steps, and would draw a flat grey.
    """
    steps = np.array([image[mask > 0].mean() - image[mask == 0].mean() for image, mask in zip(*pieces, strict=True)])
    rarer_sign = min((steps > 0).mean(), (steps < 0).mean())
    return float(np.abs(steps).mean()) if rarer_sign >= _MIXED else 0


@dataclass(frozen=True)
class Lookalike:
    """Draws images like a client's, from only those traits of its microscope that say least of its layouts.

    These are the two greys, the blur and the noise. A fit gives more: the brightness of rims, the detector's place,
    the layer beneath, shading and scan lines. But they take up what the fit misses of fine or regular shapes, or show
    only across lines, and so name the class. They are drawn afresh for every few images, as are the outlines.
    """

    microscope: Microscope

    @classmethod
    def fitted(cls, client: Batch, generator: np.random.Generator) -> "Lookalike":
        pieces = _pieces(client, generator)
        fit, share = Microscope.fitted(*pieces, float(np.mean(_EDGES))), float((pieces.masks > 0).mean())
        ground, contrast = fit.ground + fit.beneath * share, fit.contrast - fit.beneath * share / 2
        if abs(contrast) < (step := _mixed_contrast(pieces)):
            step = float(np.copysign(step, contrast))
            ground, contrast = ground + (contrast - step) * share, step
        kept = {name: getattr(fit, name) for name in KEPT} | {"ground": ground, "contrast": contrast}
        return cls(Microscope(**dict.fromkeys(asdict(fit), 0.0) | kept))

    def __call__(
        self, masks: np.ndarray, generator: np.random.Generator, below: np.ndarray | None = None
    ) -> np.ndarray:
        """Images of a few masks, under one set of conditions."""
        varied, usual = self.microscope.varied(generator), Microscope.random(generator)
        scale = self.microscope.contrast / usual.contrast
        beneath = _BENEATH * scale * usual.beneath
        return replace(
            varied,
            ground=varied.ground - 0.4 * beneath,  # About that much of the layer beneath is foreground.
            contrast=varied.contrast + 0.2 * beneath,
            beneath=beneath,
            edges=self.microscope.contrast * generator.uniform(*_EDGES),
            detector_x=scale * usual.detector_x,
            detector_y=scale * usual.detector_y,
            shading=scale * usual.shading,
            scan_lines=scale * usual.scan_lines,
        )(masks, generator, below)

    def groups(self, masks: np.ndarray, generator: np.random.Generator) -> Iterator[np.ndarray]:
        """Images of many masks, a few at a time. Any of the masks may be the layer beneath."""
        for start in range(0, len(masks), _GROUP):
            some = masks[start : start + _GROUP]
            yield self(some, generator, masks[generator.integers(len(masks), size=len(some))])


def _mirrored(masks: Sequence[np.ndarray], generator: np.random.Generator) -> np.ndarray:
    ways = generator.choice([1, -1], (len(masks), 2))
    return np.stack([mask[::y, ::x] for mask, (y, x) in zip(masks, ways, strict=True)])


def _public(classes: Sequence[Candidates], count: int, generator: np.random.Generator) -> np.ndarray:
    """So many masks in random order, from the classes in equal parts. Each may be mirrored."""
    chosen = []
    for place, index in enumerate(generator.permutation(len(classes))):
        pool, wanted = classes[index].pixels, len(range(place, count, len(classes)))
        chosen += [pool[at] for at in np.resize(generator.permutation(len(pool)), wanted)]
    return _mirrored([chosen[at] for at in generator.permutation(count)], generator)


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
    lookalike: Lookalike

    @classmethod
    def planned(
        cls, client: Batch, classes: Sequence[Candidates], keep: str, count: int | None, generator: np.random.Generator
    ) -> "Cover":
        """`keep` is imaging or layouts. Own layouts never take more than one class's part of the `count`.

        The fitted microscope is moved at random, once, which hides what the layouts may still have done to it.
        """
        count = count or usual_count(len(client.masks), len(classes), keep)
        lookalike = Lookalike(Lookalike.fitted(client, generator).microscope.varied(generator))
        masks = _public(classes, count, generator)
        kept = generator.permutation(len(client.masks))[: 0 if keep == "imaging" else count // len(classes)]
        places = kept
        if len(kept):
            places = _places(ours := client.masks[kept], masks)
            ours = ours if keep == "pairs" else _mirrored(list(ours), generator)
            masks[places] = ours > 0 if masks.dtype == bool else ours
        # A drawn image shows what its mask says, so nothing is left unlabelled.
        return cls(masks if masks.dtype == bool else masks.clip(0), kept, places, lookalike)


def covered(
    client: Batch, classes: Sequence[Candidates], keep: str, generator: np.random.Generator, count: int | None = None
) -> Batch:
    """A client's cover. Keeping its `pairs` leaves its real images among the drawn ones, which is the naive way."""
    cover = Cover.planned(client, classes, keep, count, generator)
    images = np.concatenate(list(cover.lookalike.groups(cover.masks, generator)))
    if keep == "pairs":
        images[cover.places] = client.images[cover.kept]
    return Batch(images, cover.masks)
