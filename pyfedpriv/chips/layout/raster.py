"""Polygons to pixels."""

import cv2
import numpy as np

_SAMPLES = 1024  # Shapes are drawn at about this many points a side, then averaged down.
_SHIFT = 4


def rasterise(outlines: list[np.ndarray], box: np.ndarray, size: int | tuple[int, int]) -> np.ndarray:
    """The pixels that are at least half covered, with the box stretched over a square or a (width, height), y up.

    It counts the samples on an edge as covered, so shapes come out about one sample wider than they are. Libraries
    keep that, so that their masks equal those drawn before. Pieces of designs use the exact `coverage` module.
    """
    pixels = np.broadcast_to(size, 2)
    sides = pixels * np.maximum(1, _SAMPLES // pixels)
    canvas = np.zeros(sides[::-1], np.uint8)
    for outline in outlines:  # One call each: OpenCV cancels overlaps within a call.
        # Rounded first, so that the file's unit cannot tip an edge over a sample.
        points = np.round((outline - box[0]) / (box[1] - box[0]), 9) * sides - 0.5
        cv2.fillPoly(
            canvas, [np.rint(np.clip(points, -(2**24), 2**24) * 2**_SHIFT).astype(np.int32)], 255, shift=_SHIFT
        )
    return cv2.resize(canvas, pixels.tolist(), interpolation=cv2.INTER_AREA)[::-1] >= 128


def label_map(covers: list[np.ndarray]) -> np.ndarray:
    """One layer's mask as it is, or several as labels from 1, where a later layer covers those before it."""
    mask, *upper = covers
    for label, cover in enumerate(upper, 2):
        mask = np.where(cover, np.uint8(label), mask)
    return mask
