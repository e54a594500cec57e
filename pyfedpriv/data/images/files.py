"""Finding image files, reading them as greys or colours, and cutting them up."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from ...core import limits
from ...core.errors import InputError
from ...core.output.written import SHEET
from .decoding import Deep, decoded, opaque
from .hints import Hints, read_hints, refuse_unread
from .ranges import folder_range

_SUFFIXES = {".png", ".tif", ".tiff", ".bmp", ".gif", ".jpg", ".jpeg", ".webp", ".pbm", ".pgm", ".ppm"}
FORMATS = "PNG, TIFF, BMP, GIF, JPEG, WebP or Netpbm"
_GREY = np.array([0.299, 0.587, 0.114], np.float32)  # As Pillow weighs red, green and blue.


def _visible(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Check the path.")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")


def subfolders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def other_files(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.suffix.lower() not in _SUFFIXES and not path.is_dir()]


def image_files(folder: Path) -> list[Path]:
    files = [path for path in _visible(folder) if path.name != SHEET and not path.is_dir()]
    return [path for path in files if path.suffix.lower() in _SUFFIXES]


def image_reader(paths: Sequence[Path], hints: Hints, *, colour: bool = False) -> Callable[[Path], np.ndarray]:
    """Reads any of these pictures in 0..1, all on one scale: (height, width), or with `colour` (height, width, 3)."""
    refuse_unread(paths, hints)
    ends = cache(partial(folder_range, paths, hints))

    def read(path: Path) -> np.ndarray:
        image = decoded(path)
        if not isinstance(image, Deep):
            return np.asarray(opaque(image).convert("RGB" if colour else "L"), np.float32) / 255
        black, white = ends()
        scaled = ((image.samples.astype(np.float32) - black) / (white - black)).clip(0, 1)
        scaled = 1 - scaled if image.white_is_zero else scaled
        if scaled.shape[2] == 1:
            return scaled.repeat(3, 2) if colour else scaled[..., 0]
        return scaled if colour else (scaled @ _GREY).clip(0, 1)

    return read


def read_image(path: Path, *, colour: bool = False) -> np.ndarray:
    """One picture, as if it were alone in its folder."""
    return image_reader([path], read_hints(path.parent), colour=colour)(path)


def pieces(picture: np.ndarray, shape: tuple[int, ...], count: int) -> np.ndarray:
    """That many pieces of that shape, which do not overlap and are evenly spread."""
    (height, width), (rows, columns) = shape, np.floor_divide(picture.shape, shape)
    places = divmod(np.linspace(0, rows * columns - 1, count).round().astype(int), columns)
    return np.stack([picture[y * height :, x * width :][:height, :width] for y, x in zip(*places, strict=True)])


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


def require_room(folder: Path, count: int, pixels: int) -> None:
    if count > limits.MASKS_PER_CLASS or pixels > limits.MASK_PIXELS:
        raise InputError(
            f"{folder} is past the limit of {limits.MASKS_PER_CLASS:,} masks a class or {limits.MASK_PIXELS:,} pixels "
            "in all. Keep fewer or smaller pictures in it."
        )
