"""The engine's kernels, installed as `pyfedpriv.kernels`.

`cpu/` is numba and `gpu/` is Triton. Each has a file for each operation, with the same names and arguments on both
sides. The files beside them hold what both share.
"""

import sys
from collections.abc import Collection
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

NARROW = f"{__name__}.cpu_narrow"
"""The name under which `cpu/` is imported a second time, to be compiled for vectors of half the width."""

# Of the memory that feature maps take when they are padded to whole vectors. A U-Net of width 8 needs 0.64 of it with
# half vectors, and 0.70 of the time on a Xeon with AVX-512.
_WORTH_NARROWING = 0.8


@cache
def _narrow(cpu: ModuleType) -> ModuleType:
    spec = spec_from_file_location(NARROW, cpu.__file__)
    assert spec and spec.loader
    sys.modules[NARROW] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NARROW])
    return sys.modules[NARROW]


def kernels_for(device: "torch.device", feature_maps: Collection["torch.Size"] = ()) -> ModuleType:
    """The package whose kernels run on that device, for a model whose convolutions give maps of these shapes."""
    if device.type == "cuda":
        return import_module(".gpu", __name__)
    cpu = import_module(".cpu", __name__)
    half, whole = (
        sum(-(-shape[1] // lanes) * lanes * shape[2:].numel() for shape in feature_maps) for lanes in (8, 16)
    )
    return _narrow(cpu) if cpu.Program.lanes == 16 and half < _WORTH_NARROWING * whole else cpu
