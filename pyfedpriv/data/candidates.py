"""Candidates: the examples of one class, of whatever kind, as the attacks and the simulated clients draw on them.

A new kind subclasses `Candidates`, and `chips.masks.read_priors` learns to read it. No attack needs to change.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import cv2
import numpy as np

from ..core import limits
from ..core.errors import InputError
from ..core.seeds import digest
from .images.colours import IGNORED, in_order

if TYPE_CHECKING:  # Drawing masks needs no torch.
    import torch
    from torch import Tensor

_PIECE = re.compile(r"(.+?)(?:#[-\d_]+)+")  # A piece is named after its source, as in 07#12.
_LEANINGS = (3, 1.5)  # Of the log odds of the busiest and of the fullest mask. Designs differ about this much.


class Batch(NamedTuple):
    """Images as the model takes them, and their targets.

    Grey images and masks are (count, height, width). Other images have their channels after the count, and a
    classifier's targets are class numbers.
    """

    images: np.ndarray
    masks: np.ndarray

    def tensors(self, device: "torch.device") -> tuple["Tensor", "Tensor"]:
        """As a task takes them: with an axis of channels and as floats, but for class numbers."""
        from ..core.devices import on_device

        images, targets = (on_device(values, device) for values in self)
        images = images[:, None] if images.ndim == 3 else images
        return images.float(), targets if targets.ndim == 1 else targets[:, None].float()


Renderer = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""Takes a stack of masks to images in 0..1."""


class Appearance(Protocol):
    """How a client's images look: how masks are rendered, and how images are fed to the model."""

    def render(self, masks: np.ndarray, generator: np.random.Generator) -> np.ndarray: ...

    def fed(self, images: np.ndarray) -> np.ndarray: ...

    def values(self) -> dict[str, float]: ...


Draw = Callable[[int, Appearance], Batch]
"""Gives the next batch of that many examples, as they look under those conditions."""


@dataclass(frozen=True)
class Candidates:
    """Named examples of one size. `pixels` are their masks, which are boolean or maps of labels.

    A pixel that nobody labelled is `IGNORED`, which is negative: it is never foreground, and no loss counts it.
    """

    names: tuple[str, ...]
    pixels: np.ndarray
    numbered: tuple[float, ...] = dataclasses.field(default=(), kw_only=True)
    """The grey or colour that each label had in the files, if the labels were numbered as they were read."""
    was_resized: bool = dataclasses.field(default=False, kw_only=True)
    """Whether they are no longer at the scale of their files."""
    nm_per_pixel: float | None = dataclasses.field(default=None, kw_only=True)
    """The scale that their files record, if any."""
    kind: ClassVar[str]
    real: ClassVar[bool] = False  # Whether the images come from a microscope.
    axes: ClassVar[tuple[str, ...]] = ("noise", "blur", "brightness", "contrast")  # The conditions that matter.

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, indices: list[int] | slice) -> Self:
        names = self.names[indices] if isinstance(indices, slice) else tuple(self.names[i] for i in indices)
        return dataclasses.replace(self, names=names, pixels=self.pixels[indices])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape[1:]

    def images(self, render: Renderer, generator: np.random.Generator) -> np.ndarray:
        """An image in 0..1 for each mask. Kinds that have none of their own use the renderer."""
        return render(self.pixels, generator)

    def batches(self, generator: np.random.Generator) -> Draw:
        """Batches without end, of these examples by turns."""
        turns = cycle(range(len(self)))

        def draw(count: int, conditions: Appearance) -> Batch:
            chosen = self[list(islice(turns, count))]
            return Batch(conditions.fed(chosen.images(conditions.render, generator)), chosen.pixels)

        return draw

    def like_a_client(self, count: int, generator: np.random.Generator) -> Self:
        """So many of them, as one client might hold. Each call leans at random to busy or plain, full or empty ones."""
        traits = np.stack([busyness(self.pixels), (self.pixels > 0).mean((1, 2))])
        odds = np.exp(generator.normal(0, _LEANINGS) @ traits.argsort(1).argsort(1) / len(self))
        return self[generator.choice(len(self), count, p=odds / odds.sum()).tolist()]

    def patterned(self) -> list[int]:
        """The places of those whose mask shows more than one label."""
        return np.flatnonzero(np.ptp(self.pixels.astype(np.int8).clip(0), axis=(1, 2))).tolist()

    def resized(self, size: int | None) -> Self:
        if size is None or self.shape == (size, size):
            return self
        shrink = partial(cv2.resize, dsize=(size, size), interpolation=cv2.INTER_AREA)
        pixels = np.stack([resampled(mask, shrink) for mask in self.pixels])
        return dataclasses.replace(self, pixels=pixels, was_resized=True)

    def arrays(self) -> tuple[np.ndarray, ...]:
        """All that they hold, with a row for each."""
        return (self.pixels,)

    def fingerprint(self) -> str:
        """A digest of them all, in their order and with their sources."""
        return digest(self.kind, *self.arrays(), np.unique(self.sources(), return_inverse=True)[1])

    def fingerprints(self) -> list[str]:
        """Short hashes that recognise an example under any name."""
        return [digest(mask)[:16] for mask in self.pixels]

    @property
    def distinct(self) -> int:
        return len(set(self.fingerprints()))

    @property
    def realistic(self) -> bool:
        """Whether they are what a lab's own images show: real pairs, or pieces of a placed design."""
        return self.real or all(map(_PIECE.fullmatch, self.names))

    def sources(self) -> list[str]:
        """The image or design that each was cut from. Pieces of a class's only design count as separate sources."""
        sources = [match[1] if (match := _PIECE.fullmatch(name)) else None for name in self.names]
        if len(set(sources)) == 1 and not self.real:
            return self.fingerprints()
        return [source or fingerprint for source, fingerprint in zip(sources, self.fingerprints(), strict=True)]

    @property
    def most_parts(self) -> int:
        """Into how many parts they can be dealt."""
        return min(self.distinct, len(set(self.sources())))

    def shuffled(self, seed: int, purpose: str) -> Self:
        """The distinct ones, in an order that depends on their pixels and not on their names."""
        first = {digest(seed, purpose, *(part[i] for part in self.arrays())): i for i in reversed(range(len(self)))}
        return self[[first[key] for key in sorted(first)]]

    def group_k_fold(self, parts: int, seed: int, purpose: str) -> list[Self]:
        """Parts that share no source, with nearly equal numbers of sources, the smaller ones first."""
        shuffled = self.shuffled(seed, purpose)
        sources = shuffled.sources()
        hands = equal_parts(list(dict.fromkeys(sources)), parts)
        return [shuffled[[i for i, source in enumerate(sources) if source in hand]] for hand in map(set, hands)]


