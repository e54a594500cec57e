"""`pyfedpriv aggregate`"""

from pathlib import Path
from typing import Any

import click

from ..core.errors import InputError
from ..settings import Secure
from . import options
from .printing import display


def _counts(samples: str | None, files: int) -> list[int]:
    counts = ["1"] * files if samples is None else samples.replace(",", " ").split()
    if len(counts) != files or not all(count.isdecimal() and int(count) for count in counts):
        raise InputError(f"--samples needs {files} whole numbers above 0, one for each checkpoint, as in 50,120,80.")
    return list(map(int, counts))


@click.command(cls=options.Command, settings=[Secure()], first="--out --samples --backend")
@click.argument("checkpoints", type=options.PATH, nargs=-1, required=True)
@click.option("--samples", metavar="N,N,...", help="Each client's sample count, which weighs it.  [default: equal]")
@click.option("--out", type=options.PATH, metavar="FILE", required=True, help="The safetensors file to write.")
@options.force
def aggregate(checkpoints: tuple[Path, ...], samples: str | None, out: Path, force: bool, **values: Any) -> None:
    """Average checkpoints through secret shares."""
    weights, settings = _counts(samples, len(checkpoints)), Secure().updated(options.given(values))
    settings.require_company(len(checkpoints), "The number of checkpoints")
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file name, such as mean.safetensors.")
    if out.exists() and not force:
        raise InputError(f"{out} exists. Give another --out, or --force to replace it.")

    from ..core.output.folders import write_whole
    from ..core.update import checkpoint_bytes
    from ..mpc.backends import NOTICES, secure_mean
    from ..mpc.checkpoints import mean_of_files

    with secure_mean(settings) as mean:
        display.warn(*settings.warnings(len(checkpoints)))
        write_whole(out, checkpoint_bytes(mean_of_files(checkpoints, weights, mean)))
    click.echo(NOTICES[settings.backend])
    click.echo(f"Wrote the mean of {len(checkpoints)} checkpoints to {out}")
