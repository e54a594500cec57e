"""Finding and reading GDS and OASIS files."""

import gzip
import os
import re
import tempfile
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import gdstk
import numpy as np

from ...core import limits
from ...core.errors import InputError

Layer = tuple[int, int]
"""A layer's number and its datatype."""

LayerCounts = dict[Layer, tuple[int, int]]
"""For each layer, how many cells draw on it and how many shapes they draw."""

_FILE_NAME = re.compile(r".*\.(gds|gds2|gdsii|oas|oasis)(\.gz)?", re.IGNORECASE)
_GDS_HEADER = b"\x00\x06\x00\x02"
_OASIS_MAGIC = b"%SEMI-OASIS\r\n"
_OASIS_END = 256
_FARTHEST = 1e9  # Micrometres.
_KLAYOUT_NOTES = "$$$CONTEXT_INFO$$$"  # A cell in which KLayout notes where other cells came from.


def parse_layer(text: str) -> Layer:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:/\s*(\d{1,9})\s*)?", text)
    if not match:
        raise InputError(f"{text!r} is not a layer. Write LAYER/DATATYPE, as in 67/20.")
    return int(match[1]), int(match[2] or 0)


def layers_text(layers: Iterable[Layer]) -> str:
    return ", ".join(f"{number}/{datatype}" for number, datatype in layers)


def count_layers(cells: Iterable[gdstk.Cell]) -> LayerCounts:
    users: Counter[Layer] = Counter()
    shapes: Counter[Layer] = Counter()
    for cell in cells:
        in_cell: Counter[Layer] = Counter()
        for polygon in cell.polygons:
            in_cell[polygon.layer, polygon.datatype] += polygon.repetition.size or 1
        for path in cell.paths:
            in_cell[path.layers[0], path.datatypes[0]] += path.repetition.size or 1
        shapes.update(in_cell)
        users.update(in_cell.keys())
    return {layer: (users[layer], shapes[layer]) for layer in sorted(shapes)}


def require_layers(source: str, wanted: Iterable[Layer], present: Iterable[Layer]) -> None:
    present = sorted(present)
    if missing := [layer for layer in wanted if layer not in present]:
        raise InputError(
            f"{source} has no shapes on layer {layers_text(missing)}. Choose from: {layers_text(present)}."
        )


def find_layouts(paths: Sequence[Path]) -> list[Path]:
    """Each file once. A folder stands for the layout files in it, at any depth."""
    files = []
    for path in paths:
        if path.is_dir():
            layouts = [file for file in sorted(path.rglob("*")) if _FILE_NAME.fullmatch(file.name) and file.is_file()]
            layouts = [
                file for file in layouts if not any(part.startswith(".") for part in file.relative_to(path).parts)
            ]
            if not layouts:
                raise InputError(f"{path} holds no .gds or .oas files, gzipped or not. Name the layout files.")
            files += layouts
        elif path.is_file():
            files.append(path)
        else:
            raise InputError(f"{path} is not a file. Give the path of a GDS or OASIS file, or of a folder of them.")
    return list({file.resolve(): file for file in files}.values())


def read_layout(path: Path, *, design: bool = False) -> dict[str, gdstk.Cell]:
    """A file's cells by name, each after the cells that it uses. Lengths are in micrometres."""
    cells = {cell.name: cell for cell in _read(path, design)}
    if not cells:
        raise InputError(f"{path} holds no cells. Export it again with its cells.")
    uses = {name: sorted({reference.cell_name for reference in cells[name].references}) for name in sorted(cells)}
    for name, used in uses.items():
        if missing := [child for child in used if child not in cells]:
            raise InputError(f"{path}: {name} uses {missing[0]}, which the file lacks. Export all its cells.")
    try:
        return {name: cells[name] for name in TopologicalSorter(uses).static_order()}
    except CycleError as error:
        raise InputError(f"{path}: {error.args[1][0]} contains itself. Repair that reference.") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """gdstk reports each fault twice more: as a warning, and on the C library's standard error."""
    kept = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere, warnings.catch_warnings(action="ignore"):
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def _most_bytes(design: bool) -> int:
    return limits.DESIGN_BYTES if design else limits.LAYOUT_BYTES


def _read(path: Path, design: bool) -> list[gdstk.Cell]:
    if path.suffix.lower() != ".gz":
        return _read_unpacked(path, path, design)
    with tempfile.TemporaryDirectory() as folder:
        try:
            with gzip.open(path) as packed, Path(folder, "layout").open("wb") as file:
                while file.tell() <= _most_bytes(design) and file.write(packed.read(2**24)):
                    pass
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} is truncated, or is not gzipped. Copy it again, or drop its .gz.") from error
        return _read_unpacked(Path(folder, "layout"), path, design)


def _read_unpacked(path: Path, source: Path, design: bool) -> list[gdstk.Cell]:
    if path.stat().st_size > _most_bytes(design):
        way_out = "Export a part of it, or fewer layers." if design else "If it is a placed design, give --design."
        raise InputError(f"{source} is past the limit of {_most_bytes(design):,} bytes. {way_out}")
    broken = InputError(f"{source} is truncated, or is not a GDS or OASIS file. Copy or export it again.")
    with path.open("rb") as file:
        start = file.read(len(_OASIS_MAGIC))
        file.seek(max(0, path.stat().st_size - _OASIS_END))
        end = file.read()
    oasis = start == _OASIS_MAGIC
    # gdstk can crash on an OASIS file that lacks its END record, and takes any other file's bytes for lengths.
    if not (_is_oasis_end(end) if oasis else start.startswith(_GDS_HEADER)):
        raise broken
    try:
        with _quietly():
            library = (gdstk.read_oas if oasis else gdstk.read_gds)(path, unit=1e-6)
    except (OSError, RuntimeError) as error:
        raise broken from error
    cells = [cell for cell in library.cells if isinstance(cell, gdstk.Cell) and cell.name != _KLAYOUT_NOTES]
    for cell in cells if oasis else ():
        if _has_wrapped_offsets(cell):
            raise InputError(
                f"{source} is damaged: {cell.name} has shapes more than a kilometre away, as when a negative offset is "
                "written where OASIS allows none. Export it again, as GDS or with another program."
            )
    return cells


def _has_wrapped_offsets(cell: gdstk.Cell) -> bool:
    """OASIS stores most offsets of a repetition without a sign. A negative one is then read as about 2^64 units."""
    elements: list[Any] = [*cell.polygons, *cell.paths, *cell.references]
    repetitions = (repetition for element in elements if (repetition := element.repetition).size)
    for repetition in repetitions:
        lengths = (getattr(repetition, name) for name in ("spacing", "v1", "v2", "offsets", "x_offsets", "y_offsets"))
        if any(values is not None and np.abs(values).max(initial=0) > _FARTHEST for values in lengths):
            return True
    return False


def _is_oasis_end(record: bytes) -> bool:
    """Record 2, mostly padding, closed by validation scheme 0, or by scheme 1 or 2 and a four-byte signature."""
    closed = len(record) == _OASIS_END and record[0] == 2 and (record[-1] == 0 or record[-5] in (1, 2))
    return closed and max(Counter(record).values()) >= _OASIS_END // 2
