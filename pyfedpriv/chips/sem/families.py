"""Microscopes for an observer who has none of the client's images: ours, with something on top that it lacks.

There are four families. A regression is tried on a family that it has not seen, which shows how far it may be off under
a microscope that is like none of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import cv2
import numpy as np

from .microscope import Microscope, smooth_noise

_ON_A_KNOWN_ONE = 0.7  # The most of an effect that goes on top of a learnt microscope.

Effect = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]
"""Changes a stack of images. It also gets their masks, and a generator."""


class Instrument(Protocol):
    def __call__(
        self, masks: np.ndarray, generator: np.random.Generator, below: np.ndarray | None = None
    ) -> np.ndarray:
        """Images in 0..1 of some masks. `below` are masks of a layer that may show through."""


def _log_uniform(generator: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(generator.uniform(np.log(low), np.log(high))))


def _filtered(images: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return np.stack([cv2.filter2D(image, -1, kernel) for image in images])


def _random_filter(generator: np.random.Generator, strength: float) -> np.ndarray:
    """Five pixels wide, with a sum of 1. It blurs, sharpens and smears, each by another amount in each direction."""
    falloff = np.exp(-np.hypot(*np.mgrid[-2:3, -2:3]) / 0.8)
    kernel = strength * falloff * (generator.standard_normal((5, 5)) + generator.normal(0, 0.7))
    kernel[2, 2] += 1 - kernel.sum()
    return kernel.astype(np.float32)


def _nothing(settings: np.random.Generator) -> Effect:
    return lambda images, masks, generator: images


def _filter(settings: np.random.Generator) -> Effect:
    """Astigmatism, a slow amplifier, or the software's smoothing and sharpening."""
    kernel = _random_filter(settings, 0.35)
    return lambda images, masks, generator: _filtered(images, kernel)


def _texture(settings: np.random.Generator) -> Effect:
    """Grains, stains and debris, of some sizes, and perhaps more in one material than in the other."""
    widths = [_log_uniform(settings, *bounds) for bounds in ((1, 3), (3, 12))]
    strengths, inside, peakedness = settings.uniform(0, 0.5, 2), settings.lognormal(0, 0.5), settings.uniform(0, 1.5)

    def textured(images: np.ndarray, masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        texture = sum(s * smooth_noise(images.shape, w, generator) for s, w in zip(strengths, widths, strict=True))
        peaked = texture * np.abs(texture) ** peakedness
        peaked *= np.std(texture) / peaked.std()
        return images + images.std() * peaked * np.where(masks > 0, inside, 1)

    return textured


def _tone(settings: np.random.Generator) -> Effect:
    """A detector that saturates or a curve of the operator's, and then noise with a spectrum of its own."""
    bends, kernel, noise = settings.lognormal(0, 0.5, 4), _random_filter(settings, 0.8), settings.uniform(0, 0.4)

    def toned(images: np.ndarray, masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        knots = images.mean() + images.std() * np.array([-4, -1, 0, 1, 4])
        steps = np.cumsum([0, *(np.diff(knots) * bends)])
        grain = _filtered(generator.standard_normal(images.shape, np.float32), kernel / np.linalg.norm(kernel))
        return np.interp(images, knots, steps - steps[2] + knots[2]) + noise * images.std() * grain

    return toned


FAMILIES = (_nothing, _filter, _texture, _tone)


@dataclass(frozen=True)
class Sitting:
    """An instrument on one day: an effect on top of it, and the operator's gamma, contrast and brightness."""

    instrument: Instrument
    effect: Effect
    gamma: float
    gain: float
    offset: float

    def __call__(
        self, masks: np.ndarray, generator: np.random.Generator, below: np.ndarray | None = None
    ) -> np.ndarray:
        images = self.effect(self.instrument(masks, generator, below), masks, generator).clip(0, 1) ** self.gamma
        images = (images - 0.4) * self.gain + 0.4 + self.offset
        return (np.rint(images.clip(0, 1) * 255) / 255).astype(np.float32)


def unknown_instrument(family: int, generator: np.random.Generator) -> Sitting:
    """Any microscope of that family. Some have clean, flat images, and some are far noisier than is usual."""
    usual = Microscope.random(generator)
    relief = generator.uniform(-0.3, 1.5, 3).clip(0, 1)
    microscope = replace(
        usual,
        noise=usual.noise * _log_uniform(generator, 0.2, 1.4),
        edges=usual.edges * relief[0],
        detector_x=usual.detector_x * relief[1],
        detector_y=usual.detector_y * relief[1],
        beneath=usual.beneath * relief[2],
    )
    gamma, gain, offset = generator.lognormal(0, 0.2), generator.lognormal(0.05, 0.2), generator.normal(0, 0.05)
    return Sitting(microscope, FAMILIES[family](generator), gamma, gain, offset)


def on_another_day(instrument: Instrument, family: int, generator: np.random.Generator) -> Sitting:
    """An instrument that is known, but set a little differently, and with some of that family's effect on top."""
    effect, strength = FAMILIES[family](generator), generator.uniform(0, _ON_A_KNOWN_ONE)

    def weakened(images: np.ndarray, masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return images + strength * (effect(images, masks, generator) - images)

    gamma, gain, offset = generator.lognormal(0, 0.05), generator.lognormal(0, 0.1), generator.normal(0, 0.03)
    return Sitting(instrument, weakened, gamma, gain, offset)
