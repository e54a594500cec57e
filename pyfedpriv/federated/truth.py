"""What the clients really held and how they trained. Only the metrics may read it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Held:
    classes: list[str]
    cells: list[str]
    fingerprints: list[str]
    source: str | None


@dataclass(frozen=True)
class Truth:
    clients: list[Held]
    settings: dict[str, Any]
