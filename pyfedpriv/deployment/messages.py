"""Messages between the coordinator and a client: a JSON object, then perhaps the global weights."""

import json
import socket
import struct
import time
from typing import Any

from ..core import limits

VERSION = 1
_LENGTHS = struct.Struct("<QQ")
_LONGEST_HEADER = 2**22
LONGEST_BODY = 32 * limits.SHARED_VALUES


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

    def receive(self, wait: float | None, longest_body: int = 0) -> tuple[dict[str, Any], bytes]:
        """The next message and its body. It must begin within `wait` seconds, and then end within the timeout."""
        first = self._read(1, None if wait is None else time.monotonic() + wait)
        end = time.monotonic() + self._timeout
        header, body = _LENGTHS.unpack(first + self._read(_LENGTHS.size - 1, end))
        try:
            if header <= _LONGEST_HEADER and body <= longest_body:
                message = json.loads(self._read(header, end))
                if isinstance(message, dict):
                    return message, self._read(body, end)
        except (ValueError, RecursionError):
            pass
        raise ConnectionError("it sent a message that makes no sense")

    def _read(self, count: int, end: float | None) -> bytes:
        data = bytearray()
        while len(data) < count:
            self._connection.settimeout(None if end is None else max(end - time.monotonic(), 1e-3))
            if not (piece := self._connection.recv(min(count - len(data), 2**16))):
                raise ConnectionError("it closed the connection")
            data += piece
        return bytes(data)

    def close(self) -> None:
        self._connection.close()
