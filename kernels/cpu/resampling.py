"""Resampling, in which each channel's rows and then its columns are mixed by a sparse matrix."""

from typing import Any, NamedTuple

from torch import Tensor

from ..geometry import sparse
from ..images import Image
from .launches import Pointer, kernel, share_of
from .program import Program
from .simd import VECTOR, broadcast, floats, integers, load, store


class _Job(NamedTuple):
    source: Pointer
    target: Pointer
    planes: int
    batch: int
    source_height: int
    source_width: int
    height: int
    width: int
    # For each axis: how many terms a target pixel has, their places in the source, and their weights.
    y_terms: int
    y_places: Pointer
    y_weights: Pointer
    x_terms: int
    x_places: Pointer
    x_weights: Pointer


@kernel(_Job)
def _resample(jobs: Any, share: int, shares: int, line: int) -> None:
    job = jobs[0]
    for part in range(*share_of(job.planes * job.batch * job.height, share, shares)):
        plane, target_row = divmod(part, job.batch * job.height)
        picture, y = divmod(target_row, job.height)
        for term in range(job.y_terms):
            row = picture * job.source_height + integers(job.y_places)[y * job.y_terms + term]
            source = integers(job.source)[plane] + row * job.source_width * VECTOR
            weight = broadcast(floats(job.y_weights)[y * job.y_terms + term])
            for at in range(0, job.source_width * VECTOR, VECTOR):
                store(line + at, load(source + at) * weight + (load(line + at) if term else broadcast(0)))
        target = integers(job.target)[plane] + target_row * job.width * VECTOR
        for x in range(job.width):
            total = broadcast(0)
            for term in range(x * job.x_terms, (x + 1) * job.x_terms):
                total += load(line + integers(job.x_places)[term] * VECTOR) * broadcast(floats(job.x_weights)[term])
            store(target + x * VECTOR, total)


def resample(program: Program, source: Image, vertical: Tensor, horizontal: Tensor) -> Image:
    """The image with `vertical @ channel @ horizontal.T` in place of each channel."""
    target = source.like((len(vertical), len(horizontal)))
    sizes = (source.planes, source.batch, *source.size, *target.size)
    job = _Job(source, target, *sizes, *sparse(vertical), *sparse(horizontal))
    program.launch(_resample, job, source.size[1] * VECTOR)
    return target
