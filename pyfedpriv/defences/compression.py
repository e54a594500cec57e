"""Defences that compress the update: sending only the largest changes, and rounding each to a few bits."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..settings.base import setting
from .step import BuiltIn, Encoding

if TYPE_CHECKING:
    from torch import Tensor

    from .change import Change


@dataclass(frozen=True, kw_only=True)
class TopK(BuiltIn):
    name = "topk"
    changes_entries = True
    ladder = ("keep=0.1", "keep=0.01", "keep=0.001")
    keep: float = setting(0.01, "The share of the parameters' entries that is sent.", above=0, high=1)

    def described(self) -> str:
        return f"send only the largest {100 * self.keep:g}% of the weights' changes"

    def _dropped(self, change: "Change") -> "Tensor":
        count = change.trained - math.ceil(self.keep * change.trained)
        return change.vector[: change.trained].abs().topk(count, largest=False, sorted=False).indices

    def _least_sent(self, change: "Change", dropped: "Tensor") -> "Tensor":
        return change.vector[: change.trained].abs().index_fill(0, dropped, math.inf).min()

    def transform_update(self, change: Any, generator: Any) -> "Change":
        dropped = self._dropped(change)
        if not change.for_sum:
            return change.holding(change.vector.index_fill(0, dropped, 0))
        # Noise takes the place of the dropped entries. Among zeros, nearly every entry would be one client's own.
        largest = change.zeros()
        for name, value in change.items():
            largest[name].fill_(value.abs().max() if value.numel() else 0)
        bounds = largest.vector[dropped].clamp(max=self._least_sent(change, dropped))
        noise = (2 * generator.uniform(bounds) - 1).to(bounds) * bounds
        return change.holding(change.vector.index_copy(0, dropped, noise))

    def encoded(self, encoding: Encoding) -> Encoding:
        return encoding._replace(sent=math.ceil(self.keep * encoding.entries))

    def variance(self, sent: "Change", clients: int) -> "Tensor":
        """The variance of each dropped entry, which may have been as large as the least one that was sent."""
        dropped = self._dropped(sent)
        return sent.zeros().vector.index_fill(0, dropped, self._least_sent(sent, dropped) ** 2)


@dataclass(frozen=True, kw_only=True)
class Quantise(BuiltIn):
    name = "quantise"
    changes_entries = random = True
    ladder = ("bits=8", "bits=4", "bits=2")
    bits: int = setting(8, "Bits for each entry of a parameter.", low=2, high=16)

    def described(self) -> str:
        return f"round the weights' changes to {self.bits} bits"

    def _gaps(self, change: "Change") -> "Tensor":
        """For each entry, the distance between its tensor's levels. Buffers are sent whole, and have 0."""
        gaps = change.zeros()
        for name in change.parameters:
            if change[name].numel():
                gaps[name].fill_(change[name].abs().max() / (2 ** (self.bits - 1) - 1))
        return gaps.vector

    def transform_update(self, change: Any, generator: Any) -> "Change":
        all_gaps = self._gaps(change)
        gaps = all_gaps[: change.trained]
        rounded = change.vector.clone()
        # Up or down at random, so that the mean is right.
        levels = rounded[: change.trained].double() / gaps.clamp_min(1e-37) + generator.uniform(gaps)
        rounded[: change.trained] = levels.floor().to(gaps) * gaps
        if change.for_sum:  # Each entry is spread evenly over the gap around its level.
            rounded += (generator.uniform(rounded) - 0.5).to(rounded) * all_gaps
        return change.holding(rounded)

    def encoded(self, encoding: Encoding) -> Encoding:
        return encoding._replace(bits=self.bits, scaled=True)

    def variance(self, sent: "Change", clients: int) -> "Tensor":
        return self._gaps(sent) ** 2 / 6 / clients
