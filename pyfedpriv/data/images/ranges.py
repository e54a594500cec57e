"""Which values are black and white in images of more than 8 bits.

A 16-bit file often holds 10, 12 or 14 bits. That is decided once for a folder, as a range for each image would make
a dark one look like a bright one.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...core.errors import InputError
from .decoding import Deep, decoded
from .hints import Hints

_LOG = logging.getLogger("pyfedpriv")
_WHITES = (255, 1023, 4095, 16383, 65535)  # Of the depths that cameras have.


@dataclass(frozen=True)
class _Extent:
    """One file's darkest and brightest samples, and the range that it states."""

    path: Path
    least: float
    most: float
    floats: bool
    stated: tuple[float, float] | None
    significant_bits: int | None


def _extent(path: Path, deep: Deep) -> _Extent:
    least, most = float(deep.samples.min()), float(deep.samples.max())
    stated = None if deep.white is None else (deep.black or 0.0, deep.white)
    return _Extent(path, least, most, deep.samples.dtype.kind == "f", stated, deep.significant_bits)


def _stated(extents: list[_Extent], least: float, most: float) -> tuple[float, float] | None:
    """The range that the files agree on. Some programs write each picture's own extremes there, which is no range."""
    ranges = {
        extent.stated
        for extent in extents
        if extent.stated
        and (extent.stated != (extent.least, extent.most) or (extent.least == 0 and extent.most in _WHITES))
    }
    if len(ranges) == 1:
        black, white = ranges.pop()
        if black <= least and most <= white and black < white:
            return black, white
    bits = {extent.significant_bits for extent in extents} - {None}
    if len(bits) == 1 and least >= 0 and most <= _WHITES[-1] and (depth := bits.pop()):
        return 0, 2**depth - 1 if most < 2**depth else _WHITES[-1]
    return None


def _evident(extents: list[_Extent], least: float, most: float) -> float | None:
    """The white that the samples leave no doubt of: they saturate at it, or they need more than 14 bits."""
    kinds = {extent.floats for extent in extents}
    if least < 0 or len(kinds) > 1:
        return None
    if kinds.pop():
        return 1 if most <= 1 else None
    if _WHITES[-2] < most <= _WHITES[-1] or most == 0:
        return _WHITES[-1]
    return most if most in _WHITES else None


def folder_range(paths: Iterable[Path], hints: Hints) -> tuple[float, float]:
    """Black and white for those of the images that have more than 8 bits. There must be one."""
    extents = [_extent(path, deep) for path in paths if isinstance(deep := decoded(path), Deep)]
    for extent in extents:
        if not np.isfinite([extent.least, extent.most]).all():
            raise InputError(f"{extent.path} has values that are not finite. Replace them, or remove it.")
    least, most = min(span.least for span in extents), max(span.most for span in extents)
    opening = f"{extents[0].path.parent} has images with values from {least:g} to {most:g}"
    white = _evident(extents, least, most)
    if ends := hints.range or _stated(extents, least, most):
        if least < ends[0] or most > ends[1]:
            _LOG.warning(f"{opening}. They are clipped to the range in {hints.path}.")
        elif not hints.range and most - ends[0] < (ends[1] - ends[0]) / 4:
            _LOG.warning(f"{opening}, and they say that white is {ends[1]:g}. If not, give a range in {hints.path}.")
        return ends
    if white is None:
        likely = next((white for white in _WHITES if white >= most and least >= 0), most)
        raise InputError(
            f"{opening}, and no clear white: the files state no range that fits them all. Write the range of the "
            f"camera in {hints.path}, such as: range = [{min(least, 0):g}, {likely:g}]"
        )
    if 1 < white < _WHITES[-1]:
        _LOG.warning(f"{opening}, so {white:g} is read as white. If it is not, give a range in {hints.path}.")
    return 0, white
