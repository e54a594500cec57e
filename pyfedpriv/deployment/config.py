"""The one file that every host of a deployment holds."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..core import limits
from ..core.errors import InputError
from ..defences import load_defence, parse_defence
from ..mpc.certificates import Credentials
from ..settings import Fleet, Secure, Settings
from ..settings.base import setting
from ..settings.conflicts import refuse_for_classifiers, refuse_replaced
from ..settings.files import read_toml, refuse_unknown
from ..settings.interface import Interface, names_code

COORDINATOR = "coordinator"
SERVERS = ("server0", "server1", "server2")
_REQUIRED = ("coordinator", "servers", "clients")
_SECURITY = ("protocol", "inputs", "min_clients", "timeout")
_TRAINING = ("algorithm", "size", "epochs", "batch_size", "optimiser", "rate", "rate_decay", "server_momentum")
_PATHS = ("model", "train", "certificates", "ledgers")
_EXPLORING = ("explore_epochs", "explore_rate")
_NAME = re.compile(r"\w[\w.-]*")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: object, what: str) -> "Address":
        match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", text.strip()) if type(text) is str else None
        if not match or not 0 < int(match[3]) < 2**16:
            raise InputError(f"{what} is {text!r}. Write it as HOST:PORT, with a port from 1 to 65535.")
        return cls((match[1] or match[2]).lower(), int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, kw_only=True)
class Waiting(Settings):
    train_timeout: float = setting(3600.0, "Seconds for a client's local training.", above=0, high=1e6)
    patience: float = setting(300.0, "Seconds to keep trying for a host that is missing.", above=0, high=1e6)


@dataclass(frozen=True, kw_only=True)
class Trust(Settings):
    """What a client takes from its own file, whatever the coordinator says."""

    seed: int | None = setting(None, "The only seed that a training may have. Without it: any.", low=0)
    first_weights: str | None = setting(None, "The digest of the first weights, if they follow from no seed.")
    epsilon: float | None = setting(None, "The budget under dpsgd. Without it: what its rounds spend.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.first_weights is not None:
            object.__setattr__(self, "first_weights", digest := self.first_weights.strip().lower())
            if not re.fullmatch("[0-9a-f]{64}", digest):
                raise InputError("first_weights must be a digest of 64 hexadecimal digits, as the coordinator prints.")


@dataclass(frozen=True)
class Deployment:
    coordinator: Address
    servers: tuple[Address, ...]
    clients: tuple[str, ...]
    """Their names, in alphabetical order. To the parties they are 1, 2 and so on."""
    classes: tuple[str, ...]
    """Of a classifier. Any other model has none."""
    labels: int
    """The highest in a segmenter's masks, on any host."""
    model: str | None
    interface: Interface
    certificates: Path
    secure: Secure
    fleet: Fleet
    waiting: Waiting
    trust: Trust
    ledgers: Path
    """The folder in which a server records its openings, and a client what it has spent."""

    def credentials(self, name: str) -> Credentials:
        if name not in (names := self.names()):
            raise InputError(f"{name} is not in this deployment. Its members are {', '.join(names)}.")
        return Credentials(self.certificates, name)

    def names(self) -> tuple[str, ...]:
        return COORDINATOR, *SERVERS, *self.clients

    def common_name(self, name: str) -> str:
        return f"P{SERVERS.index(name)}" if name in SERVERS else f"pyfedpriv {name}"

    def number(self, client: str) -> int:
        return self.clients.index(client) + 1

    def first_round(self) -> int:
        """Round 0 is PPFLex's exploration."""
        return 0 if self.fleet.algorithm == "ppflex" else 1

    def training_terms(self) -> dict[str, Any]:
        """What cannot change within one training."""
        keys = *_TRAINING, *_EXPLORING, "defence"
        return {"classes": list(self.classes)} | {key: getattr(self.fleet, key) for key in keys}

    def terms(self) -> dict[str, Any]:
        """What a client and the coordinator must agree on."""
        secure = self.secure
        shared = {"protocol": secure.protocol, "inputs": secure.method(), "min_clients": secure.min_clients}
        return self.training_terms() | shared | {"labels": self.labels, "clients": list(self.clients)}

    def differing(self, terms: dict[str, Any]) -> list[str]:
        """The keys in which another host's terms are not ours."""
        return [key for key, value in self.terms().items() if terms.get(key) != value]


def _names(table: dict[str, Any], key: str, most: int) -> list[str]:
    values, count = table[key], ", or be a count without quotes" * (key == "classes")
    if not isinstance(values, list) or not 2 <= len(values) <= most or {type(v) for v in values} - {str, int}:
        raise InputError(f'{key} must list 2 to {most:,} names, as in {key} = ["north", "south", "east"]{count}.')
    return [str(value).strip() for value in values]


