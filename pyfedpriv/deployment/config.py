"""The one file that every host of a deployment holds."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..core import limits
from ..core.errors import InputError
from ..mpc.certificates import Credentials
from ..settings import Fleet, Secure, Settings
from ..settings.base import setting
from ..settings.files import read_toml, refuse_unknown

COORDINATOR = "coordinator"
SERVERS = ("server0", "server1", "server2")
_REQUIRED = ("coordinator", "servers", "clients", "classes")
_SECURITY = ("protocol", "inputs", "min_clients", "timeout")
_TRAINING = ("algorithm", "size", "epochs", "batch_size", "optimiser", "rate", "rate_decay", "server_momentum")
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


@dataclass(frozen=True)
class Deployment:
    coordinator: Address
    servers: tuple[Address, ...]
    clients: tuple[str, ...]
    """Their names, in alphabetical order. To the parties they are 1, 2 and so on."""
    classes: tuple[str, ...]
    model: str | None
    certificates: Path
    secure: Secure
    fleet: Fleet
    waiting: Waiting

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

    def training_terms(self) -> dict[str, Any]:
        """What cannot change within one training."""
        return {"classes": list(self.classes)} | {key: getattr(self.fleet, key) for key in (*_TRAINING, *_EXPLORING)}

    def terms(self) -> dict[str, Any]:
        """What a client and the coordinator must agree on."""
        secure = self.secure
        shared = {"protocol": secure.protocol, "inputs": secure.method(), "min_clients": secure.min_clients}
        return self.training_terms() | shared | {"clients": list(self.clients)}


def _names(table: dict[str, Any], key: str, most: int) -> list[str]:
    values, count = table[key], ", or be a count without quotes" * (key == "classes")
    if not isinstance(values, list) or not 2 <= len(values) <= most or {type(v) for v in values} - {str, int}:
        raise InputError(f'{key} must list 2 to {most:,} names, as in {key} = ["north", "south", "east"]{count}.')
    return [str(value).strip() for value in values]


def _require_distinct(values: list[str], what: str) -> None:
    # Names become files, and some systems ignore their case.
    if twice := [value for value, count in Counter(map(str.casefold, values)).items() if count > 1]:
        raise InputError(f"{what} {twice[0]} is taken twice. Change one.")


_FLEET = ("rounds", *_TRAINING, *_EXPLORING)
KEYS = (*_REQUIRED, "model", "certificates", *_SECURITY, *_FLEET, *Waiting().flat())


def _parse(table: dict[str, Any], folder: Path) -> Deployment:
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
    if type(count := table["classes"]) is int and count <= limits.CLASSES:
        table = table | {"classes": list(range(count))}
    classes = [str(int(name)) if name.isdecimal() else name for name in _names(table, "classes", limits.CLASSES)]
    _require_distinct(classes, "the class")
    for key in ("model", "certificates"):
        if not isinstance(table.get(key, ""), str):
            raise InputError(f"{key} must be a path in quotes.")

    secure = Secure(backend="mp-spdz").updated(table)
    secure.require_company(len(clients), "the number of clients")
    fleet = Fleet(algorithm="ppflex", size=32).updated({key: table[key] for key in _FLEET if key in table})
    if fleet.algorithm == "fedlex":
        raise InputError("algorithm must be ppflex, or fedavg for a secure mean with no guidance.")
    model = str(folder / table["model"]) if "model" in table else None
    certificates = folder / table.get("certificates", "certificates")
    waiting = Waiting().updated(table)
    return Deployment(coordinator, servers, tuple(clients), tuple(classes), model, certificates, secure, fleet, waiting)


def read_deployment(path: Path) -> Deployment:
    """Read and check a deployment's file. Paths in it are relative to the file."""
    try:
        return _parse(read_toml(path), path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
