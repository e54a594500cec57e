"""Fixed point in the ring 2^64, and three secret shares of it.

A client encodes its values times its share of the samples, so the parties only add. With 36 fractional bits, each
client's rounding is at most 2^-37, and that of 10,000 clients stays below 1e-7. The weights add up to 1, so values
below 2^26 keep the sum below 2^63.
"""

import ssl

import numba
import numpy as np

from ..core import limits
from ..core.errors import InputError
from ..settings.protocols import PROTOCOLS

PARTIES = 3
SCALE = 2.0**36
LARGEST = 2.0**26

Shares = tuple[np.ndarray, ...]


class UnshareableError(InputError):
    """A value does not fit the fixed point."""


def check_company(clients: int) -> None:
    if not 2 <= clients <= limits.CLIENTS:
        raise InputError(f"A secure mean takes 2 to {limits.CLIENTS:,} clients, not {clients:,}.")


@numba.njit(cache=True, nogil=True)
def _round(values: np.ndarray, factor: float, out: np.ndarray, less: Shares | None) -> int:
    """Count the values that do not fit."""
    unfit = 0
    for i in range(len(values)):
        value = np.float64(values[i])
        fits = abs(value) < LARGEST
        unfit += not fits
        out[i] = np.uint64(np.int64(np.rint(value * factor if fits else 0.0)))
        if less is not None:
            out[i] -= less[0][i] + less[1][i]
    return unfit


def encode(values: np.ndarray, weight: float, name: str, out: np.ndarray, less: Shares | None = None) -> None:
    """Write weight * values, which are flat floats, as ring elements; `less` two shares, if given."""
    unfit = _round(values, weight * SCALE, out, less)
    if unfit and not np.isfinite(values).all():
        raise UnshareableError(f"{name} holds NaN or infinity, which cannot be shared.")
    if unfit:
        raise UnshareableError(f"{name} holds {abs(values).max():.4g}; {LARGEST:,.0f} or more could overflow the sum.")


def split(values: np.ndarray, weight: float, name: str) -> Shares:
    """Three additive shares of the encoded values. Any two are uniformly random."""
    first, second = (np.frombuffer(ssl.RAND_bytes(8 * len(values)), np.uint64) for _ in range(2))
    third = np.empty(len(values), np.uint64)
    encode(values, weight, name, third, (first, second))
    return first, second, third


def deal(shares: Shares, protocol: str) -> list[Shares]:
    """What each party gets: its own share, and under replicated sharing the previous party's too."""
    count = 1 + PROTOCOLS[protocol].replicated
    return [tuple(shares[(party - i) % PARTIES] for i in range(count)) for party in range(PARTIES)]


def decode(total: np.ndarray) -> np.ndarray:
    return total.view(np.int64) / SCALE
