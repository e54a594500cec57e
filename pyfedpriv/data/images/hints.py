"""`pixels.toml`, in which a user says what a folder's pixel values mean where the files leave it open."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...core import limits
from ...core.errors import InputError
from ...settings.files import read_toml, refuse_unknown
from .colours import COLOUR, IGNORED, colour_value, value_text

FILE = "pixels.toml"
_FILE_AS_SAVED = re.compile(r"pixels?\.toml(\.txt)?", re.IGNORECASE)  # Notepad adds .txt.
_KEYS = ("range", "labels", "ignore", "other", "data_bar")

_Table = dict[str, Any]


@dataclass(frozen=True)
class Hints:
    """What the `files` say together. Messages tell the user to edit or write `path`, which need not exist."""

    path: Path
    range: tuple[float, float] | None = None
    """The values of black and of white, in images of more than 8 bits."""
    labels: dict[float, int] = field(default_factory=dict)
    """The label of each grey, palette index or colour in the masks."""
    other: int | None = None
    """The label of every value that is not listed."""
    data_bar: int | None = None
    """The rows at the bottom of each image that are no part of the scan."""
    files: tuple[Path, ...] = ()
    table: _Table = field(default_factory=dict)

    def as_one_file(self) -> bytes:
        if len(self.files) == 1:
            return self.files[0].read_bytes()
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in self.table.items()).encode()


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and abs(value) < COLOUR


def _value(given: Any) -> float:
    if isinstance(given, str) and re.fullmatch("#[0-9a-fA-F]{6}", given):
        return colour_value(*bytes.fromhex(given[1:]))
    if not _is_number(given):
        raise InputError(f'{given!r} is no pixel value. Write a number, or a colour such as "#ff0000".')
    return float(given)


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _labels(table: _Table) -> dict[float, int]:
    """A label is a place in the list, and may have several values."""
    listed = table.get("labels")
    if not isinstance(listed, list) or not 0 < len(listed) <= limits.LABELS + 1:
        raise InputError(f"labels must list 1 to {limits.LABELS + 1} values, the background first: labels = [0, 255].")
    labels: dict[float, int] = {}
    for label, given in (*enumerate(listed), (IGNORED, table.get("ignore", []))):
        for value in map(_value, _as_list(given)):
            if labels.setdefault(value, label) != label:
                raise InputError(f"{value_text(value)} is listed twice. Keep one.")
    return labels


def _checked(table: _Table, files: list[Path]) -> Hints:
    ends, other, data_bar = table.get("range"), table.get("other"), table.get("data_bar")
    if ends is not None and not (
        isinstance(ends, list) and len(ends) == 2 and all(map(_is_number, ends)) and ends[0] < ends[1]
    ):
        raise InputError(f"range is {ends!r}. Give the values of black and white, as in range = [0, 4095].")
    if other is not None and (type(other) is not int or not 0 <= other <= limits.LABELS):
        raise InputError(f"other is {other!r}. Give a label from 0 to {limits.LABELS}, without quotes.")
    if data_bar is not None and (type(data_bar) is not int or data_bar < 0):
        raise InputError(f"data_bar is {data_bar!r}. Give its height in pixels, as in data_bar = 64.")
    labels = _labels(table) if table.keys() & {"labels", "ignore", "other"} else {}
    return Hints(files[-1], (ends[0], ends[1]) if ends else None, labels, other, data_bar, tuple(files), table)


def _merged(outer: _Table, inner: _Table) -> _Table:
    """The inner file wins, key by key. A value that it lists as a label is no longer ignored."""
    table = outer | inner
    if "labels" in inner and "ignore" in outer.keys() - inner.keys():
        listed = _labels(inner)
        table["ignore"] = [given for given in _as_list(outer["ignore"]) if _value(given) not in listed]
    return table


def _file_in(folder: Path) -> Path | None:
    files = sorted(path for path in folder.glob("[Pp][Ii][Xx]*") if _FILE_AS_SAVED.fullmatch(path.name))
    if len(files) > 1:
        raise InputError(f"{files[0]} and {files[1].name} both say what the pixels mean. Keep one.")
    return files[0] if files else None


def read_hints(folder: Path) -> Hints:
    """Merged from the folder above, where one file serves all classes, the folder, and its `images/` and `masks/`."""
    above = folder.absolute().parent if folder.name != ".." else folder.resolve().parent
    places = [above, folder, folder / "images", folder / "masks"]
    tables: dict[Path, _Table] = {}
    merged: _Table = {}
    for path in filter(None, map(_file_in, places)):
        try:
            tables[path] = read_toml(path)
            refuse_unknown(tables[path], _KEYS, "in it")
            merged = _merged(merged, tables[path])
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
    of_pairs = [table for path, table in tables.items() if path.parent in places[2:]]
    if len(of_pairs) == 2 and of_pairs[0] | of_pairs[1] != of_pairs[1] | of_pairs[0]:
        raise InputError(f"The {FILE} files in {places[2]} and {places[3]} disagree. Keep one, in {folder}.")
    try:
        return _checked(merged, list(tables)) if tables else Hints(folder / FILE)
    except InputError as error:
        raise InputError(f"{' with '.join(map(str, tables))}: {error}") from error


def refuse_unread(pictures: Iterable[Path], hints: Hints) -> None:
    """Refuse a file that lies with some of these pictures, or just above them, but is not among those `hints`."""
    read = {path.resolve() for path in hints.files}
    folders = {picture.parent for picture in pictures}
    for folder in sorted(folders | {folder.parent for folder in folders}):
        if (path := _file_in(folder)) and path.resolve() not in read:
            raise InputError(f"{path} would not be read, as all these images share one range. Move it to {hints.path}.")
