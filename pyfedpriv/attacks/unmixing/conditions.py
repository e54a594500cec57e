"""What the observer does not know of the client's pictures, and a search for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ...data.sem import LEVELS, render
from ...settings import Imaging

_PAPER = Imaging()
_CONTRAST = (_PAPER.foreground - _PAPER.background) / 255
_MIDDLE = (_PAPER.foreground + _PAPER.background) / 2 / 255
_REACH = {"scale": (-3, 3), "noise": (-5, 3), "blur": (0, 5), "brightness": (-8, 3), "contrast": (-2, 9)}
_LEVELS = (-1.0, -0.5, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 2.5)
# Of the misfit. Chance alone then seldom leads away from the paper's conditions, whose simulations can be reused.
_WORTH_A_MOVE, _WORTH_THE_WALK = 0.99, 0.95


@dataclass(frozen=True)
class Conditions:
    """A point on a grid. At 0, the pictures are the paper's, in 0..1, at the scale of the priors."""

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
        reach = dict.fromkeys(_REACH, 0.5) | {"scale": 1.5}
        return replace(self, **{axis: getattr(self, axis) + generator.uniform(-r, r) for axis, r in reach.items()})

    def pictures(self, masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        values = self.values()
        imaging = Imaging(dwell=_PAPER.dwell / values["noise"] ** 2, beam_width=values["blur"])
        grey = render(masks, imaging, generator, (0, 1, *self.levels) if self.levels else LEVELS)
        return (grey.astype(np.float32) / 255 - _MIDDLE) * (values["contrast"] / _CONTRAST) + values["brightness"]


def starts(labels: int = 1) -> list[Conditions]:
    """Raw and standardised input, in each polarity. The first is the paper's."""
    return [
        Conditions(inverted, brightness=brightness, contrast=contrast, levels=LEVELS[2 : labels + 1])
        for (brightness, contrast), inverted in product([(0, 0), (-5, 2)], [False, True])
    ]


def search(misfit: Callable[[Conditions], float], tiles: bool, labels: int = 1) -> Conditions:
    """From the best start, walk along one axis after another while that lowers the misfit."""
    best = usual = starts(labels)[0]

    def improve(candidates: Sequence[Conditions]) -> bool:
        nonlocal best
        found = min(candidates, key=misfit, default=best)
        if better := misfit(found) < _WORTH_A_MOVE * misfit(best):
            best = found
        return better

    def along(axis: str, steps: Sequence[int]) -> list[Conditions]:
        (low, high), here = _REACH[axis], getattr(best, axis)
        return [replace(best, **{axis: here + step}) for step in steps if low <= here + step <= high]

    def relit(point: Conditions) -> Conditions:
        for at in range(labels - 1):
            tries = (replace(point, levels=(*point.levels[:at], level, *point.levels[at + 1 :])) for level in _LEVELS)
            point = min(tries, key=misfit)
        return point

    def sweep() -> bool:
        return any([improve(along(axis, (-1, 1))) for axis in axes] + [improve([relit(best)])])

    improve(list(map(relit, starts(labels))))  # With the wrong greys, the wrong polarity can fit better.
    if tiles:  # One class at the wrong scale can resemble another, so the nearest dip need not be the deepest.
        improve(along("scale", (-3, -2, -1, 1, 2, 3)))
    axes = [axis for axis in _REACH if tiles or axis != "scale"]
    while sweep() or improve([replace(best, inverted=not best.inverted)]):
        pass
    return best if misfit(best) < _WORTH_THE_WALK * misfit(usual) else usual
