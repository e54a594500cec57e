"""Sending only the largest changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..settings.base import setting
from .step import Encoding, RandomBytes, Step

if TYPE_CHECKING:
    from torch import Tensor, nn

    from .payload import Payload


@dataclass(frozen=True, kw_only=True)
class TopK(Step):
    name, changes_entries = "topk", True
    keep: float = setting(0.01, "The share of the parameters' entries that is sent.", above=0, high=1)

    def described(self) -> str:
        return f"send only the largest {100 * self.keep:g}% of the weights' changes"

    def strengths(self, length: Callable[[], float], model: "nn.Module") -> list[str]:
        return [f"topk:keep={keep}" for keep in (0.1, 0.01, 0.001)]

    def _dropped(self, change: "Tensor", payload: "Payload") -> "Tensor":
        count = payload.trained - math.ceil(self.keep * payload.trained)
        return change[: payload.trained].abs().topk(count, largest=False, sorted=False).indices

    def apply(self, change: "Tensor", payload: "Payload", random: RandomBytes) -> "Tensor":
        return change.index_fill(0, self._dropped(change, payload), 0)

    def encoded(self, encoding: Encoding, payload: "Payload") -> Encoding:
        return encoding._replace(entries=math.ceil(self.keep * payload.trained))

    def variance(self, sent: "Tensor", payload: "Payload", clients: int) -> "Tensor":
        """An entry that was dropped may have been as large as the least one that was sent."""
        dropped = self._dropped(sent, payload)
        least = sent[: payload.trained].abs().index_fill(0, dropped, math.inf).min()
        return sent.new_zeros(len(sent)).index_fill(0, dropped, least**2)
