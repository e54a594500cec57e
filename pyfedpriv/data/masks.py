"""Folders of masks: the priors, and what clients hold."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import cv2
import numpy as np

from .. import limits
from ..errors import InputError
from ..seeds import digest, stream
from . import tiles
from .images import image_files, read_image, subfolders


@dataclass(frozen=True)
class Masks:
    """Named boolean masks of one size. If they are tiles, `cells` holds what they were laid from."""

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
        covers = [
            cv2.resize(mask.astype(np.float32), (size, size), interpolation=cv2.INTER_AREA) for mask in self.pixels
        ]
        return Masks(self.names, np.stack(covers) >= 0.5, self.cells)

    @property
    def distinct_cells(self) -> int:
        return len(self.cells or set(self.fingerprints()))

    def dealt(self, parts: int, seed: int, purpose: str) -> list["Masks"]:
        """Parts of nearly equal size that share no cell, the smaller ones first. Tiles are laid afresh for that."""
        source = (self.cells or self).shuffled(seed, purpose)
        hands = [source[len(source) * i // parts : len(source) * (i + 1) // parts] for i in range(parts)]
        count, generator = -(-len(self) // parts), stream(seed, purpose, "tiles")
        return [hand if isinstance(hand, Masks) else tiled(hand, count, self.shape[0], generator) for hand in hands]


def tiled(cells: tiles.Cells, count: int, size: int, generator: np.random.Generator) -> Masks:
    return Masks(tuple(f"tile{index:05}" for index in range(count)), cells.lay(count, size, generator), cells)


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


def read_mask(path: Path) -> np.ndarray:
    grey = read_image(path, colour=True).max(2)
    if grey.max() < 0.1 and len(np.unique(grey)) > 2 and path.suffix.lower() not in (".jpg", ".jpeg"):
        raise InputError(f"{path} looks like a map of several labels. A mask has two values: save one for each class.")
    # 0/1, 0/255 and 16-bit masks, and the soft edges of JPEG, all split at half of their brightest value.
    return grey > grey.max() / 2


def read_masks(folder: Path) -> Masks:
    paths = image_files(folder)
    if not paths:
        raise InputError(f"{folder} holds no masks. Put PNG masks in it (`pyfedpriv cells` draws them), or remove it.")
    if len(paths) > limits.MASKS_PER_CLASS or len(paths) * read_mask(paths[0]).size > limits.MASK_PIXELS:
        raise InputError(
            f"{folder} is past the limit of {limits.MASKS_PER_CLASS:,} masks or {limits.MASK_PIXELS:,} pixels. "
            "Keep fewer masks in it."
        )
    masks = {path: read_mask(path) for path in paths}
    require_one_size({path: mask.shape for path, mask in masks.items()})
    cells = tiles.read_cells(folder / tiles.FILE) if (folder / tiles.FILE).exists() else None
    return Masks(tuple(path.stem for path in paths), np.stack(list(masks.values())), cells)


def read_priors(folder: str | Path) -> Priors:
    """Read a folder that holds a folder of mask images for each class."""
    folder = Path(folder)
    classes = subfolders(folder)
    if len(classes) < 2:
        raise InputError(
            f"{folder} holds {len(classes)} class folder{'' if len(classes) == 1 else 's'}, and the attack compares "
            "at least two. Give a folder like the one `pyfedpriv cells` writes: scll/metal/, scll/diffusion/."
        )
    priors = {path.name: read_masks(path) for path in classes}
    require_one_size({path: priors[path.name].shape for path in classes})
    for name, masks in priors.items():
        for cell, mask in zip(masks.names, masks.pixels, strict=True):
            if not mask.any():
                raise InputError(f"The prior {folder / name / cell} is blank, so it has no Dice score. Remove it.")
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
        (folder / file_name(name)).write_bytes(cv2.imencode(".png", mask.astype(np.uint8) * 255)[1].tobytes())
    if masks.cells:
        (folder / tiles.FILE).write_bytes(tiles.cells_bytes(masks.cells))
