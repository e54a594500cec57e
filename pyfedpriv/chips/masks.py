"""Folders of masks: the priors, and what clients hold."""

import math
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np

from ..core import limits
from ..core.errors import InputError
from ..core.seeds import digest
from ..data.candidates import Candidates, Masks, Priors, numbered_alike
from ..data.images.decoding import image_shape
from ..data.images.files import image_files, require_one_size, require_room, subfolders
from ..data.images.hints import read_hints
from ..data.images.legends import folder_legend
from ..data.images.mask_files import mask_bytes, recorded_scale
from ..data.images.mask_values import stored_mask
from ..data.images.pairing import holds_pairs
from ..data.images.pairs import read_pairs
from .layout import tiles
from .layout.tiled import Tiles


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


def _read(folder: Path, paths: list[Path]) -> Candidates:
    legend = folder_legend(paths, read_hints(folder))
    masks = {path: legend(stored_mask(path)) for path in paths}
    require_one_size({path: mask.shape for path, mask in masks.items()})
    names, pixels, cells = (
        tuple(unquote(path.stem) for path in paths),
        np.stack(list(masks.values())),
        folder / tiles.FILE,
    )
    scale = None
    with suppress(ValueError):  # Stretched cells record "none".
        scale = float(recorded_scale(paths[0]) or "")
    scale = scale if scale and 0 < scale < math.inf else None
    if cells.exists():
        return Tiles(names, pixels, tiles.read_cells(cells), nm_per_pixel=scale)
    return Masks(names, pixels, numbered=legend.numbered, nm_per_pixel=scale)


def read_masks(folder: Path) -> Candidates:
    return _read(folder, *_listed(folder, [folder]))


def read_priors(folder: str | Path, size: int | tuple[int, ...] | None = None) -> Priors:
    """Read a folder that has a folder for each class, which holds masks, or real pairs in `images/` and `masks/`.

    Real pairs are cut into pieces of `size`: a side, or a height and a width. Without it they take the masks' size.
    """
    sides = np.ravel(1 if size is None else size)
    if sides.dtype.kind != "i" or len(sides) not in (1, 2) or sides.min() < 1:
        raise InputError(f"size must be a whole number of pixels, or a height and a width, not {size!r}.")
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
    real, priors = list(filter(holds_pairs, classes)), {}
    drawn = [class_folder for class_folder in classes if class_folder not in real]
    for place, paths in zip(drawn, _listed(folder, drawn) if drawn else [], strict=True):
        masks = _read(place, paths)
        if blank := [path for path, mask in zip(paths, masks.pixels, strict=True) if mask.max() < 1]:
            raise InputError(f"The prior {blank[0]} is blank, so it has no Dice score. Remove it.")
        priors[place] = masks
    piece = tuple(np.resize(sides, 2).tolist()) if size else next((masks.shape for masks in priors.values()), None)
    for place, pairs in zip(real, read_pairs(real, piece) if real else [], strict=True):
        if pairs.pixels.max() < 1:
            raise InputError(f"The masks in {place} are all blank. Mark the foreground in white.")
        priors[place] = pairs
    return dict(
        zip(
            (class_folder.name for class_folder in classes),
            numbered_alike([priors[class_folder] for class_folder in classes]),
            strict=True,
        )
    )


def file_name(cell: str) -> str:
    """A name that stays one visible file on any system: other characters are percent-encoded."""
    name = quote(cell, safe="#")
    if name.startswith("."):
        name = "%2E" + name[1:]
    return (name if 0 < len(name) <= 200 else name[:180] + digest(cell)[:16]) + ".png"


def write_masks(masks: Candidates, folder: Path, scale: str | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, mask in zip(masks.names, masks.pixels, strict=True):
        (folder / file_name(name)).write_bytes(mask_bytes(mask, scale))
    if isinstance(masks, Tiles):
        (folder / tiles.FILE).write_bytes(tiles.cells_bytes(masks.cells))
