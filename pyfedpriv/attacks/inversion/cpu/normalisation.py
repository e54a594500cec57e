"""Normalisation and the ReLU behind it, with a scale and shift for each prior. A plane stays in cache throughout."""

import math
from typing import Any, NamedTuple

import numpy as np

from .gates import GATE, rectified
from .launches import Address, kernel, own_range
from .simd import (
    LANES,
    VECTOR,
    add_to_doubles,
    broadcast,
    doubles,
    floats,
    helper,
    integers,
    load,
    store,
)

_RUN = 32  # Pixels summed in float32 before the sum moves to float64.
_SAMPLES = 8  # Pixels whose mean the squares are taken around, so that the variance does not cancel.
_SUMS = 4 * VECTOR  # Bytes of a plane's two sums in float64.


class Job(NamedTuple):
    """y = (x - mean) * inverse * weight + bias, rectified; or the gradients of x, weight and bias."""

    x: Address
    result: Address
    planes: int
    pixels: int
    group: int
    """How many channels share their statistics. With 0, the statistics are given."""
    span: int
    """The fewest planes that hold whole groups."""
    eps: Address
    mean: Address
    inverse: Address
    weight: Address
    bias: Address
    gating: int
    gates: Address
    slope: Address

    gradient: Address = None
    to_weight: Address = None
    to_bias: Address = None
    # For a normalisation that is folded into a convolution, x is the output: the normalised value is
    # (x - centre) * unit. The offset is that convolution's own bias.
    centre: Address = None
    unit: Address = None
    to_offset: Address = None


def span(group: int) -> int:
    return math.lcm(group or 1, LANES) // LANES


def scratch_bytes(job: Job) -> int:
    return job.span * (_SUMS + 2 * VECTOR)


@helper
def _sum_index(channel: int) -> int:
    """Where a channel's first sum lies among the doubles. Its second is LANES further on."""
    return channel // LANES * 2 * LANES + channel % LANES


@helper
def _clear(sums: int) -> None:
    for at in range(0, _SUMS, VECTOR):
        store(sums + at, broadcast(0))


