"""What a federated model update gives away, and what stops it.

The names in `__all__` are the public API. They load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .audit.observer import Observer, attack
    from .audit.result import Result
    from .core.errors import ComputationError, InputError
    from .core.progress import Progress
    from .core.task import Task
    from .core.update import Update
    from .data.candidates import Priors
    from .data.masks import read_priors
    from .defences.payload import apply_defence
    from .federated.flower import record_flower
    from .federated.updates import read_update
    from .models.checkpoints.matching import Weights
    from .models.tasks import make_task
    from .report.attack import write_report
    from .settings import Attack, Inversion, Unmixing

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
    "audit.observer": ("Observer", "attack"),
    "models.checkpoints.matching": ("Weights",),
    "federated.updates": ("read_update",),
    "data.candidates": ("Priors",),
    "data.masks": ("read_priors",),
    "core.errors": ("ComputationError", "InputError"),
    "defences.payload": ("apply_defence",),
    "federated.flower": ("record_flower",),
    "models.tasks": ("make_task",),
    "core.progress": ("Progress",),
    "report.attack": ("write_report",),
    "audit.result": ("Result",),
    "settings": ("Attack", "Inversion", "Unmixing"),
    "core.task": ("Task",),
    "core.update": ("Update",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
