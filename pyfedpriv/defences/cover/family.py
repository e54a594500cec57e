"""The microscopes that draw a cover: a public family, which is alike for every client.

It has random microscopes, and for each class of real pairs among the priors those that are learnt from them. The
client's own takes at most the place of a random one that is like it, since it would otherwise name a class that only
this lab's instrument shows.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import numpy as np

from ...chips.sem.families import Instrument
from ...chips.sem.imaging_fit import require_paired
from ...chips.sem.learnt import LearntMicroscope
from ...chips.sem.microscope import Microscope
from ...core import limits
from ...core.errors import InputError
from ...data.candidates import Batch, Candidates, Pairs

KEPT = ("ground", "contrast", "blur", "noise")  # Of the fitted microscope.
_PIECES, _SIDE = 32, 32  # What the fit reads. More would only make it finer than the secret blur that follows.
_GROUP = 4  # Images that are drawn under the same conditions.
_EDGES = (0.3, 1.2)  # The brightness of rims, over the contrast.
_BENEATH = 0.7  # Of the usual range for the layer that shows through, which is wide enough for an observer's guesses.
_MIXED = 0.15  # The share of pieces with the opposite contrast from which that is no accident.
_RANDOM = 16  # Microscopes of the family. The client's own can be one of them.
_UNITS = np.array([0.1, 0.1, 0.25, 0.04])  # How far the kept traits differ between those.
_MOST_UNLIKE = 2.0  # In such units: how far the client's own may be from the one whose place it takes.
_LEARNT_PART = 0.75  # Of the images of a class that has real pairs among the priors.
_learnt: dict[str, list[LearntMicroscope]] = {}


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


def _kept(microscope: Microscope) -> np.ndarray:
    return np.array([getattr(microscope, name) for name in KEPT])


def _learnt_from(priors: Candidates) -> list[LearntMicroscope]:
    """None for masks alone, or for pairs whose images do not follow their masks. The latest ones are remembered."""
    if not isinstance(priors, Pairs):
        return []
    if (key := priors.fingerprint()) not in _learnt:
        if len(_learnt) >= limits.PRIOR_CLASSES:
            _learnt.clear()
        _learnt[key] = []
        with suppress(InputError):
            _learnt[key] = require_paired(priors.shuffled(0, "cover"), "the priors", 2).microscopes
    return _learnt[key]


@dataclass(frozen=True)
class Family:
    """Its `members`, and for each pair of a cover the one that it is `drawn_by`. `own` is the client's, if any."""

    members: list[Instrument]
    drawn_by: np.ndarray
    own: Lookalike | None

    @classmethod
    def chosen(
        cls, client: Batch, classes: Sequence[Candidates], class_of_pair: np.ndarray, generator: np.random.Generator
    ) -> "Family":
        """The client's fitted microscope is moved at random, once, which hides what its layouts did to the fit."""
        ours = Lookalike(Lookalike.fitted(client, generator).microscope.varied(generator))
        lookalikes = [Lookalike(Microscope.random(generator)) for _ in range(_RANDOM)]
        apart = [np.linalg.norm((_kept(one.microscope) - _kept(ours.microscope)) / _UNITS) for one in lookalikes]
        if has_place := bool(min(apart) < _MOST_UNLIKE):
            lookalikes[int(np.argmin(apart))] = ours
        members: list[Instrument] = [*lookalikes]
        drawn_by = generator.permutation(len(class_of_pair)) % _RANDOM
        for index, priors in enumerate(classes):
            if learnt := _learnt_from(priors):
                places = np.flatnonzero(class_of_pair == index)
                places = places[: round(_LEARNT_PART * len(places))]
                drawn_by[places] = len(members) + np.arange(len(places)) % len(learnt)
                members += learnt
        return cls(members, drawn_by, ours if has_place else None)

    def images(self, masks: np.ndarray, part: slice, generator: np.random.Generator) -> np.ndarray:
        """Of that part of a cover's masks. Any of the masks may be the layer beneath."""
        places = np.arange(len(masks))[part]
        images = np.empty((len(places), *masks.shape[1:]), np.float32)
        for member in np.unique(self.drawn_by[places]):
            chosen = np.flatnonzero(self.drawn_by[places] == member)
            for group in np.array_split(chosen, -(-len(chosen) // _GROUP)):
                below = masks[generator.integers(len(masks), size=len(group))]
                images[group] = self.members[member](masks[places[group]], generator, below)
        return images
