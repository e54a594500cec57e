"""One mask as a file: a picture of two values, or a map of small labels."""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..core import limits
from ..core.errors import InputError
from .images import opaque, opened

_SOLID = 0.01  # Of the picture. Soft edges have no flat areas of that size.


def _palette_labels(image: Image.Image) -> np.ndarray | None:
    """The indices, if they stand for colours on a black ground. Greys are a picture, and so is one colour on white."""
    colours = np.reshape(image.getpalette() or [], (-1, 3))
    indices = np.asarray(image)
    if indices.max() >= min(len(colours), limits.LABELS + 1) or colours[0].any():
        return None
    return indices if np.ptp(colours[np.unique(indices)], axis=1).any() else None


def _has_several_areas(values: np.ndarray, mask: np.ndarray) -> bool:
    """Whether flat areas of two values lie on one side of the split."""
    square = np.ones((3, 3), np.uint8)
    flat = cv2.erode(values, square) == cv2.dilate(values, square)
    areas = (np.unique(values[flat & side], return_counts=True)[1] for side in (mask, ~mask))
    return any((counts >= _SOLID * mask.size).sum() > 1 for counts in areas)


def read_mask(path: Path) -> np.ndarray:
    """Boolean, or bytes if it holds a label above 1."""
    with opened(path) as (image, lossy):
        labels = _palette_labels(image) if image.mode == "P" else None
        if image.mode.startswith("I") or image.mode == "F":
            level = values = np.asarray(image, np.float32)
            if not 0 <= level.min() <= level.max() < np.inf:
                raise InputError(f"{path} has values that are negative or not finite. Save it with 0 and 1.")
        else:
            colours = np.asarray(opaque(image).convert("RGB"))
            level, values = np.maximum.reduce(cv2.split(colours)), colours @ np.array([65536, 256, 1], np.float32)
    if labels is None and not lossy and level.max() <= limits.LABELS and not (level % 1).any():
        labels = level.astype(np.uint8)
    if labels is not None:
        return labels if labels.max() > 1 else labels.astype(bool)
    mask = level > level.max() / 2
    if not lossy and _has_several_areas(values, mask):
        raise InputError(
            f"{path} has areas of several greys or colours. Save a mask with two values, or a map of several labels "
            "as 0, 1, 2 and so on."
        )
    return mask


def mask_bytes(mask: np.ndarray) -> bytes:
    """A PNG. Labels are the indices of a palette, so that a viewer shows them."""
    if mask.dtype == bool:
        return cv2.imencode(".png", mask.astype(np.uint8) * 255)[1].tobytes()
    image, file = Image.fromarray(mask), io.BytesIO()
    image.putpalette([label * step % 256 for label in range(limits.LABELS + 1) for step in (67, 119, 221)])
    image.save(file, "PNG")
    return file.getvalue()
