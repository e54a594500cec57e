"""Decoding one image file. Pillow reads those of up to 8 bits; it would cut or misread many deeper ones."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from ...core import limits
from ...core.errors import InputError

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG = b"\x89PNG"
_PNG_DEPTH = 24  # The place of that byte in the file.
_DESCRIBED_BITS = re.compile(r'(?:SignificantBits=|"BitDepth":\s*)"?(\d\d?)\b')  # OME-TIFF and Micro-Manager.


@dataclass(frozen=True)
class Deep:
    """An upright picture of more than 8 bits, as (height, width, 1 or 3) stored samples, and what its file says."""

    samples: np.ndarray
    black: float | None = None
    white: float | None = None
    significant_bits: int | None = None
    """Formats differ on whether such samples are scaled up to fill their 16 bits."""
    white_is_zero: bool = False


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"{path} cannot be read as an image. Replace or remove it.") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is past the limit of {limits.MASK_SIDE} pixels a side. Cut it up.") from error
    except Exception as error:  # Decoders raise all kinds of error on a damaged file.
        raise InputError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from error


def _require_modest(path: Path, width: int, height: int) -> None:
    if max(width, height) > limits.MASK_SIDE:
        raise InputError(
            f"{path} is {width}x{height} pixels, past the limit of {limits.MASK_SIDE} a side. Cut it into pieces."
        )


def _refuse_stack(path: Path) -> None:
    raise InputError(f"{path} is a stack of pictures. Save each page or channel as a file of its own.")


def _start(path: Path) -> bytes:
    with _reading(path), path.open("rb") as file:
        return file.read(_PNG_DEPTH + 1)


def is_tiff(path: Path) -> bool:
    return _start(path).startswith(_TIFF)


@contextmanager
def header(path: Path) -> Iterator[Image.Image]:
    # Given a path, Pillow maps the file, and then scrambles a TIFF that is stored turned.
    with _reading(path), path.open("rb") as file, Image.open(file) as image:
        _require_modest(path, *image.size)
        yield image


@contextmanager
def tiff_page(path: Path) -> Iterator[tifffile.TiffPage]:
    """A TIFF's one picture. A smaller second page is a microscope's preview."""
    with _reading(path), tifffile.TiffFile(path) as file:
        page = file.pages.first
        _require_modest(path, page.imagewidth, page.imagelength)
        second = file.pages[1].shape if len(file.pages) > 1 else None
        channels = page.samplesperpixel > (4 if page.photometric > tifffile.PHOTOMETRIC.MINISBLACK else 2)
        if second == page.shape or channels or page.imagedepth > 1:
            _refuse_stack(path)
        yield page


def _orientation(image: Image.Image) -> int:
    """Pillow would decode a PNG to look for it, so it is asked only if the header has shown some."""
    return image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1


def _upright(samples: np.ndarray, orientation: int) -> np.ndarray:
    """Undo one of the eight orientations of EXIF and TIFF."""
    turned = samples.swapaxes(0, 1) if orientation > 4 else samples
    return turned[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def image_shape(path: Path) -> tuple[int, ...]:
    """A picture's height and width when upright."""
    if is_tiff(path):
        with tiff_page(path) as page:
            size, orientation = (page.imagewidth, page.imagelength), page.tags.valueof("Orientation", 1)
    else:
        with header(path) as image:
            size, orientation = image.size, _orientation(image)
    return size if orientation > 4 else size[::-1]


def _by_opencv(path: Path) -> np.ndarray:
    samples = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError("it is damaged, or its compression is not known")
    return samples[..., None] if samples.ndim == 2 else samples[..., [2, 1, 0, 3][: samples.shape[2]]]


def _without_alpha(samples: np.ndarray) -> np.ndarray:
    return samples if samples.shape[2] % 2 else samples[..., :-1] * (samples[..., -1:] > 0)


def _deep_tiff(path: Path, page: tifffile.TiffPage) -> Deep:
    bits, tags = int(np.max(page.bitspersample)), page.tags
    try:
        stored = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, 2)
        samples = _upright(stored.reshape(*stored.shape[:2], -1), tags.valueof("Orientation", 1))
    except (ValueError, NotImplementedError, ImportError):
        # Alone, tifffile lacks LZW and packed samples. OpenCV turns a TIFF upright, and shifts its samples to 16 bits.
        samples = _by_opencv(path)
        samples = samples >> 16 - bits if bits < 16 else samples
    black = tags.valueof("SMinSampleValue", tags.valueof("MinSampleValue"))
    white = tags.valueof("SMaxSampleValue", tags.valueof("MaxSampleValue", 2**bits - 1 if bits < 16 else None))
    described = _DESCRIBED_BITS.search(page.description)
    return Deep(
        _without_alpha(samples),
        None if black is None else float(np.min(black)),
        None if white is None else float(np.max(white)),
        int(described[1]) if described and int(described[1]) < bits else None,
        page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in tags,
    )


def _significant_bits(path: Path) -> int | None:
    """A PNG's sBIT chunk, which Pillow passes over."""
    with path.open("rb") as file:
        file.seek(8)
        chunks = PngImagePlugin.ChunkStream(file)
        while (chunk := chunks.read())[0] not in (b"sBIT", b"IDAT"):
            file.seek(chunk[1] + chunk[2] + 4)
        return file.read(1)[0] if chunk[0] == b"sBIT" else None


def _is_stack(image: Image.Image) -> bool:
    """Whether it is an animation. A JPEG's further pictures are previews, and a TIFF's are checked apart."""
    return image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False)


def decoded(path: Path) -> Image.Image | Deep:
    """The picture, upright."""
    start = _start(path)
    if start.startswith(_TIFF):
        with tiff_page(path) as page:
            if np.max(page.bitspersample) > 8:
                return _deep_tiff(path, page)
    with header(path) as image:
        if _is_stack(image):
            _refuse_stack(path)
        if start.startswith(_PNG) and start[_PNG_DEPTH] == 16:
            samples = _upright(_without_alpha(_by_opencv(path)), _orientation(image))
            return Deep(samples, significant_bits=_significant_bits(path))
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
        if image.mode.startswith(("I", "F")):  # Netpbm, whose stated white Pillow has scaled to 16 bits.
            return Deep(np.asarray(image)[..., None], white=None if image.mode == "F" else 65535)
        return image


def opaque(image: Image.Image) -> Image.Image:
    """The picture on a black ground, or its transparency if that is all that it has."""
    if not image.has_transparency_data:
        return image
    layered = image.convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "black"), layered).convert("RGB")
    alpha = layered.getchannel("A")
    return alpha if flat.getbbox() is None and alpha.getextrema()[0] != 255 else flat
