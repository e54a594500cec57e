"""What runs in a worker process, here or on a cluster. It needs nothing from the driver's disk."""

import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch

from ..core.devices import choose_device, repeatable
from ..core.errors import ComputationError, InputError
from ..core.plugins import describe
from .jobs import JOBS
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


def carry_out(device: str, threads: int, order: Order, shared: bytes | None, *contents: Any) -> Outcome:
    try:
        if (own := version("pyfedpriv")) != order.version:
            raise ComputationError(f"A worker has pyfedpriv {own}. Install {order.version} on every node.")
        torch.set_num_threads(threads)
        with ExitStack() as stack, redirect_stdout(sys.stderr), repeatable():
            inputs = {
                name: stack.enter_context(content.unpacked()) if isinstance(content, Packed) else content
                for name, content in zip(order.input_names, contents, strict=True)
            }
            job = JOBS[order.job]
            if order.sharing:
                return Outcome({SHARED: job.share(order.values, inputs, choose_device(device))})
            return Outcome(job.run(order.values, inputs, shared, choose_device(device)))
    except (InputError, ComputationError) as error:
        return Outcome({}, str(error))
    except (Exception, SystemExit) as error:
        return Outcome({}, describe(error))
