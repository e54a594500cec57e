"""Fixed point in the ring 2^64, and three secret shares of it.

A client encodes its values times its share of the samples, so the parties only add. With 36 fractional bits, each
client's rounding is at most 2^-37, and that of 10,000 clients stays below 1e-7. The weights add up to 1, so values
below 2^26 keep the sum below 2^63.
"""

import ssl

import numba
import numpy as np

from ..errors import InputError

PARTIES = 3
SCALE = 2.0**36
LARGEST = 2.0**26
_CHUNK = 4096  # Values at a time, so that their random bytes never leave the cache.


@numba.njit(cache=True, nogil=True)
def _fill(values: np.ndarray, factor: float, random: np.ndarray, shares: np.ndarray, start: int) -> int:
    """Write two random shares, and the third that completes each encoded value. Count the values that do not fit."""
    count, unfit = len(values), 0
    a, b = random[:count], random[count:]
    first, second, third = shares[0, start:], shares[1, start:], shares[2, start:]
    for i in range(count):
        value = np.float64(values[i])
        fits = abs(value) < LARGEST
        unfit += not fits
        first[i], second[i] = a[i], b[i]
        third[i] = np.uint64(np.int64(np.rint(value * factor if fits else 0.0))) - a[i] - b[i]
    return unfit


def split(values: np.ndarray, weight: float, name: str) -> np.ndarray:
    """(3, entries): additive shares of weight * values, which are flat floats. Any two are uniformly random."""
    shares, unfit = np.empty((PARTIES, len(values)), np.uint64), 0
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        unfit += _fill(chunk, weight * SCALE, np.frombuffer(ssl.RAND_bytes(16 * len(chunk)), np.uint64), shares, start)
    if unfit and not np.isfinite(values).all():
        raise InputError(f"{name} holds NaN or infinity, which cannot be shared.")
    if unfit:
        raise InputError(f"{name} holds {abs(values).max():.4g}; {LARGEST:,.0f} or more could overflow the sum.")
    return shares


def deal(shares: np.ndarray, protocol: str) -> list[tuple[np.ndarray, ...]]:
    """What each party gets: its own share, and under replicated sharing the next party's too."""
    held = 2 if protocol == "replicated2k" else 1
    return [tuple(shares[(party + i) % PARTIES] for i in range(held)) for party in range(PARTIES)]


def decode(total: np.ndarray) -> np.ndarray:
    return total.view(np.int64) / SCALE
