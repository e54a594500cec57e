"""Masks as files. `legends.py` decides what the values in a folder of them mean."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from ...core import limits
from .decoding import header
from .hints import read_hints
from .legends import folder_legend
from .mask_values import stored_mask

_SCALE = "nm_per_pixel"


def read_mask(path: Path) -> np.ndarray:
    """One mask, as if it were alone in its folder."""
    return folder_legend([path], read_hints(path.parent))(stored_mask(path))


def mask_bytes(mask: np.ndarray, scale: str | None = None) -> bytes:
    """A PNG. Labels are the indices of a palette, so that a viewer shows them. The `scale` goes into a text chunk."""
    image = Image.fromarray(mask.astype(np.uint8) * np.uint8(255 if mask.dtype == bool else 1))
    if mask.dtype != bool:
        entries = 256 if mask.min() < 0 else limits.LABELS + 1  # Ignored pixels become 255.
        image.putpalette([label * step % 256 for label in range(entries) for step in (67, 119, 221)])
    text, file = PngImagePlugin.PngInfo(), io.BytesIO()
    if scale:
        text.add_text(_SCALE, scale)
    image.save(file, "PNG", pnginfo=text, compress_level=1)
    return file.getvalue()


def recorded_scale(path: Path) -> str | None:
    """The scale that a mask was written with, if any."""
    if path.suffix != ".png":
        return None
    with header(path) as image:
        return image.info.get(_SCALE)
