"""Masks as files. `legends.py` decides what the values in a folder of them mean."""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..core import limits
from .hints import read_hints
from .legends import folder_legend
from .mask_values import stored_mask


def read_mask(path: Path) -> np.ndarray:
    """One mask, as if it were alone in its folder."""
    return folder_legend([path], read_hints(path.parent))(stored_mask(path))


def mask_bytes(mask: np.ndarray) -> bytes:
    """A PNG. Labels are the indices of a palette, so that a viewer shows them."""
    if mask.dtype == bool:
        return cv2.imencode(".png", mask.astype(np.uint8) * 255)[1].tobytes()
    image, file = Image.fromarray(mask.astype(np.uint8)), io.BytesIO()
    entries = 256 if mask.min() < 0 else limits.LABELS + 1  # Ignored pixels become 255.
    image.putpalette([label * step % 256 for label in range(entries) for step in (67, 119, 221)])
    image.save(file, "PNG")
    return file.getvalue()
