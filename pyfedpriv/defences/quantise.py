"""Rounding each change to a few bits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..settings.base import setting
from .step import Encoding, RandomBytes, Step

if TYPE_CHECKING:
    from torch import Tensor, nn

    from .payload import Payload


@dataclass(frozen=True, kw_only=True)
class Quantise(Step):
    name, changes_entries, random = "quantise", True, True
    bits: int = setting(8, "Bits for each entry of a parameter.", low=2, high=16)

    def described(self) -> str:
        return f"round the weights' changes to {self.bits} bits"

    def strengths(self, length: Callable[[], float], model: "nn.Module") -> list[str]:
        return [f"quantise:bits={bits}" for bits in (8, 4, 2)]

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

    def encoded(self, encoding: Encoding, payload: "Payload") -> Encoding:
        return encoding._replace(bits=self.bits, scales=len(payload.parameters))

    def variance(self, sent: "Tensor", payload: "Payload", clients: int) -> "Tensor":
        return self._gaps(sent, payload) ** 2 / 6 / clients
