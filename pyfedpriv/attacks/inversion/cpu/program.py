"""A fixed sequence of kernel launches and Python calls, with all of its memory laid out in advance.

It is to a CPU what a CUDA graph is to a GPU. Running it allocates nothing, so it meets no page faults, and a buffer
takes over the memory of the last one that fell out of use, which is still in the cache.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import launches
from .images import Buffer, Image
from .launches import Kernel
from .simd import CACHE_LINE, FLOAT, LANES, staggered


class _Step(NamedTuple):
    stage: str
    label: str
    action: Kernel | Callable[[], Any]
    fields: Sequence[Any]


def zeros(rows: int, floats: int) -> Tensor:
    """A matrix that starts on a cache line. Unlike torch, NumPy asks the system for huge pages."""
    memory = np.empty(rows * floats + CACHE_LINE // FLOAT, np.float32)
    start = -memory.ctypes.data % CACHE_LINE // FLOAT
    return torch.from_numpy(memory[start : start + rows * floats]).view(rows, floats).zero_()


class Program:
    """Add steps, `link` once, and then `run` its stages, in the order in which they were added."""

    def __init__(self, priors: int) -> None:
        self.priors = priors
        self.stage = self.label = ""
        """What the steps that are added next belong to."""
        self.seconds: defaultdict[tuple[str, str], float] | None = None
        """If it is set, each step's time is added to it under the step's label and stage."""
        self._steps: list[_Step] = []
        self._scratch = CACHE_LINE
        self._kept: list[Any] = []  # Whatever the jobs point to.

    def launch(self, kernel: Kernel, job: Sequence[Any], scratch: int = 0) -> None:
        """Add a kernel that needs this many bytes of scratch memory.

        An image in the job becomes the address of a table of its planes' addresses. A tensor becomes its address if
        it has one axis, and else that of the prior's row. A float becomes the address of its value. A function is
        called when the program is linked, and gives any of these.
        """
        self._steps.append(_Step(self.stage, self.label, kernel, job))
        self._scratch = max(self._scratch, scratch)

    def call(self, function: Callable[[], Any], *images: Image) -> None:
        """Add a Python call that reads or writes these images."""
        self._steps.append(_Step(self.stage, self.label, function, images))

    def link(self) -> None:
        self._allocate()
        self._scratches = self._rows(zeros(torch.get_num_threads(), staggered(self._scratch) // FLOAT))
        self._kernels = np.zeros(len(self._steps), np.int64)
        self._jobs = np.zeros((len(self._steps), self.priors), np.int64)
        self._batches: defaultdict[str, list[range]] = defaultdict(list)
        for index, step in enumerate(self._steps):
            if isinstance(step.action, Kernel):
                job = np.empty((self.priors, len(step.fields)), np.int64)
                for column, value in enumerate(step.fields):
                    job[:, column] = self._integers(value)
                self._kernels[index], self._jobs[index] = step.action.address, self._rows(torch.from_numpy(job))
        # Neighbouring launches run as one batch.
        for (stage, _), group in groupby(range(len(self._steps)), self._batch_key):
            indices = list(group)
            self._batches[stage].append(range(indices[0], indices[-1] + 1))

    def _batch_key(self, index: int) -> tuple[str, int | None]:
        return self._steps[index].stage, None if self._kernels[index] else index

    def _allocate(self) -> None:
        uses = [
            [buffer for field in step.fields if isinstance(field, Image) for buffer in field] for step in self._steps
        ]
        last = {buffer: index for index, used in enumerate(uses) for buffer in used}
        free: defaultdict[int, list[int]] = defaultdict(list)
        starts: dict[Buffer, int] = {}
        end = 0
        for index, used in enumerate(uses):
            for buffer in used:
                if buffer not in starts and free[buffer.bytes]:
                    starts[buffer] = free[buffer.bytes].pop()
                elif buffer not in starts:
                    starts[buffer], end = end, end + staggered(buffer.bytes)
            for buffer in dict.fromkeys(used):
                if last[buffer] == index:
                    free[buffer.bytes].append(starts[buffer])
        arena = zeros(self.priors, staggered(end) // FLOAT)
        for buffer, start in starts.items():
            memory = arena[:, start // FLOAT : (start + buffer.bytes) // FLOAT]
            buffer.memory = memory.unflatten(1, (-1, buffer.height, buffer.width, LANES))

    def _rows(self, tensor: Tensor) -> np.ndarray:
        self._kept.append(tensor)
        return tensor.data_ptr() + tensor.stride(0) * tensor.element_size() * np.arange(len(tensor))

    def _integers(self, value: Any) -> Any:
        if callable(value):
            value = value()
        if isinstance(value, float):
            value = torch.tensor([value], dtype=torch.float32)
        if isinstance(value, Image):
            tables = [self._rows(b.memory)[:, None] + np.arange(0, b.bytes, b.bytes // b.planes) for b in value]
            value = torch.from_numpy(np.concatenate(tables, 1))
        if isinstance(value, Tensor):
            return self._rows(value.contiguous()[None] if value.ndim == 1 else value)
        return value or 0

    def run(self, stage: str, priors: int) -> None:
        """Run a stage. Kernels work on the first priors alone."""
        if priors > self.priors:
            raise ValueError(f"The program has room for {self.priors} priors, not {priors}.")
        for batch in self._batches[stage]:
            if self.seconds is None:
                self._run_steps(batch.start, batch.stop, priors)
                continue
            for index in batch:
                start = time.perf_counter()
                self._run_steps(index, index + 1, priors)
                self.seconds[self._steps[index].label, stage] += time.perf_counter() - start

    def _run_steps(self, first: int, end: int, priors: int) -> None:
        action = self._steps[first].action
        if isinstance(action, Kernel):
            launches.run(self._kernels[first:end], self._jobs[first:end], priors, self._scratches)
        else:
            action()
