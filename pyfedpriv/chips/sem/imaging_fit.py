"""Learning the microscope from a folder of real pairs, and checking that they are pairs."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from ...core.errors import InputError
from ...core.seeds import stream
from ...data.candidates import Pairs, equal_parts, highest_label
from ...data.images.pairing import holds_pairs
from ...data.images.pairs import read_pairs
from .learnt import LearntMicroscope

_PIECES, _PIXELS = 200, 2**19  # The most that the fit reads. More change nothing.
_PARTS = 4
_SHOWN = 6
_INNER = np.s_[..., 2:-2, 2:-2]  # Both filters find fewer edges at a piece's border, which would pass for a match.
_SQUARE = np.ones((3, 3), np.uint8)
_LEAST_EXPLAINED = 0.03  # Below it, brightness hardly tells shapes from ground.
_LEAST_ALIGNMENT = 4.5  # Standard deviations. Real SEM pairs gave 9 or more, and mismatched ones up to 2.9.


@dataclass(frozen=True)
class FittedImaging:
    """Microscopes, each learnt from all but one part of some pairs, and some real images beside their rendered ones."""

    microscopes: list[LearntMicroscope]
    real: np.ndarray
    rendered: np.ndarray

    @property
    def explained(self) -> float:
        """The share of the variance of held-out images that their masks explain. The rest is taken as noise."""
        return float(np.mean([microscope.explained for microscope in self.microscopes]))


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


def _learnt(pairs: Pairs, parts: int) -> FittedImaging:
    """Parts share no source, if there are several. A single piece cannot be held out."""
    sources = np.array(pairs.sources() if len(set(pairs.sources())) > 1 else range(len(pairs)))
    distinct, microscopes = np.unique(sources), []
    held_out = [np.isin(sources, some) for some in equal_parts(distinct, min(_PARTS, len(distinct)))][:parts]
    for is_held_out in held_out:
        others = np.flatnonzero(~is_held_out).tolist() or [0]
        part = pairs[np.flatnonzero(is_held_out).tolist()]
        microscopes.append(LearntMicroscope.fitted(pairs[others], part, highest_label([pairs])))
    shown = part[:_SHOWN]
    return FittedImaging(microscopes, shown.photographs, microscopes[-1](shown.pixels, stream(0, "shown")))


def require_paired(pairs: Pairs, source: object, parts: int = _PARTS) -> FittedImaging:
    """Learn so many microscopes from some pairs, and refuse those whose masks do not say what is in their images."""
    pairs = pairs[pairs.patterned()[: max(2, min(_PIECES, _PIXELS // pairs.pixels[0].size))]]
    if len(pairs) and pairs.photographs.std():
        imaging = _learnt(pairs, parts)
        if imaging.explained > _LEAST_EXPLAINED or _alignment(pairs) > _LEAST_ALIGNMENT:
            return imaging
    raise InputError(
        f"The masks in {source} are blank, or do not match its images. Check that they are paired, or raise the size "
        "until a piece shows whole shapes."
    )


def fit_imaging(folder: Path, shape: tuple[int, ...]) -> FittedImaging:
    """Learn the microscope from pieces of that shape from the folder's `images/` and `masks/`."""
    if not holds_pairs(folder):
        raise InputError(f"{folder} has no images/ and masks/. Give a few real pairs there, or leave out imaging_from.")
    return require_paired(read_pairs([folder], shape)[0].shuffled(0, "imaging"), folder)
