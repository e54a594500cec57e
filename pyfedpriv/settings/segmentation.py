"""Settings of a simulated federation of segmenters, and of the attack on it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ..core import limits
from ..core.errors import InputError
from .base import Settings, setting
from .interface import Interface

TUNED = {"lambda_dummy": 0.0, "blur": 5, "morphology": 3}  # With their values where they are not given.
_FEWEST_IMAGES, _MOST_IMAGES = 2, 100_000


def defence_setting() -> Any:
    """A defence as `defences.load_defence` returns it."""
    return setting(None, "What each client does before it sends. Repeat it, or join with +.", metavar="SPEC")


@dataclass(frozen=True, kw_only=True)
class Imaging(Settings):
    background: float = setting(75.0, "Mean grey level outside the mask.", low=0, high=255)
    foreground: float = setting(135.0, "Mean grey level inside the mask.", low=0, high=255)
    deviation: float = setting(20.0, "Deviation of the material's response at 10 us per pixel.", low=0, high=255)
    shot_noise: float = setting(20.0, "Shot noise at 10 us per pixel, in percent.", low=0, high=1000)
    dwell: float = setting(10.0, "Dwell time in us per pixel.", low=0.001, high=10_000)
    beam_width: float = setting(0.5, "Deviation of the beam's blur, in pixels.", low=0, high=100)


@dataclass(frozen=True, kw_only=True)
class Network(Settings):
    architecture: str = setting("unet", "The built-in segmenter.", choices=("unet", "residual"))
    width: int = setting(8, "Its channels at full resolution.", low=1, high=256)
    depth: int = setting(3, "How often it halves the image.", low=1, high=6)
    norm: str = setting("batch", "Its normalisation layers.", choices=("batch", "group"))


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    algorithm: str = setting(
        "fedavg", "fedsgd takes one step a round, on all of a client's images.", choices=("fedavg", "fedsgd")
    )
    rounds: int = setting(30, "Federated rounds.", low=1, high=1_000_000)
    epochs: int = setting(2, "Local epochs a round.", low=1, high=10_000)
    batch_size: int = setting(10, "Images in a local batch.", low=1)
    optimiser: str = setting("sgd", "The clients' optimiser, made afresh each round.", choices=("sgd", "adam"))
    rate: float = setting(0.01, "The clients' learning rate.", above=0, high=1e6)
    momentum: float = setting(0.0, "The clients' SGD momentum.", low=0, high=0.999)
    defence: str | None = defence_setting()


@dataclass(frozen=True, kw_only=True)
class Simulation(Settings):
    images: int = setting(50, "Most images that one client holds.", low=1)
    size: int | None = setting(
        None,
        "Resize masks to this many pixels a side, and cut real images into such pieces. Without it, those over 1024 "
        "are cut to 64.",
        low=8,
        high=limits.MASK_SIDE,
    )
    imaging: Imaging = Imaging()
    network: Network = Network()
    interface: Interface = field(default_factory=Interface)
    training: Training = Training()


@dataclass(frozen=True, kw_only=True)
class Inversion(Settings):
    per_class: int | None = setting(
        None, "Most priors to invert from each class. Without it: 25, or under auto 16 of all classes.", low=1
    )
    iterations: int | None = setting(
        None, "Run exactly this many iterations. Without it, stop when the scores have settled.", low=1, high=10**7
    )
    alpha: float = setting(0.5, "Weight of MSE against cosine in the matching loss.", low=0, high=1)
    lambda_tv: float = setting(0.001, "Weight of total variation.", low=0)
    lambda_dummy: float = setting(None, "Weight of the subtracted forward loss. Below 0, that loss is added.")
    assumed_rate: float = setting(0.01, "The learning rate that the observer assumes.", above=0)
    step_size: float = setting(0.01, "Adam's rate on the images.", above=0)
    start: str = setting("grey", "What the images start as.", choices=("grey", "random"))
    statistics: str | None = setting(
        None,
        "What BatchNorm normalises by: each image's own statistics, or the running ones. Without it: own.",
        choices=("own", "running"),
    )
    jitter: float = setting(0.2, "Deviation of the fresh noise that each iteration sees the images under.", low=0)
    centre: float = setting(0.85, "How much of the direction that all classes share to take out.", low=0, high=1)
    layer_power: float = setting(1.5, "Weigh each layer's cosine by its length to this power.", low=0, high=4)
    blur: int = setting(None, "Side of the Gaussian blur before Otsu's threshold; odd.", low=1, high=99)
    morphology: int = setting(None, "Side of the opening and closing; odd.", low=1, high=99)
    tune: bool = setting(
        None, "With --method inversion, choose lambda_dummy, blur and morphology, unless one is given."
    )
    term: str | None = setting(None, "An extra loss term of your own.", metavar="FILE.py:FUNCTION")
    term_weight: float = setting(1.0, "Weight of that term.")
    attack: str | None = setting(None, "Your own reconstruction in place of ours.", metavar="FILE.py:FUNCTION")
    engine: str = setting(
        "auto", "auto takes the fastest one that is right.", choices=("auto", "five-pass", "vmap", "reference")
    )
    memory: float | None = setting(
        None, "GB for the images in one pass. Without it: 1 on a CPU, half of what is free on a GPU.", above=0
    )

    def __post_init__(self) -> None:
        untold = {name: value for name, value in TUNED.items() if getattr(self, name) is None}
        for name, value in (untold | ({"tune": untold == TUNED} if self.tune is None else {})).items():
            object.__setattr__(self, name, value)
        super().__post_init__()
        for name in ("blur", "morphology"):
            if getattr(self, name) % 2 == 0:
                raise InputError(f"{name} must be odd, not {getattr(self, name)}.")
        if self.term and self.attack:
            raise InputError("term extends our inversion and attack replaces it: give one of them.")
        if any(getattr(self, name) != value for name, value in TUNED.items()):
            object.__setattr__(self, "tune", False)

    def updated(self, values: Mapping[str, Any]) -> Self:
        return super().updated({"tune": self.tune and values.keys().isdisjoint(TUNED), **values})


@dataclass(frozen=True, kw_only=True)
class Unmixing(Settings):
    false_alarms: float = setting(
        0.05, "The part of audits that may call any class present wrongly.", low=1e-10, high=0.25
    )
    batches: int = setting(5, "Batches of 10 images to simulate from each quarter of a class.", low=3, high=25)
    single_cells: str | None = setting(None, "Also ask which cells of this class the client held.", metavar="CLASS")
    replays: int | None = setting(
        None,
        "Rounds to replay for each class: 0, or at least 8. Without it: 16 to 120, by their length.",
        low=0,
        high=1000,
        metavar="N",
    )
    client_size: int | None = setting(
        None, "Images that the client holds. Without it: 100.", low=_FEWEST_IMAGES, high=_MOST_IMAGES, metavar="N"
    )
    imaging_from: str | None = setting(
        None, "Learn the imaging from some of the lab's pairs, in DIR/images and DIR/masks.", metavar="DIR"
    )

    def __post_init__(self) -> None:
        if isinstance(self.imaging_from, os.PathLike):
            object.__setattr__(self, "imaging_from", os.fspath(self.imaging_from))
        super().__post_init__()
        if 0 < (self.replays or 0) < 8:
            raise InputError(f"replays must be 0, or at least 8 to calibrate a verdict, not {self.replays}.")


METHODS = ("auto", "unmix", "inversion")


@dataclass(frozen=True, kw_only=True)
class Attack(Settings):
    method: str = setting(
        "auto",
        "auto takes its verdicts from unmixing, and inverts a few priors. A pyfedpriv.Method of yours runs alone.",
        choices=METHODS,
        or_users=True,
    )
    unmixing: Unmixing = Unmixing()
    inversion: Inversion = Inversion()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method == "inversion" and self.unmixing.single_cells is not None:
            raise InputError("single_cells comes from unmixing. Set method to auto or unmix.")
        if self.method not in METHODS and (self.unmixing.replays == 0 or self.unmixing.single_cells is not None):
            raise InputError(
                "A method of your own runs on shadow rounds alone. Leave out single_cells and replays = 0."
            )
        if self.method not in ("auto", "inversion") and (self.inversion.term or self.inversion.attack):
            raise InputError("term and attack change the inversion. Set method to auto or inversion.")

    def knowing_size(self, sizes: Sequence[int]) -> Self:
        """For an observer who is told how many images some clients hold. A `client_size` that is set stays."""
        mean = min(max(round(sum(sizes) / len(sizes)), _FEWEST_IMAGES), _MOST_IMAGES)
        return self.updated({"client_size": self.unmixing.client_size or mean})


@dataclass(frozen=True, kw_only=True)
class Experiment(Attack):
    """A simulated federation and the attack on one of its updates."""

    simulation: Simulation = Simulation()

    def attack_alone(self) -> Attack:
        return Attack(method=self.method, unmixing=self.unmixing, inversion=self.inversion)


# Section III of Lee et al. It leaves the U-Net's size open (we take the original's), the morphology's side, and
# lambda_dummy, which is 0 in its baseline. Its tables count 50 priors a class. Nor does it give BatchNorm's mode:
# its Table I needs the running statistics, as with each image's own the images settle on their masks' negatives.
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {
        **{"background": 75, "foreground": 135, "deviation": 20, "shot_noise": 20, "dwell": 10, "size": 256},
        **{"architecture": "unet", "width": 64, "depth": 4, "norm": "batch", "images": 50},
        **{"algorithm": "fedavg", "rounds": 200, "epochs": 2, "batch_size": 10, "rate": 0.01},
        **{"per_class": 50, "iterations": 4000, "alpha": 0.5, "lambda_tv": 0.001, "lambda_dummy": 0},
        **{"assumed_rate": 0.01, "step_size": 0.01, "blur": 5, "morphology": 3},
        **{"method": "inversion", "start": "random", "jitter": 0, "centre": 0, "layer_power": 0},
        "statistics": "running",
    }
}
