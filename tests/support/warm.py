"""Processes that start from one which has imported torch and pyfedpriv, and so save some seconds each."""

import multiprocessing
import multiprocessing.util
import os

from pyfedpriv.sweep.executors import _start_worker

multiprocessing.util.get_temp_dir()  # Now, before tests move it somewhere too long for a socket's path.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "opacus",
        "pyfedpriv.cli",
        "pyfedpriv.sweep.executors",
        *(f"pyfedpriv.deployment.{role}" for role in ("clients.builtin", "coordination.coordinator")),
    ]
)


def start_worker(environment, *arguments):
    """A sweep's worker, with the environment that a spawned one would have."""
    os.environ.clear()
    os.environ.update(environment)
    _start_worker(*arguments)
