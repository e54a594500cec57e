"""What a federated model update gives away, and what stops it.

The names in `__all__` are the public API. They load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .audit import Observer, attack
    from .checkpoints.matching import Weights
    from .checkpoints.updates import read_update
    from .data.masks import Priors, read_priors
    from .errors import ComputationError, InputError
    from .federated.defences import apply_defence
    from .federated.flower import record_flower
    from .models.tasks import make_task
    from .progress import Progress
    from .report.attack import write_report
    from .scoring.result import Result
    from .settings import Attack, Inversion, Unmixing
    from .task import Task
    from .update import Update

__all__ = [
    "Attack",
    "ComputationError",
    "InputError",
    "Inversion",
    "Observer",
    "Priors",
    "Progress",
    "Result",
    "Task",
    "Unmixing",
    "Update",
    "Weights",
    "apply_defence",
    "attack",
    "make_task",
    "read_priors",
    "read_update",
    "record_flower",
    "write_report",
]

_MODULES = {
    "audit": ("Observer", "attack"),
    "checkpoints.matching": ("Weights",),
    "checkpoints.updates": ("read_update",),
    "data.masks": ("Priors", "read_priors"),
    "errors": ("ComputationError", "InputError"),
    "federated.defences": ("apply_defence",),
    "federated.flower": ("record_flower",),
    "models.tasks": ("make_task",),
    "progress": ("Progress",),
    "report.attack": ("write_report",),
    "scoring.result": ("Result",),
    "settings": ("Attack", "Inversion", "Unmixing"),
    "task": ("Task",),
    "update": ("Update",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
