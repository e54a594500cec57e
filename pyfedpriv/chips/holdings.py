"""What a client holds, from its folder or its dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..core import limits
from ..core.errors import InputError
from ..data.candidates import Candidates, Pairs, Priors, numbered_alike
from ..data.datasets import read_dataset
from ..data.images.pairing import holds_pairs
from ..data.images.pairs import read_pairs
from .masks import read_masks


@dataclass(frozen=True)
class Holding:
    """A client's examples, the class that they belong to, and the folder that they came from."""

    label: str
    examples: Candidates
    source: str | None = None


def read_holding(folder: Path, size: int | tuple[int, ...] | None = None, *, every_piece: bool = False) -> Holding:
    """Read a folder of masks, or one of real pairs, which are cut to `size`. Its class is the folder's name."""
    label = folder.absolute().name if folder.name != ".." else folder.resolve().name
    examples = read_pairs([folder], size, every_piece=every_piece)[0] if holds_pairs(folder) else read_masks(folder)
    return Holding(label, examples, str(folder))


def holding_from(dataset: object, label: str) -> Holding:
    """A client's pairs from a `Dataset` of images in 0..1 and their masks. Colour is taken to grey."""
    items = read_dataset(dataset, f"The dataset of {label}", limits.MASKS_PER_CLASS, whole=True)
    if items.pixels.ndim == 1 or items.inputs.min() < 0 or items.inputs.max() > 1:
        raise InputError(
            f"The dataset of {label} must give images in 0..1 with masks. Normalise them only in the training."
        )
    masks = items.pixels if items.pixels.max() > 1 else items.pixels.astype(bool)
    return Holding(label, Pairs(items.names, masks, items.inputs.mean(1)), source=label)


def labelled_alike(holdings: Sequence[Holding], priors: Priors) -> tuple[list[Holding], Priors]:
    """The same clients and priors, with one label for each colour among them all."""
    groups = numbered_alike([*priors.values(), *(holding.examples for holding in holdings)])
    held = [
        replace(holding, examples=examples) for holding, examples in zip(holdings, groups[len(priors) :], strict=True)
    ]
    return held, dict(zip(priors, groups, strict=False))
