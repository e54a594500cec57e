"""How coarse an engine's arithmetic may be before the attacks' results change. It emulates the rounding on a CPU.

TF32 and float16 keep 10 bits of mantissa. The mode below rounds as our GPU kernels do: the factors of each convolution,
and every image that a layer stores. Fewer bits lower the cosine with the exact gradient, until the results give way.
PRIORS is a folder of two or more classes, such as `cells` writes.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import pyfedpriv
from pyfedpriv import Inversion, Observer, Unmixing
from pyfedpriv.attacks.inversion import reconstruction
from pyfedpriv.attacks.inversion.engines.chunks import Chunked
from pyfedpriv.attacks.inversion.engines.five_pass import ROUNDED_STEP, STEP, FivePass
from pyfedpriv.attacks.inversion.engines.reference import Reference
from pyfedpriv.attacks.per_sample import runners
from pyfedpriv.cli.printing.display import table
from pyfedpriv.engine.race import Choice
from pyfedpriv.federated.simulation import split_classes
from pyfedpriv.settings import Simulation
from pyfedpriv.settings.segmentation import PRESETS
from pyfedpriv.studies.layers import train_clients

CONVOLUTIONS = {"convolution", "convolution_backward"}
STORING = {
    *CONVOLUTIONS,
    "relu",
    "relu_",
    "threshold_backward",
    "native_group_norm_backward",
    "native_batch_norm_backward",
}
EXACT = 23
BITS = {"default": (10, 7, 5, 3), "paper": (13, 11, 10, 7)}
SETTINGS = {
    "default": Inversion(per_class=12, tune=False),
    "paper": Inversion().updated(PRESETS["paper"] | {"per_class": 6, "iterations": 150}),
}


class Rounding(TorchDispatchMode):
    def __init__(self, bits: int) -> None:
        super().__init__()
        self._dropped = EXACT - bits

    def _rounded(self, values: torch.Tensor) -> torch.Tensor:
        if values.dtype != torch.float32 or values.ndim < 4:
            return values
        return ((values.view(torch.int32) + (1 << self._dropped >> 1)) & -(1 << self._dropped)).view(torch.float32)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        result = func(
            *(tree_map_only(torch.Tensor, self._rounded, args) if name in CONVOLUTIONS else args), **(kwargs or {})
        )
        if name in STORING:
            image = result[0] if isinstance(result, tuple) else result  # A weight's gradient stays in float32.
            if image is not None:
                image.copy_(self._rounded(image))
        return result


class Rounded(FivePass):
    """Notes its cosines with the exact gradient at the first iteration, and at every fiftieth."""

    def __init__(self, objective: Any, bits: int, step: float, cosines: list[float]) -> None:
        super().__init__(objective, step)
        self._bits, self._cosines, self._calls = bits, cosines, 0

    def __call__(self, images: torch.Tensor, masks: torch.Tensor) -> Any:
        with Rounding(self._bits) if self._bits < EXACT else nullcontext():
            result = super().__call__(images, masks)
        if self._calls % 50 == 0:
            exact = Reference(self.objective)(images[::4], masks[::4]).gradient
            self._cosines += torch.cosine_similarity(result.gradient[::4].flatten(1), exact.flatten(1), eps=0).tolist()
        self._calls += 1
        return result


def inversion_row(clients: list[Any], priors: Any, preset: str, bits: int, step: float, seed: int = 0) -> list[Any]:
    cosines, aucs, dices = [], [], []
    reconstruction.choose_engine = lambda objective, *_: (
        Chunked(Rounded(objective, bits, step, cosines), 64),
        Choice(""),
    )
    for task, update, held in clients:
        result = reconstruction.invert(task, update, priors, SETTINGS[preset], seed=seed, device=torch.device("cpu"))
        aucs.append(roc_auc_score(result.classes == held, result.scores))
        dices.append(result.scores[result.classes == held].mean())
    return [
        preset,
        bits,
        step,
        seed,
        *(f"{value:.4f}" for value in (np.median(cosines), np.mean(aucs), np.mean(dices))),
    ]


def unmixing_row(clients: list[Any], priors: Any, bits: int) -> list[Any]:
    shares = []
    runners.PlannedGradients = None  # The emulation reaches only torch's own operations.
    for task, update, held in clients:
        with Rounding(bits) if bits < EXACT else nullcontext():
            result = Observer(task, priors, Unmixing(batches=3, replays=0), device="cpu").attack(update)
        shares.append(f"{result.shares[held]:.3f} {result.verdicts[held]}")
    return [bits, *shares]


@click.command(help=__doc__)
@click.argument("folder", metavar="PRIORS", type=click.Path(exists=True, path_type=Path))
def main(folder: Path) -> None:
    classes = pyfedpriv.read_priors(folder)
    _, priors = split_classes(classes, 0)
    clients = []
    for norm in ("batch", "group"):
        task, updates = train_clients(classes, Simulation().updated({"depth": 2, "rounds": 5, "norm": norm}))
        clients += [(task, update, held) for update, held in zip(updates, classes, strict=True)]
    for preset, coarser in BITS.items():
        trials = [(EXACT, STEP, 0), (EXACT, STEP, 1), *((bits, ROUNDED_STEP, 0) for bits in coarser)]
        rows = [inversion_row(clients, priors, preset, *trial) for trial in trials]
        table(["inversion", "bits", "step", "seed", "median cosine", "AUC", "Dice of the held class"], rows)
    rows = [unmixing_row(clients, priors, bits) for bits in (EXACT, 10, 7, 5)]
    table(["unmixing, bits", *(f"share of {held}" for *_, held in clients)], rows)


if __name__ == "__main__":
    main()
