"""What mpc.py compares with: the same bytes over plain TLS, and MP-SPDZ's own Python client."""

import multiprocessing
import socket
import ssl
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from typing import Any
from unittest import mock

import numpy as np
from measuring import spread

from pyfedpriv._core import Input
from pyfedpriv.mpc.certificates import Credentials
from pyfedpriv.mpc.spdz.backend import Running
from pyfedpriv.mpc.spdz.parties import check_host
from pyfedpriv.mpc.spdz.program import Program
from pyfedpriv.mpc.spdz.workspace import Workspace, temporary_workspace
from pyfedpriv.settings import Secure

_BLOCK = 2**18  # As long as one of our frames.
STOCK_VALUES = 100_000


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


def _stock_input(running: Running, number: int, values: np.ndarray) -> None:
    """Its own code does the work. We only hand it sockets into the parties' network, and our program's header."""
    import client as stock

    running.workspace.credentials(f"C{number}")
    ticket = running.controller.invite(number, len(values))
    dial = mock.patch("socket.create_connection", lambda address: running.route.connect(address[1]))
    with chdir(running.workspace.folder), dial:
        link = stock.Client(["127.0.0.1"] * 3, 0, number)
    for connection in link.sockets:
        stock.octetStream().Receive(connection)
        stock.octetStream(struct.pack("<2q", ticket, 1)).Send(connection)
    link.send_private_inputs(values.tolist())
    running.controller.confirm()


def _input_seconds(method: Input, stock: bool, repeats: int) -> dict[str, float]:
    """From the invitation until the parties have added one client's values. The stock client sends one frame."""
    settings, seconds = Secure(backend="mp-spdz", timeout=600), []
    values = np.random.default_rng(0).integers(2**40, size=STOCK_VALUES, dtype=np.uint64)
    fitting = Program.fitting(settings, STOCK_VALUES)
    chunk, chunks = (STOCK_VALUES, 1) if stock else (fitting.chunk, fitting.chunks)
    with temporary_workspace(check_host(settings)) as workspace:
        running = Running(workspace, Program(settings.protocol, method, chunk, chunks, 3), settings)
        try:
            for number in range(1, repeats + 1):
                workspace.credentials(f"C{number}")
                start = time.perf_counter()
                (_stock_input if stock else Running.add)(running, number, values)
                seconds.append(time.perf_counter() - start)
            np.testing.assert_array_equal(running.controller.open(STOCK_VALUES), repeats * values)
        finally:
            running.stop()
    return spread(seconds)


def against_stock_client() -> dict[str, Any]:
    """Under Replicated2k, where the stock client's default is triples and ours is shares."""
    sys.path.insert(0, str(check_host(Secure()) / "ExternalIO"))
    sys.dont_write_bytecode = True
    ours = {way.name: _input_seconds(way, False, 15) for way in (Input.replicated, Input.mask, Input.triple)}
    stock = {way.name: _input_seconds(way, True, 3) for way in (Input.mask, Input.triple)}
    ratios = {"defaults": stock["triple"]["ms"] / ours["replicated"]["ms"]}
    ratios |= {name: stock[name]["ms"] / ours[name]["ms"] for name in stock}
    return {"values": STOCK_VALUES, "ours": ours, "stock": stock, "ratios": {k: round(v) for k, v in ratios.items()}}
