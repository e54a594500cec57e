"""Settings of the trial of a defence."""

from dataclasses import dataclass, field

from .base import Settings, setting
from .segmentation import Simulation


@dataclass(frozen=True, kw_only=True)
class Trial(Settings):
    trials: int = setting(160, "Fresh clients to attack. A clear leak stops it sooner.", low=8, high=100_000)
    pool: int = setting(5, "Updates of one client that the observer pools, to average noise away.", low=1, high=1000)
    simulation: Simulation = field(default_factory=Simulation)
