"""The lab's simulated electron microscope. The ranges of its settings are plausible, not fitted to an instrument."""

from dataclasses import dataclass

import cv2
import numpy as np
from layouts import FINE

MARGIN = 4  # Pixels of layout around a picture, so that blurs do not meet its border.


def blur(image: np.ndarray, pixels: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), pixels * FINE)


def shrink(samples: np.ndarray) -> np.ndarray:
    """Average the samples of each pixel, and cut off the margin."""
    size = len(samples) // FINE
    return cv2.resize(samples, (size, size), interpolation=cv2.INTER_AREA)[MARGIN:-MARGIN, MARGIN:-MARGIN]


@dataclass(frozen=True)
class Microscope:
    """One client's instrument and sample preparation. Lengths are in pixels, and greys in 0..1."""

    rounding: float  # The blur that rounds corners before the outline is cut.
    etch: float  # The level at which it is cut: above 0.5, shapes come out thinner than drawn.
    roughness: float  # How far that level wanders along the outline.
    background: float
    contrast: float
    edge: float  # The extra brightness of edges, as a share of the contrast.
    side_light: float  # How much brighter the edges that face the detector are, and the others darker.
    detector: float  # Its direction, in radians.
    show_through: float  # The neighbouring layer's contrast, as a share of this layer's.
    beam: float
    shading: float  # The slow change of gain across the field.
    line_noise: float  # The offset in grey of each scan line.
    line_jitter: float  # Its sideways shift.
    electrons: float  # The mean count at white, which sets the shot noise.
    read_noise: float

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Microscope":
        return cls(
            rounding=rng.uniform(0.25, 0.45),
            etch=rng.uniform(0.44, 0.54),
            roughness=rng.uniform(0.04, 0.11),
            background=rng.uniform(0.15, 0.33),
            contrast=rng.uniform(0.18, 0.34),
            edge=rng.uniform(0.7, 1.6),
            side_light=rng.uniform(0.2, 0.6),
            detector=rng.uniform(0, 2 * np.pi),
            show_through=rng.uniform(0.1, 0.3),
            beam=rng.uniform(0.3, 0.55),
            shading=rng.uniform(0.04, 0.16),
            line_noise=rng.uniform(0.005, 0.025),
            line_jitter=rng.uniform(0.03, 0.2),
            electrons=float(np.exp(rng.uniform(np.log(80), np.log(500)))),
            read_noise=rng.uniform(0.01, 0.03),
        )

    def image(self, layer: np.ndarray, neighbour: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """An 8-bit picture of a square window of layout, which is given in samples and with its margin."""
        grains = rng.standard_normal((len(layer) // FINE,) * 2, np.float32)
        level = self.etch + self.roughness * cv2.resize(grains, layer.shape, interpolation=cv2.INTER_CUBIC)
        shape = (blur(layer, self.rounding) > level.clip(0.1, 0.9)).astype(np.float32)

        # Secondary electrons escape most easily near an edge, and are caught best where it faces the detector.
        relief = blur(shape, 0.7)
        down, across = np.gradient(relief, 1 / FINE)
        facing = across * np.cos(self.detector) + down * np.sin(self.detector)
        signal = shape * (1 + 2 * self.edge * (1 - relief)) + 2 * self.side_light * facing
        signal += self.show_through * blur(neighbour, 0.9) * (1 - 0.6 * shape)
        grey = shrink(blur((self.background + self.contrast * signal).astype(np.float32), self.beam))

        size = len(grey)
        y, x = np.mgrid[:size, :size].astype(np.float32)
        shifted = x + self.line_jitter * rng.standard_normal((size, 1), np.float32)
        grey = cv2.remap(grey, shifted, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        angle, phase = rng.uniform(0, 2 * np.pi, 2)
        grey = grey * (1 + self.shading * np.sin((x * np.cos(angle) + y * np.sin(angle)) / 30 + phase))
        grey = rng.poisson(grey.clip(0) * self.electrons) / self.electrons
        grey += rng.normal(0, self.line_noise, (size, 1)) + rng.normal(0, self.read_noise, grey.shape)
        return (grey.clip(0, 1) * 255).round().astype(np.uint8)
