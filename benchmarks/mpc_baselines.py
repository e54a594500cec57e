"""What mpc_rounds.py compares with: the same bytes over plain TLS."""

import multiprocessing
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from pyfedpriv.mpc.certificates import Credentials
from pyfedpriv.mpc.spdz.workspace import Workspace

_BLOCK = 2**18  # As long as one of our frames.


def _drain(connection: ssl.SSLSocket, count: int, buffer: bytearray) -> None:
    while count:
        if not (got := connection.read(min(count, len(buffer)), buffer)):
            raise EOFError
        count -= got


def _blocks(count: int) -> list[int]:
    return [min(_BLOCK, count - start) for start in range(0, count, _BLOCK)]


def _sink(listener: socket.socket, own: Credentials, up: int, down: int) -> None:
    context, buffer = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), bytearray(_BLOCK)
    context.load_cert_chain(own.certificate, own.key)
    connection = context.wrap_socket(listener.accept()[0], server_side=True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while True:
        _drain(connection, up, buffer)
        for size in _blocks(down):
            connection.write(memoryview(buffer)[:size])


@contextmanager
def plain_tls(workspace: Workspace, up: int, down: int) -> Iterator[Callable[[], float]]:
    """Yields a function that sends `up` bytes to each of three processes, gets `down` back, and gives the seconds."""
    context, buffer = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), bytearray(_BLOCK)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ECDHE+AES128+AESGCM")
    context.load_verify_locations((own := workspace.credentials("P0")).certificate)

    def transfer() -> float:
        start = time.perf_counter()
        for size in _blocks(up):
            for connection in connections:
                connection.write(memoryview(buffer)[:size])
        for size in _blocks(down):
            for connection in connections:
                _drain(connection, size, buffer)
        return time.perf_counter() - start

    with ExitStack() as stack:
        listener, connections = stack.enter_context(socket.create_server(("127.0.0.1", 0))), []
        for _ in range(3):
            sink = multiprocessing.get_context("fork").Process(target=_sink, args=(listener, own, up, down))
            sink.start()
            plain = socket.create_connection(listener.getsockname())
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connections.append(stack.enter_context(context.wrap_socket(plain, server_hostname="P0")))
            stack.callback(sink.kill)
        yield transfer
