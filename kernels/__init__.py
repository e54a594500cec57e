"""The engine's kernels, installed as `pyfedpriv.kernels`.

`cpu/` is numba and `gpu/` is Triton. Each has a file for each operation, with the same names and arguments on both
sides. The files beside them hold what both share.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def kernels_for(device: "torch.device") -> ModuleType:
    """The package whose kernels run on that device."""
    return import_module(".gpu" if device.type == "cuda" else ".cpu", __name__)
