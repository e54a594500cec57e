"""Adding masks to a folder of priors without disturbing what is there."""

from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..core.outputs import staged
from ..core.written import SHEET
from . import tiles
from .candidates import Priors, Tiles
from .decoding import image_shape
from .images import image_files, size_text, subfolders
from .mask_files import read_mask
from .masks import file_name, write_masks


def check_class_name(name: str) -> None:
    if not name or name.startswith(".") or not name.isprintable() or set(name) & set("/\\") or len(name.encode()) > 200:
        raise InputError(
            f"{name!r} cannot name a class, which is a folder. Use a short name with no slash or leading dot."
        )
    if name.lower() == SHEET:
        raise InputError(f"{name!r} cannot name a class, as the contact sheet has that name. Use another.")


def add_priors(priors: Priors, folder: Path, *, sheet: bytes | None = None, force: bool = False) -> None:
    """A mask that is already there with other pixels is replaced only with `force`. Sizes never mix.

    `sheet` is a picture of the new masks, and replaces that of an earlier call.
    """
    new = {
        folder / label / file_name(name): mask
        for label, masks in priors.items()
        for name, mask in zip(masks.names, masks.pixels, strict=True)
    }
    shape = next(iter(priors.values())).shape
    with staged(folder, adding=True) as stage:
        for label in subfolders(folder):
            kept = next((path for path in image_files(label) if path not in new), None)
            if kept is not None and (found := image_shape(kept)) != shape:
                raise InputError(
                    f"{kept} is {size_text(found)} pixels and the new masks are {size_text(shape)}. "
                    f"Priors share one size: give --size {size_text(found)}, or another --out."
                )
        for name, masks in priors.items():
            old = image_files(folder / name) if (folder / name).is_dir() else []
            was_tiled = (folder / name / tiles.FILE).exists()
            if old and (was_tiled != isinstance(masks, Tiles) or (was_tiled and not new.keys() >= set(old))):
                raise InputError(
                    f"{folder / name} holds other {'tiles' if was_tiled else 'masks'}, and a class of tiles comes "
                    "from one call. Name another class or --out, or remove that folder."
                )
        for path, mask in new.items():
            if not force and path.exists() and not np.array_equal(read_mask(path), mask):
                raise InputError(f"{path} exists and shows another mask. Name another class or --out, or give --force.")
        for name, masks in priors.items():
            write_masks(masks, stage / name)
        if sheet is not None:
            (stage / SHEET).write_bytes(sheet)
