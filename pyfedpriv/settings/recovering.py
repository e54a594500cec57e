"""Settings of the recovery of a client's images."""

from dataclasses import dataclass

from .base import Settings, setting


@dataclass(frozen=True, kw_only=True)
class Recovering(Settings):
    batch_size: int | None = setting(
        None, "Images in the client's batches. Without it: from --train, or BatchNorm's counter, or all.", low=1
    )
    epochs: int | None = setting(None, "The client's epochs. Without it: found likewise.", low=1, high=10_000)
    iterations: int | None = setting(
        None, "Run exactly this many. Without it: up to 2,200, and fewer once the restarts agree.", low=1, high=10**7
    )
    restarts: int = setting(2, "Searches that run side by side. The best is kept.", low=1, high=256)
