"""The coordinator's record of whose inputs each mean was opened over.

Two means from the same weights that differ by a client give that client's update away, and the servers refuse the
second (`ledger.py`). So the coordinator writes a round's inputs down before it has them opened, and repeats that round
only once exactly those are back.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

from ...core.output.folders import json_bytes, read_versioned, write_whole
from ...core.update import listing

FORMAT = 1
_WHY = "its mean may have been opened already, and another would give a client away, so"


class Openings:
    """The openings so far, by a digest of what the clients were sent. A forbidden one raises ConnectionError.

    Without a path, they are remembered only by this object.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._rounds: dict[str, dict[str, str]] = {}
        if path and path.exists():
            self._rounds = read_versioned(path, FORMAT)["rounds"]

    def __contains__(self, round: str) -> bool:
        return round in self._rounds

    def allowed(self, round: str, clients: Collection[str]) -> Collection[str]:
        """Those of the clients that the round may be opened over."""
        fixed = self._rounds.get(round, clients)
        if missing := sorted(set(fixed) - set(clients)):
            raise ConnectionError(f"{_WHY} {listing(missing)} must come back")
        return fixed

    def check(self, round: str, marks: Mapping[str, str]) -> None:
        """Refuse inputs that differ from the recorded ones. A mark is a keyed hash of a client's input."""
        if changed := [name for name, mark in self._rounds.get(round, {}).items() if marks.get(name) != mark]:
            raise ConnectionError(
                f"{_WHY} {listing(changed)} must bring the same update, from the same data, key, roster and device"
            )

    def record(self, round: str, marks: Mapping[str, str]) -> None:
        self.check(round, marks)
        self._rounds[round] = dict(marks)
        if self._path:
            write_whole(self._path, json_bytes({"format": FORMAT, "rounds": self._rounds}), durable=True)
