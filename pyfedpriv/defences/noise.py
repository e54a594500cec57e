"""Gaussian noise on the finished update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..settings.base import setting
from .step import BuiltIn, Encoding

if TYPE_CHECKING:
    from torch import nn

    from .change import Change

_FACTORS = (0.03, 0.1, 0.3, 1)  # Of the length of a first update, which depends on the model and its optimiser.


@dataclass(frozen=True, kw_only=True)
class Noise(BuiltIn):
    name = "noise"
    changes_entries = random = True
    keeps_counters = True  # Noise cannot cover a whole number, and BatchNorm's counter tells how much data there is.
    sigma: float = setting(0.01, "Deviation of the noise on each entry.", low=0, high=1e6)
    clip: float | None = setting(None, "The update is first shortened to this length.", above=0)

    def described(self) -> str:
        clipping = f"clip the update to a norm of {self.clip:g} and " if self.clip else ""
        return f"{clipping}add noise of {self.sigma:g} to every value"

    def strengths(self, length: Callable[[], float], model: "nn.Module | None") -> list[str]:
        # Running statistics move far more than weights, so they would take up all of a clipped update.
        tracking = model and any(getattr(module, "track_running_stats", False) for module in model.modules())
        clip = "" if tracking else f",clip={length():g}"
        return [f"noise:sigma={factor * length():.1g}{clip}" for factor in _FACTORS]

    def transform_update(self, change: Any, generator: Any) -> "Change":
        vector = change.vector
        if self.clip and (length := float(vector.double().norm())) > self.clip:
            vector = vector * (self.clip / length)
        return change.holding(vector + (self.sigma * generator.normal(vector)).to(vector.dtype))

    def encoded(self, encoding: Encoding) -> Encoding:
        return Encoding(encoding.entries, encoding.entries) if self.sigma else encoding

    def variance(self, sent: "Change", clients: int) -> float:
        return self.sigma**2 / clients
