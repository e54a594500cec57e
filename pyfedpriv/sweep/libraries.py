"""The `[[cells]]` of a sweep file, which draw its priors from cell libraries where their folder is missing."""

from pathlib import Path
from typing import Any

from ..chips.layout.drawing import Request, draw, parse_classes
from ..chips.layout.files import parse_layer
from ..chips.priors import add_priors
from ..core import limits
from ..core.errors import InputError
from ..settings.files import refuse_unknown
from .jobs.base import Reader

_TEXTS = ("priors", "library", "boundary")


def _request(table: dict[str, Any]) -> Request:
    refuse_unknown(table, (*_TEXTS, "layers", "size"), "in [[cells]]")
    layers, size = table.get("layers"), table.get("size", 64)
    if not all(isinstance(table.get(key), str) for key in _TEXTS):
        raise InputError(f"[[cells]] needs each of {', '.join(_TEXTS)}, in quotes.")
    if not layers or not isinstance(layers, list) or not all(isinstance(layer, str) for layer in layers):
        raise InputError('[[cells]] needs its layers as a list, as in layers = ["metal=67/20"].')
    if type(size) is not int or not 8 <= size <= limits.MASK_SIDE:
        raise InputError(f"size in [[cells]] must be a whole number from 8 to {limits.MASK_SIDE}, not {size!r}.")
    return Request(parse_classes(layers), (size, size), boundary=parse_layer(table["boundary"]))


def draw_missing_priors(tables: list[dict[str, Any]], reader: Reader, scratch: Path) -> dict[Path, Path]:
    """Draw into `scratch`, as the data's own folder may be read-only. Returns where each missing folder was drawn."""
    drawn: dict[Path, Path] = {}
    for table, request in [(table, _request(table)) for table in tables]:
        if not (wanted := reader.path("priors", table["priors"])).exists():
            drawing = draw([reader.path("library", table["library"])], request, lambda warning: None)
            add_priors(drawing.priors, drawn.setdefault(wanted, scratch / str(len(drawn))))
    return drawn
