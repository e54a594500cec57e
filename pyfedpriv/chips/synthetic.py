"""Made-up standard cells, for the demo and for tests: wiring on a track grid, and two rows of transistors."""

from itertools import pairwise

import numpy as np

from ..core.seeds import stream
from ..data.candidates import Masks, Priors
from .layout.coverage import Polygons, half_covered


def _box(left: float, bottom: float, right: float, top: float) -> np.ndarray:
    return np.array([[left, bottom], [right, bottom], [right, top], [left, top]])


def _metal(tracks: int, generator: np.random.Generator) -> list[np.ndarray]:
    """Two power rails, stubs that hang from them, and signal wires, some with an arm to the side."""
    shapes = [_box(0, 0, tracks, 0.05), _box(0, 0.95, tracks, 1)]
    for left in np.arange(tracks) + 0.25:
        low, high = generator.uniform(0.12, 0.4), generator.uniform(0.6, 0.88)
        if generator.random() < 0.4:
            shapes += [_box(left, 0, left + 0.5, low), _box(left, high, left + 0.5, 1)]
            shapes.append(_box(left - 0.1, low + 0.07, left + 0.6, high - 0.07))
        else:
            shapes.append(_box(left, low, left + 0.5, high))
            level = generator.choice([low, high - 0.07])
            shapes.append(_box(left, level, left + generator.choice([0.5, 1.3]), level + 0.07))
    return shapes


def _diffusion(tracks: int, generator: np.random.Generator) -> list[np.ndarray]:
    """An n-type and a p-type strip, each in a few pieces of different drive strength."""
    shapes = []
    for base, direction in ((0.09, 1), (0.91, -1)):
        cuts = [0, *sorted(generator.choice(np.arange(1, tracks), generator.integers(3), replace=False)), tracks]
        for left, right in pairwise(cuts):
            gap = 0.25 if right == tracks or generator.random() < 0.5 else -0.25
            shapes.append(_box(left + 0.25, base, right - gap, base + direction * generator.uniform(0.18, 0.35)))
    return shapes


def synthetic_priors(count: int = 80, size: int = 64, seed: int = 0) -> Priors:
    priors: Priors = {}
    for layer, draw in (("diffusion", _diffusion), ("metal", _metal)):
        masks = []
        for index in range(count):
            generator = stream(seed, "synthetic", layer, index)
            tracks = int(generator.integers(4, 10))
            polygons = Polygons.of(draw(tracks, generator))
            masks.append(half_covered(polygons, np.array([0, 0, tracks, 1]), (size, size)))
        priors[layer] = Masks(tuple(f"CELL{index:03}" for index in range(count)), np.stack(masks))
    return priors
