"""Adding masks to a folder of priors without disturbing what is there."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..core.output.folders import staged
from ..core.output.written import SHEET
from ..data.candidates import Priors
from ..data.images.decoding import image_shape
from ..data.images.files import image_files, size_text, subfolders
from ..data.images.mask_files import read_mask, recorded_scale
from .layout import tiles
from .layout.tiled import Tiles
from .masks import file_name, write_masks

_STRETCHED = "none"  # The scale of single cells.


def check_class_name(name: str) -> None:
    if not name or name.startswith(".") or not name.isprintable() or set(name) & set("/\\") or len(name.encode()) > 200:
        raise InputError(
            f"{name!r} cannot name a class, which is a folder. Use a short name with no slash or leading dot."
        )
    if name.lower() == SHEET:
        raise InputError(f"{name!r} cannot name a class, as the contact sheet has that name. Use another.")


def _scale_text(scale: str) -> str:
    return "as stretched cells" if scale == _STRETCHED else f"at --nm-per-pixel {scale}"


def _refuse_other_scales(folder: Path, priors: Priors, replaced: Collection[Path], scale: str) -> None:
    """A class has one scale, and so have the pieces of designs in all classes: a scale would pass for a class."""
    for label in subfolders(folder):
        for path in (path for path in image_files(label) if path not in replaced):
            recorded = recorded_scale(path)
            if recorded not in (None, scale) and (label.name in priors or _STRETCHED not in (recorded, scale)):
                raise InputError(
                    f"{label} was drawn {_scale_text(str(recorded))}, and the new masks are {_scale_text(scale)}. "
                    "Priors share one scale: draw them alike, or give another --out."
                )


def _refuse_half_a_design(changed: list[Path], replaced: Collection[Path]) -> None:
    """Pieces that change were drawn otherwise, even if they record no scale. None of their design may then stay."""
    for label, design in {(path.parent, path.name.rpartition("#")[0]) for path in changed if "#" in path.name}:
        if any(path.name.startswith(f"{design}#") and path not in replaced for path in image_files(label)):
            raise InputError(
                f"{label} holds pieces of {design} at another scale, or of another layer, and they would mix with the "
                "new ones. Remove them, or name another class or --out."
            )


def add_priors(
    priors: Priors, folder: Path, *, nm_per_pixel: float | None = None, sheet: bytes | None = None, force: bool = False
) -> None:
    """A mask that is already there with other pixels is replaced only with `force`. Sizes and scales never mix.

    Without `nm_per_pixel` they are stretched cells. `sheet` is a picture of the new masks, and replaces the last one.
    """
    new = {
        folder / label / file_name(name): mask
        for label, masks in priors.items()
        for name, mask in zip(masks.names, masks.pixels, strict=True)
    }
    shape = next(iter(priors.values())).shape
    scale = f"{nm_per_pixel:.12g}" if nm_per_pixel else _STRETCHED
    tiled = any(isinstance(masks, Tiles) for masks in priors.values())  # Their scale is searched, and may differ.
    with staged(folder, adding=True) as stage:
        for label in subfolders(folder):
            kept = next((path for path in image_files(label) if path not in new), None)
            if kept is not None and (kept_shape := image_shape(kept)) != shape:
                raise InputError(
                    f"{kept} is {size_text(kept_shape)} pixels and the new masks are {size_text(shape)}. "
                    f"Priors share one size: give --size {size_text(kept_shape)}, or another --out."
                )
        for name, masks in priors.items():
            old = image_files(folder / name) if (folder / name).is_dir() else []
            was_tiled = (folder / name / tiles.FILE).exists()
            if old and (was_tiled != isinstance(masks, Tiles) or (was_tiled and not new.keys() >= set(old))):
                raise InputError(
                    f"{folder / name} holds other {'tiles' if was_tiled else 'masks'}, and a class of tiles comes "
                    "from one call. Name another class or --out, or remove that folder."
                )
        if not tiled:
            _refuse_other_scales(folder, priors, new, scale)
        changed = [path for path, mask in new.items() if path.exists() and not np.array_equal(read_mask(path), mask)]
        _refuse_half_a_design(changed, new)
        if changed and not force:
            raise InputError(
                f"{changed[0]} exists and shows another mask. Name another class or --out, or give --force."
            )
        for name, masks in priors.items():
            write_masks(masks, stage / name, None if tiled else scale)
        if sheet is not None:
            (stage / SHEET).write_bytes(sheet)
