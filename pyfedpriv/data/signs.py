"""Made-up traffic signs, for tests and a first try: four shapes in three colours."""

from itertools import product

import cv2
import numpy as np

from ..core.seeds import stream
from .labelled import Labelled, Split, resized

_CORNERS = {"triangle": 3, "diamond": 4, "pentagon": 5, "circle": 32}
_COLOURS = {"red": (210, 40, 40), "blue": (40, 70, 210), "yellow": (220, 200, 40)}
_SIDE = 32


def _sign(corners: int, colour: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    image = cv2.resize(generator.integers(40, 170, (3, 3, 3), np.uint8), (_SIDE, _SIDE))
    angles = 2 * np.pi * np.arange(corners) / corners + generator.normal(0, 0.08)
    outline = np.stack([np.sin(angles), -np.cos(angles)], 1) * generator.uniform(11, 14)
    centre = _SIDE / 2 + generator.uniform(-2, 2, 2)
    for scale, paint in ((1, colour), (0.5, (235, 235, 235))):
        cv2.fillPoly(image, [np.rint((centre + scale * outline) * 16).astype(np.int32)], paint, cv2.LINE_AA, 4)
    return np.clip(image * generator.uniform(0.6, 1.1) + generator.normal(0, 8, image.shape), 0, 255).astype(np.uint8)


def synthetic_signs(size: int = _SIDE, per_class: int = 80) -> Labelled:
    kinds = list(product(_COLOURS, _CORNERS))

    def draw(part: str, count: int) -> Split:
        generator, labels = stream(0, "signs", part), np.repeat(np.arange(len(kinds)), count)
        images = [resized(_sign(_CORNERS[kinds[i][1]], _COLOURS[kinds[i][0]], generator), size) for i in labels]
        return Split(np.stack(images), labels, np.arange(len(labels)))

    return Labelled(tuple(map(" ".join, kinds)), draw("train", per_class), draw("test", per_class // 4))
