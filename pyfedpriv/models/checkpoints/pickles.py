"""Opening a file of `torch.save` with torch's `weights_only` loader, which runs no code from it.

That loader refuses every class that it does not know. Here it is given stand-ins for NumPy's arrays and for the
standard library's containers and values, so not even their own code sees what the file holds.
"""

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...core.errors import InputError

# Settings, dates and scores that trainers save beside the weights. Their content is dropped.
_INERT = {
    "argparse": "Namespace",
    "array": "array _array_reconstructor",
    "builtins": "bool bytes dict float frozenset int list range slice str tuple",
    "collections": "ChainMap UserDict UserList",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "numpy": "ndarray",
    **dict.fromkeys(["pathlib", "pathlib._local"], "Path PosixPath PurePosixPath PureWindowsPath WindowsPath"),
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
    "uuid": "UUID",
}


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


def _stand_ins() -> list[Any]:
    classes: dict[str, type] = {f"{module}.{name}": _Recorded for module in _INERT for name in _INERT[module].split()}
    classes["numpy.dtype"] = _Dtype
    for core in ("numpy.core", "numpy._core"):
        classes |= dict.fromkeys([f"{core}.multiarray._reconstruct", f"{core}.multiarray.scalar"], PickledArray)
    return [
        # torch keeps one name for each class, and fills only plain dicts and lists.
        *((type("StandIn", (base,), {}), name) for name, base in classes.items()),
        (lambda *factory: {}, "collections.defaultdict"),
        (lambda *length: [], "collections.deque"),
    ]


def unpickled(path: Path) -> object:
    """What the file holds, with a `PickledArray` in the place of each NumPy value."""
    try:
        with torch.serialization.safe_globals(_stand_ins()), warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise ValueError("it must come from torch.save, with the default pickle_protocol") from error
        raise InputError(
            f"{path} holds code or objects ({found[1]}), which pyfedpriv never loads. If you trust the file, load it "
            "yourself, and save only the weights: torch.save(model.state_dict(), path)."
        ) from error
