"""What the convolution kernels are told."""

from typing import NamedTuple

from ..gates import GATE, rectified
from ..launches import Pointer
from ..simd import LANES, VECTOR, Vector, broadcast, helper, integers, load, store

SQUARE = LANES * VECTOR
"""Bytes of the weights between two planes at one tap: a vector of output channels for each input channel."""


class Job(NamedTuple):
    """A convolution from a source image to a target image, or the gradient of its weights.

    For that gradient, the target holds the gradient of the convolution's output, and the weights are written.
    """

    batch: int
    source: Pointer
    source_planes: int
    source_height: int
    source_width: int
    target: Pointer
    target_planes: int
    target_height: int
    target_width: int

    widths: Pointer
    """For each source plane under each tap, how many of its lanes are channels and not padding."""
    weights: Pointer
    source_stride: int
    """Bytes from one source plane's weights to the next's. Those of a pair of planes are a square for each tap."""
    target_stride: int
    backwards: int
    """Whether the source is the layer's output, so that each square must be transposed."""

    tiles: int
    """How many pixels to compute, or with Winograd's method how many 4x4 tiles. It is a multiple of ROWS."""
    block: int
    """How many of them are worked on at once."""
    margin: int = 0
    """For Winograd's method: the zeros around the source."""
    # For the direct method: how many of the filter's taps are used and which, the source pixel that each reads for
    # each tile, and each tile's target pixel. A pixel of -1 lies outside the image.
    taps: int = 1
    tap_numbers: Pointer = None
    reads: Pointer = None
    writes: Pointer = None

    # The output is the sum, plus an offset for each channel, plus an addend for each pixel. If there is a weight, it
    # then becomes (output - mean) * inverse * weight + bias, and may be rectified.
    offset: Pointer = None
    addend: Pointer = None
    mean: Pointer = None
    inverse: Pointer = None
    weight: Pointer = None
    bias: Pointer = None
    gating: int = 0
    gates: Pointer = None


Output = tuple[int, int, int, int, Vector, Vector]


@helper
def output_of(job: Job, plane: int) -> Output:
    """What `write` needs to know about a target plane."""
    at = plane * VECTOR
    scale, shift = broadcast(1), load(job.offset + at) if job.offset else broadcast(0)
    if job.weight:
        scale = load(job.inverse + at) * load(job.weight + at)
        shift = (shift - load(job.mean + at)) * scale + load(job.bias + at)
    gates = job.gates + plane * job.batch * job.target_height * job.target_width * GATE
    addend = integers(job.addend)[plane] if job.addend else 0
    return integers(job.target)[plane], addend, job.gating, gates, scale, shift


@helper
def write(output: Output, pixel: int, total: Vector) -> None:
    plane, addend, gating, gates, scale, shift = output
    if addend:
        total += load(addend + pixel * VECTOR)
    store(plane + pixel * VECTOR, rectified(gating, gates + pixel * GATE, total * scale + shift, broadcast(0)))
