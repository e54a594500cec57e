"""Normalisation, a residual sum and the ReLU behind them, with a scale and shift for each copy.

A plane stays in cache throughout. A pool is the pictures that share their statistics: the batch, or a single one.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..images import Image
from ..operands import Address, NormGradients, NormOperands
from .gates import GATE, OPEN, RECORD, REPLAY, rectified
from .launches import Pointer, kernel, share_of
from .program import Program
from .simd import FLOAT, LANES, VECTOR, add_to_doubles, broadcast, doubles, floats, helper, integers, load, store

_RUN = 32  # Pixels summed in float32 before the sum moves to float64.
_SAMPLES = 8  # Pixels whose mean the squares are taken around, so that the variance does not cancel.
_SUMS = 4 * VECTOR  # Bytes of a plane's two sums in float64.


class _Job(NamedTuple):
    """y = (x - mean) * inverse * weight + bias + addend, rectified; or the gradients of all but the statistics."""

    planes: int
    batch: int
    pixels: int
    pool: int
    group: int
    span: int
    """The fewest planes that hold whole groups."""
    eps: Pointer
    mean: Pointer
    """A value for each pool and channel, as has the inverse deviation."""
    inverse: Pointer
    weight: Pointer
    bias: Pointer
    running_mean: Pointer
    running_variance: Pointer
    momentum: Pointer
    gating: int
    gates: Pointer
    slope: Pointer

    x: Pointer = None
    result: Pointer = None
    addend: Pointer = None
    moments: Pointer = None

    gradient: Pointer = None
    to_weight: Pointer = None
    to_bias: Pointer = None
    per_sample: int = 0
    # For a normalisation that is folded into a convolution, x is the output: the normalised value is
    # (x - bias) * unit. The offset is that convolution's own bias.
    unit: Pointer = None
    to_offset: Pointer = None


@helper
def _sum_index(channel: int) -> int:
    """Where a channel's first sum lies among the doubles. Its second is LANES further on."""
    return channel // LANES * 2 * LANES + channel % LANES


@helper
def _clear(sums: int, planes: int) -> None:
    for at in range(0, planes * _SUMS, VECTOR):
        store(sums + at, broadcast(0))