class Masks(Candidates):
    """Masks of single cells or of pieces of a design. Their images are rendered."""

    kind = "masks"


@dataclass(frozen=True)
class Pairs(Candidates):
    """Real images in 0..1 with their masks, usually pieces cut from larger ones."""

    photographs: np.ndarray
    kind, real, axes = "real pairs", True, ("brightness", "contrast")

    def __getitem__(self, indices: list[int] | slice) -> Self:
        return dataclasses.replace(super().__getitem__(indices), photographs=self.photographs[indices])

    def images(self, render: Renderer, generator: np.random.Generator) -> np.ndarray:
        return self.photographs

    def resized(self, size: int | None) -> Self:
        """Shrinking would change their scale, so they are cut to size when they are read."""
        return self

    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.pixels, self.photographs

    def fingerprints(self) -> list[str]:
        """A nearly uniform mask occurs in any class, so its image stands for it."""
        plain = np.abs((self.pixels > 0).mean((1, 2)) - 0.5) > 0.4
        return [digest((self.photographs if is_plain else self.pixels)[i])[:16] for i, is_plain in enumerate(plain)]


Priors = dict[str, Candidates]
"""Candidates by class, in the alphabetical order of the classes."""


def equal_parts(items: Any, parts: int) -> list[Any]:
    return [items[len(items) * i // parts : len(items) * (i + 1) // parts] for i in range(parts)]


def busyness(masks: np.ndarray) -> np.ndarray:
    """The edges in each mask, for each pixel."""
    return sum(np.diff(masks > 0, axis=axis).mean((-2, -1)) for axis in (-2, -1))  # type: ignore[return-value]


def resampled(mask: np.ndarray, move: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """A mask after `move` has interpolated it. A pixel takes the label that covers most of it, the higher at a tie."""
    labels = [*range(max(int(mask.max()), 1), 0, -1), *[IGNORED] * bool(mask.min() < 0)]
    covers = [move((mask == label).astype(np.float32)) for label in labels]
    return np.array([*labels, 0], mask.dtype)[np.argmax([*covers, 1 - np.sum(covers, 0)], 0)]


def bent(mask: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A mask turned, zoomed and bent at random, until it is no layout."""
    height, width = mask.shape
    angle, zoom = generator.uniform(0, 2 * np.pi), generator.uniform(0.5, 1.2)
    turn = zoom * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    bend = cv2.resize(generator.normal(0, 0.07, (5, 5, 2)), (width, height), interpolation=cv2.INTER_CUBIC)
    places = np.indices((width, height)).T @ turn + (bend + generator.random(2)) * (width, height)
    x, y = places.astype(np.float32).transpose(2, 0, 1)
    return resampled(mask, lambda cover: cv2.remap(cover, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT))


def require_priors(priors: object) -> None:
    if (
        not isinstance(priors, Mapping)
        or not priors
        or not all(isinstance(examples, Candidates) for examples in priors.values())
    ):
        raise InputError("priors must hold masks by class. Read their folder, or a Dataset for each, with read_priors.")


def highest_label(groups: Iterable[Candidates]) -> int:
    """In any mask. A classifier's targets are no masks."""
    return max(int(group.pixels.max(initial=1)) if group.pixels.ndim > 1 else 1 for group in groups)


def numbered_alike(groups: Sequence[Candidates]) -> list[Candidates]:
    """Folders that share a colour are numbered as one, since one of them may lack a colour that the others have."""
    families: list[set[float]] = []
    for examples in groups:
        kin = [family for family in families if family & set(examples.numbered[1:])]
        families = [family for family in families if family not in kin] + [set(examples.numbered[1:]).union(*kin)]

    def renumbered(group: Candidates) -> Candidates:
        family = next((family for family in families if family & set(group.numbered[1:])), None)
        if family is None:
            return group
        marks = [value for value in in_order({*family, 0}) if value in family]
        if len(marks) > limits.LABELS:
            raise InputError(
                f"The folders' masks have {len(marks)} colours together, past the limit of {limits.LABELS}. Join some "
                "in a pixels.toml above the folders."
            )
        labels = [marks.index(value) + 1 if value in family else 0 for value in group.numbered]
        if labels == list(range(len(labels))):
            return group
        pixels = np.array([*labels, IGNORED], np.int8)[group.pixels.astype(np.int8)]
        return dataclasses.replace(group, pixels=pixels, numbered=(0, *marks))

    return list(map(renumbered, groups))


def rendered_twins(classes: Iterable[Candidates]) -> dict[int, Masks]:
    """Where only some classes have real images: for the place of each such class, its masks alone."""
    classes = list(classes)
    twins = {index: Masks(examples.names, examples.pixels) for index, examples in enumerate(classes) if examples.real}
    return twins if len(twins) < len(classes) else {}
