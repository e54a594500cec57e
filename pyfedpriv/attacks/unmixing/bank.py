"""Batches rendered from the priors, and the trace that each of their images would leave in an update."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle

import cv2
import numpy as np

from ...core.seeds import stream
from ...data.masks import Masks, resampled
from .conditions import Conditions
from .probe import BATCH, Probe, Traces, joined

FOLDS = 4
LEAST_PRIORS = 2 * FOLDS


@dataclass(frozen=True)
class Bank:
    """`classes` and `folds` are each image's. The last class is the decoys'. No cell is in two folds."""

    traces: Traces
    classes: np.ndarray
    folds: np.ndarray

    @property
    def pure(self) -> np.ndarray:
        """Which batches hold a single class."""
        return np.ptp(self.classes.reshape(-1, BATCH), axis=1) == 0


class _Source:
    """Masks without end: one part's own by turns, or fresh tiles of its cells."""

    def __init__(self, masks: Masks, generator: np.random.Generator) -> None:
        self._masks, self._turns, self._generator = masks, cycle(masks.pixels), generator

    def __call__(self, conditions: Conditions) -> np.ndarray:
        if cells := self._masks.cells:
            return cells.lay(1, self._masks.shape, self._generator, conditions.values()["scale"])[0]
        return next(self._turns)


def _decoy(mask: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A prior turned and bent until it is no layout. Pictures of something else then have a class to go to."""
    height, width = mask.shape
    angle, zoom = generator.uniform(0, 2 * np.pi), generator.uniform(0.5, 1.2)
    turn = zoom * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    bend = cv2.resize(generator.normal(0, 0.07, (5, 5, 2)), (width, height), interpolation=cv2.INTER_CUBIC)
    places = np.indices((width, height)).T @ turn + (bend + generator.random(2)) * (width, height)
    x, y = places.astype(np.float32).transpose(2, 0, 1)
    return resampled(mask, lambda cover: cv2.remap(cover, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT))


def sketch(probe: Probe, classes: list[Masks], conditions: Conditions, seed: int) -> Bank:
    """One batch of each class, enough to compare conditions. All conditions see the same cells."""
    traces = []
    for index, masks in enumerate(classes):
        source = _Source(masks, stream(seed, "sketch", index))
        pixels = np.stack([source(conditions) for _ in range(BATCH)])
        traces.append(probe(conditions.pictures(pixels, stream(seed, "sketch noise", index)), pixels))
    labels = np.arange(len(classes)).repeat(BATCH)
    return Bank(joined(traces), labels, np.zeros_like(labels))


def fold_sources(
    folds: list[list[Masks]], fold: int, generator: np.random.Generator
) -> list[Callable[[Conditions], np.ndarray]]:
    """Masks without end from one fold of each class, and then decoys."""
    sources = [_Source(parts[fold], generator) for parts in folds]
    originals = cycle(sources)
    return [*sources, lambda conditions: _decoy(next(originals)(conditions), generator)]


def simulate(
    probe: Probe, folds: list[list[Masks]], conditions: Conditions, batches: int, seed: int, step: Callable[[], None]
) -> Bank:
    """`batches` for each fold of each class, and of the decoys.

    A class's last batch is half of another class, since BatchNorm makes an image's trace depend on its company.
    """
    generator, count, traces, labels = stream(seed, "bank"), len(folds), [], []
    for fold in range(FOLDS):
        sources = fold_sources(folds, fold, generator)
        for own in range(count + 1):
            plans = [[own] * BATCH] * (batches - 1)
            if own < count:
                plans.append([own, (own + 1 + fold % (count - 1)) % count] * (BATCH // 2))
            for plan in plans:
                near = conditions.jittered(generator)
                pixels = np.stack([sources[index](near) for index in plan])
                traces.append(probe(near.pictures(pixels, generator), pixels))
                labels += plan
            step()
    return Bank(joined(traces), np.array(labels), np.arange(FOLDS).repeat(len(labels) // FOLDS))
