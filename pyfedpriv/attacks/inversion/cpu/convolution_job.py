"""What the convolution kernels are told."""

from typing import NamedTuple

from .gates import GATE, rectified
from .launches import Address
from .simd import LANES, VECTOR, Vector, broadcast, helper, integers, load, store

SQUARE = LANES * VECTOR
"""Bytes of the weights between two planes at one tap: a vector of output channels for each input channel."""


class Job(NamedTuple):
    """A convolution from a source image to a target image, or the gradient of its weights.

    For that gradient, the target holds the gradient of the convolution's output, and the weights are written.
    """

    source: Address
    source_planes: int
    source_height: int
    source_width: int
    target: Address
    target_planes: int
    target_height: int
    target_width: int

    weights: Address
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
    tap_numbers: Address = None
    reads: Address = None
    writes: Address = None

    # If there is a weight, the output is (sum + offset - mean) * inverse * weight + bias, and may be rectified.
    offset: Address = None
    mean: Address = None
    inverse: Address = None
    weight: Address = None
    bias: Address = None
    gating: int = 0
    gates: Address = None


@helper
def output_of(job: Job, plane: int) -> tuple[int, int, int, Vector, Vector]:
    """What `write` needs to know about a target plane."""
    scale, shift, at = broadcast(1), broadcast(0), plane * VECTOR
    if job.weight:
        scale = load(job.inverse + at) * load(job.weight + at)
        shift = (load(job.offset + at) - load(job.mean + at)) * scale + load(job.bias + at)
    gates = job.gates + plane * job.target_height * job.target_width * GATE
    return integers(job.target)[plane], job.gating, gates, scale, shift


@helper
def write(output: tuple[int, int, int, Vector, Vector], pixel: int, total: Vector) -> None:
    plane, gating, gates, scale, shift = output
    store(plane + pixel * VECTOR, rectified(gating, gates + pixel * GATE, total * scale + shift, broadcast(0)))