@helper
def _add_moments(job: _Job, plane: int, picture: int, sums: int, spare: int) -> None:
    """Add the sums of a picture's values and of their squares."""
    x, pivot = integers(job.x)[plane] + picture * job.pixels * VECTOR, broadcast(0)
    for sample in range(_SAMPLES):
        pivot += load(x + (2 * sample + 1) * job.pixels // (2 * _SAMPLES + 1) * VECTOR) * broadcast(1 / _SAMPLES)
    _clear(spare, 1)
    for first in range(0, job.pixels, _RUN):
        plain = squared = broadcast(0)
        for pixel in range(first, min(first + _RUN, job.pixels)):
            value = load(x + pixel * VECTOR) - pivot
            plain += value
            squared += value * value
        add_to_doubles(spare, plain)
        add_to_doubles(spare + _SUMS // 2, squared)
    store(spare + _SUMS, pivot)
    for lane in range(LANES):
        shift, total, squares = (
            np.float64(floats(spare + _SUMS)[lane]),
            doubles(spare)[lane],
            doubles(spare)[LANES + lane],
        )
        doubles(sums)[lane] += total + job.pixels * shift
        doubles(sums)[LANES + lane] += squares + shift * (2 * total + job.pixels * shift)
        if job.moments:
            at = (2 * picture * job.planes + plane) * LANES + lane
            floats(job.moments)[at] = shift + total / job.pixels
            floats(job.moments)[at + job.planes * LANES] = (squares - total * total / job.pixels) / job.pixels


@helper
def _take_statistics(job: _Job, pool: int, first: int, count: int, sums: int) -> None:
    """The mean and inverse deviation of a pool, in some planes."""
    means, inverses = floats(job.mean + pool * job.planes * VECTOR), floats(job.inverse + pool * job.planes * VECTOR)
    running_mean, running_variance, eps = floats(job.running_mean), floats(job.running_variance), floats(job.eps)[0]
    if not job.group:
        for channel in range(first * LANES, (first + count) * LANES):
            means[channel], inverses[channel] = running_mean[channel], 1 / math.sqrt(running_variance[channel] + eps)
        return
    _clear(sums, count)
    for k in range(count):
        for picture in range(pool * job.pool, (pool + 1) * job.pool):
            _add_moments(job, first + k, picture, sums + k * _SUMS, sums + count * _SUMS)
    values = job.group * job.pool * job.pixels
    for start in range(0, count * LANES, job.group):
        end, total, squares = min(start + job.group, count * LANES), 0.0, 0.0
        for channel in range(start, end):
            total += doubles(sums)[_sum_index(channel)]
            squares += doubles(sums)[_sum_index(channel) + LANES]
        mean = total / values
        variance = max(squares / values - mean * mean, 0.0)
        inverse = 1 / math.sqrt(variance + eps)
        for channel in range(first * LANES + start, first * LANES + end):
            means[channel], inverses[channel] = mean, inverse
            if job.momentum:
                momentum = floats(job.momentum)[0]
                running_mean[channel] += momentum * (mean - running_mean[channel])
                running_variance[channel] += momentum * (variance * values / (values - 1) - running_variance[channel])


@kernel(_Job)
def _normalise(jobs: Any, share: int, shares: int, sums: int) -> None:
    """Without an x it only takes the stored statistics."""
    job = jobs[0]
    pools, pixels, slope = job.batch // job.pool, job.pool * job.pixels, broadcast(floats(job.slope)[0])
    for part in range(*share_of(-(-job.planes // job.span) * pools, share, shares)):
        first, pool = part // pools * job.span, part % pools
        count = min(job.span, job.planes - first)
        _take_statistics(job, pool, first, count, sums)
        for plane in range(first, first + count if job.x else first):
            x, y, at = integers(job.x)[plane], integers(job.result)[plane], (pool * job.planes + plane) * VECTOR
            addend = integers(job.addend)[plane] if job.addend else 0
            centre, bias = load(job.mean + at), load(job.bias + plane * VECTOR)
            scale = load(job.inverse + at) * load(job.weight + plane * VECTOR)
            gates = job.gates + plane * job.batch * job.pixels * GATE
            for pixel in range(pool * pixels, (pool + 1) * pixels):
                value = (load(x + pixel * VECTOR) - centre) * scale + bias
                if addend:
                    value += load(addend + pixel * VECTOR)
                store(y + pixel * VECTOR, rectified(job.gating, gates + pixel * GATE, value, slope))


@helper
def _add_gradient_sums(job: _Job, plane: int, picture: int, sums: int, spare: int) -> None:
    """Add a picture's part of the gradients of a plane's bias and weight, to the sums and to the results."""
    statistics = (picture // job.pool * job.planes + plane) * VECTOR
    centre = load(job.bias + plane * VECTOR) if job.unit else load(job.mean + statistics)
    unit = floats(job.unit + plane * VECTOR if job.unit else job.inverse + statistics)
    g, x = integers(job.gradient)[plane], integers(job.x)[plane]
    gates, slope = job.gates + plane * job.batch * job.pixels * GATE, broadcast(floats(job.slope)[0])
    end = (picture + 1) * job.pixels
    _clear(spare, 1)
    for first in range(picture * job.pixels, end, _RUN):
        plain = weighted = broadcast(0)
        for pixel in range(first, min(first + _RUN, end)):
            value = rectified(job.gating, gates + pixel * GATE, load(g + pixel * VECTOR), slope)
            plain += value
            weighted += value * (load(x + pixel * VECTOR) - centre)
        add_to_doubles(spare, plain)
        add_to_doubles(spare + _SUMS // 2, weighted)
    of_bias, of_weight = spare + _SUMS, spare + _SUMS + VECTOR
    for lane in range(LANES):
        total, tilted = doubles(spare)[lane], doubles(spare)[LANES + lane] * unit[lane]
        doubles(sums)[lane] += total
        doubles(sums)[LANES + lane] += tilted
        floats(of_bias)[lane], floats(of_weight)[lane] = total, tilted
    scale = load(job.inverse + statistics) * load(job.weight + plane * VECTOR)
    at = (job.per_sample * picture * job.planes + plane) * VECTOR
    for result, part in (
        (job.to_bias, load(of_bias)),
        (job.to_weight, load(of_weight)),
        (job.to_offset, load(of_bias) * scale),
    ):
        if result:
            store(result + at, part if job.per_sample or picture == 0 else part + load(result + at))


@helper
def _write_input_gradient(job: _Job, plane: int, pool: int, shifts: int, tilts: int) -> None:
    g, result, at = integers(job.gradient)[plane], integers(job.result)[plane], (pool * job.planes + plane) * VECTOR
    x = integers(job.x)[plane] if job.group else 0
    addend = integers(job.addend)[plane] if job.addend else 0
    scale, mean = load(job.inverse + at) * load(job.weight + plane * VECTOR), load(job.mean + at)
    shift, tilt = load(shifts), load(tilts)
    gates, slope = job.gates + plane * job.batch * job.pixels * GATE, broadcast(floats(job.slope)[0])
    for pixel in range(pool * job.pool * job.pixels, (pool + 1) * job.pool * job.pixels):
        gated = rectified(job.gating, gates + pixel * GATE, load(g + pixel * VECTOR), slope)
        value = gated * scale
        if addend:
            store(addend + pixel * VECTOR, gated)
        if x:
            value = value - ((load(x + pixel * VECTOR) - mean) * tilt + shift)
        store(result + pixel * VECTOR, value)


@kernel(_Job)
def _differentiate(jobs: Any, share: int, shares: int, sums: int) -> None:
    """Without an x it takes no sums, and without a result nothing else. Here the addend's gradient is written."""
    job = jobs[0]
    shifts = sums + (job.span + 2) * _SUMS
    tilts = shifts + job.span * VECTOR
    for part in range(*share_of(-(-job.planes // job.span), share, shares)):
        first, count = part * job.span, min(job.span, job.planes - part * job.span)
        for pool in range(job.batch // job.pool):
            _clear(sums, count)
            for k in range(count if job.x else 0):
                for picture in range(pool * job.pool, (pool + 1) * job.pool):
                    _add_gradient_sums(job, first + k, picture, sums + k * _SUMS, sums + job.span * _SUMS)
            # The statistics depend on x too, which shifts and tilts its gradient.
            for start in range(0, count * LANES if job.group else 0, max(1, job.group)):
                end, plain, weighted = min(start + job.group, count * LANES), 0.0, 0.0
                for channel in range(start, end):
                    weight = floats(job.weight)[first * LANES + channel]
                    plain += doubles(sums)[_sum_index(channel)] * weight
                    weighted += doubles(sums)[_sum_index(channel) + LANES] * weight
                inverse = floats(job.inverse)[(pool * job.planes + first) * LANES + start]
                factor = np.float64(inverse) / (job.group * job.pool * job.pixels)
                for channel in range(start, end):
                    floats(shifts)[channel], floats(tilts)[channel] = plain * factor, weighted * factor * inverse
            for k in range(count if job.result else 0):
                _write_input_gradient(job, first + k, pool, shifts + k * VECTOR, tilts + k * VECTOR)


class Normalisation:
    """Adds one layer's passes to a program. Its ReLU follows the choices of `replayed`, if that is given."""

    def __init__(
        self, program: Program, like: Image, operands: NormOperands, replayed: "Normalisation | None" = None
    ) -> None:
        self._program = program
        pool = like.batch if operands.pooled or not operands.group else 1
        span = math.lcm(operands.group or 1, LANES) // LANES
        gating, gates = OPEN, None
        if operands.slope is not None:
            gating = REPLAY if replayed else RECORD
            shape = (program.copies, like.planes * like.batch * like.pixels)
            gates = replayed.job.gates if replayed else torch.zeros(shape, dtype=torch.int16)
        mean, inverse = (program.floats(program.copies, like.batch // pool * like.padded_channels) for _ in range(2))
        self.job: _Job = _Job(
            *(like.planes, like.batch, like.pixels, pool, operands.group, span, float(operands.eps), mean, inverse),
            *(operands.weight, operands.bias, operands.running_mean, operands.running_variance, operands.momentum),
            *(gating, gates, float(operands.slope or 0)),
        )
        self._scratch = (span + 2) * _SUMS + 2 * span * LANES * FLOAT

    def forward(self, x: Image, addend: Image | None = None, moments: Tensor | None = None) -> Image:
        """`moments` gets each picture's mean and variance, as (copies, batch, 2, padded channels)."""
        y = x.like()
        self._program.launch(
            _normalise, self.job._replace(x=x, result=y, addend=addend, moments=moments), self._scratch
        )
        return y

    def backward(
        self, x: Image, gradient: Image, results: NormGradients, to_x: Image | None, to_addend: Image | None = None
    ) -> None:
        """Write the gradients that have a place to go. The addend's needs one for x's too."""
        self._launch_backward(x, gradient, results, result=to_x, addend=to_addend)

    def take_stored_statistics(self) -> None:
        """In place of `forward`, where a convolution applies this layer to its output."""
        self._program.launch(_normalise, self.job, self._scratch)

    def backward_folded(
        self, y: Image, gradient: Image, results: NormGradients, to_x: Image, unit: Address, to_offset: Address
    ) -> None:
        """`backward` from the convolution's output. `unit` is 1 / weight, and the offset is the convolution's bias."""
        self._launch_backward(y, gradient, results, result=to_x, unit=unit, to_offset=to_offset)

    def _launch_backward(self, x: Image, gradient: Image, results: NormGradients, **fields: Any) -> None:
        job = self.job._replace(gating=self.job.gating and REPLAY, gradient=gradient, **fields)
        job = job._replace(to_weight=results.weight, to_bias=results.bias, per_sample=results.per_sample)
        takes_sums = job.group or any(result is not None for result in (job.to_weight, job.to_bias, job.to_offset))
        self._program.launch(_differentiate, job._replace(x=x if takes_sums else None), self._scratch)
