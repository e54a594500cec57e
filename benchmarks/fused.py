"""Times the fused matching loss and total variation against eager torch: Triton on a GPU, numba on a CPU."""

import json
from functools import partial
from itertools import product
from typing import Any

import click
import torch
from measuring import RESULTS, machine, timed

from pyfedpriv.attacks.cpu.simd import follow_torch_threads
from pyfedpriv.attacks.fused import Matching, add_total_variation
from pyfedpriv.attacks.objective import layer_weights, matching_loss, total_variation
from pyfedpriv.cli.display import table
from pyfedpriv.devices import choose_device
from pyfedpriv.models.segmenters import UNet


def compare(eager: Any, fused: Any, moved: int, device: torch.device, copy_rate: float) -> dict[str, Any]:
    """`moved` is the bytes that the fused form must read and write."""
    times = {"eager": timed(eager, device, budget=1), "fused": timed(fused, device, budget=1)}
    return times | {"share_of_copy_rate": round(moved / times["fused"]["ms"] / copy_rate, 2)}


def matching(width: int, depth: int, priors: int, device: torch.device, rate: float, tune: bool) -> dict[str, Any]:
    targets = [torch.randn(value.numel(), device=device) for value in UNet(width, depth).parameters()]
    layers = [torch.randn(priors, len(target), device=device) for target in targets]
    rows, weights = torch.cat(layers, 1), layer_weights(targets, 2)
    eager = torch.func.vmap(torch.func.grad_and_value(lambda g: matching_loss(g, targets, 0.5, weights)))
    kernel = Matching(targets, 0.5, weights)

    def fused() -> None:
        factors = kernel.measure(rows).factors
        kernel.differentiate(rows, factors / factors.abs().sum(2, keepdim=True))  # Scaled, to stay in range.

    result = compare(partial(eager, layers), fused, 3 * rows.nbytes, device, rate)
    if tune:
        from pyfedpriv.kernels.matching import LayerPasses

        for block, warps in product((512, 1024, 2048, 4096, 8192), (2, 4, 8)):
            kernel.passes = LayerPasses(torch.cat(targets), kernel.sizes, block, warps)
            click.echo(f"width {width}, block {block}, {warps} warps: {timed(fused, device, budget=0.3)['ms']} ms")
    return result


def variation(size: int, device: torch.device, rate: float) -> dict[str, Any]:
    images, gradient = torch.rand(2, 100, 1, size, size, device=device)
    eager = torch.func.grad_and_value(lambda x: 0.001 * total_variation(x).sum())
    fused = partial(add_total_variation, images, gradient, 0.001)
    return compare(lambda: gradient.add_(eager(images)[0]), fused, 3 * images.nbytes, device, rate)


@click.command(help=__doc__)
@click.option("--device", "name", default="auto")
@click.option("--tune", is_flag=True, help="On a GPU, also time other launch shapes for the matching loss.")
def main(name: str, tune: bool) -> None:
    device = choose_device(name)
    follow_torch_threads()
    source, copy = torch.ones(2, 2**27, device=device)
    rate = 2 * source.nbytes / timed(lambda: copy.copy_(source), device, budget=1)["ms"]
    results = {
        "matching, 121 k parameters, 100 priors": matching(8, 3, 100, device, rate, tune),
        "matching, 31 M parameters, 4 priors": matching(64, 4, 4, device, rate, tune),
        **{f"total variation, {size} px, 100 priors": variation(size, device, rate) for size in (64, 256)},
    }
    record = {"format": 1, "machine": machine(device), "copy_gb_per_s": round(rate / 1e6, 1), "cases": results}
    (RESULTS / f"fused-{device.type}.json").write_text(json.dumps(record, indent=1) + "\n")
    table(
        ["case", "eager ms", "fused ms", "times as fast", "share of copy rate"],
        [
            [
                k,
                v["eager"]["ms"],
                v["fused"]["ms"],
                f"{v['eager']['ms'] / v['fused']['ms']:.1f}",
                v["share_of_copy_rate"],
            ]
            for k, v in results.items()
        ],
    )


if __name__ == "__main__":
    main()
