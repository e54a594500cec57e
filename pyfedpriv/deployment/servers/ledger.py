"""A server's checks on a mean, and its record of those that it opened. They hold against a coordinator that cheats.

Each opening is a file on the server's own disk. It is written before the party gets anything to open.
"""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ...core.output.folders import json_bytes, read_versioned, write_whole
from ...core.seeds import digest
from ..statements import Refusal, RefusedError, Start, Statement, moved_by, to_withhold

FORMAT = 1
_SHORT = 24  # Digits of a digest in a file's name.


def _agreed_start(statements: list[Statement], min_clients: int) -> Start:
    """What all clients started from. They must have been treated alike, or the mean could be one client's update."""
    if len(statements) < min_clients:
        raise RefusedError(Refusal.TOO_FEW)
    if len({(said.start.training, said.start.round) for said in statements}) > 1:
        raise RefusedError(Refusal.OTHER_ROUNDS)
    if len({(said.start, said.length, len(said.moved)) for said in statements}) > 1:
        raise RefusedError(Refusal.OTHER_MODELS)
    if {said.total for said in statements} != {sum(said.samples for said in statements)}:
        raise RefusedError(Refusal.OTHER_WEIGHTING)
    if {said.withheld for said in statements} != {to_withhold([said.moved for said in statements], min_clients)}:
        raise RefusedError(Refusal.LONE_TENSOR)
    return statements[0].start


class Ledger:
    def __init__(self, folder: Path, min_clients: int) -> None:
        self._folder, self._min_clients, self._lock = folder, min_clients, threading.Lock()
        try:
            write_whole(folder / "ledger.json", json_bytes({"format": FORMAT}))
        except OSError as error:
            raise InputError(
                f"{folder} cannot be written ({error.strerror}). Set ledgers to a folder on this host that lasts."
            ) from error

    def _of_round(self, start: Start) -> list[dict[str, Any]]:
        return self._read(f"{start.training[:_SHORT]}-{start.round}-*.json")

    def _read(self, pattern: str) -> list[dict[str, Any]]:
        return [read_versioned(path, FORMAT) for path in self._folder.glob(pattern)]

    def _compare(self, inputs: dict[str, str], earlier: dict[str, str]) -> None:
        if inputs.keys() != earlier.keys():
            raise RefusedError(Refusal.OTHER_CLIENTS)
        if 0 < sum(inputs[name] != earlier[name] for name in inputs) < self._min_clients:
            raise RefusedError(Refusal.OTHER_UPDATE)

    def approve(self, statements: Mapping[str, Statement]) -> Path:
        """Record that the mean of these clients is to be opened, and return the file. Or raise RefusedError.

        It is compared with every mean of its round. A coordinator may also call one round by two names, so it is
        compared with every mean from the same weights that has a client in common.
        """
        start = _agreed_start(list(statements.values()), self._min_clients)
        inputs = {name: f"{said.samples} {said.mark}" for name, said in sorted(statements.items())}
        weights = digest(start.weights, start.round == 0)[:_SHORT]  # An exploration and an update are unrelated.
        name = f"{start.training[:_SHORT]}-{start.round}-{weights}-{digest(start, inputs)[:_SHORT]}.json"
        moved = moved_by([said.moved for said in statements.values()], self._min_clients, len(statements))
        with self._lock:
            overlapping = [old for old in self._read(f"*-{weights}-*.json") if old["inputs"].keys() & inputs.keys()]
            for earlier in (*self._of_round(start), *overlapping):
                self._compare(inputs, earlier["inputs"])
            if not (path := self._folder / name).exists():
                record = {"format": FORMAT, "start": start._asdict(), "inputs": inputs, "moved": moved, "mean": None}
                write_whole(path, json_bytes(record), durable=True)
        return path

    def record_mean(self, path: Path, mean: str) -> None:
        """Add the digest of the mean that was opened."""
        with self._lock:
            write_whole(path, json_bytes(read_versioned(path, FORMAT) | {"mean": mean}), durable=True)

    def receipts(self, start: Start) -> dict[str, str]:
        """For a client: the digest of each mean that was opened from that start, and the tensors that moved in it."""
        records = [record for record in self._of_round(start) if record["mean"] and record["start"] == start._asdict()]
        return dict(sorted((record["mean"], record["moved"]) for record in records))
