"""Covering a real client's data, as a dataset or a folder."""

import logging
import secrets
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from ...chips.holdings import Holding, holding_from, labelled_alike, read_holding
from ...chips.masks import read_priors
from ...chips.scales import cut_masks, cut_priors
from ...chips.sem.imaging_fit import require_paired
from ...chips.sem.plain import renderer
from ...core import limits
from ...core.errors import InputError
from ...data.candidates import Batch, Candidates, Pairs, Priors, require_priors
from ...data.datasets import is_dataset
from ...data.images.pairs import whole_masks
from ...settings import Imaging
from .drawing import Cover, check_cover, usual_count
from .overlap import own_layouts, with_stand_ins
from .self_check import check_it_hides
from .step import GIVES_AWAY

_POOR_FIT = 0.3  # The share of the images' variance that their masks explain.


@dataclass(frozen=True)
class Secret:
    """A real client's cover before its images are drawn, with the client's examples and its secret randomness.

    `left_out` counts the priors that were the client's own.
    """

    cover: Cover
    examples: Candidates
    generator: np.random.Generator
    warnings: list[str]
    left_out: int


def _at_one_scale(holding: Holding, priors: Priors, size: int | None) -> tuple[Candidates, Priors]:
    """The client's examples and the priors at one size. They are resized only if both are masks of one size."""
    examples = holding.examples
    if examples.real:
        return examples, cut_priors(priors, examples.shape)
    if size is None or all(masks.shape == examples.shape and not masks.real for masks in priors.values()):
        return examples.resized(size), {name: masks.resized(size) for name, masks in priors.items()}
    return cut_masks(examples, (size, size), f"The masks of {holding.source}"), cut_priors(priors, (size, size))


def _public_classes(priors: Priors, client: Candidates, folder: str | None) -> tuple[list[Candidates], int]:
    """Each class without the client's own layouts, which would be in its cover unasked, and how many those are."""
    is_private = own_layouts(priors, client, whole_masks(Path(folder)) if folder and client.real else ())
    for name, masks in priors.items():
        if is_private[name].any() and is_private[name][masks.patterned()].all():
            raise InputError(
                f"All priors of {name} are layouts of {folder or 'the client'} itself, so a cover of them would hide "
                "nothing. Add priors from other designs."
            )
    classes = [with_stand_ins(masks, is_private[name]) for name, masks in priors.items()]
    return classes, sum(int(flags.sum()) for flags in is_private.values())


def plan_cover(holding: Holding, priors: Priors, keep: str, count: int | None, size: int | None = None) -> Secret:
    """Check a real client's request, and choose the masks of its cover. No seed repeats the choice."""
    if keep not in GIVES_AWAY:
        raise InputError(f"keep must be {' or '.join(GIVES_AWAY)}, not {keep!r}.")
    (holding,), priors = labelled_alike([holding], priors)
    examples, priors = _at_one_scale(holding, priors, size)
    source = holding.source or "the client"
    check_cover(examples, list(priors.values()), source)
    classes, left_out = _public_classes(priors, examples, holding.source)
    if count is not None and (not isinstance(count, Integral) or isinstance(count, bool) or count < len(classes)):
        raise InputError(f"count must be a whole number, and at least the {len(classes)} classes, not {count!r}.")
    count = int(count or usual_count(len(examples), len(classes), keep))
    if count > limits.MASKS_PER_CLASS or count * examples.pixels[0].size > limits.MASK_PIXELS:
        raise InputError(
            f"A cover of {count:,} pairs is past the limit of {limits.MASKS_PER_CLASS:,} pairs or "
            f"{limits.MASK_PIXELS:,} pixels in all. Give a smaller count."
        )
    generator = np.random.default_rng(secrets.randbits(256))
    warnings = []
    if not isinstance(examples, Pairs):
        warnings.append(f"{source} holds no images, so none of the cover's are like your microscope's.")
    elif (explained := require_paired(examples, source, 1).explained) < _POOR_FIT:
        warnings.append(
            f"Drawn images are little like those of {source} (masks explain {max(explained, 0):.0%}), so a model "
            "may learn little from them. Cover can draw only shapes that differ from their ground in brightness."
        )
    check_it_hides(list(priors), classes, keep, generator)
    pairs = Batch(examples.images(renderer(Imaging()), generator), examples.pixels)
    return Secret(Cover.planned(pairs, classes, keep, count, generator), examples, generator, warnings, left_out)


def _holding(images: Tensor, labels: Tensor) -> Holding:
    images, labels = (torch.as_tensor(values).detach().cpu() for values in (images, labels))
    images, labels = (values[:, None] if values.ndim == 3 else values for values in (images, labels))
    if images.ndim != 4 or not len(images) or labels.shape != (len(images), 1, *images.shape[2:]):
        raise InputError(
            "The client's images must have the shape (N, channels, height, width), and its labels (N, 1, height, "
            f"width), not {tuple(images.shape)} and {tuple(labels.shape)}."
        )
    if not (images.is_floating_point() and images.min() >= 0 and images.max() <= 1):
        raise InputError("The client's images must be floats in 0..1. Scale them, and normalise only in training.")
    if not labels.double().equal(labels.double().round().clamp(-1, limits.LABELS)):
        raise InputError(f"The client's labels must be whole numbers up to {limits.LABELS}: 1 for the foreground.")
    names = tuple(map(str, range(len(images))))
    return Holding("client", Pairs(names, labels[:, 0].to(torch.int8).numpy(), images.float().mean(1).numpy()))


def cover(
    client: str | Path | tuple[Tensor, Tensor] | Dataset,
    priors: Priors | str | Path,
    *,
    keep: str = "imaging",
    count: int | None = None,
) -> TensorDataset:
    """Cover data to train on in place of a client's own, so that its updates do not tell which class it holds.

    The random numbers are the system's, and no seed repeats them. Make it once, and use it in every round.

    Args:
        client: A folder of pairs, a `Dataset` of them, or images and labels as a training function gets them.
        priors: The public classes, from `read_priors`, or their folder.
        keep: "imaging" for public layouts alone, or "layouts" to mix the client's own in.
        count: How many pairs to draw.

    Returns:
        A dataset of images and masks, each with one channel.

    Raises:
        InputError: The client's pairs or the priors are refused, a class has only the client's own layouts, or real
            priors show that the cover's images would still name the class.
    """
    require_priors(priors := read_priors(priors) if isinstance(priors, str | Path) else priors)
    if isinstance(client, str | Path):
        holding = read_holding(Path(client), next(iter(priors.values())).shape)
    elif isinstance(client, tuple | list) and len(client) == 2 and not isinstance(client[0], tuple):
        holding = _holding(*client)
    elif is_dataset(client):
        holding = replace(holding_from(client, "the client"), source=None)  # A source would be read as a folder.
    else:
        raise InputError(
            f"client must be a folder, a Dataset, or images and labels, not of type {type(client).__name__}."
        )
    secret = plan_cover(holding, priors, keep, count)
    for warning in secret.warnings:
        logging.getLogger("pyfedpriv").warning(warning)
    images = secret.cover.images(secret.generator)
    return TensorDataset(*(torch.from_numpy(values)[:, None].float() for values in (images, secret.cover.masks)))
