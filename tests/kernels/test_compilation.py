"""Run as a script, this compiles every kernel for cards that need not be there. The interpreter must be off.

The package's own code makes the launches, and Triton specialises them as it would for a card. Only the run is left out.
"""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton exists only for Linux")

CAPABILITIES = [90, 100]


def launches(capability):
    """For each launch: the kernel's name, whether it was built for that card, and its loads and stores by width."""
    from triton.backends.compiler import GPUTarget

    from pyfedpriv.attacks.inversion import fused
    from pyfedpriv.models.segmenters import UNet

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)
    found = []

    def compile_only(kernel, grid):
        def launch(*args, **kwargs):
            built = kernel.run(*args, grid=grid, warmup=True, **kwargs).asm
            moves = re.findall(r"\b(ld|st)\.global\S*?(\.v\d)?\.[bf]32", built["ptx"])
            right = built["cubin"][1:4] == b"ELF" and f".target sm_{capability}" in built["ptx"]
            found.append([kernel.__name__, right, Counter(map("".join, moves))])

        return launch

    triton.JITFunction.__getitem__ = compile_only
    fused._kernels = lambda operation, _: import_module(f"pyfedpriv.kernels.{operation}")
    targets = [value.detach().flatten() for value in UNet(4, 1).parameters()]
    assert sum(map(len, targets)) % 2, "Neither the layers nor the rows may be aligned by luck."
    matching = fused.Matching(targets, 0.5, torch.ones(len(targets)))
    found.clear()  # Those were for the target alone, once.
    rows = matching.rows([target.expand(7, -1) for target in targets])
    factors = matching.measure(rows).factors
    matching.differentiate(rows, factors)
    matching.differentiate(rows, factors, torch.cat(targets))
    fused.add_total_variation(*torch.rand(2, 7, 1, 64, 64), 0.1)
    return found


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(CAPABILITIES, json.loads(done.stdout), strict=True))


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_kernels_compile(compiled, capability):
    names = ["_block_sums", "_layer_sums", "_combine", "_combine", "_total_variation"]
    assert [launch[:2] for launch in compiled[capability]] == [[name, True] for name in names]


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_matching_kernels_move_vectors(compiled, capability):
    """A thread has 16 entries of each array, which are four vectors. Single floats are a block's ends and factors."""
    sums, _, combine, shifted, _ = (moves for *_, moves in compiled[capability])
    assert sums == {"ld.v4": 8, "ld": 2, "st": 3}
    for moves, arrays in ((combine, 2), (shifted, 3)):
        assert (moves["ld.v4"], moves["st.v4"], moves["st"]) == (4 * arrays, 4, 1)
        assert moves["ld"] <= arrays + 4


if __name__ == "__main__":
    print(json.dumps([launches(capability) for capability in CAPABILITIES]))
