"""Run as a script, this compiles every kernel for a card that need not be there. The interpreter must be off."""

import os
import subprocess
import sys

import pytest

triton = pytest.importorskip("triton", reason="Triton exists only for Linux")

POINTERS = {
    **dict.fromkeys(["gradients", "target", "origin", "partials", "factors", "images", "gradient"], "*fp32"),
    **{"blocks": "*i64", "first_blocks": "*i64", "sums": "*fp64"},
}


def compile_all(capability):
    from pyfedpriv.kernels import matching, total_variation
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    for kernel, constants, types in [
        (matching._block_sums, {"BLOCK": matching.BLOCK}, {}),
        (matching._layer_sums, {"BLOCK": matching.PARTIALS}, {}),
        (matching._combine, {"BLOCK": matching.BLOCK, "SHIFT": True}, {}),
        (matching._combine, {"BLOCK": matching.BLOCK, "SHIFT": False}, {}),
        (total_variation._total_variation, {"BLOCK": total_variation.BLOCK}, {"blocks": "i32", "scale": "fp32"}),
    ]:
        types = POINTERS | types | dict.fromkeys(constants, "constexpr")
        source = ASTSource(kernel, {name: types.get(name, "i32") for name in kernel.arg_names}, constants)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32))
        print(compiled.asm["cubin"][1:4].decode(), f".target sm_{capability}" in compiled.asm["ptx"])


@pytest.mark.parametrize("capability", [90, 100])
def test_kernels_compile(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, __file__, str(capability)], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["ELF True"] * 5, done.stderr


if __name__ == "__main__":
    compile_all(int(sys.argv[1]))
