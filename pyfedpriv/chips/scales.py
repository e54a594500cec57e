"""Keeping priors and a client at one scale. Real images are cut to size and never shrunk, so the priors must be too."""

import numpy as np

from ..core.errors import InputError
from ..data.candidates import Candidates, Masks, Priors
from ..data.images.files import pieces, size_text


def cut_masks(masks: Candidates, shape: tuple[int, ...], source: str) -> Candidates:
    """Masks cut into pieces of that shape, without the blank ones. Each piece is named after its mask."""
    if masks.shape == shape:
        return masks
    if np.less(masks.shape, shape).any():
        raise InputError(
            f"{source} are {size_text(masks.shape)} pixels, too small to cut {size_text(shape)} from, and stretching "
            "would change their scale. Draw the priors at the client's size and scale, or lower the size."
        )
    count = int(np.floor_divide(masks.shape, shape).prod())
    pixels = np.concatenate([pieces(mask, shape, count) for mask in masks.pixels])
    names = tuple(f"{name}#{place}" for name in masks.names for place in range(count))
    if not (filled := np.flatnonzero((pixels > 0).any((1, 2))).tolist()):
        raise InputError(f"{source} are blank once they are cut to {size_text(shape)} pixels. Give another size.")
    return Masks(names, pixels, numbered=masks.numbered, nm_per_pixel=masks.nm_per_pixel)[filled]


def cut_priors(priors: Priors, shape: tuple[int, ...]) -> Priors:
    """The priors in pieces of that shape, at the scale that they were drawn at."""
    if any(masks.was_resized for masks in priors.values()):
        raise InputError(
            "The priors were resized, while real images are cut, so the two would differ in scale. Read the priors "
            "without a size."
        )
    return {name: cut_masks(masks, shape, f"The priors of {name}") for name, masks in priors.items()}
