"""What a federated model update gives away, and what stops it.

The names in `__all__` are the public API. They load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .audit import Observer, attack
    from .data.masks import read_priors
    from .errors import ComputationError, InputError
    from .federated.defences import apply_defence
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
    "Result",
    "Task",
    "Unmixing",
    "Update",
    "apply_defence",
    "attack",
    "read_priors",
]

_MODULES = {
    "Attack": "settings",
    "ComputationError": "errors",
    "InputError": "errors",
    "Inversion": "settings",
    "Observer": "audit",
    "Result": "scoring.result",
    "Task": "task",
    "Unmixing": "settings",
    "Update": "update",
    "apply_defence": "federated.defences",
    "attack": "audit",
    "read_priors": "data.masks",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
