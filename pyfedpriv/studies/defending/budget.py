"""Sharing the minutes of an assessment among its defences, and each defence's seconds among its attacks."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...defences import DefenceChain
from .questions import leaks

_USABLE = 0.9  # Of the budget. The rest goes to starting the workers and to the page.
_CONTROL, _COVER = 1.5, 4.0  # Their parts beside another defence's. A leak shows in few trials, and a bound needs many.
_CLEARLY_MORE = 1.2
_FEWEST_ROUNDS = 90  # Of clients and shadow clients, with which a defence can be attacked at all.


@dataclass(frozen=True)
class Allowance:
    """The seconds that one defence may take from now. Without any, nothing is cut short."""

    seconds: float | None = None
    start: float = field(default_factory=time.monotonic)

    def left(self, until: float = 1.0) -> float:
        """The seconds until that part of them is spent."""
        return math.inf if self.seconds is None else self.start + until * self.seconds - time.monotonic()


def _part(defence: DefenceChain) -> float:
    return _COVER if defence.cover else 1.0 if defence else _CONTROL


def allowances(defences: Sequence[DefenceChain], minutes: float, workers: int) -> list[float]:
    """Each defence's seconds, where so many are tried at a time."""
    seconds = _USABLE * 60 * minutes
    return [seconds * min(1, workers * _part(defence) / sum(map(_part, defences))) for defence in defences]


def least_seconds(round_seconds: float, clients: int, rounds: int) -> float:
    """What one defence takes however small its allowance, if a client's round takes that long."""
    return round_seconds * (clients * rounds + _FEWEST_ROUNDS)


def affordable(defences: list[DefenceChain], least: float, minutes: float, workers: int) -> list[DefenceChain]:
    """The first of them that fit. The control and one defence always stay."""
    while len(defences) > 2 and min(allowances(defences, minutes, workers)) < least:
        defences = defences[:-1]
    return defences


def deserves_more(point: dict[str, Any], seconds: float) -> bool:
    """Whether to try a defence again, as its time ran out before a leak showed and there is now clearly more."""
    return bool(point.get("cut_short")) and seconds > _CLEARLY_MORE * point["seconds"] and not leaks(point)
