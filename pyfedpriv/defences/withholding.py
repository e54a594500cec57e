"""Defences that change no value, but keep some from the observer: BatchNorm's statistics, or all but the mean."""

from typing import TYPE_CHECKING

from ..core.errors import InputError
from .step import BuiltIn, Encoding

if TYPE_CHECKING:
    from torch import nn


def batch_norms(model: "nn.Module") -> dict[str, "nn.Module"]:
    from torch.nn.modules.batchnorm import _BatchNorm

    return {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}


class LocalStatistics(BuiltIn):
    name = "local-bn"
    stage = 1
    keeps_statistics = True

    def described(self) -> str:
        return "keep BatchNorm's statistics at home"

    def check(self, model: "nn.Module") -> None:
        if not any(module.track_running_stats for module in batch_norms(model).values()):
            raise InputError("local-bn keeps BatchNorm's statistics back, and this model has none. Leave it out.")


class SecureAggregation(BuiltIn):
    """Secure aggregation, as a client sees it. `mpc/` computes the mean."""

    name = "secure"
    stage = 3
    secure = True

    def described(self) -> str:
        return "let the servers open only the mean of all clients"

    def encoded(self, encoding: Encoding) -> Encoding:
        return encoding._replace(share_bytes=48)  # Two shares of 8 bytes to each of three servers.
