"""Messages between the coordinator and a client: a JSON object, then perhaps the tensors that it lists."""

import json
import math
import socket
import struct
import time
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ..core import limits
from ..core.update import State
from ..defences.randomness import tensor_bytes

VERSION = 3
_LENGTHS = struct.Struct("<QQ")
_LONGEST_HEADER = 2**22
LONGEST_BODY = 32 * limits.SHARED_VALUES
_ALIGNMENT = 16  # Of each tensor in a body, in bytes.


def packed(message: dict[str, Any], state: State) -> tuple[dict[str, Any], bytes]:
    """The message with a list of the tensors, and their bytes."""
    listed, parts, start = {}, [], 0
    for name, value in state.items():
        data = tensor_bytes(value)
        listed[name] = str(value.dtype).removeprefix("torch."), list(value.shape), start
        parts += [data, padding := memoryview(bytes(-len(data) % _ALIGNMENT))]
        start += len(data) + len(padding)
    return message | {"tensors": listed}, b"".join(parts)


def unpacked(message: dict[str, Any], body: memoryview) -> State:
    """A message's tensors. They lie in its body, so a large model is never held twice."""

    def tensor(kind: str, shape: list[int], start: int) -> torch.Tensor:
        dtype, count = getattr(torch, kind), math.prod(shape)
        values = (
            torch.frombuffer(body, dtype=dtype, count=count, offset=start) if count else torch.empty(0, dtype=dtype)
        )
        return values.view(shape)

    return {name: tensor(*place) for name, place in message["tensors"].items()}


class MessageSocket:
    """A socket that carries whole messages. Whatever goes wrong on it is an OSError."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self._connection, self._timeout = connection, timeout

    def send(self, message: dict[str, Any], body: bytes = b"") -> None:
        header = json.dumps(message).encode()
        self._connection.settimeout(self._timeout)
        self._connection.sendall(_LENGTHS.pack(len(header), len(body)) + header)
        if body:
            self._connection.sendall(body)

    def receive(self, wait: float | None, longest_body: int = 0) -> tuple[dict[str, Any], memoryview]:
        """The next message and its body. It must begin within `wait` seconds, and then end within the timeout.

        Only the body may take longer, as long as it keeps coming.
        """
        first = self._read(1, None if wait is None else time.monotonic() + wait)
        end = time.monotonic() + self._timeout
        header, body = _LENGTHS.unpack(bytes(first) + self._read(_LENGTHS.size - 1, end))
        try:
            if header <= _LONGEST_HEADER and body <= longest_body:
                message = json.loads(bytes(self._read(header, end)))
                if isinstance(message, dict):
                    return message, self._read(body, end, moving=True)
        except (ValueError, RecursionError):
            pass
        raise ConnectionError("it sent a message that makes no sense")

    def _read(self, count: int, end: float | None, moving: bool = False) -> memoryview:
        rest = data = np.empty(count, np.uint8).data  # NumPy asks for huge pages, which fill faster.
        self._connection.settimeout(self._timeout)
        while rest:
            if not moving:
                self._connection.settimeout(None if end is None else max(end - time.monotonic(), 1e-3))
            if not (got := self._connection.recv_into(rest, min(len(rest), 2**20))):
                raise ConnectionError("it closed the connection")
            rest = rest[got:]
        return data

    def close(self) -> None:
        with suppress(OSError):  # This wakes a thread that waits on it. The plain socket's method leaves TLS in place.
            socket.socket.shutdown(self._connection, socket.SHUT_RDWR)
        self._connection.close()
