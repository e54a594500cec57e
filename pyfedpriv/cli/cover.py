"""`pyfedpriv cover`"""

from pathlib import Path

import click

from ..core.errors import InputError
from ..defences.cover.step import GIVES_AWAY
from . import options
from .printing import display


@click.command()
@click.option("--client", type=options.PATH, metavar="DIR", required=True, help="Your pairs, in images/ and masks/.")
@options.priors
@options.out()
@click.option(
    "--keep",
    type=click.Choice(list(GIVES_AWAY), case_sensitive=False),
    default="imaging",
    show_default=True,
    help="Keep at most how your images look, or also your layouts, among the public ones.",
)
@click.option(
    "--count",
    type=click.IntRange(min=2),
    metavar="N",
    help="Pairs to write.  [default: as many as you have; with --keep layouts, that for each class]",
)
@click.option(
    "--size",
    type=click.IntRange(8, 8192),
    metavar="PX",
    help="Their side, to which images and priors are cut.  [default: that of the priors]",
)
@options.force
def cover(client: Path, folder: Path, out: Path, keep: str, count: int | None, size: int | None, force: bool) -> None:
    """Write data to train on in place of your own, so that your updates do not tell which class you hold.

    Its masks come from all classes of the priors, and its images from a public family of microscopes. The random
    numbers are your secret, so there is no seed. Make it once, and use it in every round.
    """
    for flag, source in (("--client", client), ("--priors", folder)):
        if out.resolve().is_relative_to(source.resolve()):
            raise InputError(f"{out} would become a part of {flag} {source}. Give an --out beside it.")

    from ..chips.holdings import read_holding
    from ..chips.masks import read_priors
    from ..data.images.files import size_text
    from ..report.cover import write_cover

    priors = read_priors(folder, size)
    shape = (size, size) if size else next(iter(priors.values())).shape
    holding = read_holding(client, shape)
    with display.showing_progress() as progress:
        result = write_cover(holding, priors, out, keep=keep, count=count, size=size, force=force, progress=progress)
    display.warn(*result["warnings"])
    if left_out := result["own_priors_left_out"]:
        click.echo(f"Left out {left_out:,} priors that are your own layouts, or come from the same designs.")
    click.echo(
        f"Wrote {result['covered']:,} pairs of {size_text(shape)} pixels to {out}, in equal parts of "
        f"{', '.join(priors)}. They keep {result['own_layouts_kept']:,} of your {result['own_pairs']:,} layouts, and "
        "all their images are drawn. pixels.toml lists the masks' values"
        f"{', and private/preview.png shows some of them below real ones' * result['fitted_to_real_images']}.\n"
        f"Train on them alone, in every round. Afterwards, train the last model on your own pairs, and never send it. "
        f"{result['gives_away']}\n"
        f"To audit such a round, give 'pyfedpriv attack' the flag --defence cover:keep={keep}."
    )
