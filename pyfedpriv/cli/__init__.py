"""The command line. Commands parse, call the library and print; they import torch only when they run.

- Results go to standard output, and progress to standard error.
- Bad input exits with 2 and a message, and a failed computation with 1. A gate exits with 3 if it trips, and with 4 if
  it cannot tell. `PYFEDPRIV_TRACEBACK=1` shows the traceback.
- `--force` replaces an earlier result of the same command, and nothing else. Your other files in the folder stay. An
  `--out` that would replace an input, another command's work or a file of yours is refused.
- An output appears whole or not at all, even after `kill -9`: the old folder and the new one are exchanged in one
  step. That needs Linux, a local disk, and an `--out` that is not the working folder and has no subfolder of yours.
  Otherwise the files move one by one, and if that is killed, the next command with that `--out` finishes it.
- `--seed` sets every random choice except secret shares and a real cover. Without it, `train` takes a defence's noise
  from the system. `--device` is `auto`, `cpu`, `cuda` or `cuda:N`.
- The first inversion on a machine compiles the CPU kernels, which are then cached. So does the first unmixing of a
  model or image that is not very small.
- A `FILE.py:FUNCTION` is code that runs with your rights, also where a sweep file names it. Nothing in a checkpoint, a
  run folder or a data set is ever run.

`--lr`, `--optimizer` and `--defense` are other spellings of `--rate`, `--optimiser` and `--defence`.
"""

import errno
import gc
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from ..core.errors import ComputationError, InputError
from ..core.plugins import describe
from .aggregate import aggregate
from .attack import attack, demo
from .cells import cells
from .cover import cover
from .defend import defend
from .labels import labels
from .mpc import mpc
from .records import records
from .recover import recover
from .simulate import simulate
from .sweep import sweep
from .train import train


class _BadInput(click.ClickException):
    exit_code = 2


@contextmanager
def _tidy_on_signals() -> Iterator[None]:
    """`kill` and a closed terminal act as Ctrl-C does, so that no partial output, key or share is left behind."""
    numbers = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


_BY_TASK = {
    "Start here": (demo, defend),
    "Audit an update": (attack, records, recover, labels),
    "Prepare data": (cells, cover, simulate),
    "Train together": (train, aggregate, mpc),
    "Experiment": (sweep,),
}


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for task, commands in _BY_TASK.items():
            with formatter.section(task):
                formatter.write_dl([(f"{command.name:9}", command.get_short_help_str(1000)) for command in commands])

    @_tidy_on_signals()
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("PYFEDPRIV_TRACEBACK"):
                raise
            if isinstance(error, InputError):
                raise _BadInput(str(error)) from error
            if isinstance(error, ComputationError):
                raise click.ClickException(str(error)) from error
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise click.ClickException("The disk is full. Earlier results are intact: make room.") from error
            raise click.ClickException(f"{describe(error)}. PYFEDPRIV_TRACEBACK=1 shows where.") from error


@click.group(
    cls=_Commands,
    commands=[command for commands in _BY_TASK.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="pyfedpriv")
def main() -> None:
    """What a federated model update gives away, and what stops it. Start with `pyfedpriv demo`."""
    # torch and its kin make a million objects that last. Searching them for garbage takes seconds.
    gc.set_threshold(50_000)
