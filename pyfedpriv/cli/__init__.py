"""The command line. Commands parse, call the library and print; they import torch only when they run."""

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


class _Commands(click.Group):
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
    commands=[demo, cells, simulate, attack, records, recover, cover, defend, sweep, train, labels, aggregate, mpc],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="pyfedpriv")
def main() -> None:
    """What a federated model update gives away, and what stops it. Start with `pyfedpriv demo`."""
    # torch and its kin make a million objects that last. Searching them for garbage takes seconds.
    gc.set_threshold(50_000)
