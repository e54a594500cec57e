"""Sums of images, and resampling, in which each channel's rows and then its columns are mixed by a sparse matrix."""

from typing import Any, NamedTuple

from torch import Tensor

from .images import Image
from .launches import Address, kernel, own_range
from .program import Program
from .simd import VECTOR, broadcast, floats, integers, load, store


class _Sum(NamedTuple):
    first: Address
    second: Address
    result: Address
    planes: int
    pixels: int


@kernel(_Sum)
def _add(jobs: Any, share: int, shares: int, scratch: int) -> None:
    job = jobs[0]
    for plane in range(job.planes):
        first, second, result = integers(job.first)[plane], integers(job.second)[plane], integers(job.result)[plane]
        for pixel in range(*own_range(job.pixels, share, shares)):
            store(result + pixel * VECTOR, load(first + pixel * VECTOR) + load(second + pixel * VECTOR))


def add(program: Program, first: Image, second: Image) -> Image:
    """The sum of two images whose channels lie alike."""
    result = first.like()
    program.launch(_add, _Sum(first, second, result, first.planes, first.pixels))
    return result


class _Resampling(NamedTuple):
    source: Address
    target: Address
    planes: int
    source_width: int
    height: int
    width: int
    # For each axis: how many terms a target pixel has, their places in the source, and their weights.
    y_terms: int
    y_places: Address
    y_weights: Address
    x_terms: int
    x_places: Address
    x_weights: Address


@kernel(_Resampling)
def _resample(jobs: Any, share: int, shares: int, line: int) -> None:
    job = jobs[0]
    for part in range(*own_range(job.planes * job.height, share, shares)):
        plane, y = divmod(part, job.height)
        for term in range(job.y_terms):
            row = integers(job.y_places)[y * job.y_terms + term]
            source = integers(job.source)[plane] + row * job.source_width * VECTOR
            weight = broadcast(floats(job.y_weights)[y * job.y_terms + term])
            for at in range(0, job.source_width * VECTOR, VECTOR):
                store(line + at, load(source + at) * weight + (load(line + at) if term else broadcast(0)))
        target = integers(job.target)[plane] + y * job.width * VECTOR
        for x in range(job.width):
            total = broadcast(0)
            for term in range(x * job.x_terms, (x + 1) * job.x_terms):
                total += load(line + integers(job.x_places)[term] * VECTOR) * broadcast(floats(job.x_weights)[term])
            store(target + x * VECTOR, total)


def _sparse(matrix: Tensor) -> tuple[int, Tensor, Tensor]:
    terms = int(matrix.count_nonzero(1).max())
    places = matrix.abs().topk(terms).indices
    return terms, places.flatten(), matrix.gather(1, places).flatten()


def resample(program: Program, source: Image, vertical: Tensor, horizontal: Tensor) -> Image:
    """The image with `vertical @ channel @ horizontal.T` in place of each channel."""
    target = source.like((len(vertical), len(horizontal)))
    matrices = (*_sparse(vertical), *_sparse(horizontal))
    job = _Resampling(source, target, source.planes, source.size[1], len(vertical), len(horizontal), *matrices)
    program.launch(_resample, job, source.size[1] * VECTOR)
    return target
