"""The engine's kernels, installed as `pyfedpriv.kernels`.

`cpu/` is numba and `gpu/` is Triton. Each has a file for each operation, with the same names and arguments on both
sides. The files beside them hold what both share.

## On a CPU

The kernels are numba. They compile on first use, which takes about half a minute, and are kept on disk.

- **Winograd's F(4x4, 3x3)** does a 3x3 convolution and its two gradients with a quarter of the multiplications. It
  rounds about three times as much as the direct method, which all other convolutions use.
- **Channels fill the vectors:** 16 with AVX-512, 8 with AVX2 and 4 on Arm. Weights, their gradients and the target
  stay in that layout, and concatenating images moves nothing. Layers of 8 channels would leave half of an AVX-512
  vector idle, so a model that is mostly such layers runs on the same kernels compiled for 8.
- **Layers are joined.** A residual sum and a ReLU are part of the normalisation before them. Where the weights hardly
  move, BatchNorm in evaluation mode is folded into the convolution before it.
- **Memory is laid out once**, so a step meets no page faults, and a result reuses memory that is still in the cache.
- **A thread takes a copy through a whole pass.** With fewer copies than threads, they share each layer.
- **Per-sample gradients** are computed only for the channels that the regression reads.

`python -m benchmarks inversion --profile --case medium` prints the time of each layer in each pass.

## On a GPU

The kernels are Triton. Channels come last, images and weights are float16, and all sums are float32. A convolution and
its two gradients are implicit matrix products on tensor cores. Gradients are scaled by a power of two, so that they do
not underflow. An iteration of the inversion is one CUDA graph, as is a step of all the rounds that train side by side.
The GPU also renders unmixing's images, from its own random numbers.

```sh
make gpu        # or: python3 benchmarks/gpu.py
```

That takes at most ten minutes. It runs the GPU tests, and times the inversion at 64 and 256 pixels, shadow rounds and
whole commands. The baselines are eager torch with its defaults, which allow TF32, the same as a CUDA graph, and
`vmap`. Each step has a time budget, and `gpu.json` and `gpu.log` are saved after each, in `$OUT` or else `out/gpu`. It
installs nothing, and needs no network, data, gdstk or compiled core. `python benchmarks/gpu.py --dry-run` runs a small
step of each kind on the CPU.

What the tests check without a GPU, and how:

- Each kernel's values, a whole step of the inversion, and a shadow round: In Triton's interpreter, against torch, with
  every tensor between guard bands.
- That each kernel compiles for `sm_80`, `sm_90` and `sm_100`, within the shared memory and without spills, and that
  the convolutions have that card's matrix instructions: On the code of the package's own launches.
- That no command leaves a tensor on the host: `tests/support/fake_gpu.py` marks each tensor's side, and refuses what
  CUDA refuses.
- cuDNN's entrants, and rendering: On the CPU, against the plain forms.
- The race, and running out of memory: With stand-ins.

The CUDA graphs are untested, and no block size or budget is tuned on a card.

- A graph runs no Python, so an extra term that keeps a count of its calls sees none of the iterations. A model or term
  that waits for the GPU, as `.item()` does, runs without a graph.
- While it trains or attacks, pyfedpriv sets `cudnn.deterministic` and clears `cudnn.benchmark`, so that a seed can fix
  the result. It then puts them back, and the TF32 settings too.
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
