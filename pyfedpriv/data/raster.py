"""Polygons to pixels."""

import cv2
import numpy as np

_SAMPLES = 1024  # Shapes are drawn at about this many points a side, then averaged down.
_SHIFT = 4


def rasterise(outlines: list[np.ndarray], box: np.ndarray, size: int) -> np.ndarray:
    """The pixels that are at least half covered, with the box stretched over the picture and y upwards."""
    side = size * max(1, _SAMPLES // size)
    canvas = np.zeros((side, side), np.uint8)
    for outline in outlines:  # One call each: OpenCV cancels overlaps within a call.
        # Rounded first, so that the file's unit cannot tip an edge over a sample.
        points = np.round((outline - box[0]) / (box[1] - box[0]), 9) * side - 0.5
        cv2.fillPoly(
            canvas, [np.rint(np.clip(points, -(2**24), 2**24) * 2**_SHIFT).astype(np.int32)], 255, shift=_SHIFT
        )
    return cv2.resize(canvas, (size, size), interpolation=cv2.INTER_AREA)[::-1] >= 128
