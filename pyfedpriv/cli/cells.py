"""`pyfedpriv cells`"""

from itertools import chain
from pathlib import Path
from typing import Any

import click

from ..core import limits
from ..core.errors import InputError
from . import display, options

_TILES = 100


def _shape(context: click.Context, option: click.Parameter, text: Any) -> tuple[int, int]:
    sides = [click.IntRange(8, limits.MASK_SIDE)(side, option, context) for side in text.lower().split("x", 1)]
    return sides[-1], sides[0]


@click.command()
@click.argument("library", type=options.PATH)
@click.option(
    "--layer",
    "layers",
    multiple=True,
    metavar="CLASS=LAYER/DATATYPE",
    help="A class to draw; repeat it for more. Layers with commas between make a label map. Without it, list the "
    "file's layers.",
)
@click.option("--boundary", metavar="LAYER/DATATYPE", help="Crop each cell to this layer, not to all its shapes.")
@click.option("--size", callback=_shape, default="64", metavar="PX", show_default=True, help="A side, or WIDTHxHEIGHT.")
@click.option(
    "--select",
    type=click.Choice(["paper", "all"]),
    default="paper",
    show_default=True,
    help="paper: the basic gates, and cells no larger than the median.",
)
@click.option(
    "--limit",
    type=click.IntRange(1, limits.MASKS_PER_CLASS),
    help=f"Most masks for each class.  [default: all cells, or {_TILES} tiles]",
)
@click.option(
    "--nm-per-pixel",
    type=click.FloatRange(min=0, min_open=True),
    metavar="NM",
    help="Draw tiles of abutted cells at this scale, as a microscope sees them, and not single stretched cells.",
)
@click.option("--out", type=options.PATH, metavar="DIR", help="The folder of priors to make or add to.")
@options.seed
@options.force
def cells(
    library: Path,
    layers: tuple[str, ...],
    boundary: str | None,
    size: tuple[int, int],
    select: str,
    limit: int | None,
    nm_per_pixel: float | None,
    out: Path | None,
    seed: int,
    force: bool,
) -> None:
    """Draw a GDS or OASIS cell library as a folder of masks for each class."""
    from ..core.seeds import stream
    from ..data.layouts import Layer, Library, one_row_high, paper_selection, parse_layer
    from ..data.masks import tiled
    from ..data.priors import add_priors, check_class_name

    classes: dict[str, list[Layer]] = {}
    for text in layers:
        name, equals, layer = (part.strip() for part in text.rpartition("="))
        if not equals:
            raise InputError(f"--layer {text} has no class name. Write it as in --layer metal=67/20.")
        if name in classes:
            raise InputError(f"--layer names the class {name} twice. Give each layer a class of its own.")
        check_class_name(name)
        classes[name] = list(map(parse_layer, layer.split(",")))
        if len(classes[name]) > (1 if nm_per_pixel else limits.LABELS):
            raise InputError(f"A tile shows one layer, and a label map at most {limits.LABELS}. Give {name} fewer.")
    outline = parse_layer(boundary) if boundary is not None else None
    if nm_per_pixel is not None and classes and outline is None:
        raise InputError("Tiles abut cells at their outlines. Give that layer as --boundary.")
    source = Library(library)
    if not classes:
        display.table(["layer", "cells", "shapes"], [(f"{a}/{b}", *n) for (a, b), n in source.layers().items()])
        display.note(f"{len(source.cells)} cells. Draw some layers with --layer CLASS=LAYER/DATATYPE --out DIR.")
        return
    if out is None:
        raise InputError("Give --out, the folder for the masks.")
    source.require([*chain(*classes.values()), *([outline] if outline else [])])
    boxes = source.boxes(outline)
    chosen = paper_selection(boxes) if select == "paper" and boxes else boxes
    count = min(len(chosen), limit or len(chosen)) if nm_per_pixel is None else limit or _TILES
    if count * len(classes) * size[0] * size[1] > limits.MASK_PIXELS:
        raise InputError(f"The masks would pass the limit of {limits.MASK_PIXELS:,} pixels. Lower --size or --limit.")
    if nm_per_pixel is None:
        drawn = {name: source.draw(layer, chosen, size, limit) for name, layer in classes.items()}
    else:
        chosen = one_row_high(chosen)
        drawn = {name: source.draw_to_scale(own[0], chosen, size[1], nm_per_pixel) for name, own in classes.items()}
    for name, result in drawn.items():
        if not result.masks:
            raise InputError(
                f"{library}: the class {name} would be empty, as none of the {len(chosen)} selected cells shows its "
                "layer. Try --select all, a larger --size, or another layer."
            )
    priors = {
        name: tiled(result.cells(size[1], nm_per_pixel), count, size, stream(seed, "tiles"))
        if nm_per_pixel
        else result.stacked()
        for name, result in drawn.items()
    }
    add_priors(priors, out, force=force)
    click.echo(f"{len(source.cells)} cells, {len(boxes)} with an outline, {len(chosen)} selected.")
    display.table(
        ["class", "cells" if nm_per_pixel else "masks", "dropped as empty", "dropped as identical"],
        [(name, len(result.masks), result.empty, result.identical) for name, result in drawn.items()],
    )
    click.echo(f"Wrote {count} tiles for each class to {out}" if nm_per_pixel else f"Wrote {out}")
