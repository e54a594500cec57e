"""The maxima of 2x2 windows, and their gradient. Ties go to the first pixel, as in torch."""

from typing import Any, NamedTuple

import torch

from ..images import Image
from .gates import GATE, RECORD, REPLAY, choice
from .launches import Pointer, kernel, share_of
from .program import Program
from .simd import VECTOR, broadcast, helper, integers, load, shorts, store, where

_CHOICES = 3  # Within the upper row, within the lower row, and between the rows.


class _Job(NamedTuple):
    fine: Pointer
    coarse: Pointer
    planes: int
    batch: int
    height: int
    """Of the fine image, as is the width."""
    width: int
    gating: int
    gates: Pointer


@helper
def _rows_of(job: _Job, line: int) -> tuple[int, int]:
    """The addresses of a coarse row, counted through all planes and pictures, and of the first fine row above it."""
    plane, row = divmod(line, job.batch * (job.height // 2))
    picture, y = divmod(row, job.height // 2)
    fine = integers(job.fine)[plane] + (picture * job.height + 2 * y) * job.width * VECTOR
    return fine, integers(job.coarse)[plane] + row * (job.width // 2) * VECTOR


@kernel(_Job)
def _pool(jobs: Any, share: int, shares: int, scratch: int) -> None:
    job = jobs[0]
    rows, columns, pitch = job.height // 2, job.width // 2, job.width * VECTOR
    for line in range(*share_of(job.planes * job.batch * rows, share, shares)):
        fine, coarse = _rows_of(job, line)
        for x in range(columns):
            at, gates = fine + 2 * x * VECTOR, job.gates + (line * columns + x) * _CHOICES * GATE
            a, b, c, d = load(at), load(at + VECTOR), load(at + pitch), load(at + pitch + VECTOR)
            upper = where(choice(job.gating, gates, b, a), b, a)
            lower = where(choice(job.gating, gates + GATE, d, c), d, c)
            store(coarse + x * VECTOR, where(choice(job.gating, gates + 2 * GATE, lower, upper), lower, upper))


@kernel(_Job)
def _unpool(jobs: Any, share: int, shares: int, scratch: int) -> None:
    job, zero = jobs[0], broadcast(0)
    rows, columns, pitch = job.height // 2, job.width // 2, job.width * VECTOR
    for line in range(*share_of(job.planes * job.batch * rows, share, shares)):
        fine, coarse = _rows_of(job, line)
        for x in range(columns):
            bits, value = shorts(job.gates + (line * columns + x) * _CHOICES * GATE), load(coarse + x * VECTOR)
            at, upper, lower = fine + 2 * x * VECTOR, where(bits[2], zero, value), where(bits[2], value, zero)
            store(at, where(bits[0], zero, upper))
            store(at + VECTOR, where(bits[0], upper, zero))
            store(at + pitch, where(bits[1], zero, lower))
            store(at + pitch + VECTOR, where(bits[1], lower, zero))
        # An odd side's last pixels lie in no window.
        if job.width % 2:
            store(fine + pitch - VECTOR, zero)
            store(fine + 2 * pitch - VECTOR, zero)
        for x in range(job.width if job.height % 2 and line % rows == rows - 1 else 0):
            store(fine + 2 * pitch + x * VECTOR, zero)


class Pooling:
    """Adds one layer's passes to a program. It follows the choices of `replayed`, if that is given."""

    def __init__(self, program: Program, x: Image, replayed: "Pooling | None" = None) -> None:
        self._program, self._x = program, x
        self._y = x.like((x.size[0] // 2, x.size[1] // 2))
        shape = (program.copies, _CHOICES * x.planes * x.batch * self._y.pixels)
        gates = replayed._job.gates if replayed else torch.zeros(shape, dtype=torch.int16)
        self._job: _Job = _Job(x, self._y, x.planes, x.batch, *x.size, REPLAY if replayed else RECORD, gates)

    def forward(self) -> Image:
        self._program.launch(_pool, self._job)
        return self._y

    def backward(self, gradient: Image) -> Image:
        result = self._x.like()
        self._program.launch(_unpool, self._job._replace(fine=result, coarse=gradient))
        return result
