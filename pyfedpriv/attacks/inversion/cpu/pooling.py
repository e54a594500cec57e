"""The maxima of 2x2 windows, and their gradient. Ties go to the first pixel, as in torch."""

from typing import Any, NamedTuple

from .gates import GATE, choice
from .launches import Address, kernel, own_range
from .simd import VECTOR, broadcast, integers, load, shorts, store, where

CHOICES = 3  # Within the upper row, within the lower row, and between the rows.


class Job(NamedTuple):
    fine: Address
    coarse: Address
    planes: int
    height: int
    """Of the fine image, as is the width."""
    width: int
    gating: int
    gates: Address


@kernel(Job)
def pool(jobs: Any, share: int, shares: int, scratch: int) -> None:
    job = jobs[0]
    rows, columns, pitch = job.height // 2, job.width // 2, job.width * VECTOR
    for line in range(*own_range(job.planes * rows, share, shares)):
        plane, y = divmod(line, rows)
        fine, coarse = integers(job.fine)[plane] + 2 * y * pitch, integers(job.coarse)[plane] + y * columns * VECTOR
        for x in range(columns):
            at, gates = fine + 2 * x * VECTOR, job.gates + (line * columns + x) * CHOICES * GATE
            a, b, c, d = load(at), load(at + VECTOR), load(at + pitch), load(at + pitch + VECTOR)
            upper = where(choice(job.gating, gates, b, a), b, a)
            lower = where(choice(job.gating, gates + GATE, d, c), d, c)
            store(coarse + x * VECTOR, where(choice(job.gating, gates + 2 * GATE, lower, upper), lower, upper))


@kernel(Job)
def unpool(jobs: Any, share: int, shares: int, scratch: int) -> None:
    job, zero = jobs[0], broadcast(0)
    rows, columns, pitch = job.height // 2, job.width // 2, job.width * VECTOR
    for line in range(*own_range(job.planes * rows, share, shares)):
        plane, y = divmod(line, rows)
        fine, coarse = integers(job.fine)[plane] + 2 * y * pitch, integers(job.coarse)[plane] + y * columns * VECTOR
        for x in range(columns):
            bits, value = shorts(job.gates + (line * columns + x) * CHOICES * GATE), load(coarse + x * VECTOR)
            at, upper, lower = fine + 2 * x * VECTOR, where(bits[2], zero, value), where(bits[2], value, zero)
            store(at, where(bits[0], zero, upper))
            store(at + VECTOR, where(bits[0], upper, zero))
            store(at + pitch, where(bits[1], zero, lower))
            store(at + pitch + VECTOR, where(bits[1], lower, zero))
        # An odd side's last pixels lie in no window.
        if job.width % 2:
            store(fine + pitch - VECTOR, zero)
            store(fine + 2 * pitch - VECTOR, zero)
        for x in range(job.width if job.height % 2 and y == rows - 1 else 0):
            store(fine + 2 * pitch + x * VECTOR, zero)