@helper
def _moments(x: int, pixels: int, sums: int, spare: int) -> None:
    """The sums of a plane's values and of their squares."""
    pivot = broadcast(0)
    for sample in range(_SAMPLES):
        pivot += load(x + (2 * sample + 1) * pixels // (2 * _SAMPLES + 1) * VECTOR) * broadcast(1 / _SAMPLES)
    _clear(sums)
    for first in range(0, pixels, _RUN):
        plain = squared = broadcast(0)
        for pixel in range(first, min(first + _RUN, pixels)):
            value = load(x + pixel * VECTOR) - pivot
            plain += value
            squared += value * value
        add_to_doubles(sums, plain)
        add_to_doubles(sums + _SUMS // 2, squared)
    store(spare, pivot)
    for lane in range(LANES):
        shift, total = np.float64(floats(spare)[lane]), doubles(sums)[lane]
        doubles(sums)[lane] = total + pixels * shift
        doubles(sums)[LANES + lane] += shift * (2 * total + pixels * shift)


@kernel(Job)
def normalise(jobs: Any, share: int, shares: int, sums: int) -> None:
    job = jobs[0]
    for part in range(*own_range(-(-job.planes // job.span), share, shares)):
        first, count = part * job.span, min(job.span, job.planes - part * job.span)
        if job.group:
            for k in range(count):
                _moments(integers(job.x)[first + k], job.pixels, sums + k * _SUMS, sums + count * _SUMS)
            for start in range(0, count * LANES, job.group):
                end, mean, square = min(start + job.group, count * LANES), 0.0, 0.0
                for channel in range(start, end):
                    mean += doubles(sums)[_sum_index(channel)] / (job.group * job.pixels)
                    square += doubles(sums)[_sum_index(channel) + LANES] / (job.group * job.pixels)
                inverse = 1 / math.sqrt(max(square - mean * mean, 0.0) + floats(job.eps)[0])
                for channel in range(first * LANES + start, first * LANES + end):
                    floats(job.mean)[channel], floats(job.inverse)[channel] = mean, inverse
        for plane in range(first, first + count):
            x, y, at = integers(job.x)[plane], integers(job.result)[plane], plane * VECTOR
            centre, scale, bias = (
                load(job.mean + at),
                load(job.inverse + at) * load(job.weight + at),
                load(job.bias + at),
            )
            gates, slope = job.gates + plane * job.pixels * GATE, broadcast(floats(job.slope)[0])
            for pixel in range(job.pixels):
                value = (load(x + pixel * VECTOR) - centre) * scale + bias
                store(y + pixel * VECTOR, rectified(job.gating, gates + pixel * GATE, value, slope))


@helper
def _gradient_sums(job: Job, plane: int, sums: int) -> None:
    """The gradients of a plane's bias and weight."""
    g, x, centre = integers(job.gradient)[plane], integers(job.x)[plane], load(job.centre + plane * VECTOR)
    gates, slope = job.gates + plane * job.pixels * GATE, broadcast(floats(job.slope)[0])
    _clear(sums)
    for first in range(0, job.pixels, _RUN):
        plain = weighted = broadcast(0)
        for pixel in range(first, min(first + _RUN, job.pixels)):
            value = rectified(job.gating, gates + pixel * GATE, load(g + pixel * VECTOR), slope)
            plain += value
            weighted += value * (load(x + pixel * VECTOR) - centre)
        add_to_doubles(sums, plain)
        add_to_doubles(sums + _SUMS // 2, weighted)
    for lane in range(LANES):
        channel = plane * LANES + lane
        doubles(sums)[LANES + lane] *= floats(job.unit)[channel]
        if job.to_bias:
            floats(job.to_bias)[channel] = doubles(sums)[lane]
        if job.to_weight:
            floats(job.to_weight)[channel] = doubles(sums)[LANES + lane]
        if job.to_offset:
            scale = floats(job.inverse)[channel] * floats(job.weight)[channel]
            floats(job.to_offset)[channel] = doubles(sums)[lane] * scale


@kernel(Job)
def differentiate(jobs: Any, share: int, shares: int, sums: int) -> None:
    """Without an x it takes no sums, and without a result nothing else."""
    job = jobs[0]
    shifts = sums + job.span * _SUMS
    tilts = shifts + job.span * VECTOR
    for part in range(*own_range(-(-job.planes // job.span), share, shares)):
        first, count = part * job.span, min(job.span, job.planes - part * job.span)
        for k in range(count if job.x else 0):
            _gradient_sums(job, first + k, sums + k * _SUMS)
        if job.group:  # The statistics depend on x too, which shifts and tilts its gradient.
            for start in range(0, count * LANES, job.group):
                end, plain, weighted = min(start + job.group, count * LANES), 0.0, 0.0
                inverse = floats(job.inverse)[first * LANES + start]
                for channel in range(start, end):
                    weight = floats(job.weight)[first * LANES + channel] / (job.group * job.pixels)
                    plain += doubles(sums)[_sum_index(channel)] * weight
                    weighted += doubles(sums)[_sum_index(channel) + LANES] * weight
                for channel in range(start, end):
                    floats(shifts)[channel], floats(tilts)[channel] = plain * inverse, weighted * inverse * inverse
        for k in range(count if job.result else 0):
            plane, at = first + k, (first + k) * VECTOR
            g, result = integers(job.gradient)[plane], integers(job.result)[plane]
            x = integers(job.x)[plane] if job.group else 0
            scale, mean = load(job.inverse + at) * load(job.weight + at), load(job.mean + at)
            shift, tilt = load(shifts + k * VECTOR), load(tilts + k * VECTOR)
            gates, slope = job.gates + plane * job.pixels * GATE, broadcast(floats(job.slope)[0])
            for pixel in range(job.pixels):
                value = rectified(job.gating, gates + pixel * GATE, load(g + pixel * VECTOR), slope) * scale
                if job.group:
                    value = value - ((load(x + pixel * VECTOR) - mean) * tilt + shift)
                store(result + pixel * VECTOR, value)
