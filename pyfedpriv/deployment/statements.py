"""What a client tells the servers with its shares, and the reasons for which they refuse to open a mean.

A set of tensors is written as text with a 0 or a 1 for each tensor, in the order of their names.
"""

import json
import re
import struct
from collections.abc import Collection, Sequence
from enum import Enum
from typing import Any, NamedTuple, Self

LONGEST = 2**16  # Words of JSON in one message to a server.
_DIGEST, _FLAGS = "[0-9a-f]{64}", "[01]*"
_SENSELESS = "it sent a message that makes no sense"


def _require_forms(fields: Any, *forms: type | str) -> None:
    """Each form is a type, or a pattern for text."""
    if type(fields) is not list or len(fields) != len(forms):
        raise ConnectionError(_SENSELESS)
    for value, form in zip(fields, forms, strict=True):
        if not (type(value) is str and re.fullmatch(form, value) if isinstance(form, str) else type(value) is form):
            raise ConnectionError(_SENSELESS)


class Start(NamedTuple):
    """What a client trained from. All clients of a mean must say the same."""

    training: str
    """A digest that names the training."""
    round: int
    weights: str
    """A digest of the global weights."""
    digest: str
    """A digest of those, the guidance, and all else that the coordinator sent to steer the training."""

    @classmethod
    def parse(cls, fields: Any) -> Self:
        _require_forms(fields, _DIGEST, int, _DIGEST, _DIGEST)
        return cls(*fields)


class Statement(NamedTuple):
    start: Start
    length: int
    """Of the shared vector."""
    samples: int
    total: int
    """The client weighed its values by `samples / total`."""
    moved: str
    """The tensors that its training changed."""
    withheld: str
    """The tensors that it sent zeros for, as it was told to."""
    mark: str
    """A keyed hash of its update."""

    @classmethod
    def parse(cls, fields: Any) -> Self:
        _require_forms(fields, list, int, int, int, _FLAGS, _FLAGS, _DIGEST)
        return cls(Start.parse(fields[0]), *fields[1:])


class Refusal(Enum):
    """Why a server opens no mean. The coordinator is sent its place in this list, from 1."""

    TOO_FEW = "it would be over fewer clients than min_clients"
    OTHER_ROUNDS = "its clients name different trainings or rounds"
    OTHER_MODELS = "its clients were sent different weights, guidance or settings"
    OTHER_WEIGHTING = "its clients were not weighed by their shares of the samples"
    LONE_TENSOR = "it would not withhold just those tensors that fewer than min_clients clients trained"
    OTHER_CLIENTS = (
        "a mean of this round or from these weights was opened over other clients, and the difference would give one "
        "away. Bring the same clients, or start from other weights with a fresh seed"
    )
    OTHER_UPDATE = (
        "a mean of this round or from these weights was opened already, and only a few clients' updates differ, which "
        "would give them away. Bring the same data, or start from other weights with a fresh seed"
    )


class RefusedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.value)
        self.code = list(Refusal).index(refusal) + 1


def moved_by(moved: Collection[str], fewest: int, most: int) -> str:
    """The tensors that `fewest` to `most` clients moved, given the set that each moved."""
    return "".join("01"[fewest <= flags.count("1") <= most] for flags in zip(*moved, strict=True))


def to_withhold(moved: Collection[str], min_clients: int) -> str:
    """The tensors that too few clients moved. Their mean would be the update of those few."""
    return moved_by(moved, 1, min_clients - 1)


def as_words(message: Any) -> list[int]:
    """JSON as 64-bit words, which is all that a link to the servers carries. Their count is sent first."""
    text = json.dumps(message).encode()
    text += b" " * (-len(text) % 8)
    return list(struct.unpack(f"<{len(text) // 8}q", text))


def word_count(frame: Sequence[int]) -> int:
    if not 1 <= frame[0] <= LONGEST:
        raise ConnectionError(_SENSELESS)
    return frame[0]


def from_words(words: Sequence[int]) -> Any:
    try:
        return json.loads(struct.pack(f"<{len(words)}q", *words))
    except (ValueError, RecursionError) as error:
        raise ConnectionError(_SENSELESS) from error
