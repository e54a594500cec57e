"""Fitting the microscope to a folder of real pairs."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from ...core.errors import InputError
from ...core.seeds import stream
from ...data.candidates import Pairs
from ...data.images.pairing import holds_pairs
from ...data.images.pairs import read_pairs
from .microscope import Microscope

_PIECES, _PIXELS = 200, 2**20  # The most that the fit reads. More change nothing.
_SHOWN = 6
_INNER = np.s_[..., 2:-2, 2:-2]  # Both filters find fewer edges at a piece's border, which would pass for a match.
_SQUARE = np.ones((3, 3), np.uint8)
_LEAST_CORRELATION = 0.03  # Of real with rendered images. Below it, brightness does not tell shapes from ground.
_LEAST_ALIGNMENT = 4.5  # Standard deviations. Real SEM pairs gave 9 or more, and mismatched ones up to 2.9.


@dataclass(frozen=True)
class FittedImaging:
    """A fitted microscope, and some real images beside what it renders from their masks."""

    microscope: Microscope
    real: np.ndarray
    rendered: np.ndarray
    likeness: float
    """The correlation of the real with the rendered images."""


def _alignment(pairs: Pairs) -> float:
    """By how many standard deviations the images' edges follow the masks better than they follow shifted masks.

    A layer may be darker than its neighbour on one side and brighter on the other, or differ only in texture. Its
    outline then still lies on edges, or its inside has more or fewer of them.
    """
    if not pairs.pixels[_INNER].size:
        return 0
    scores = []
    for image, mask in zip(pairs.photographs, pairs.pixels.astype(np.int8).clip(0).astype(np.uint8), strict=True):
        edges = cv2.morphologyEx(cv2.GaussianBlur(image, (0, 0), 1), cv2.MORPH_GRADIENT, _SQUARE)
        marks = np.stack([cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, _SQUARE) > 0, mask > 0])
        edges, marks = edges[_INNER], marks[_INNER]
        by_shift = np.fft.irfft2(np.fft.rfft2(edges) * np.fft.rfft2(marks).conj(), edges.shape).reshape(2, -1)
        scores.append((by_shift[:, 0] - by_shift.mean(1)) / (by_shift.std(1) + 1e-4))
    outline, texture = np.sum(scores, 0) / np.sqrt(len(scores))
    return max(outline, abs(texture))


def require_paired(pairs: Pairs, source: object) -> FittedImaging:
    """Fit the microscope to some pairs, and refuse them if their masks do not say what is in their images."""
    pairs = pairs[pairs.patterned()[: max(1, min(_PIECES, _PIXELS // pairs.pixels[0].size))]]
    if len(pairs):
        microscope = Microscope.fitted(real := pairs.photographs, pairs.pixels)
        rendered = microscope(pairs.pixels, stream(0, "shown"))
        likeness = float(np.corrcoef(real.ravel(), rendered.ravel())[0, 1]) if real.std() and rendered.std() else 0
        if likeness > _LEAST_CORRELATION or _alignment(pairs) > _LEAST_ALIGNMENT:
            return FittedImaging(microscope, real[:_SHOWN], rendered[:_SHOWN], likeness)
    raise InputError(
        f"The masks in {source} are blank, or do not match its images. Check that they are paired, or raise the size "
        "until a piece shows whole shapes."
    )


def fit_imaging(folder: Path, shape: tuple[int, ...]) -> FittedImaging:
    """Fit the microscope to pieces of that shape from the folder's `images/` and `masks/`."""
    if not holds_pairs(folder):
        raise InputError(f"{folder} has no images/ and masks/. Give a few real pairs there, or leave out imaging_from.")
    return require_paired(read_pairs([folder], shape)[0].shuffled(0, "imaging"), folder)
