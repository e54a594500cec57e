"""`pyfedpriv aggregate`"""

from functools import partial
from pathlib import Path

import click

from ..errors import InputError
from ..settings import PROTOCOLS
from . import display, options


def _counts(samples: str | None, files: int) -> list[int]:
    counts = ["1"] * files if samples is None else samples.replace(",", " ").split()
    if len(counts) != files or not all(count.isdecimal() and int(count) for count in counts):
        raise InputError(f"--samples needs {files} whole numbers above 0, one for each checkpoint, as in 50,120,80.")
    return list(map(int, counts))


@click.command()
@click.argument("checkpoints", type=options.PATH, nargs=-1, required=True)
@click.option("--samples", metavar="N,N,...", help="Each client's sample count, which weighs it.  [default: equal]")
@click.option("--backend", type=click.Choice(["local"]), default="local", show_default=True, expose_value=False)
@click.option("--protocol", type=click.Choice(PROTOCOLS, case_sensitive=False), default=PROTOCOLS[0], show_default=True)
@click.option("--out", type=options.PATH, metavar="FILE", required=True, help="The safetensors file to write.")
@options.force
def aggregate(checkpoints: tuple[Path, ...], samples: str | None, protocol: str, out: Path, force: bool) -> None:
    """Average safetensors checkpoints through secret shares."""
    weights = _counts(samples, len(checkpoints))
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file name, such as mean.safetensors.")
    if out.exists() and not force:
        raise InputError(f"{out} exists. Give another --out, or --force to replace it.")

    from ..mpc.checkpoints import mean_of_files
    from ..mpc.local import NOTICE, local_mean
    from ..outputs import write_whole
    from ..update import checkpoint_bytes

    write_whole(out, checkpoint_bytes(mean_of_files(checkpoints, weights, partial(local_mean, protocol=protocol))))
    if len(checkpoints) == 2:
        display.note("Warning: A mean over two clients tells each of them the other's values.")
    click.echo(NOTICE)
    click.echo(f"Wrote the mean of {len(checkpoints)} checkpoints to {out}")
