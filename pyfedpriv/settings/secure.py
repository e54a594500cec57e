"""Settings of secure aggregation."""

from dataclasses import dataclass

from ..core import limits
from ..core.errors import InputError
from .base import Settings, setting
from .protocols import PROTOCOLS

PAIR_WARNING = "A mean over two clients tells each of them the other's values."
EXPOSED_WARNING = "Without isolation, anyone who can reach this host's ports 20000 to 32005 can give the parties input."


@dataclass(frozen=True, kw_only=True)
class Secure(Settings):
    backend: str = setting("local", "Where the three parties compute.", choices=("local", "mp-spdz"))
    protocol: str = setting("replicated2k", "How the parties share values.", choices=tuple(PROTOCOLS))
    inputs: str | None = setting(
        None,
        "Clients make the shares, or hide their values under the servers' masks. Without it: shares, if sound.",
        choices=("shares", "masks"),
    )
    min_clients: int = setting(3, "MP-SPDZ's parties refuse to open a mean of fewer.", low=2, high=limits.CLIENTS)
    timeout: float = setting(
        60.0,
        "Seconds to wait for a message from MP-SPDZ's parties. They themselves wait 60 for a connection.",
        above=0,
        high=86_400,
    )
    isolate: bool = setting(True, "Keep MP-SPDZ's parties in a private network, which needs Linux.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inputs not in (None, *PROTOCOLS[self.protocol].inputs):
            raise InputError(
                f"{self.protocol} cannot take {self.inputs} from clients, who do not know the key that authenticates "
                "them. Set inputs to masks, or choose psreplicated2k."
            )

    def method(self) -> str:
        sound = PROTOCOLS[self.protocol].inputs
        return sound[self.inputs or next(iter(sound))]

    def require_company(self, count: int, what: str) -> None:
        if self.backend == "mp-spdz" and count < self.min_clients:
            raise InputError(
                f"{what} is {count}, and the parties open no mean of fewer than {self.min_clients} clients. "
                "Add clients" + (", or lower min_clients." if count > 1 else ".")
            )

    def warnings(self, smallest_mean: int) -> list[str]:
        real = self.backend == "mp-spdz"
        risks = {
            PAIR_WARNING: smallest_mean == 2 or (real and self.min_clients == 2),
            EXPOSED_WARNING: real and not self.isolate,
        }
        return [text for text, applies in risks.items() if applies]
