"""From layout files to classes of masks: single cells, tiles of cells, or pieces of placed designs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ...core import limits
from ...core.errors import InputError
from ...core.progress import Log
from ...core.seeds import stream
from ...data.candidates import Priors
from ..priors import check_class_name
from .designs import designs_in
from .files import Layer, LayerCounts, count_layers, find_layouts, parse_layer, read_layout, require_layers
from .hierarchy import Hierarchy, LayerIndex
from .layouts import Drawn, Library, one_row_high, paper_selection
from .tiled import tiled

_COUNT = 100  # Of tiles, or of one design's pieces, when no limit is given.


@dataclass(frozen=True)
class Request:
    """What to draw: the layers of each class, at a shape of (rows, columns). The rest are the flags of `cells`."""

    classes: dict[str, list[Layer]]
    shape: tuple[int, int]
    design: bool = False
    boundary: Layer | None = None
    select: str = "paper"
    limit: int | None = None
    nm_per_pixel: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        tiles = self.nm_per_pixel is not None and not self.design
        for name, layers in self.classes.items():
            check_class_name(name)
            if len(layers) > (1 if tiles else limits.LABELS):
                raise InputError(f"A tile shows one layer, and a label map at most {limits.LABELS}. Give {name} fewer.")
        if tiles and self.boundary is None:
            raise InputError(
                "Tiles abut cells at their outlines. Give that layer as --boundary, or --design for a placed design."
            )
        if self.design and not 0 < (self.nm_per_pixel or 0) < float("inf"):
            raise InputError("--design draws to scale. Give the width of a pixel, as in --nm-per-pixel 100.")


@dataclass(frozen=True)
class Drawing:
    """The masks of each class, with a sentence on their sources and a count of what was kept and dropped."""

    priors: Priors
    summary: str
    kind: str  # What `drawn` counts: masks, pieces, or the cells that tiles are laid from.
    drawn: dict[str, Drawn]


def parse_classes(texts: Sequence[str]) -> dict[str, list[Layer]]:
    """Each text is a class with its layers, as in metal=67/20 or both=65/20,67/20."""
    classes = {}
    for text in texts:
        name, equals, layers = (part.strip() for part in text.rpartition("="))
        if not equals:
            raise InputError(f"--layer {text} has no class name. Write it as in --layer metal=67/20.")
        if name in classes:
            raise InputError(f"--layer names the class {name} twice. Give each layer a class of its own.")
        classes[name] = list(map(parse_layer, layers.split(",")))
    return classes


def list_layers(paths: Sequence[Path], design: bool, warn: Log) -> tuple[LayerCounts, int]:
    """The layers of some files or folders, and the number of their cells."""
    if design:
        cells = [cell for path in find_layouts(paths) for cell in read_layout(path, design=True).values()]
    else:
        cells = list(_library(paths, warn).cells.values())
    return count_layers(cells), len(cells)


def draw(paths: Sequence[Path], request: Request, warn: Log) -> Drawing:
    """Draw some files or folders. They are one library together, or with `design` each top cell is a design."""
    return _draw_designs(paths, request, warn) if request.design else _draw_library(_library(paths, warn), request)


def _source(paths: Sequence[Path]) -> str:
    return str(paths[0]) if len(paths) == 1 else f"{paths[0]} (with {len(paths) - 1} more)"


def _library(paths: Sequence[Path], warn: Log) -> Library:
    library = Library(find_layouts(paths), _source(paths))
    for path in library.designs:
        warn(
            f"{path} looks like a placed design. Give --design to draw pieces of it as it lies: without that flag, "
            "the cells in it are drawn as a library, with no placement or routing."
        )
    return library


def _require_room(count: int, request: Request) -> None:
    if count * len(request.classes) * request.shape[0] * request.shape[1] > limits.MASK_PIXELS:
        raise InputError(f"The masks would pass the limit of {limits.MASK_PIXELS:,} pixels. Lower --size or --limit.")
    if count > limits.MASKS_PER_CLASS:
        raise InputError(f"The masks would pass the limit of {limits.MASKS_PER_CLASS:,} a class. Lower --limit.")


def _draw_library(library: Library, request: Request) -> Drawing:
    classes, shape, limit, scale = request.classes, request.shape, request.limit, request.nm_per_pixel
    wanted = [*chain(*classes.values()), *([request.boundary] if request.boundary else [])]
    require_layers(library.source, wanted, count_layers(library.cells.values()))
    boxes = library.boxes(request.boundary)
    chosen = paper_selection(boxes) if request.select == "paper" and boxes else boxes
    count = min(len(chosen), limit or len(chosen)) if scale is None else limit or _COUNT
    _require_room(count, request)
    if scale is None:
        drawn = {name: library.draw(layers, chosen, shape, limit) for name, layers in classes.items()}
    else:
        chosen = one_row_high(chosen)
        drawn = {name: library.draw_to_scale(layers[0], chosen, shape[1], scale) for name, layers in classes.items()}
    for name, masks in drawn.items():
        if not masks.masks:
            raise InputError(
                f"{library.source}: the class {name} would be empty, as none of the {len(chosen)} selected cells shows "
                "its layer. Try --select all, a larger --size, or another layer."
            )
    summary = f"{len(library.cells)} cells, {len(boxes)} with an outline, {len(chosen)} selected."
    if scale is None:
        return Drawing({name: layer_masks.stacked() for name, layer_masks in drawn.items()}, summary, "masks", drawn)
    priors: Priors = {
        name: tiled(layer_masks.cells(shape[1], scale), count, shape, stream(request.seed, "tiles"))
        for name, layer_masks in drawn.items()
    }
    return Drawing(priors, summary, "cells", drawn)


def _draw_designs(paths: Sequence[Path], request: Request, warn: Log) -> Drawing:
    assert request.nm_per_pixel is not None
    if request.boundary is not None:
        warn("--boundary has no effect with --design, whose pieces ignore the outlines of cells.")
    files, count = find_layouts(paths), request.limit or _COUNT
    drawn = {name: Drawn() for name in request.classes}
    present: set[Layer] = set()
    windows: dict[str, int] = {}
    for path in files:  # One at a time, so that memory holds one file.
        hierarchy = Hierarchy(path, read_layout(path, design=True))
        present |= hierarchy.layers()
        if path == files[-1]:
            require_layers(_source(paths), chain(*request.classes.values()), present)
        designs = designs_in(hierarchy, request.shape, request.nm_per_pixel)
        if small := len(hierarchy.tops) - len(designs):
            warn(f"{path}: {small} of its {len(hierarchy.tops)} top cells gave nothing, being smaller than a piece.")
        designs = [design for design in designs if design.name not in windows]
        windows |= {design.name: design.columns * design.rows for design in designs}
        _require_room(sum(min(count, available) for available in windows.values()), request)
        for name, layers in request.classes.items():
            indices = [LayerIndex(hierarchy, layer) for layer in layers]
            for design in designs:
                masks, gave_up = design.draw(indices, count, request.seed)
                if gave_up or len(masks.masks) < (request.limit or 1):
                    cause = "a long run of others was" if gave_up else "any others are"
                    warn(
                        f"{path}: {design.cell} gave {len(masks.masks)} pieces of {name}. It has room for "
                        f"{windows[design.name]:,}, and {cause} blank or repeated."
                    )
                drawn[name].masks |= masks.masks
                drawn[name].empty += masks.empty
                drawn[name].identical += masks.identical
    for name, masks in drawn.items():
        if not masks.masks:
            raise InputError(
                f"{_source(paths)}: the class {name} would be empty, as its layer covers half of no pixel in the "
                "pieces tried. Lower --nm-per-pixel, or try another layer."
            )
    height, width = (side * request.nm_per_pixel / 1000 for side in request.shape)
    summary = (
        f"{len(windows)} design{'s' * (len(windows) > 1)}, with room for {sum(windows.values()):,} pieces of "
        f"{width:g} by {height:g} micrometres."
    )
    return Drawing({name: layer_masks.stacked() for name, layer_masks in drawn.items()}, summary, "pieces", drawn)
