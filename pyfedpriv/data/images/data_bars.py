"""The data bar, with the scale and the settings, that an electron microscope puts under its scan."""

import re
from pathlib import Path

import numpy as np

from ...core.errors import InputError
from .decoding import Deep, decoded, is_tiff, tiff_page
from .hints import Hints

_FEI, _PHENOM, _TESCAN, _ZEISS = (34680, 34682), 34683, 50431, 34118  # Their TIFF tags.
_BAR_HEIGHT = re.compile(rb"<databarHeight>(\d{1,5})<|ImageStripSize=(\d{1,5})")  # Phenom and TESCAN.
_SCAN_SIZE = re.compile(rb"(?:\$CM_FULL_SIZE +|DataSize=)(\d{1,5})[ x]+(\d{1,5})")  # JEOL and Hitachi.
_FLAT = 0.9  # Of a row that was drawn, at least this share has one value. A scanned row is noisy.


def sidecars(image: Path) -> list[Path]:
    """The text files in which JEOL, Hitachi and TESCAN describe an image."""
    names = (f"{image.stem}.txt", f"{image.stem}.TXT", f"{image.stem}-{image.suffix[1:]}.hdr")
    return [path for path in map(image.with_name, names) if path.is_file()]


def _rows_of_scan(stated: tuple[int, int], shape: tuple[int, ...]) -> int:
    """From the width and height that a file states of its scan. One that was cut since has no bar that we can place."""
    width, height = stated
    return min(height, shape[0]) if width == shape[1] and height > 0 else shape[0]


def _from_fei(sections: dict[str, dict[str, object]], shape: tuple[int, ...]) -> int:
    width, height = (sections.get("Image", {}).get(key) for key in ("ResolutionX", "ResolutionY"))
    bar = sections.get("PrivateFei", {}).get("DatabarHeight")
    bar = bar if isinstance(bar, int) else 0
    if not (isinstance(width, int) and isinstance(height, int) and width > 0):
        return shape[0] - bar
    scale = shape[1] / width
    if abs((height + bar) * scale - shape[0]) < 1:  # The whole file, which may have been resized.
        return int(height * scale)
    return _rows_of_scan((width, height), shape)


def _above_drawn_rows(image: Path) -> int:
    """Zeiss draws its bar over the foot of the scan, and does not say where. Its frame is the first flat row there."""
    picture = decoded(image)
    greys = picture.samples[..., 0] if isinstance(picture, Deep) else np.asarray(picture.convert("L"))
    flat = (greys == np.median(greys, axis=1, keepdims=True)).mean(1) >= _FLAT
    foot = len(greys) * 3 // 4
    return foot + int(flat[foot:].argmax()) if flat[foot:].any() and not flat[foot - 1] else len(greys)


def _stated_rows(image: Path, shape: tuple[int, ...]) -> int:
    texts = [path.read_bytes().replace(b"\0", b"") for path in sidecars(image)]  # Some are UTF-16.
    if is_tiff(image):
        with tiff_page(image) as page:
            tags = {code: page.tags.valueof(code) for code in (*_FEI, _PHENOM, _TESCAN)}
            from_zeiss = _ZEISS in page.tags
        if sections := next((tags[code] for code in _FEI if isinstance(tags[code], dict) and tags[code]), None):
            return _from_fei(sections, shape)
        if from_zeiss:
            return _above_drawn_rows(image)
        texts += [value if isinstance(value, bytes) else str(value).encode() for value in tags.values()]
    elif image.suffix.lower() in (".jpg", ".jpeg"):
        texts.append(image.read_bytes())  # Phenom's XML lies among the JPEG's segments.
    for text in texts:
        if bar := _BAR_HEIGHT.search(text):
            return shape[0] - int(bar[1] or bar[2])
        if size := _SCAN_SIZE.search(text):
            return _rows_of_scan((int(size[1]), int(size[2])), shape)
    return shape[0]


def scan_shape(image: Path, shape: tuple[int, ...], hints: Hints) -> tuple[int, int]:
    """The height and width of an image of that `shape`, without its data bar."""
    rows = _stated_rows(image, shape) if hints.data_bar is None else shape[0] - hints.data_bar
    if rows < 1:
        raise InputError(f"{image} is no higher than its data bar. Give the bar's rows in {hints.path}: data_bar = 0")
    return rows, shape[1]
