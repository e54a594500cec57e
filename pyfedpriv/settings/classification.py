"""Settings of a fleet that trains a classifier, and of the attack on its labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from ..core import limits
from ..core.errors import InputError
from .base import Settings, setting
from .protocols import PROTOCOLS
from .secure import Secure
from .segmentation import Training, defence_setting

_PLAIN_RATES = {"adam": 0.001, "sgd": 0.05}
_GUIDED_FACTOR = 4  # Guidance lies in 0..1 and mostly far below 1, so it needs a higher rate.

# The defaults of FedLEx's public code, at the lowest alpha of Yuca et al. Its clients hold out a fifth of their images.
_PAPER: dict[str, Any] = {
    **{"size": 24, "clients": 20, "alpha": 0.1, "split": "paper", "keep": 0.8},
    **{"rounds": 200, "per_round": 4, "epochs": 5, "batch_size": 350, "server_momentum": 0.9},
    **{"optimiser": "adam", "rate": 0.0003, "rate_decay": 0.99},
    **{"explore_epochs": 150, "explore_rate": 0.0003, "guide": "gradient"},
}
# Its FedAvg has neither of these, and either would undo PPFLex.
_PAPER_FEDLEX: dict[str, Any] = {"algorithm": "fedlex", "head_start": True, "refresh": True}


@dataclass(frozen=True, kw_only=True)
class _Common(Settings):
    clients: int
    optimiser: str
    rounds: int
    size: int | None = setting(
        None, "Resize images to this many pixels a side. Without it: an .npz as it is, files at 32.", low=8, high=1024
    )
    per_round: int | None = setting(None, "Clients drawn for each round. Without it: all.", low=1)
    epochs: int = setting(1, "Local epochs a round.", low=1, high=10_000)
    batch_size: int = setting(32, "Images in a local batch.", low=1)
    rate: float | None = setting(
        None,
        "The clients' rate. Without it: 0.001 for adam, 0.05 for sgd, and 4 times that if guided.",
        above=0,
        high=1e6,
    )
    explore_epochs: int = setting(1, "Epochs of exploration.", low=1, high=10_000)
    explore_rate: float | None = setting(
        None, "The explorers' rate. Without it: 0.001 for adam, 0.05 for sgd.", above=0, high=1e6
    )
    refresh: bool = setting(False, "Rebuild the guidance after each round from its clients. This defeats PPFLex.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_clients("per_round")

    def _require_clients(self, name: str) -> None:
        if (getattr(self, name) or 0) > self.clients:
            raise InputError(f"{name} is {getattr(self, name)}, but there are only {self.clients} clients. Lower it.")

    def _require_company(self, *names: str) -> None:
        for name in ("clients", *names):
            if getattr(self, name) == 1:
                raise InputError(f"{name} must be at least 2 for ppflex: a mean over one client is that client's own.")

    def training(self, guided: bool) -> Training:
        rate = self.rate or _PLAIN_RATES[self.optimiser] * (_GUIDED_FACTOR if guided else 1)
        return self._local(self.epochs, rate)

    def exploration(self) -> Training:
        return self._local(self.explore_epochs, self.explore_rate or _PLAIN_RATES[self.optimiser])

    def _local(self, epochs: int, rate: float) -> Training:
        return Training(epochs=epochs, batch_size=self.batch_size, optimiser=self.optimiser, rate=rate)


@dataclass(frozen=True, kw_only=True)
class Fleet(_Common):
    clients: int = setting(20, "Clients to split the data over.", low=1, high=limits.CLIENTS)
    optimiser: str = setting("adam", "The clients' optimiser, made afresh each round.", choices=("sgd", "adam"))
    rounds: int = setting(30, "Federated rounds.", low=1, high=1_000_000)
    algorithm: str = setting("fedavg", "How to train.", choices=("fedavg", "fedlex", "ppflex"))
    alpha: float = setting(0.5, "Dirichlet concentration: the lower, the more skewed.", low=1e-6, high=1e6)
    explorers: int | None = setting(None, "Clients that explore. Without it: all.", low=1)
    normalise: str | None = setting(
        None,
        "Who scales to 0..1: each client its matrix, or the server their mean. Without it: server, or both for ppflex.",
        choices=("server", "client", "both"),
    )
    guide: str | None = setting(
        None, "What the guidance multiplies. Without it: the step.", choices=("step", "gradient")
    )
    head_start: bool | None = setting(
        None, "Explorers train the global model itself, one after another, as in FedLEx's public code. Also for fedavg."
    )
    split: str | None = setting(
        None,
        "Deal all images out evenly, or as FedLEx's public code does, which leaves many unused. Without it: even.",
        choices=("even", "paper"),
    )
    keep: float | None = setting(None, "Each client keeps this share of its images. Without it: all.", above=0, high=1)
    server_momentum: float = setting(0.0, "The server's momentum.", low=0, high=0.999)
    rate_decay: float = setting(1.0, "Multiplies the rate after each round.", above=0, high=1)
    validation: float = setting(0.0, "Hold out this share of the training tracks, and score on it.", low=0, high=0.9)
    every: int = setting(1, "Rounds between points of the accuracy curve.", low=1)
    defence: str | None = defence_setting()
    secure: Secure = field(default_factory=Secure)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "secure" in (self.defence or "").split("+"):
            raise InputError("Here secure aggregation is an algorithm, and no defence. Set algorithm to ppflex.")
        self._require_clients("explorers")
        if self.refresh and self.algorithm == "fedavg":
            raise InputError("refresh renews the guidance, and fedavg has none. Leave it out.")
        if self.refresh and self.explorers not in (None, self.clients):
            raise InputError("refresh uses the matrices of each round's clients, so all explore. Leave out explorers.")
        if self.head_start and (self.algorithm == "ppflex" or self.defence):
            raise InputError(
                "head_start hands each explorer's own weights to the next, which undoes "
                f"{'ppflex' if self.algorithm == 'ppflex' else 'a defence'}. Turn head_start off."
            )
        if self.algorithm == "ppflex":
            self._require_company("per_round", "explorers")
            for name, count in self._means().items():
                self.secure.require_company(count, name)
            if self.normalise == "server":
                raise InputError("normalise must be both or client for ppflex: its servers only add shares.")
        elif self.secure.backend != "local":
            raise InputError(f"{self.algorithm} averages in the clear, on no back end. Set algorithm to ppflex.")

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """The settings from the values, which win over those of the `preset` that they may name."""
        if (preset := values.get("preset")) not in (None, "paper"):
            raise InputError(f"preset must be paper, not {preset!r}.")
        fedlex = str(values.get("algorithm", "fedlex")).lower() == "fedlex"
        return cls().updated({**(_PAPER | (_PAPER_FEDLEX if fedlex else {}) if preset else {}), **values})

    def _local(self, epochs: int, rate: float) -> Training:
        return super()._local(epochs, rate).updated({"defence": self.defence})

    def normaliser(self) -> str:
        """Who scales the guidance. If only the clients do, TwoCNN's steps are about half as long as FedLEx's."""
        return self.normalise or ("both" if self.algorithm == "ppflex" else "server")

    def _means(self) -> dict[str, int]:
        """The settings that say over how many clients a mean is taken."""
        return {name: count for name in ("clients", "per_round", "explorers") if (count := getattr(self, name))}

    def warnings(self) -> list[str]:
        """What these settings give away although the servers see only shares."""
        risks = {
            "Refreshing opens the guidance over other clients each round, from which a server can solve for every "
            "client's own matrix.": self.refresh,
            "Each round's mean is opened. With sampled clients, a server can infer labels by comparing rounds.": (
                self.per_round not in (None, self.clients)
            ),
        }
        cautions = [text for text, applies in risks.items() if applies] + self.secure.warnings(
            min(self._means().values())
        )
        return cautions if self.algorithm == "ppflex" else []


@dataclass(frozen=True, kw_only=True)
class Leak(_Common):
    clients: int = setting(120, "Clients to simulate.", low=5, high=limits.CLIENTS)
    optimiser: str = setting("sgd", "The clients' optimiser.", choices=("sgd", "adam"))
    rounds: int = setting(1, "Rounds of PPFLex that its server watches after the exploration.", low=1, high=10_000)
    classes_per_client: int | None = setting(None, "Classes that a client holds. Without it: 1 to 4, at random.", low=1)
    alpha: float = setting(0.2, "Dirichlet concentration among a client's classes.", low=1e-6, high=1e6)
    samples: int = setting(300, "Images for each client, repeated where a class has too few.", low=2, high=100_000)
    ppflex: bool = setting(True, "Also attack what one of PPFLex's servers sees.")
    backend: str = setting("local", "Only the simulation can show what a party holds.", choices=("local",))
    protocol: str = setting("replicated2k", "How the parties share values.", choices=tuple(PROTOCOLS))

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_company("per_round")
