"""Every setting, with its default, meaning and valid values. Flags and sweep keys are derived from these fields."""

from .base import Settings, value_type
from .classification import PROTOCOLS, Fleet, Leak
from .segmentation import PRESETS, Experiment, Imaging, Inversion, Network, Simulation, Training

__all__ = [
    "PRESETS",
    "PROTOCOLS",
    "Experiment",
    "Fleet",
    "Imaging",
    "Inversion",
    "Leak",
    "Network",
    "Settings",
    "Simulation",
    "Training",
    "value_type",
]
