"""Every setting, with its default, meaning and valid values. Flags and sweep keys are derived from these fields."""

from .base import Settings, value_type
from .classification import Fleet, Leak
from .defending import Trial
from .interface import Interface
from .recovering import Recovering
from .secure import Secure
from .segmentation import (
    PRESETS,
    TUNED,
    Attack,
    Experiment,
    Imaging,
    Inversion,
    Network,
    Simulation,
    Training,
    Unmixing,
)

__all__ = [
    "PRESETS",
    "TUNED",
    "Attack",
    "Experiment",
    "Fleet",
    "Imaging",
    "Interface",
    "Inversion",
    "Leak",
    "Network",
    "Recovering",
    "Secure",
    "Settings",
    "Simulation",
    "Training",
    "Trial",
    "Unmixing",
    "value_type",
]
