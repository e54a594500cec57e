"""Kernels, and running a table of their launches on all threads without Python in between.

A kernel is a function `(job, share, shares, scratch)`. The job is a named tuple of integers that describes the work for
one copy. The kernel does one of `shares` parts of that work, and has the memory at `scratch` to itself. Kernels are
called by address, so each is compiled alone, and only when a model needs it.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import prange, types

from .simd import INTEGER, VECTOR_OPTIONS, helper, named_apart, operation, parallel, serial

Pointer = Any
"""A job's field that the kernel sees as an address, or as 0 for None. `Program.launch` says what can be given."""


class Kernel:
    def __init__(self, job: Any, function: Callable[..., None]) -> None:
        self._job = job
        self._function = named_apart(function)

    @cached_property
    def address(self) -> int:
        job = types.CPointer(types.NamedUniTuple(INTEGER, len(self._job._fields), self._job))
        signature = types.void(job, INTEGER, INTEGER, INTEGER)
        self._compiled = numba.cfunc(signature, cache=True, **VECTOR_OPTIONS)(self._function)
        return self._compiled.address


def kernel(job: type) -> Callable[[Callable[..., None]], Kernel]:
    """Declare a kernel for this class of jobs. Its first argument is a pointer to the job."""
    return partial(Kernel, job)


@helper
def share_of(count: int, share: int, shares: int) -> tuple[int, int]:
    """The start and the end of one share of `count` things."""
    return count * share // shares, count * (share + 1) // shares


@operation(types.void(*[INTEGER] * 5))
def _call(builder: Any, address: Any, *arguments: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [address.type] * len(arguments))
    builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)


@parallel
def _run(kernels: np.ndarray, jobs: np.ndarray, first: int, copies: int, shares: int, scratches: np.ndarray) -> None:
    for worker in prange(len(scratches)):
        for part in range(np.int64(worker), copies * shares, len(scratches)):
            for launch in range(len(kernels)):
                _call(kernels[launch], jobs[launch, first + part // shares], part % shares, shares, scratches[worker])


@serial
def _run_alone(kernels: np.ndarray, jobs: np.ndarray, copies: int, scratch: int) -> None:
    for copy in range(copies):
        for launch in range(len(kernels)):
            _call(kernels[launch], jobs[launch, copy], 0, 1, scratch)


def run(kernels: np.ndarray, jobs: np.ndarray, copies: int, scratches: np.ndarray) -> None:
    """Launch the kernels in order for the first copies, with a thread for each scratch. All arrays hold addresses.

    A thread takes a copy through all launches, which keeps its images in that thread's cache. Copies that are left
    over are shared among the threads, which must then wait for each other after every launch.
    """
    if len(scratches) == 1:
        _run_alone(kernels, jobs, copies, scratches[0])
        return
    rest = copies % len(scratches)
    shares = len(scratches) // rest if rest else 1
    whole = copies if shares == 1 else copies - rest
    if whole:
        _run(kernels, jobs, 0, whole, 1, scratches)
    if whole < copies:
        for launch in range(len(kernels)):
            _run(kernels[launch : launch + 1], jobs[launch : launch + 1], whole, rest, shares, scratches)
