"""Finding and decoding image files."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..core import limits
from ..core.errors import InputError

SHEET = "contact-sheet.png"  # `cells` draws it beside the classes of priors.
_SUFFIXES = {".png", ".tif", ".tiff", ".bmp", ".jpg", ".jpeg", ".ppm", ".pgm"}


def _visible(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Check the path.")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")


def subfolders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def image_files(folder: Path) -> list[Path]:
    files = [path for path in _visible(folder) if path.name != SHEET and not path.is_dir()]
    return [path for path in files if path.suffix.lower() in _SUFFIXES]


def opaque(image: Image.Image) -> Image.Image:
    """The picture on a black ground, or its transparency if that is all that it has."""
    if not image.has_transparency_data:
        return image
    layered = image.convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "black"), layered).convert("RGB")
    alpha = layered.getchannel("A")
    return alpha if flat.getbbox() is None and alpha.getextrema()[0] != 255 else flat


@contextmanager
def _header(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps the file, and then scrambles a TIFF that is stored turned.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file, Image.open(file) as image:
            if max(image.size) > limits.MASK_SIDE:
                raise InputError(
                    f"{path} is {image.width}x{image.height} pixels, past the limit of {limits.MASK_SIDE} a side. "
                    "Cut it into pieces."
                )
            yield image
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"{path} cannot be read as an image. Replace or remove it.") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is past the limit of {limits.MASK_SIDE} pixels a side. Cut it up.") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from error


@contextmanager
def opened(path: Path) -> Iterator[tuple[Image.Image, bool]]:
    """The picture, upright, and whether its compression changes values."""
    with _header(path) as image:
        if image.format == "TIFF" and _is_stack(image):
            raise InputError(f"{path} is a stack of pictures. Save each page as a file of its own.")
        lossy = image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression"))
        ImageOps.exif_transpose(image, in_place=True)
        yield image, lossy


def image_shape(path: Path) -> tuple[int, ...]:
    """A picture's height and width when upright."""
    with _header(path) as image:
        # Pillow gives a TIFF's size upright already, and would decode a PNG to look for its orientation.
        turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return image.size if turned else image.size[::-1]


def read_image(path: Path, *, colour: bool = False) -> np.ndarray:
    """The picture as a viewer shows it, in 0..1: (height, width), or with `colour` (height, width, 3)."""
    with opened(path) as (image, _):
        if not image.mode.startswith("I") and image.mode != "F":
            return np.asarray(opaque(image).convert("RGB" if colour else "L"), np.float32) / 255
        grey = np.asarray(image, np.float32) / (1 if image.mode == "F" else 65535)
    if not 0 <= grey.min() <= grey.max() <= 1:
        raise InputError(f"{path} has values with no clear white. Save it in 8 or 16 bits, or as floats in 0..1.")
    return np.repeat(grey[..., None], 3, 2) if colour else grey


def _is_stack(image: Image.Image) -> bool:
    """Whether a second page has the size of the first. A smaller one is a microscope's preview."""
    size = image.size
    try:
        image.seek(1)
        return image.size == size
    except EOFError:
        return False
    finally:
        image.seek(0)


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
