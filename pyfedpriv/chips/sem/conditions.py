"""How a client's images look, which an observer does not know and has to fit."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ...settings import Imaging
from .plain import LEVELS, renderer

_PAPER = Imaging()
_CONTRAST = (_PAPER.foreground - _PAPER.background) / 255
_MIDDLE = (_PAPER.foreground + _PAPER.background) / 2 / 255
REACH = {"scale": (-3, 3), "noise": (-5, 3), "blur": (0, 5), "brightness": (-8, 3), "contrast": (-2, 9)}


@dataclass(frozen=True)
class Conditions:
    """A point on a grid of imaging, each axis of which has its `REACH`.

    At 0, images lie in 0..1 at the scale of the priors: rendered ones as in the paper, and real ones as they are.
    """

    inverted: bool = False
    scale: float = 0
    noise: float = 0
    blur: float = 0
    brightness: float = 0
    contrast: float = 0
    levels: tuple[float, ...] = ()  # Of labels 2 and up, where label 1 has 1.

    def values(self) -> dict[str, float]:
        """Scale and noise are relative to the priors' and the paper's, blur is in pixels, the rest in input units."""
        contrast = _CONTRAST * 2**self.contrast
        # In units of the contrast, which is all that a normalisation lets through. Steps are finest around 0.
        brightness = np.sinh(np.arcsinh(_MIDDLE / _CONTRAST) * (1 + self.brightness / 5))
        return {
            "scale": 1.5 ** (self.scale / 3),
            "noise": 2 ** (self.noise / 2),
            "blur": _PAPER.beam_width * 4 ** (self.blur / 5),
            "brightness": float(brightness * contrast),
            "contrast": -contrast if self.inverted else contrast,
            **{f"label_{label}": level for label, level in enumerate(self.levels, 2)},
        }

    def jittered(self, generator: np.random.Generator) -> "Conditions":
        """Somewhere between this point and its neighbours, as the client will be. The scale is found less exactly."""
        reach = dict.fromkeys(REACH, 0.5) | {"scale": 1.5}
        return replace(self, **{axis: getattr(self, axis) + generator.uniform(-r, r) for axis, r in reach.items()})

    @property
    def imaging(self) -> Imaging:
        """The paper's, with this noise and blur."""
        values = self.values()
        return Imaging(dwell=_PAPER.dwell / values["noise"] ** 2, beam_width=values["blur"])

    @property
    def greys(self) -> tuple[float, ...]:
        """The level of every label, from 0 on."""
        return (0, 1, *self.levels) if self.levels else LEVELS

    def render(self, masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """A `Renderer` with this noise and blur."""
        return renderer(self.imaging, self.greys)(masks, generator)

    def fed(self, images: np.ndarray) -> np.ndarray:
        """Images in 0..1 as the model gets them, with this brightness and contrast."""
        values = self.values()
        return (images - _MIDDLE) * (values["contrast"] / _CONTRAST) + values["brightness"]


def starts(labels: int = 1) -> list[Conditions]:
    """Where a search may start: raw and standardised input, in each polarity. The first is the paper's."""
    return [
        Conditions(inverted, brightness=brightness, contrast=contrast, levels=LEVELS[2 : labels + 1])
        for (brightness, contrast), inverted in product([(0, 0), (-5, 2)], [False, True])
    ]
