"""Keeping BatchNorm's running statistics at home."""

from typing import TYPE_CHECKING

from ..core.errors import InputError
from .step import Step

if TYPE_CHECKING:
    from torch import nn


class LocalStatistics(Step):
    name, stage, keeps_statistics = "local-bn", 1, True

    def described(self) -> str:
        return "keep BatchNorm's statistics at home"

    def check(self, model: "nn.Module") -> None:
        from .payload import batch_norms

        if not any(module.track_running_stats for module in batch_norms(model).values()):
            raise InputError("local-bn keeps BatchNorm's statistics back, and this model has none. Leave it out.")
