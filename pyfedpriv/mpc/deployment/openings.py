"""Whose inputs each mean was opened over.

Two means of one round that differ by a client give that client's update away. So its clients are written down before
the parties are asked to open it, and from then on the round can be repeated only with exactly those.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...outputs import json_bytes, read_versioned, write_whole
from ...update import listing
from .lobby import Member

FORMAT = 1


def _entry(member: Member) -> dict[str, Any]:
    return {"samples": member.samples, "mark": member.mark}


class Openings:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._rounds: dict[str, dict[str, Any]] = read_versioned(path, FORMAT)["rounds"] if path.exists() else {}

    def allowed(self, round: int, members: Sequence[Member]) -> list[Member]:
        """Those of the members that the round may be opened over. Raises ConnectionError if one is missing."""
        if (fixed := self._rounds.get(str(round))) is None:
            return list(members)
        same = [member for member in members if fixed.get(member.name) == _entry(member)]
        if missing := sorted(fixed.keys() - {member.name for member in same}):
            raise ConnectionError(
                f"its mean may have been opened already, and a second one would give a client away, so "
                f"{listing(missing)} must come back with the same data"
            )
        return same

    def record(self, round: int, members: Sequence[Member]) -> None:
        self._rounds[str(round)] = {member.name: _entry(member) for member in members}
        write_whole(self._path, json_bytes({"format": FORMAT, "rounds": self._rounds}), durable=True)
