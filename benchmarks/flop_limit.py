"""The least time that an iteration of the inversion could take: its arithmetic, at this machine's best rate."""

from functools import cache, partial
from typing import Any

import torch
from measuring import timed
from torch import Tensor, nn

from pyfedpriv.core.devices import tensor_float
from pyfedpriv.models import build_segmenter
from pyfedpriv.settings import Network

PASSES = 5


@cache
def _ms_per_gflop(device: torch.device) -> dict[str, float]:
    """The faster of a large matrix product and a wide convolution, which torch runs near the peak."""
    side = 1536 if device.type == "cpu" else 8192
    matrix, result = torch.rand(
        (2, side, side), device=device, dtype=torch.float32 if device.type == "cpu" else torch.float16
    )
    products = [(partial(torch.mm, matrix, matrix, out=result), 2 * side**3)]
    if device.type == "cpu":  # A GPU's library may use Winograd's method, which would flatter its rate.
        images, filters = (
            torch.rand(n, 256, s, s).to(memory_format=torch.channels_last) for n, s in [(4, 48), (256, 3)]
        )
        products.append((partial(torch.conv2d, images, filters), 2 * 4 * 46**2 * filters.numel()))
    with tensor_float(False):
        rates = [(timed(product, device, budget=0.5), flop / 1e9) for product, flop in products]
    return min(({k: t[k] / gflop for k in ("ms", "low", "high")} for t, gflop in rates), key=lambda rate: rate["ms"])


def _gflop(network: Network, size: int) -> tuple[float, float]:
    """The convolutions of five passes: by the direct method, and with a quarter for those that F(4x4, 3x3) takes."""
    counts: list[tuple[int, bool]] = []

    def count(layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        pixels = (inputs[0] if layer.transposed else output)[0, 0].numel()
        counts.append((2 * pixels * layer.weight.numel(), (layer.kernel_size, layer.stride) == ((3, 3), (1, 1))))

    model = build_segmenter(network).eval()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.register_forward_hook(count)
    with torch.no_grad():
        model(torch.zeros(1, 1, size, size))
    direct, needed = sum(flop for flop, _ in counts), sum(flop / 4 if fits else flop for flop, fits in counts)
    return PASSES * direct / 1e9, PASSES * needed / 1e9


def limit(network: Network, size: int, device: torch.device) -> dict[str, Any]:
    """Milliseconds for one prior. Transforms, normalisations and memory traffic count as free."""
    (direct, needed), rate = _gflop(network, size), _ms_per_gflop(device)
    needed = needed if device.type == "cpu" else direct  # Tensor cores take the direct method, in float16.
    gflops = 1000 / rate["ms"]
    return {key: round(needed * value, 4) for key, value in rate.items()} | {
        "variant": f"{needed:.3g} GFLOP ({direct:.3g} without Winograd) at {gflops:.0f} GFLOP/s",
        "gflop": round(needed, 4),
        "direct_gflop": round(direct, 4),
        "gflop_per_second": round(gflops, 1),
    }
