"""The pixel values of one mask file, before its folder has said what they mean."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from ...core import limits
from ...core.errors import InputError
from .colours import packed
from .decoding import Deep, decoded, opaque, tiff_page

_INVERTING_TABLE = bytes(255 - index for index in range(256) for _ in "rgb")  # ImageJ's, as a palette.


@dataclass(frozen=True)
class Stored:
    """The `values` that a viewer shows, as `colours.py` numbers them. A file with a `palette` has `indices` too."""

    values: np.ndarray
    lossy: bool = False
    indices: np.ndarray | None = None
    palette: bytes = b""
    white_is_zero: bool = False
    """Whether it is a TIFF whose 0 is white, so that a viewer shows the opposite of what it stores."""
    drawn: np.ndarray | None = None
    """The values that its maker meant, where that is known and a viewer shows their opposite."""
    renumbered: bool = False
    """Whether it is a GIF that may have dropped unused colours, and with them the indices that the others had."""

    def as_drawn(self) -> "Stored":
        return self if self.drawn is None else Stored(self.drawn)


def _from_channels(channels: np.ndarray) -> np.ndarray:
    """Greys stay as they are, and colours are taken to 8 bits."""
    if channels.shape[2] == 1 or (channels == channels[..., :1]).all():
        return channels[..., 0]
    top = channels.max()
    scale = 255 if channels.dtype.kind == "f" and top <= 1 else 1 / 257 if top > 255 else 1
    return packed(channels if scale == 1 else np.rint(channels * scale).clip(0, 255))


def _from_deep(path: Path, deep: Deep) -> np.ndarray:
    if not np.isfinite(deep.samples).all():
        raise InputError(f"{path} has values that are not finite. Save it with 0 and 1.")
    values = _from_channels(deep.samples).astype(float)
    if deep.samples.dtype.kind == "f":
        return (deep.white or 1) - values if deep.white_is_zero else values.round(6)
    return (deep.white or 65535) - values if deep.white_is_zero and not _are_labels(values) else values


def _are_labels(values: np.ndarray) -> bool:
    """Whether stored values are small labels, which mean the same whichever end a TIFF calls white."""
    return bool(0 < values[values != 255].max(initial=0) <= limits.LABELS)


def _is_lossy(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression"))


def _is_from_imagej(path: Path) -> bool:
    """ImageJ shows a mask's 255 as black, through an inverting table, and so saves a TIFF whose 0 is white."""
    with tiff_page(path) as page:
        return page.is_imagej


def _may_be_renumbered(image: Image.Image, indices: np.ndarray, palette: bytes) -> bool:
    """Such a GIF uses every index up to its last, and its palette is the next power of two."""
    counts = np.bincount(indices.ravel())
    return image.format == "GIF" and bool(counts.all()) and len(palette) // 3 < 2 * len(counts)


def stored_mask(path: Path) -> Stored:
    image = decoded(path)
    if isinstance(image, Deep):
        meant = image.white_is_zero and _is_from_imagej(path)
        return Stored(
            _from_deep(path, image), drawn=_from_deep(path, replace(image, white_is_zero=False)) if meant else None
        )
    shown = opaque(image)
    if shown.mode in ("1", "L"):
        values = np.asarray(shown.convert("L"))
    else:
        values = _from_channels(np.asarray(shown.convert("RGB")))
    if image.mode == "P":
        indices, palette = np.asarray(image), bytes(image.getpalette() or [])
        drawn = indices if palette == _INVERTING_TABLE else None
        return Stored(
            values, False, indices, palette, drawn=drawn, renumbered=_may_be_renumbered(image, indices, palette)
        )
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) != 0:
        return Stored(values, _is_lossy(image))
    if _are_labels(255 - values):
        return Stored(255 - values, _is_lossy(image))
    return Stored(values, _is_lossy(image), white_is_zero=True, drawn=255 - values if _is_from_imagej(path) else None)
