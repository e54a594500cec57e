"""What a GPU's TF32 would do to the five-pass difference and to unmixing, found on a CPU.

TF32 rounds the factors of a product to 10 bits of mantissa, and sums in float32. So does the mode below.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import click
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pyfedpriv import Inversion, Observer, Unmixing
from pyfedpriv.attacks.inversion.engines.five_pass import FivePass
from pyfedpriv.attacks.inversion.engines.reference import Reference
from pyfedpriv.attacks.inversion.objective import build_objective
from pyfedpriv.cli.display import table
from pyfedpriv.data.synthetic import synthetic_priors
from pyfedpriv.experiments.layers import train_clients
from pyfedpriv.settings import Simulation

CONVOLUTIONS, PRODUCTS = {"convolution", "convolution_backward"}, {"mm", "bmm", "addmm"}
Rule = Callable[[str, tuple[Any, ...]], bool]
INVERTING: dict[str, Rule | None] = {
    "nothing": None,
    "weight gradients": lambda name, args: name == "convolution_backward" and args[-1][1],
    "all convolutions": lambda name, _: name in CONVOLUTIONS,
}
UNMIXING: dict[str, Rule | None] = {
    "nothing": None,
    "convolutions": lambda name, _: name in CONVOLUTIONS,
    "matrix products too": lambda name, _: name in CONVOLUTIONS | PRODUCTS,
}


def rounded(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
        return value
    return ((value.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class Rounding(TorchDispatchMode):
    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self._rule = rule

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        chosen = self._rule(func.overloadpacket.__name__, args)
        return func(*(map(rounded, args) if chosen else args), **(kwargs or {}))


@click.command(help=__doc__)
def main() -> None:
    priors = synthetic_priors(40, 32)  # Small enough that unmixing keeps to torch's operations, as on a GPU.
    task, updates = train_clients(priors, Simulation().updated({"depth": 2, "rounds": 5, "images": 20}))
    masks = torch.from_numpy(priors["metal"].pixels[:8])[:, None].float()
    images = 0.4 + 0.2 * torch.randn(masks.shape, generator=torch.Generator().manual_seed(0))
    objective = build_objective(task, updates[0], Inversion(), images[:1], masks[:1])
    exact, rows = Reference(objective)(images, masks).gradient.flatten(1), []
    for name, rule in INVERTING.items():
        with Rounding(rule) if rule else nullcontext():
            cosines = torch.cosine_similarity(FivePass(objective)(images, masks).gradient.flatten(1), exact, eps=0)
        rows.append([name, f"{cosines.median():.5f}", f"{cosines.min():.5f}"])
    table(["five-pass, TF32 for", "median cosine with the reference", "least"], rows)
    rows = []
    for name, rule in UNMIXING.items():
        observer = Observer(task, priors, Unmixing(batches=3, replays=0), device="cpu")
        try:
            with Rounding(rule) if rule else nullcontext():
                found = [observer.attack(update).unmixed.calibrated for update in updates]
        except Exception as error:
            rows.append([name, type(error).__name__, ""])
            continue
        shares = [f"{estimate.share:.4f}" for each in found for estimate in each.estimates]
        rows.append([name, " ".join(shares), " ".join(f"{each.ratios['weights']:.3f}" for each in found)])
    table(["unmixing, TF32 for", "shares in both updates", "misfits"], rows)


if __name__ == "__main__":
    main()
