"""The federations and the fresh clients of `verdicts.py`. The attack is shown updates and priors alone."""

import dataclasses
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
import torch

from pyfedpriv.chips.layout.tiled import Tiles
from pyfedpriv.chips.masks import read_priors
from pyfedpriv.chips.sem.plain import render
from pyfedpriv.core.seeds import stream
from pyfedpriv.core.task import Task
from pyfedpriv.core.update import State, Update, snapshot
from pyfedpriv.data.candidates import Candidates, Priors
from pyfedpriv.data.signs import synthetic_signs
from pyfedpriv.federated.local import Client, train_locally
from pyfedpriv.federated.loop import Federation
from pyfedpriv.federated.simulation import split_classes
from pyfedpriv.models import build_segmenter
from pyfedpriv.settings import Imaging, Network, Training
from pyfedpriv.studies.layers import as_noise

IMAGES = 50
KEPT_ROUNDS = 10


@dataclass(frozen=True)
class Setting:
    kind: str
    norm: str
    seed: int
    architecture: str = "unet"
    rounds: int = KEPT_ROUNDS

    def __str__(self) -> str:
        return "-".join(map(str, dataclasses.astuple(self)))


def read_classes(folder: Path, libraries: list[str], tiles: bool) -> Priors:
    return {
        f"{library} {layer}": masks
        for library in sorted(libraries)
        for layer, masks in read_priors(folder / (library + "-tiles" * tiles)).items()
    }


class World:
    """One federation. Its clients hold half of each class's cells, and `priors` has the other half."""

    def __init__(self, setting: Setting, classes: Priors, device: torch.device) -> None:
        self.setting, self.device = setting, device
        holdings, self.priors = split_classes(classes, setting.seed)
        self.held = {holding.label: holding.examples for holding in holdings}
        network = Network(architecture=setting.architecture, norm=setting.norm)
        self.task = Task(build_segmenter(network, setting.seed).to(device), (1, *holdings[0].examples.shape))
        self.states = [snapshot(self.task.model)]
        self._real = cache(partial(self.fresh, "sgd"))

    @property
    def state(self) -> State:
        return self.states[-1]

    def train(self) -> None:
        generator = stream(self.setting.seed, "study", "federation")
        clients = [self.client(self._masks(name, IMAGES, generator), Imaging(), generator) for name in self.held]
        own = {"optimiser": "adam", "rate": 1e-3} if self.setting.kind == "adam" else {"rate": 0.03}
        training = Training(epochs=1, **own)
        federation = Federation(self.task, clients, training, self.setting.seed)
        for _ in range(self.setting.rounds):
            federation.step()
            self.states = [*self.states, federation.state][-KEPT_ROUNDS:]

    def _masks(self, name: str, count: int, generator: np.random.Generator, scale: float = 1) -> np.ndarray:
        masks = self.held[name]
        if isinstance(masks, Tiles):
            return masks.cells.lay(count, masks.shape, generator, scale)
        return generator.permutation(masks.pixels)[:count]

    def client(self, masks: np.ndarray, imaging: Imaging, generator: np.random.Generator, flip: bool = False) -> Client:
        images = render(masks, imaging, generator) / 255
        if flip or self.setting.kind == "inverted":
            images = 1 - images
        if self.setting.kind == "normalised":
            each = images.mean((1, 2), keepdims=True), images.std((1, 2), keepdims=True)
            mean, deviation = [(0.5, 0.5), (0.449, 0.226), each][self.setting.seed % 3]
            images = (images - mean) / deviation
        return self._as_client(images, masks)

    def _as_client(self, images: np.ndarray, masks: np.ndarray) -> Client:
        return Client(*(torch.from_numpy(value)[:, None].float() for value in (images, masks))).to(self.device)

    def update(self, client: Client, training: Training, generator: np.random.Generator, round: int = -1) -> Update:
        self.task.model.load_state_dict(self.states[round])
        train_locally(self.task, client, training, generator)
        return Update(self.states[round], snapshot(self.task.model))

    def fresh(self, row: str, index: int, names: list[str] | None = None) -> tuple[Update, dict]:
        """One round of a new client, and the truth about it. Clients take the named classes, or all, by turns."""
        generator = stream(self.setting.seed, "study", str(self.setting), row, index)
        if row == "noise":
            return as_noise(self._real(index % len(self.held))[0], int(generator.integers(2**31))), {"shares": {}}
        names = names or list(self.held)
        first = names[index % len(names)]
        shares, imaging, scale = {first: 1.0}, Imaging(), 1.0
        if row == "imaging":
            ground = generator.uniform(40, 110)
            ranges = {"foreground": (ground + 35, ground + 120), "deviation": (8, 35), "shot_noise": (5, 25)}
            values = {key: generator.uniform(*ends) for key, ends in (ranges | {"beam_width": (0.3, 1.5)}).items()}
            imaging = Imaging(background=ground, **values)
        if row == "tiles":
            scale = 1.5 ** generator.uniform(-1, 1)
        masks = self._masks(first, IMAGES, generator, scale)
        if row == "70:30":
            second = str(generator.choice([name for name in names if name != first]))
            tenth = min(IMAGES // 10, len(masks) // 7, len(self.held[second]) // 3)
            masks = np.concatenate([masks[: 7 * tenth], self._masks(second, 3 * tenth, generator)])
            shares = {first: 0.7, second: 0.3}
        client = self.client(masks, imaging, generator, flip=row == "inverted client")
        if row.startswith("unrelated"):
            client = self._unrelated(self.held[first], index, generator)
        training = _training(row, generator)
        update = self.update(client, training, generator)
        truth = {
            "shares": {} if row.startswith("unrelated") else shares,
            "images": len(client),
            "scale": scale,
            **imaging.flat(),
            **training.flat(),
        }
        return update, truth

    def _unrelated(self, like: Candidates, index: int, generator: np.random.Generator) -> Client:
        """By turns: made-up traffic signs, labelled by brightness, and random blobs under the same microscope."""
        size = like.shape[0]
        if index % 2:
            fields = generator.standard_normal((IMAGES, size, size))
            width, level = size * generator.uniform(0.03, 0.12), generator.uniform(-0.5, 0.5)
            fields = np.stack([cv2.GaussianBlur(field, (0, 0), width) for field in fields])
            return self.client(fields > level * fields.std(), Imaging(), generator)
        images = generator.permutation(synthetic_signs(size, 8).train.images)[:IMAGES].mean(-1) / 255
        return self._as_client(images, images > np.median(images, (1, 2), keepdims=True))


def _training(row: str, generator: np.random.Generator) -> Training:
    """The observer is told none of this. Momentum comes with a lower rate, as it does in practice."""
    values = {"batch_size": int(generator.choice([5, 10, 16])), "epochs": int(generator.integers(1, 4))}
    if row == "many steps":
        return Training(batch_size=5, epochs=int(generator.integers(6, 21)))
    if row.endswith("adam"):
        return Training(optimiser="adam", rate=3e-4 * 10 ** generator.random(), **values)
    if row == "momentum" or (row not in ("sgd", "nodes") and generator.random() < 0.3):
        return Training(momentum=0.9, rate=1e-3 * 10 ** generator.random(), **values)
    return Training(rate=3e-3 * 10 ** generator.random(), **values)
