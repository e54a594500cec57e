"""Running the engine on either side's kernels. Without a card, Triton's run in its interpreter."""

from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
from torch.utils._pytree import tree_map_only

from pyfedpriv.attacks.inversion import fused
from pyfedpriv.engine import plan, race

_GUARD = 4096  # Entries on each side.


def _bits(values):
    return values.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()])


class _Guarded:
    """A tensor's values with its strides, amid guard bands. Those also fill any gaps between its rows.

    A stray write changes them. A stray read of floats meets NaN.
    """

    def __init__(self, tensor):
        self.tensor = tensor
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.memory = tensor.new_full((span + 2 * _GUARD,), torch.nan if tensor.is_floating_point() else -77)
        self.view = self.memory.as_strided(tensor.shape, tensor.stride(), _GUARD).copy_(tensor)
        self.before = self.memory.clone()

    def finish(self):
        old = self.before.as_strided(self.view.shape, self.view.stride(), _GUARD)
        changed = _bits(self.view) != _bits(old)
        self.tensor.detach().copy_(torch.where(changed, self.view, self.tensor))
        old.copy_(self.view)
        assert _bits(self.memory).equal(_bits(self.before)), "A kernel wrote outside its tensor."


@contextmanager
def guard_bands():
    from triton.runtime.jit import KernelInterface

    launcher = KernelInterface.__getitem__

    def guarded_launcher(kernel, grid):
        def launch(*args, **constants):
            guarded = []
            moved = tree_map_only(
                torch.Tensor, lambda tensor: guarded.append(_Guarded(tensor)) or guarded[-1].view, args
            )
            launcher(kernel, grid)(*moved, **constants)
            for argument in guarded:
                argument.finish()

        return launch

    with patch.object(KernelInterface, "__getitem__", guarded_launcher):
        yield


@contextmanager
def kernels_of(side, dtype=torch.float32):
    """Yields the device to work on. In float32, the GPU's kernels can be compared closely."""
    if side == "cpu":
        yield torch.device("cpu")
        return
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    kernels = import_module("pyfedpriv.kernels.gpu")
    with ExitStack() as stack:
        for module in (plan, fused):
            stack.enter_context(patch.object(module, "kernels_for", lambda *_: kernels))
        stack.enter_context(patch.object(kernels.Program, "dtype", dtype))
        stack.enter_context(patch.dict(race._MOST_ERROR, cpu=race._MOST_ERROR["cuda"]))
        stack.enter_context(guard_bands())
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
