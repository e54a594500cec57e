"""The lab's three families of imaging. Tuning sees the first two, and only the report sees the third.

`secondary` is `microscope.py`. `backscatter` has other physics, and a vendor's processing on top. `micrograph` is
learnt from a real SEM image: its greys about an edge, and as its noise all that the real image has besides.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
from layouts import FINE
from microscope import Microscope, blur, shrink
from PIL import Image
from scipy.signal import lfilter

FAMILIES = ("secondary", "backscatter", "micrograph")
WIDTHS = (0.15, 0.3, 0.6, 1.2)  # In pixels: the blurs of a mask from which a micrograph's greys are learnt.


class Instrument(Protocol):
    def image(self, layer: np.ndarray, neighbour: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """An 8-bit picture of a square window of layout, which is given in samples and with its margin."""


def as_bytes(grey: np.ndarray) -> np.ndarray:
    return (grey.clip(0, 1) * 255).round().astype(np.uint8)


@dataclass(frozen=True)
class Backscatter:
    """Contrast of materials with no bright edges. Lengths are in pixels, and greys in 0..1."""

    background: float
    contrast: float
    beam: np.ndarray  # Its widths across and down, which differ under astigmatism.
    halo: float  # The share of the signal that comes from a wide volume around the beam.
    grain: float  # How much the metal's grains differ in brightness.
    show_through: float
    charging: float  # How much of a pixel's signal is dragged along the scan.
    noise: float
    gamma: float
    sharpening: float
    quality: int  # Of the JPEG that the software saves.

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Backscatter":
        return cls(
            background=rng.uniform(0.08, 0.3),
            contrast=rng.uniform(0.3, 0.55),
            beam=rng.uniform(0.25, 0.7, 2),
            halo=rng.uniform(0.1, 0.35),
            grain=rng.uniform(0.05, 0.2),
            show_through=rng.uniform(0.05, 0.3),
            charging=rng.uniform(0.05, 0.3),
            noise=rng.uniform(0.02, 0.06),
            gamma=rng.uniform(0.7, 1.4),
            sharpening=rng.uniform(0, 0.9),
            quality=int(rng.integers(70, 96)),
        )

    def image(self, layer: np.ndarray, neighbour: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        grains = rng.standard_normal((len(layer) // (3 * FINE),) * 2, np.float32)
        signal = layer * (1 + self.grain * cv2.resize(grains, layer.shape, interpolation=cv2.INTER_NEAREST))
        signal += self.show_through * blur(neighbour, 0.5)
        focused = cv2.GaussianBlur(signal, (0, 0), self.beam[0] * FINE, sigmaY=self.beam[1] * FINE)
        signal = (1 - self.halo) * focused + self.halo * blur(signal, 2)
        drag = self.charging ** (1 / FINE)
        grey = self.background + self.contrast * shrink(lfilter([1 - drag], [1, -drag], signal))
        grey = (grey + self.noise * rng.standard_normal(grey.shape)).clip(0) ** self.gamma
        grey += self.sharpening * (grey - cv2.GaussianBlur(grey, (0, 0), 1))
        saved = cv2.imencode(".jpg", as_bytes(grey), [cv2.IMWRITE_JPEG_QUALITY, self.quality])[1]
        return cv2.imdecode(saved, cv2.IMREAD_GRAYSCALE)


def edge_terms(samples: np.ndarray) -> np.ndarray:
    """For each sample: how much shape lies around it at several widths, how near an edge is, and which way it faces."""
    covers = [blur(samples, width) for width in WIDTHS]
    terms = [np.ones_like(samples), *covers, *(cover * (1 - cover) for cover in covers), *np.gradient(covers[1])]
    return np.stack(terms, -1)


@dataclass(frozen=True)
class Micrograph:
    """A real image's pixels count as samples, so that its edges are about as sharp as a chip's at our scale."""

    weights: np.ndarray
    texture: np.ndarray  # What the weights leave of the real image.

    @classmethod
    def learn(cls, data: Path, rng: np.random.Generator) -> "Micrograph":
        """From one of the images under `data`, whose brighter phase stands for the shapes."""
        sets = sorted(data.glob("sem/*/images"))
        files = sorted(sets[rng.integers(len(sets))].glob("*.png"))
        file = files[rng.integers(len(files))]
        image = np.asarray(Image.open(file).convert("L"), np.float32) / 255
        mask = np.asarray(Image.open(file.parent.parent / "masks" / file.name).convert("L")) > 0
        terms = edge_terms((mask if image[mask].mean() > image[~mask].mean() else ~mask).astype(np.float32))
        rows = terms.reshape(-1, terms.shape[-1]).astype(np.float64)
        # Thin lines are rare in these images, and a ridge keeps their greys near those of wide shapes.
        gram = rows.T @ rows / len(rows) + 1e-3 * np.eye(rows.shape[1])
        weights = np.linalg.solve(gram, image.ravel() @ rows / len(rows))
        texture, step = image - terms @ weights, weights[1 : 1 + len(WIDTHS)].sum()
        # An operator spreads the two materials over the greys, and takes no sample whose debris hides the layout.
        contrast = rng.uniform(0.2, 0.45)
        weights *= contrast / step
        weights[0] = rng.uniform(0.15, 0.4)
        return cls(weights, texture * contrast * min(1 / step, 0.5 / texture.std()))

    def image(self, layer: np.ndarray, neighbour: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        y, x = (rng.integers(side - len(layer) + 1) for side in self.texture.shape)
        texture = self.texture[y : y + len(layer), x : x + len(layer)]
        return as_bytes(shrink(edge_terms(layer) @ self.weights + texture))


@dataclass(frozen=True)
class Sitting:
    """An instrument on one day, whose operator has set the contrast and the brightness anew."""

    instrument: Instrument
    gain: float
    offset: float

    @classmethod
    def draw(cls, instrument: Instrument, rng: np.random.Generator) -> "Sitting":
        return cls(instrument, rng.uniform(0.88, 1.12), rng.uniform(-0.04, 0.04))

    def image(self, layer: np.ndarray, neighbour: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        grey = self.instrument.image(layer, neighbour, rng) / 255
        return as_bytes((grey - 0.4) * self.gain + 0.4 + self.offset)


def instrument(family: str, data: Path, rng: np.random.Generator) -> Instrument:
    if family == "micrograph":
        return Micrograph.learn(data, rng)
    return (Microscope if family == "secondary" else Backscatter).draw(rng)
