"""Folders of masks: the priors, and what clients hold."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote

import cv2
import numpy as np

from ..core import limits
from ..core.errors import InputError
from ..core.seeds import digest, stream
from . import tiles
from .images import image_files, image_shape, subfolders
from .mask_files import mask_bytes, read_mask


@dataclass(frozen=True)
class Masks:
    """Named masks of one size, boolean or maps of labels. If they are tiles, `cells` holds what they were laid from."""

    names: tuple[str, ...]
    pixels: np.ndarray
    cells: tiles.Cells | None = None

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, indices: list[int] | slice) -> "Masks":
        names = self.names[indices] if isinstance(indices, slice) else tuple(self.names[i] for i in indices)
        return Masks(names, self.pixels[indices], self.cells)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape[1:]

    def fingerprints(self) -> list[str]:
        return [digest(mask)[:16] for mask in self.pixels]

    def shuffled(self, seed: int, purpose: str) -> "Masks":
        """The distinct masks, in an order that depends on their pixels and not on their names."""
        first = {digest(seed, purpose, self.pixels[i]): i for i in reversed(range(len(self)))}
        return self[[first[key] for key in sorted(first)]]

    def resized(self, size: int | None) -> "Masks":
        if size is None or self.shape == (size, size):
            return self
        shrink = partial(cv2.resize, dsize=(size, size), interpolation=cv2.INTER_AREA)
        return Masks(self.names, np.stack([resampled(mask, shrink) for mask in self.pixels]), self.cells)

    @property
    def distinct_cells(self) -> int:
        return len(self.cells or set(self.fingerprints()))

    def dealt(self, parts: int, seed: int, purpose: str) -> list["Masks"]:
        """Parts of nearly equal size that share no cell, the smaller ones first. Tiles are laid afresh for that."""
        source = (self.cells or self).shuffled(seed, purpose)
        hands = [source[len(source) * i // parts : len(source) * (i + 1) // parts] for i in range(parts)]
        count, generator = -(-len(self) // parts), stream(seed, purpose, "tiles")
        return [hand if isinstance(hand, Masks) else tiled(hand, count, self.shape, generator) for hand in hands]


def resampled(mask: np.ndarray, move: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """`move` interpolates a picture. Each pixel takes the label that covers most of it, the higher one at a tie."""
    top = int(mask.max())
    covers = [move((mask == label).astype(np.float32)) for label in range(top, 0, -1)] or [move(np.float32(1) * mask)]
    return (max(top, 1) - np.argmax([*covers, 1 - np.sum(covers, 0)], 0)).astype(mask.dtype)


def require_priors(priors: object) -> None:
    if not isinstance(priors, Mapping) or not priors or not all(isinstance(own, Masks) for own in priors.values()):
        raise InputError("priors must hold masks by class. Read their folder with read_priors.")


def highest_label(groups: Iterable[Masks]) -> int:
    return max(int(masks.pixels.max(initial=1)) for masks in groups)


def tiled(cells: tiles.Cells, count: int, shape: tuple[int, ...], generator: np.random.Generator) -> Masks:
    return Masks(tuple(f"tile{index:05}" for index in range(count)), cells.lay(count, shape, generator), cells)


Priors = dict[str, Masks]
"""Masks by class, in the alphabetical order of the classes."""


def size_text(shape: tuple[int, ...]) -> str:
    return f"{shape[-1]}x{shape[-2]}"


def require_one_size(shapes: dict[Path, tuple[int, ...]]) -> None:
    """Refuse the first picture that differs from most others."""
    usual = Counter(shapes.values()).most_common(1)[0][0]
    example = next(path for path, shape in shapes.items() if shape == usual)
    for path, shape in shapes.items():
        if shape != usual:
            raise InputError(
                f"{path} is {size_text(shape)} pixels, but {example} is {size_text(usual)}. "
                "All must be of one size: draw them with one --size."
            )


def require_room(folder: Path, count: int, pixels: int) -> None:
    if count > limits.MASKS_PER_CLASS or pixels > limits.MASK_PIXELS:
        raise InputError(
            f"{folder} is past the limit of {limits.MASKS_PER_CLASS:,} masks a class or {limits.MASK_PIXELS:,} pixels "
            "in all. Keep fewer or smaller pictures in it."
        )


def _listed(root: Path, folders: list[Path]) -> list[list[Path]]:
    """Each folder's masks, once their number and their headers have passed."""
    listed = [image_files(folder) for folder in folders]
    for folder, paths in zip(folders, listed, strict=True):
        if not paths:
            raise InputError(
                f"{folder} holds no masks. Put PNG masks in it (`pyfedpriv cells` draws them), or remove it."
            )
    require_room(root, max(map(len, listed)), sum(len(paths) * math.prod(image_shape(paths[0])) for paths in listed))
    require_one_size({path: image_shape(path) for paths in listed for path in paths})
    return listed


def _read(folder: Path, paths: list[Path]) -> Masks:
    masks = {path: read_mask(path) for path in paths}
    require_one_size({path: mask.shape for path, mask in masks.items()})
    cells = tiles.read_cells(folder / tiles.FILE) if (folder / tiles.FILE).exists() else None
    return Masks(tuple(unquote(path.stem) for path in paths), np.stack(list(masks.values())), cells)


def read_masks(folder: Path) -> Masks:
    return _read(folder, *_listed(folder, [folder]))


def read_priors(folder: str | Path) -> Priors:
    """Read a folder that holds a folder of mask images for each class."""
    folder = Path(folder)
    classes = subfolders(folder)
    if len(classes) < 2:
        raise InputError(
            f"{folder} holds {len(classes)} class folder{'' if len(classes) == 1 else 's'}, and the attack compares "
            "at least two. Give a folder like the one `pyfedpriv cells` writes: scll/metal/, scll/diffusion/."
        )
    if len(classes) > limits.PRIOR_CLASSES:
        raise InputError(
            f"{folder} holds {len(classes)} classes, past the limit of {limits.PRIOR_CLASSES}. Keep fewer."
        )
    priors = {}
    for own, paths in zip(classes, _listed(folder, classes), strict=True):
        priors[own.name] = _read(own, paths)
        for path, mask in zip(paths, priors[own.name].pixels, strict=True):
            if not mask.any():
                raise InputError(f"The prior {path} is blank, so it has no Dice score. Remove it.")
    return priors


def file_name(cell: str) -> str:
    """A name that stays one visible file on any system: other characters are percent-encoded."""
    name = quote(cell, safe="")
    if name.startswith("."):
        name = "%2E" + name[1:]
    return (name if 0 < len(name) <= 200 else name[:180] + digest(cell)[:16]) + ".png"


def write_masks(masks: Masks, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, mask in zip(masks.names, masks.pixels, strict=True):
        (folder / file_name(name)).write_bytes(mask_bytes(mask))
    if masks.cells:
        (folder / tiles.FILE).write_bytes(tiles.cells_bytes(masks.cells))
