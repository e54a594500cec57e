"""Times the fused matching loss and total variation against eager torch: Triton on a GPU, numba on a CPU."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click
import torch
from measuring import keep, publish, spread, timed
from pyfedpriv.kernels.cpu.simd import follow_torch_threads

from pyfedpriv.attacks.inversion.fused import Matching, add_total_variation
from pyfedpriv.attacks.inversion.objective import layer_weights, matching_loss, total_variation
from pyfedpriv.core.devices import choose_device
from pyfedpriv.models.segmenters import UNet


def busy(step: Any, device: torch.device) -> dict[str, float]:
    """On a GPU, the time without Python's: replayed as a CUDA graph, each time after the cache has been overwritten."""
    if device.type != "cuda":
        return timed(step, device, budget=0.5)
    from triton.testing import do_bench

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return spread([ms / 1000 for ms in do_bench(graph.replay, return_mode="all")])


def compare(eager: Any, fused: Any, moved: int, device: torch.device, copy_rate: float) -> dict[str, Any]:
    """`moved` is the bytes that the fused form must read and write."""
    times = {"eager": timed(eager, device, budget=0.5), "fused": timed(fused, device, budget=0.5)}
    times |= {"eager_busy": busy(eager, device), "fused_busy": busy(fused, device)}
    return times | {"share_of_copy_rate": round(moved / times["fused_busy"]["ms"] / copy_rate, 2)}


def matching(width: int, depth: int, priors: int, device: torch.device, rate: float, tune: bool) -> dict[str, Any]:
    targets = [torch.randn(value.numel(), device=device) for value in UNet(width, depth).parameters()]
    layers = [torch.randn(priors, len(target), device=device) for target in targets]
    weights = layer_weights(targets, 2)
    eager = torch.func.vmap(torch.func.grad_and_value(lambda g: matching_loss(g, targets, 0.5, weights)))
    kernel = Matching(targets, 0.5, weights)
    rows = kernel.rows(layers)
    factors = torch.full_like(kernel.measure(rows).factors, 0.5)  # The real ones would drive repeats out of range.

    def fused() -> None:
        kernel.measure(rows)
        kernel.differentiate(rows, factors)

    result = compare(partial(eager, layers), fused, 3 * rows.nbytes, device, rate)
    if tune:
        from pyfedpriv.kernels.gpu.matching import LayerPasses

        for block, warps in product((512, 1024, 2048, 4096, 8192), (2, 4, 8)):
            kernel.passes = LayerPasses(torch.cat(targets), kernel.sizes, block, warps)
            ms = result.setdefault("tuning_ms", {})[f"block {block}, {warps} warps"] = busy(fused, device)["ms"]
            click.echo(f"width {width}, block {block}, {warps} warps: {ms} ms")
    return result


def variation(size: int, device: torch.device, rate: float) -> dict[str, Any]:
    images, gradient = torch.rand(2, 100, 1, size, size, device=device)
    eager = torch.func.grad_and_value(lambda x: 0.001 * total_variation(x).sum())
    fused = partial(add_total_variation, images, gradient, 0.001)
    return compare(lambda: gradient.add_(eager(images)[0]), fused, 3 * images.nbytes, device, rate)


@click.command(help=__doc__)
@click.option("--device", "name", default="auto")
@click.option("--tune", is_flag=True, help="On a GPU, also time other launch shapes for the matching loss.")
@click.option("--result", type=click.Path(path_type=Path), help="Also write the figures there, after each case.")
@click.option("--quick", is_flag=True, help="Only the smallest case.")
def main(name: str, tune: bool, result: Path | None, quick: bool) -> None:
    device = choose_device(name)
    follow_torch_threads()
    source, copy = torch.ones(2, 2 ** (23 if quick else 27), device=device)
    rate = 2 * source.nbytes / busy(lambda: copy.copy_(source), device)["ms"]
    few, results = 25 if device.type == "cuda" else 4, {}
    cases = {
        "matching, 121 k parameters, 100 priors": partial(matching, 8, 3, 100, tune=tune),
        "total variation, 64 px, 100 priors": partial(variation, 64),
        f"matching, 31 M parameters, {few} priors": partial(matching, 64, 4, few, tune=tune),
        "total variation, 256 px, 100 priors": partial(variation, 256),
    }
    rows: list[dict[str, object]] = []
    tables = {f"Fused kernels, where a copy moves {rate / 1e6:.0f} GB a second": rows}
    for label, measure in list(cases.items())[1:2] if quick else cases.items():
        case = results[label] = measure(device, rate)
        rows.append(
            {
                "Case": label,
                "Eager ms": case["eager"]["ms"],
                "Fused ms": case["fused"]["ms"],
                "Times as fast, without Python": f"{case['eager_busy']['ms'] / case['fused_busy']['ms']:.1f}",
                "Share of the copy's rate": case["share_of_copy_rate"],
            }
        )
        if result:
            keep(result, "fused", tables, device, results)
    publish("fused", tables, device, results)


if __name__ == "__main__":
    main()
