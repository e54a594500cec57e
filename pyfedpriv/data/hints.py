"""`pixels.toml`, in which a user says what a folder's pixel values mean where the files leave it open."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core import limits
from ..core.errors import InputError
from ..settings.files import read_toml, refuse_unknown
from .colours import COLOUR, IGNORED, colour_value, value_text

FILE = "pixels.toml"


@dataclass(frozen=True)
class Hints:
    """What the file at `path` says. It need not exist: messages then tell the user to write it."""

    path: Path
    range: tuple[float, float] | None = None
    """The values of black and of white, in images of more than 8 bits."""
    labels: dict[float, int] = field(default_factory=dict)
    """The label of each grey, palette index or colour in the masks."""
    other: int | None = None
    """The label of every value that is not listed."""


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and abs(value) < COLOUR


def _value(given: Any) -> float:
    if isinstance(given, str) and re.fullmatch("#[0-9a-fA-F]{6}", given):
        return colour_value(*bytes.fromhex(given[1:]))
    if not _is_number(given):
        raise InputError(f'{given!r} is no pixel value. Write a number, or a colour such as "#ff0000".')
    return float(given)


def _labels(table: dict[str, Any]) -> dict[float, int]:
    """A label is a place in the list, and may have several values."""
    listed = table.get("labels")
    if not isinstance(listed, list) or not 0 < len(listed) <= limits.LABELS + 1:
        raise InputError(f"labels must list 1 to {limits.LABELS + 1} values, the background first: labels = [0, 255].")
    labels: dict[float, int] = {}
    for label, given in (*enumerate(listed), (IGNORED, table.get("ignore", []))):
        for value in map(_value, given if isinstance(given, list) else [given]):
            if labels.setdefault(value, label) != label:
                raise InputError(f"{value_text(value)} is listed twice. Keep one.")
    return labels


def _hints(path: Path) -> Hints:
    table = read_toml(path)
    refuse_unknown(table, ("range", "labels", "ignore", "other"), "in it")
    ends, other = table.get("range"), table.get("other")
    if ends is not None and not (
        isinstance(ends, list) and len(ends) == 2 and all(map(_is_number, ends)) and ends[0] < ends[1]
    ):
        raise InputError(f"range is {ends!r}. Give the values of black and white, as in range = [0, 4095].")
    if other is not None and (type(other) is not int or not 0 <= other <= limits.LABELS):
        raise InputError(f"other is {other!r}. Give a label from 0 to {limits.LABELS}, without quotes.")
    return Hints(path, (ends[0], ends[1]) if ends else None, _labels(table) if table.keys() - {"range"} else {}, other)


def read_hints(folder: Path) -> Hints:
    """From the folder, or else from the one above it, where one file serves all classes or clients."""
    above = folder.absolute().parent if folder.name != ".." else folder.resolve().parent
    for path in (folder / FILE, above / FILE):
        if path.exists():
            try:
                return _hints(path)
            except InputError as error:
                raise InputError(f"{path}: {error}") from error
    return Hints(folder / FILE)
