"""What `mean.mpc` is compiled with."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..._core import Input
from ...core import limits
from ...core.errors import InputError
from ...settings import Secure
from ...settings.protocols import PROTOCOLS

SOURCE = Path(__file__).with_name("mean.mpc")
VERSION = 3
_CHUNK = 2**14  # Values in a frame: enough to hide the program's overhead, and few enough to stay in the cache.
_MOST_CHUNKS = 128  # The program grows with their number, and so does the time to compile it.


@dataclass(frozen=True)
class Program:
    protocol: str
    method: Input
    chunk: int
    chunks: int
    min_clients: int
    keeps: bool = False
    """Whether the parties can store an input and use it again. No deployed program can."""
    pooled: bool = False
    """Whether each party's server adds the clients' shares, and gives the party only their sum to open."""

    @classmethod
    def fitting(cls, settings: Secure, length: int, keeps: bool = False) -> "Program":
        """The program for vectors of up to that length, in equal chunks so that little is padding."""
        if not 1 <= length <= limits.SHARED_VALUES:
            raise InputError(f"MP-SPDZ's parties take 1 to {limits.SHARED_VALUES:,} values, not {length:,}.")
        chunks = min(-(-length // _CHUNK), _MOST_CHUNKS)
        method = getattr(Input, settings.method())
        return cls(settings.protocol, method, -(-length // chunks), chunks, settings.min_clients, keeps)

    @classmethod
    def deployed(cls, settings: Secure, length: int) -> "Program":
        """The program of a deployment. It is pooled, unless clients need masks, which only the parties can make."""
        program = cls.fitting(settings, length)
        if program.method not in (Input.additive, Input.replicated):
            return program
        chunks = -(-length // _CHUNK)  # It is one loop, however many there are.
        return replace(program, chunk=-(-length // chunks), chunks=chunks, pooled=True)

    def chunks_for(self, length: int) -> int:
        return -(-length // self.chunk)

    def arguments(self) -> dict[str, int]:
        return {
            "protocol": list(PROTOCOLS).index(self.protocol),
            "inputs": self.method.value,
            "chunk size": self.chunk,
            "model size": self.chunks,
            "min_clients": self.min_clients,
            "storage of inputs": int(self.keeps),
            "place of the sum": int(self.pooled),
        }

    def greeting(self) -> dict[str, int]:
        """What each party first tells each client."""
        return {"release": VERSION} | self.arguments()
