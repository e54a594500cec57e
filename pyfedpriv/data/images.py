"""Finding and decoding image files."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image

from .. import limits
from ..errors import InputError

_SUFFIXES = {".png", ".tif", ".tiff", ".bmp", ".jpg", ".jpeg", ".ppm", ".pgm"}


def _visible(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Check the path.")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")


def subfolders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def image_files(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.suffix.lower() in _SUFFIXES and not path.is_dir()]


def read_image(path: Path, *, colour: bool = False) -> np.ndarray:
    """The picture in 0..1, as (height, width) or with `colour` (height, width, 3). Transparent parts are black."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if max(image.size) > limits.MASK_SIDE:
                raise InputError(
                    f"{path} is {image.width}x{image.height} pixels, past the limit of {limits.MASK_SIDE} a side. "
                    "Crop or shrink it."
                )
            if image.mode.startswith("I") or image.mode == "F":
                grey = np.asarray(image, np.float32) / (1 if image.mode == "F" else 65535)
                return np.repeat(grey[..., None], 3, 2) if colour else grey
            if image.has_transparency_data:
                opaque = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
            else:
                opaque = image
            return np.asarray(opaque.convert("RGB" if colour else "L"), np.float32) / 255
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from error