def _require_distinct(values: list[str], what: str) -> None:
    # Names become files, and some systems ignore their case.
    if twice := [value for value, count in Counter(map(str.casefold, values)).items() if count > 1]:
        raise InputError(f"{what} {twice[0]} is taken twice. Change one.")


_FLEET = ("rounds", *_TRAINING, *_EXPLORING, "defence")
_OTHERS = (*Interface().flat(), *Waiting().flat(), *Trust().flat(), "ledgers")
KEYS = (*_REQUIRED, "classes", "labels", "model", "certificates", *_SECURITY, *_FLEET, *_OTHERS)


def _classes(table: dict[str, Any]) -> list[str]:
    if "classes" not in table:
        return []
    refuse_for_classifiers(table)
    if type(count := table["classes"]) is int and count <= limits.CLASSES:
        table = {"classes": list(range(count))}
    classes = [str(int(name)) if name.isdecimal() else name for name in _names(table, "classes", limits.CLASSES)]
    _require_distinct(classes, "the class")
    return classes


def _parse(table: dict[str, Any], folder: Path, model: str | None, train: str | None) -> Deployment:
    refuse_unknown(table, KEYS, "here")
    if missing := [key for key in _REQUIRED if key not in table]:
        raise InputError(f"it does not give {' or '.join(missing)}. It needs {', '.join(_REQUIRED)}.")
    if not isinstance(table["servers"], list) or len(table["servers"]) != len(SERVERS):
        raise InputError('servers must list three addresses, as in ["a:7001", "b:7001", "c:7001"].')
    servers = tuple(Address.parse(text, "a server") for text in table["servers"])
    coordinator = Address.parse(table["coordinator"], "coordinator")
    _require_distinct([str(address) for address in (coordinator, *servers)], "the address")

    clients = sorted(_names(table, "clients", limits.CLIENTS))
    if bad := [name for name in clients if not _NAME.fullmatch(name) or len(name.encode()) > 50]:
        raise InputError(f"a client is called {bad[0]!r}. Use up to 50 letters, digits, dots, dashes and underscores.")
    _require_distinct([COORDINATOR, *SERVERS, *clients], "the name")
    classes, labels = tuple(_classes(table)), table.get("labels", 1)
    if type(labels) is not int or not 1 <= labels <= limits.LABELS or (classes and "labels" in table):
        raise InputError(f"labels is the highest label in a segmenter's masks, from 1 to {limits.LABELS}.")
    for key in _PATHS:
        if not isinstance(table.get(key, ""), str):
            raise InputError(f"{key} must be a path in quotes.")

    secure = Secure(backend="mp-spdz").updated(table)
    secure.require_company(len(clients), "the number of clients")
    defence = parse_defence(table.get("defence"))
    defence.refuse_cover()
    if defence.user_defined:
        raise InputError(
            f"A deployment takes only built-in defences, not {defence.user_defined[0]}. Ours leave no grid or gaps in "
            "a client's values, by which a secure mean could be split. Try yours with `train` or `simulate`."
        )
    table = table | {"defence": load_defence(defence)}
    fleet = Fleet(algorithm="ppflex", size=32).updated({key: table[key] for key in _FLEET if key in table})
    if fleet.algorithm == "fedlex":
        raise InputError("algorithm must be ppflex, or fedavg for a secure mean with no guidance.")
    code = {key: str(folder / table[key]) for key in ("model", "train", "loss") if names_code(table.get(key))}
    interface = Interface().updated(table | code | ({"train": train} if train else {}))
    refuse_replaced(table | {"train": interface.train}, fleet=True)
    model, certificates = model or code.get("model", table.get("model")), table.get("certificates", "certificates")
    ledgers, trust = folder / table.get("ledgers", Path(certificates, "ledgers")), Trust().updated(table)
    if trust.epsilon and not defence.trains:
        raise InputError("epsilon is a budget for dpsgd, and the defence has none. Add it, or leave epsilon out.")
    return Deployment(
        coordinator, servers, tuple(clients), classes, labels, model, interface, folder / certificates, secure, fleet,
        Waiting().updated(table), trust, ledgers,
    )  # fmt: skip


def read_deployment(path: Path, model: str | None = None, train: str | None = None) -> Deployment:
    """Read and check a deployment's file. Its paths are relative to it. `model` and `train` win over its own."""
    try:
        return _parse(read_toml(path), path.parent, model, train)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
