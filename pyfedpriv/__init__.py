"""What a federated model update gives away, and what stops it.

The names in `__all__` are the public API. They load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Editors and type checkers go by these imports, and Python by the table below.
    from .audit.observed import read_priors as read_priors
    from .audit.observer import Observer as Observer
    from .audit.observer import attack as attack
    from .audit.records import Records as Records
    from .audit.records import read_candidates as read_candidates
    from .audit.records import records as records
    from .audit.recovery import Recovery as Recovery
    from .audit.recovery import recover as recover
    from .audit.result import Result as Result
    from .core.errors import ComputationError as ComputationError
    from .core.errors import InputError as InputError
    from .core.progress import Progress as Progress
    from .core.task import Task as Task
    from .core.update import Update as Update
    from .data.candidates import Priors as Priors
    from .defences import Defence as Defence
    from .defences.cover.planning import cover as cover
    from .deployment.clients.participant import Participant as Participant
    from .deployment.clients.participant import join_fleet as join_fleet
    from .federated.sending import apply_defence as apply_defence
    from .federated.updates import read_update as read_update
    from .flower.apps import flower_mod as flower_mod
    from .flower.apps import flower_strategy as flower_strategy
    from .flower.recorder import record_flower as record_flower
    from .models.checkpoints.matching import Weights as Weights
    from .models.tasks import make_task as make_task
    from .report.attack import write_report as write_report
    from .settings import Attack as Attack
    from .settings import Inversion as Inversion
    from .settings import Unmixing as Unmixing
    from .shadow.method import Method as Method
    from .sweep.defending import defend as defend
else:
    _MODULES = {
        ".audit.observed": ("read_priors",),
        ".audit.observer": ("Observer", "attack"),
        ".audit.records": ("Records", "read_candidates", "records"),
        ".audit.recovery": ("Recovery", "recover"),
        ".audit.result": ("Result",),
        ".core.errors": ("ComputationError", "InputError"),
        ".core.progress": ("Progress",),
        ".core.task": ("Task",),
        ".core.update": ("Update",),
        ".data.candidates": ("Priors",),
        ".defences": ("Defence",),
        ".defences.cover.planning": ("cover",),
        ".flower.apps": ("flower_mod", "flower_strategy"),
        ".deployment.clients.participant": ("Participant", "join_fleet"),
        ".flower.recorder": ("record_flower",),
        ".federated.sending": ("apply_defence",),
        ".federated.updates": ("read_update",),
        ".models.checkpoints.matching": ("Weights",),
        ".models.tasks": ("make_task",),
        ".report.attack": ("write_report",),
        ".settings": ("Attack", "Inversion", "Unmixing"),
        ".shadow.method": ("Method",),
        ".sweep.defending": ("defend",),
    }
    __all__ = sorted(name for names in _MODULES.values() for name in names)

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
