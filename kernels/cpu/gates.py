"""ReLU's and max-pool's choices, as a bit for each value. `engine/switches.py` says why they are replayed."""

from .simd import Vector, broadcast, greater, helper, shorts, where

# What a kernel does about a ReLU: there is none, it notes where the input is positive, or it follows those notes.
OPEN, RECORD, REPLAY = range(3)
GATE = 2  # Bytes for the bits of one vector.


@helper
def choice(gating: int, address: int, first: Vector, second: Vector) -> int:
    """The lanes in which the first vector is the greater, or was when the choice was recorded at this address."""
    if gating == REPLAY:
        return int(shorts(address)[0])
    bits = greater(first, second)
    shorts(address)[0] = bits
    return bits


@helper
def rectified(gating: int, address: int, value: Vector, slope: Vector) -> Vector:
    if gating == OPEN:
        return value
    return where(choice(gating, address, value, broadcast(0)), value, value * slope)
