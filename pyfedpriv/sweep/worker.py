"""What runs in a worker process, here or on a cluster. It needs nothing from the driver's disk."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch

from ..core.devices import choose_device, repeatable
from ..core.errors import ComputationError, InputError
from ..core.plugins import describe
from .jobs import JOBS
from .jobs.base import with_unpacked_defence
from .packing import Packed

SHARED = "shared"


@dataclass(frozen=True)
class Order:
    """A point, or with `sharing` the work that it has in common with others."""

    job: str
    values: dict[str, Any]
    input_names: tuple[str, ...]
    sharing: bool
    version: str


@dataclass(frozen=True)
class Outcome:
    files: dict[str, bytes]
    error: str | None = None


def run_order(device: torch.device, order: Order, shared: bytes | None, contents: Sequence[Any]) -> Outcome:
    with ExitStack() as stack, redirect_stdout(sys.stderr), repeatable():
        inputs = {
            name: stack.enter_context(content.unpacked()) if isinstance(content, Packed) else content
            for name, content in zip(order.input_names, contents, strict=True)
        }
        job = JOBS[order.job]
        values = with_unpacked_defence(order.values, inputs)
        if order.sharing:
            return Outcome({SHARED: job.share(values, inputs, device)})
        return Outcome(job.run(values, inputs, shared, device))


def carry_out(device: str, threads: int, order: Order, shared: bytes | None, *contents: Any) -> Outcome:
    """Run an order in a worker. An error comes back as text, so that the other points go on."""
    try:
        if (installed := version("pyfedpriv")) != order.version:
            raise ComputationError(f"A worker has pyfedpriv {installed}. Install {order.version} on every node.")
        torch.set_num_threads(threads)
        return run_order(choose_device(device), order, shared, contents)
    except (InputError, ComputationError) as error:
        return Outcome({}, str(error))
    except (Exception, SystemExit) as error:
        return Outcome({}, describe(error))
