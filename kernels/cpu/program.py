"""A program on a CPU: a table of launches that runs on all threads without Python in between.

It is to a CPU what a CUDA graph is to a GPU. A plane of an image lies in one piece: a vector of its channels for each
pixel, row after row and picture after picture.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..images import Buffer, Image
from ..program import BaseProgram, Step
from . import launches
from .copying import copy_planes
from .launches import Kernel
from .simd import CACHE_LINE, FLOAT, LANES, follow_torch_threads, staggered


class Program(BaseProgram):
    lanes = LANES
    _copy_planes = staticmethod(copy_planes)
    folds = True

    def __init__(self, copies: int, device: torch.device) -> None:
        super().__init__(copies, device)
        self.seconds: defaultdict[tuple[str, str], float] | None = None
        """If it is set, each step's time is added to it under the step's label and stage."""
        self._scratch = CACHE_LINE
        self._kept: list[Any] = []  # Whatever the jobs point to.

    def floats(self, rows: int, count: int) -> Tensor:
        """It starts on a cache line. Unlike torch, NumPy asks the system for huge pages."""
        memory = np.empty(rows * count + CACHE_LINE // FLOAT, np.float32)
        start = -memory.ctypes.data % CACHE_LINE // FLOAT
        return torch.from_numpy(memory[start : start + rows * count]).view(rows, count).zero_()

    def launch(self, kernel: Kernel, job: Sequence[Any], scratch: int = 0) -> None:
        """Add a kernel that needs this many bytes of scratch memory.

        An image in the job becomes the address of a table of its planes' addresses. A tensor becomes its address if
        it has one axis, and else that of the copy's row. A float becomes the address of its value. A function is
        called when the program is linked, and gives any of these.
        """
        self._steps.append(Step(self.stage, self.label, kernel, job))
        self._scratch = max(self._scratch, scratch)

    def _arena(self, values: int) -> Tensor:
        return self.floats(self.copies, values)

    def _spaced(self, values: int) -> int:
        return staggered(values * FLOAT) // FLOAT

    def _shaped(self, memory: Tensor, buffer: Buffer) -> Tensor:
        return memory.unflatten(1, (buffer.planes, buffer.batch, buffer.height, buffer.width, LANES)).movedim(1, 4)

    def link(self) -> None:
        follow_torch_threads()
        self._allocate()
        self._scratches = self._rows(self.floats(torch.get_num_threads(), staggered(self._scratch) // FLOAT))
        self._kernels = np.zeros(len(self._steps), np.int64)
        self._jobs = np.zeros((len(self._steps), self.copies), np.int64)
        self._batches: defaultdict[str, list[range]] = defaultdict(list)
        for index, step in enumerate(self._steps):
            if isinstance(step.action, Kernel):
                job = np.empty((self.copies, len(step.fields)), np.int64)
                for column, value in enumerate(step.fields):
                    job[:, column] = self._integers(value)
                self._kernels[index] = step.action.address
                self._jobs[index] = self._rows(torch.from_numpy(job))
        # Neighbouring launches run as one batch.
        for (stage, _), group in groupby(range(len(self._steps)), self._batch_key):
            indices = list(group)
            self._batches[stage].append(range(indices[0], indices[-1] + 1))

    def _batch_key(self, index: int) -> tuple[str, int | None]:
        return self._steps[index].stage, None if self._kernels[index] else index

    def _rows(self, tensor: Tensor) -> np.ndarray:
        self._kept.append(tensor)
        return tensor.data_ptr() + tensor.stride(0) * tensor.element_size() * np.arange(len(tensor))

    def _planes(self, buffer: Buffer) -> np.ndarray:
        return self._rows(buffer.memory)[:, None] + buffer.memory.stride(4) * FLOAT * np.arange(buffer.planes)

    def _integers(self, value: Any) -> Any:
        if callable(value):
            value = value()
        if isinstance(value, float):
            value = torch.tensor([value], dtype=torch.float32)
        if isinstance(value, Image):
            value = torch.from_numpy(np.concatenate([self._planes(buffer) for buffer in value], 1))
        if isinstance(value, Tensor):
            return self._rows(value.contiguous()[None] if value.ndim == 1 else value)
        return value or 0

    def run(self, stage: str, copies: int) -> None:
        if copies > self.copies:
            raise ValueError(f"The program has room for {self.copies} copies, not {copies}.")
        for batch in self._batches[stage]:
            if self.seconds is None:
                self._run_steps(batch.start, batch.stop, copies)
                continue
            for index in batch:
                start = time.perf_counter()
                self._run_steps(index, index + 1, copies)
                self.seconds[self._steps[index].label, stage] += time.perf_counter() - start

    def _run_steps(self, first: int, end: int, copies: int) -> None:
        action = self._steps[first].action
        if isinstance(action, Kernel):
            launches.run(self._kernels[first:end], self._jobs[first:end], copies, self._scratches)
        else:
            action()
