"""Clients that send an update on a few images, for the benchmark of recovery. It shares no code with the observer.

The starting model is trained on other designs or images than any client holds.
"""

import copy
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path

import model as models
import numpy as np
import recipes
import torch
from families import instrument
from files import write
from pieces import Kind, Lab
from safetensors.torch import load_file, save
from torch import Tensor, nn
from worlds import seed, worlds

LAYERS = ("metal", "poly", "diffusion", "met1")
SETS = {"tune": ("axons", "coating"), "report": ("superalloy", "axons")}  # For BatchNorm, and for GroupNorm.
FAMILY = {"tune": "secondary", "report": "backscatter"}
NORMS = ("batch", "group")


@dataclass(frozen=True)
class Round:
    """So many images of that size, in batches and epochs. The optimiser is SGD at 0.01, or Adam at 0.001."""

    images: int
    batch: int
    epochs: int = 1
    size: int = 32
    adam: bool = False

    def train(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        weights = model.train().parameters()
        optimiser = torch.optim.Adam(weights, 1e-3) if self.adam else torch.optim.SGD(weights, 0.01)
        for _ in range(self.epochs):
            for chosen in torch.randperm(len(images)).split(self.batch):
                recipes.step(model, optimiser, images[chosen], labels[chosen])


@dataclass(frozen=True)
class Source:
    """Pieces of designs or of real micrographs, and a model with one kind of normalisation."""

    data: Path
    out: Path
    split: str
    real: bool
    norm: str

    def pieces(self, count: int, size: int, number: int, public: bool = False) -> tuple[Tensor, Tensor]:
        """Pieces of one layer or set, each of which shows an outline."""
        rng = np.random.default_rng(seed(self.split, self.real, self.norm, number, public))
        kind = Kind(SETS[self.split][NORMS.index(self.norm)]) if self.real else Kind("sky130hd", LAYERS[number % 4])
        pool = worlds(self.data, self.split)[0].material(kind, observer=public)
        lab, microscope = (
            Lab(self.data, self.out / "cache", seed(self.split)),
            instrument(FAMILY[self.split], self.data, rng),
        )
        sources = [pool[index] for index in rng.permutation(len(pool))]
        streams = (
            lab.real(source, size, rng)
            if self.real
            else lab.imaged(kind.library, source, kind.layer, size, microscope, rng)
            for source in sources
        )
        pairs = list(islice(chain.from_iterable(streams), 5000 if self.real else 3 * count + 8))
        shown = [pairs[index] for index in rng.permutation(len(pairs)) if 0.1 < pairs[index][1].mean() < 0.9][:count]
        images, masks = (torch.from_numpy(np.stack(side)).float()[:, None] for side in zip(*shown, strict=True))
        return images / 255, masks

    @cache  # noqa: B019
    def start(self) -> nn.Module:
        torch.manual_seed(seed(self.split, self.real, self.norm))
        model = getattr(models, f"wide_{self.norm}")()
        if not (
            path := self.out / f"few-{self.split}-{'real' if self.real else 'designs'}-{self.norm}.safetensors"
        ).exists():
            public = [self.pieces(25, 32, number, public=True) for number in range(8)]
            recipes.adamw(model, *map(torch.cat, zip(*public, strict=True)), 300, 2e-3)
            write(path, save(model.state_dict()))
        model.load_state_dict(load_file(path))
        return model

    def client(self, training: Round, number: int) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """What it sends, and the images and masks that it held."""
        model, (images, masks) = copy.deepcopy(self.start()), self.pieces(training.images, training.size, number)
        torch.manual_seed(number)
        training.train(model, images, masks)
        return model.state_dict(), images, masks


def sign_clients(
    data: Path, out: Path, split: str, count: int, clients: int
) -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
    """A classifier of GTSRB after a short training, and the photographs of clients that hold other signs."""
    with np.load(data / "signs/gtsrb.npz") as arrays:
        pixels, labels, tracks = (arrays[f"{key}_train"] for key in ("x", "y", "track"))
    images, labels = torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.from_numpy(labels)
    side, rng = tracks % 3, np.random.default_rng(seed(split, count))
    torch.manual_seed(0)
    model, path = models.signs_plain(), out / "few-signs-plain.safetensors"
    if not path.exists():
        recipes.adamw(model, images[side == 0] / 255, labels[side == 0], 500)
        write(path, save(model.state_dict()))
    model.load_state_dict(load_file(path))
    held = (rng.choice(np.flatnonzero(side == 1 + (split == "report")), count, replace=False) for _ in range(clients))
    return model, [((images[chosen] / 255).contiguous(), labels[chosen]) for chosen in held]
