from collections.abc import Sequence
from enum import Enum

import numpy as np

class LinkError(ConnectionError): ...

class Input(Enum):
    additive = 0
    replicated = 1
    mask = 2
    pair = 3
    triple = 4

class Link:
    sent: int
    received: int
    def __init__(
        self,
        sockets: Sequence[int],
        client: int,
        certificate: str,
        key: str,
        trusted: Sequence[str],
        share_bits: int,
        timeout: float,
    ) -> None: ...
    def check_domain(self) -> None: ...
    def send(self, numbers: Sequence[int]) -> None: ...
    def receive(self, count: int) -> list[int]: ...
    def upload(self, values: np.ndarray, chunk: int, input: Input) -> None: ...
    def download(self, count: int, chunk: int) -> np.ndarray: ...

def subject_hash(certificate: str) -> int: ...
