"""`pyfedpriv cells`"""

from pathlib import Path
from typing import Any

import click

from ..core import limits
from ..core.errors import InputError
from . import options
from .printing import display


def _shape(context: click.Context, option: click.Parameter, text: Any) -> tuple[int, int]:
    sides = [click.IntRange(8, limits.MASK_SIDE)(side, option, context) for side in text.lower().split("x", 1)]
    return sides[-1], sides[0]


@click.command()
@click.argument("layouts", type=options.PATH, nargs=-1, required=True)
@click.option("--design", is_flag=True, help="Draw pieces of placed designs as they lie. It needs --nm-per-pixel.")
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
    help="Most masks for each class, and with --design for each design.  [default: all cells, or 100 tiles or pieces]",
)
@click.option(
    "--nm-per-pixel",
    type=click.FloatRange(min=0, min_open=True),
    metavar="NM",
    help="Draw tiles of abutted cells at this scale, as a microscope sees them, and not single stretched cells. "
    "With --design, the scale of the pieces.",
)
@click.option("--out", type=options.PATH, metavar="DIR", help="The folder of priors to make or add to.")
@options.seed
@options.force
def cells(
    layouts: tuple[Path, ...],
    design: bool,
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
    """Draw cell libraries or placed designs as a folder of masks for each class.

    LAYOUTS are GDS or OASIS files, gzipped or not, or folders of them. Without --design they are one library.
    """
    from ..chips.layout.drawing import Request, draw, list_layers, parse_classes
    from ..chips.layout.files import layers_text, parse_layer
    from ..chips.priors import add_priors
    from ..core.output.written import SHEET
    from ..report.contact_sheet import contact_sheet

    outline = parse_layer(boundary) if boundary is not None else None
    if not layers:
        listed, count = list_layers(layouts, design, display.warn)
        display.table(
            ["layer", "cells", "shapes"], [(layers_text([layer]), *figures) for layer, figures in listed.items()]
        )
        display.note(f"{count} cells. Draw some layers with --layer CLASS=LAYER/DATATYPE --out DIR.")
        return
    request = Request(parse_classes(layers), size, design, outline, select, limit, nm_per_pixel, seed)
    if out is None:
        raise InputError("Give --out, the folder for the masks.")
    drawing = draw(layouts, request, display.warn)
    add_priors(
        drawing.priors, out, nm_per_pixel=nm_per_pixel, sheet=contact_sheet(drawing.priors, request), force=force
    )
    click.echo(drawing.summary)
    display.table(
        ["class", drawing.kind, "dropped as empty", "dropped as identical"],
        [(name, len(masks.masks), masks.empty, masks.identical) for name, masks in drawing.drawn.items()],
    )
    first = next(iter(drawing.priors.values()))
    click.echo(f"Wrote {len(first)} tiles for each class to {out}" if nm_per_pixel and not design else f"Wrote {out}")
    click.echo(f"Check the layers on the contact sheet: {out / SHEET}")
