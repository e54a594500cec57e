"""Defences that change no value, but keep some from the observer: BatchNorm's statistics, or all but the mean."""

from typing import TYPE_CHECKING

from ..core.errors import InputError
from .step import Encoding, Step

if TYPE_CHECKING:
    from torch import nn

    from .payload import Payload


class LocalStatistics(Step):
    name, stage, keeps_statistics = "local-bn", 1, True

    def described(self) -> str:
        return "keep BatchNorm's statistics at home"

    def check(self, model: "nn.Module") -> None:
        from .payload import batch_norms

        if not any(module.track_running_stats for module in batch_norms(model).values()):
            raise InputError("local-bn keeps BatchNorm's statistics back, and this model has none. Leave it out.")


class SecureAggregation(Step):
    """Secure aggregation, as a client sees it. `mpc/` computes the mean."""

    name, stage, secure = "secure", 3, True

    def described(self) -> str:
        return "let the servers open only the mean of all clients"

    def encoded(self, encoding: Encoding, payload: "Payload") -> Encoding:
        return encoding._replace(share_bytes=48)  # Two shares of 8 bytes to each of three servers.
