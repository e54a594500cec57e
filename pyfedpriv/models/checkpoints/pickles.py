"""Opening a file of `torch.save` with torch's `weights_only` loader, which runs no code from it.

That loader refuses every class and function that it does not know. Here it is given a stand-in for each of them, so
nothing that the file names is imported or called. NumPy's arrays are then read from their bytes. All else is skipped.
"""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...core.errors import InputError

_MOST_ATTEMPTS = 200  # Each learns of one more class in the file. Hydra's configuration has about a dozen.
_UNKNOWN = re.compile(r"Unsupported global: GLOBAL (\S+)")
_FILLED = re.compile(r"Can only (SETITEM|append|extend).* got <class '[\w.]*StandIn:(\S+)'>")


class _Recorded:
    """Keeps the arguments and the state that the file gives an object, and does nothing with them."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Dtype(_Recorded):
    """Stands for `numpy.dtype`."""


class PickledArray(_Recorded):
    """Stands for a NumPy array or scalar."""

    def values(self) -> np.ndarray | None:
        """A view of its bytes, or None if it holds anything but real numbers."""
        shape, kind, by_column, data = (
            self.state[1:] if self.state else ((), self.arguments[0], False, self.arguments[1])
        )
        if not isinstance(kind, _Dtype) or not re.fullmatch("[biuf][1248]", kind.arguments[0]):
            return None
        dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
        return np.frombuffer(data if all(shape) else b"", dtype).reshape(shape, order="F" if by_column else "C")


class Skipped(_Recorded):
    """Stands for any other object, such as a configuration, a date or a path."""

    name = ""

    @property
    def has_layers(self) -> bool:
        """Whether it is a whole model."""
        return isinstance(self.state, dict) and bool(self.state.get("_modules") or self.state.get("_parameters"))


def _stand_in(name: str, base: type = Skipped, container: type | None = None) -> type:
    """torch keeps one name for each class. It fills only plain dicts and lists, so their subclasses become those."""
    members = {"__new__": lambda *_: container()} if container else {}
    return type(f"StandIn:{name}", (base,), {"name": name, **members})


def _first_stand_ins(path: Path) -> dict[str, Any]:
    unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    stand_ins: dict[str, Any] = {name: _stand_in(name) for name in unknown}
    stand_ins["numpy.dtype"] = _Dtype
    for name in product(("numpy.core", "numpy._core"), ["multiarray"], ("_reconstruct", "scalar")):
        stand_ins[".".join(name)] = _stand_in(".".join(name), PickledArray)
    # pickle reaches a nested class or a method through getattr, and may call the result.
    stand_ins["pyfedpriv.attribute"] = attribute = _stand_in("an attribute")
    stand_ins["builtins.getattr"] = lambda *_: attribute
    return stand_ins


def refusal(source: str | Path, name: str) -> InputError:
    return InputError(
        f"{source} holds code or objects ({name}), which pyfedpriv never loads. If you trust the file, load it "
        "yourself, and save only the weights: torch.save(model.state_dict(), path)."
    )


def unpickled(path: Path) -> object:
    """What the file holds, with a `PickledArray` in the place of each NumPy value, and other objects `Skipped`."""
    try:
        stand_ins = _first_stand_ins(path)
        for _ in range(_MOST_ATTEMPTS):
            allowed: list[Any] = [(stand_in, name) for name, stand_in in stand_ins.items()]
            try:
                with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
                    return torch.load(path, "cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                if unknown := _UNKNOWN.search(str(error)):
                    name = unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}"
                    stand_ins[name] = _stand_in(name)
                elif filled := _FILLED.search(str(error)):
                    stand_ins[filled[2]] = _stand_in(
                        filled[2], container=OrderedDict if filled[1] == "SETITEM" else list
                    )
                else:
                    raise
    except pickle.UnpicklingError as error:
        if blocked := re.search(r"GLOBAL (\S+)", str(error)):  # torch lets nothing stand in for os or sys.
            raise refusal(path, blocked[1]) from error
        if "persistent_load" in str(error):  # The format from before torch 1.6 stores a layer's source code.
            raise refusal(path, "a layer") from error
        raise ValueError("it must come from torch.save, with the default pickle_protocol") from error
    raise refusal(path, "too many kinds")
