"""The pixel values of one mask file, before its folder has said what they mean."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from ..core import limits
from ..core.errors import InputError
from .colours import packed
from .decoding import Deep, decoded, opaque


@dataclass(frozen=True)
class Stored:
    """The `values` that a viewer shows, as `colours.py` numbers them. A file with a `palette` has `indices` too."""

    values: np.ndarray
    lossy: bool = False
    indices: np.ndarray | None = None
    palette: bytes = b""
    reversed_bits: bool = False
    """Whether it is a 1-bit TIFF whose 0 is white. tifffile saves a boolean array so, which turns True black."""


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


def stored_mask(path: Path) -> Stored:
    image = decoded(path)
    if isinstance(image, Deep):
        return Stored(_from_deep(path, image))
    shown = opaque(image)
    if shown.mode in ("1", "L"):
        values = np.asarray(shown.convert("L"))
    else:
        values = _from_channels(np.asarray(shown.convert("RGB")))
    if image.mode == "P":
        return Stored(values, False, np.asarray(image), bytes(image.getpalette() or []))
    white_is_zero = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    if white_is_zero and _are_labels(255 - values):
        values = 255 - values
    return Stored(values, _is_lossy(image), reversed_bits=white_is_zero and image.mode == "1")
