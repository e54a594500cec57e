"""Defences that compress the update: sending only the largest changes, and rounding each to a few bits."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..settings.base import setting
from .step import Encoding, RandomBytes, Step

if TYPE_CHECKING:
    from torch import Tensor

    from .payload import Payload


@dataclass(frozen=True, kw_only=True)
class TopK(Step):
    name, changes_entries = "topk", True
    ladder = ("keep=0.1", "keep=0.01", "keep=0.001")
    keep: float = setting(0.01, "The share of the parameters' entries that is sent.", above=0, high=1)

    def described(self) -> str:
        return f"send only the largest {100 * self.keep:g}% of the weights' changes"

    def _dropped(self, change: "Tensor", payload: "Payload") -> "Tensor":
        count = payload.trained - math.ceil(self.keep * payload.trained)
        return change[: payload.trained].abs().topk(count, largest=False, sorted=False).indices

    def apply(self, change: "Tensor", payload: "Payload", random: RandomBytes) -> "Tensor":
        return change.index_fill(0, self._dropped(change, payload), 0)

    def apply_for_sum(self, change: "Tensor", payload: "Payload", random: RandomBytes) -> "Tensor":
        """Noise takes the place of the dropped entries. Among zeros, nearly every entry would be one client's own."""
        dropped = self._dropped(change, payload)
        bounds = change.new_zeros(len(change))
        for bound, part in zip(payload.split(bounds).values(), payload.split(change).values(), strict=True):
            bound.fill_(part.abs().max() if len(part) else 0)
        bounds = bounds[dropped].clamp(max=self._least_sent(change, dropped, payload))
        return change.index_copy(0, dropped, (2 * payload.uniform(bounds, random) - 1).to(bounds) * bounds)

    def _least_sent(self, change: "Tensor", dropped: "Tensor", payload: "Payload") -> "Tensor":
        return change[: payload.trained].abs().index_fill(0, dropped, math.inf).min()

    def encoded(self, encoding: Encoding, payload: "Payload") -> Encoding:
        return encoding._replace(entries=math.ceil(self.keep * payload.trained))

    def variance(self, sent: "Tensor", payload: "Payload", clients: int) -> "Tensor":
        """The variance of each dropped entry, which may have been as large as the least one that was sent."""
        dropped = self._dropped(sent, payload)
        return sent.new_zeros(len(sent)).index_fill(0, dropped, self._least_sent(sent, dropped, payload) ** 2)


@dataclass(frozen=True, kw_only=True)
class Quantise(Step):
    name, changes_entries, random = "quantise", True, True
    ladder = ("bits=8", "bits=4", "bits=2")
    bits: int = setting(8, "Bits for each entry of a parameter.", low=2, high=16)

    def described(self) -> str:
        return f"round the weights' changes to {self.bits} bits"

    def _gaps(self, change: "Tensor", payload: "Payload") -> "Tensor":
        """For each entry, the distance between its tensor's levels. Buffers are sent whole, and have 0."""
        gaps = change.new_zeros(len(change))
        own, changes = payload.split(gaps), payload.split(change)
        for name in filter(payload.sizes.get, payload.parameters):
            own[name].fill_(changes[name].abs().max() / (2 ** (self.bits - 1) - 1))
        return gaps

    def apply(self, change: "Tensor", payload: "Payload", random: RandomBytes) -> "Tensor":
        gaps, rounded = self._gaps(change, payload)[: payload.trained], change.clone()
        # Up or down at random, so that the mean is right.
        levels = change[: payload.trained].double() / gaps.clamp_min(1e-37) + payload.uniform(gaps, random)
        rounded[: payload.trained] = levels.floor().to(gaps) * gaps
        return rounded

    def apply_for_sum(self, change: "Tensor", payload: "Payload", random: RandomBytes) -> "Tensor":
        """Each entry is then spread evenly over the gap around its level."""
        rounded = self.apply(change, payload, random)
        return rounded + (payload.uniform(change, random) - 0.5).to(change) * self._gaps(change, payload)

    def encoded(self, encoding: Encoding, payload: "Payload") -> Encoding:
        return encoding._replace(bits=self.bits, scales=len(payload.parameters))

    def variance(self, sent: "Tensor", payload: "Payload", clients: int) -> "Tensor":
        return self._gaps(sent, payload) ** 2 / 6 / clients
