"""The outline of a path: a wire that a layout stores as a centre line and a width.

GDS and OASIS leave the shape of bends open, so this follows what KLayout draws. Points are complex numbers here.
"""

import cmath
import math
from itertools import groupby, pairwise
from typing import Any

import gdstk
import numpy as np

_ARC_POINTS = 16  # In a round end, as in KLayout.
_TINY = 1e-9  # Far below any file's grid, in micrometres, and far above rounding errors.


def path_outlines(path: Any) -> list[np.ndarray]:
    """The polygons that a gdstk path covers, without its repetition. None of them crosses itself."""
    line = [point for point, _ in groupby(complex(x, y) for x, y in path.spine().tolist())]
    half, ends = abs(float(path.widths()[0, 0])) / 2, path.ends[0]
    if not half:
        return []
    line = _without_straight_joints(line)
    before, after = (0, 0) if ends == "flush" else (half, half) if isinstance(ends, str) else ends
    heading = _unit(line[1] - line[0]) if len(line) > 1 else 1
    leaving = _unit(line[-1] - line[-2]) if len(line) > 1 else 1
    points = [
        *_end(line[0], -heading, half, before, ends == "round"),
        *_left_side(line, half),
        *_end(line[-1], leaving, half, after, ends == "round"),
        *_left_side(line[::-1], half),
    ]
    if len(line) <= 2:
        return [np.array(points).view(float).reshape(-1, 2)]
    return [np.asarray(part.points) for part in gdstk.boolean(gdstk.Polygon(points), [], "or", precision=1e-7)]


def _unit(step: complex) -> complex:
    return step / abs(step)


def _without_straight_joints(line: list[complex]) -> list[complex]:
    steps = pairwise(end - start for start, end in pairwise(line))
    bends = [point for point, (a, b) in zip(line[1:-1], steps, strict=True) if abs(cmath.phase(b / a)) > _TINY]
    return [line[0], *bends, line[-1]] if len(line) > 2 else line


def _end(point: complex, outwards: complex, half: float, extension: float, rounded: bool) -> list[complex]:
    """From the left of the wire to its right, looking outwards."""
    if not rounded:
        return [point + outwards * complex(extension, side) for side in (half, -half)]
    step = math.pi / _ARC_POINTS
    radius = half / math.cos(step / 2)  # The polygon's sides touch the circle.
    return [point + outwards * cmath.rect(radius, math.pi / 2 - (i + 0.5) * step) for i in range(_ARC_POINTS)]


def _left_side(line: list[complex], half: float) -> list[complex]:
    """The corners of the wire's left edge, at each bend."""
    points = []
    for start, bend, end in zip(line, line[1:], line[2:], strict=False):
        first, second = _unit(bend - start), _unit(end - bend)
        turn = cmath.phase(second / first)
        # How far beyond the bend the left edges of the two segments meet. It is negative on the inside of a bend.
        reach = math.inf if abs(turn) > math.pi - _TINY else -half * math.tan(turn / 2)
        if reach > half + _TINY:  # A sharp bend is cut off half a width beyond the centre line.
            points += [bend + first * complex(half, half), bend + second * complex(-half, half)]
        elif -reach > min(abs(bend - start), abs(end - bend)) + half + _TINY:  # The edges end before they meet.
            points += [bend + first * half * 1j, bend, bend + second * half * 1j]
        else:
            points.append(bend + first * complex(reach, half))
    return points
