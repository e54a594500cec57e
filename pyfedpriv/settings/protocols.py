"""MP-SPDZ's protocols, and the ways of giving input that are sound under each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Protocol:
    binary: str
    replicated: bool
    share_bits: int
    inputs: dict[str, str]
    """For `shares` and `masks`, the method in `csrc/masks.hpp`. The first is the default."""


PROTOCOLS = {
    "replicated2k": Protocol("replicated-ring-party.x", True, 64, {"shares": "replicated", "masks": "mask"}),
    "semi2k": Protocol("semi2k-party.x", False, 64, {"shares": "additive", "masks": "mask"}),
    # Not triples: modulo 2^64, a cheating party passes their check as often as every other time.
    "psreplicated2k": Protocol("ps-rep-ring-party.x", True, 64, {"shares": "replicated", "masks": "pair"}),
    # Not shares: a client does not know the key that authenticates them.
    "spdz2k": Protocol("spdz2k-party.x", False, 128, {"masks": "triple"}),
}
