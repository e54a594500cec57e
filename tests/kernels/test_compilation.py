"""Run as a script, this compiles every kernel for a card that need not be there. The interpreter must be off.

The package's own code makes the launches, and Triton specialises them as it would for a card. Only the run is left out.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch import nn

triton = pytest.importorskip("triton", reason="Triton exists only for Linux")

# For each card: the shared memory that a block may have, and its instruction for matrix products.
CARDS = {80: (166_912, "mma.sync"), 90: (232_448, "wgmma.mma_async"), 100: (232_448, "tcgen05.mma")}
KERNELS = {
    "addition": ["_add"],
    "convolution": ["_convolve", "_weight_gradient"],
    "matching": ["_block_sums", "_layer_sums", "_combine"],
    "normalisation": ["_tile_sums", "_take_statistics", "_normalise", "_total_gradients", "_differentiate"],
    "pooling": ["_pool", "_unpool"],
    "resampling": ["_resample"],
    "total_variation": ["_total_variation"],
}


class EveryKernel(nn.Module):
    """Its convolutions have the narrowest and the widest blocks that we launch."""

    def __init__(self):
        super().__init__()
        self.narrow, self.norm = nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.wide = nn.Conv2d(128, 128, 3, padding=1, bias=False)

    def forward(self, x):
        y = self.norm(self.narrow(x)).relu()
        y = y + nn.functional.interpolate(nn.functional.max_pool2d(y, 2), scale_factor=2)
        return self.wide(y.repeat(1, 16, 1, 1))


def describe(name, built):
    ptx = built.asm["ptx"]
    with tempfile.NamedTemporaryFile() as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "name": name,
        "target": int(re.search(r"\.target sm_(\d+)", ptx)[1]),
        "shared": built.metadata.shared,
        "spilled": sum(int(size) for size in re.findall(r"(?:STACK|LOCAL):(\d+)", usage)),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "products": [instruction for _, instruction in CARDS.values() if instruction in ptx],
        "copies_ahead": "cp.async" in ptx,
        "moves": Counter(map("".join, re.findall(r"\b(ld|st)\.global\S*?(\.v\d)?\.[bf]32", ptx))),
    }


def launches(capability, model):
    from triton.backends.compiler import GPUTarget

    from pyfedpriv.attacks.inversion import fused
    from pyfedpriv.engine import plan
    from pyfedpriv.engine.training import one_copy
    from pyfedpriv.models.segmenters import UNet

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)
    described = []

    def compile_only(kernel, grid):
        def launch(*args, **kwargs):
            described.append(describe(kernel.__name__, kernel.run(*args, grid=grid, warmup=True, **kwargs)))

        return launch

    triton.JITFunction.__getitem__ = compile_only
    fused.kernels_for = plan.kernels_for = lambda *_: import_module("pyfedpriv.kernels.gpu")
    targets = [value.detach().flatten() for value in UNet(4, 1).parameters()]
    assert sum(map(len, targets)) % 2, "Neither the layers nor the rows may be aligned by luck."
    matching = fused.Matching(targets, 0.5, torch.ones(len(targets)))
    described.clear()  # Those were for the target alone, once.
    rows = matching.rows([target.expand(7, -1) for target in targets])
    factors = matching.measure(rows).factors
    matching.differentiate(rows, factors)
    matching.differentiate(rows, factors, torch.cat(targets))
    fused.add_total_variation(*torch.rand(2, 7, 1, 64, 64), 0.1)
    for step in one_copy.PlannedModel(model, torch.rand(2, 1, 32, 32)).steps:
        step()
    return described


@pytest.fixture(scope="module", params=CARDS)
def compiled(request, tmp_path_factory):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    done = subprocess.run(
        [sys.executable, __file__, str(request.param)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return request.param, json.loads(done.stdout)


def test_kernels_compile_for_the_card(compiled):
    """In one test, so that one process compiles for each card."""
    capability, launched = compiled
    shared_memory, product = CARDS[capability]
    assert {launch["name"] for launch in launched} == {name for names in KERNELS.values() for name in names}
    for launch in launched:
        assert (launch["target"], launch["spilled"]) == (capability, 0), launch
        assert launch["shared"] <= shared_memory, launch
        if launch["name"] in KERNELS["convolution"]:
            assert (launch["products"], launch["copies_ahead"]) == ([product], True), launch

    # A thread has 16 entries of each array, which are four vectors. Single floats are a block's ends and factors.
    sums, _, combine, shifted = (launch["moves"] for launch in launched[:4])
    assert sums == {"ld.v4": 8, "ld": 2, "st": 3}
    for moves, arrays in ((combine, 2), (shifted, 3)):
        assert (moves["ld.v4"], moves["st.v4"], moves["st"]) == (4 * arrays, 4, 1)
        assert moves["ld"] <= arrays + 4


if __name__ == "__main__":
    print(json.dumps(launches(int(sys.argv[1]), EveryKernel())))
