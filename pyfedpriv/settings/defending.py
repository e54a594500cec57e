"""Settings of the trial of a defence."""

from dataclasses import dataclass, field

from ..core.errors import InputError
from ..core.references import is_reference
from .base import Settings, setting
from .segmentation import Simulation


@dataclass(frozen=True, kw_only=True)
class Trial(Settings):
    trials: int = setting(160, "Fresh clients to attack. A clear leak stops it sooner.", low=8, high=100_000)
    pool: int = setting(5, "Updates of one client that the observer pools, to average noise away.", low=1, high=1000)
    metric: str | None = setting(
        None,
        "Your own measure of the model: a function (model, images, labels) that returns a number, or a dict of them, "
        "higher for better. Without it: the Dice of each label.",
        metavar="FILE.py:FUNCTION",
    )
    simulation: Simulation = field(default_factory=Simulation)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric is not None and not is_reference(self.metric):
            raise InputError(f"metric must name a function as FILE.py:FUNCTION, not {self.metric!r}.")
