"""asyncio streams that open as MP-SPDZ's do: the caller's label in the clear, then TLS. Each closes with its stack."""

import asyncio
import socket
import ssl
import struct
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from contextlib import AsyncExitStack, suppress
from typing import Any

from ..statements import from_words, word_count

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_BUFFER = 2**18
_LONGEST_LABEL = 8


def frame(*numbers: int) -> bytes:
    return struct.pack(f"<I{len(numbers)}q", 8 * len(numbers), *numbers)


async def read_numbers(reader: asyncio.StreamReader, count: int) -> list[int]:
    """The numbers of a frame that must hold that many."""
    size, *numbers = struct.unpack(f"<I{count}q", await reader.readexactly(4 + 8 * count))
    if size != 8 * count:
        raise ConnectionError("it sent a frame of another size")
    return numbers


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    """A frame of any size, from our own party."""
    return await reader.readexactly(int.from_bytes(await reader.readexactly(4), "little"))


async def read_message(reader: asyncio.StreamReader) -> Any:
    """JSON, as `as_words` has it."""
    return from_words(await read_numbers(reader, word_count(await read_numbers(reader, 1))))


async def accept_forever(
    listener: socket.socket,
    handle: Callable[[socket.socket, str], Coroutine[None, None, None]],
    tasks: set[asyncio.Task[None]],
) -> None:
    listener.setblocking(False)
    while True:
        try:
            connection, origin = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:  # Out of descriptors, until callers that say nothing time out.
            await asyncio.sleep(1)
            continue
        task = asyncio.create_task(handle(connection, origin[0]))
        tasks.add(task)
        task.add_done_callback(tasks.discard)


async def _read_exactly(connection: socket.socket, count: int) -> bytes:
    """Read that many bytes and none more, since the rest is TLS's."""
    data = b""
    while len(data) < count:
        if not (piece := await asyncio.get_running_loop().sock_recv(connection, count - len(data))):
            raise EOFError
        data += piece
    return data


async def read_label(connection: socket.socket) -> str:
    (length,) = struct.unpack("<I", await _read_exactly(connection, 4))
    return (await _read_exactly(connection, length)).decode("latin-1") if length <= _LONGEST_LABEL else ""


def _closing(streams: Streams, stack: AsyncExitStack) -> Streams:
    stack.callback(streams[1].close)
    return streams


async def plain(connection: socket.socket, stack: AsyncExitStack) -> Streams:
    return _closing(await asyncio.open_connection(sock=connection, limit=_BUFFER), stack)


async def called(
    connection: socket.socket, stack: AsyncExitStack, label: str, context: ssl.SSLContext, timeout: float
) -> Streams:
    connection.sendall(struct.pack("<I", len(label)) + label.encode())
    opening = asyncio.open_connection(
        sock=connection, limit=_BUFFER, ssl=context, server_hostname="", ssl_handshake_timeout=timeout
    )
    return _closing(await opening, stack)


async def answered(connection: socket.socket, stack: AsyncExitStack, context: ssl.SSLContext) -> Streams:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_BUFFER)
    transport, protocol = await loop.connect_accepted_socket(
        lambda: asyncio.StreamReaderProtocol(reader), connection, ssl=context
    )
    return _closing((reader, asyncio.StreamWriter(transport, protocol, reader, loop)), stack)


async def in_thread(threads: Executor, connection: socket.socket, work: Callable[[int], None]) -> None:
    """Let `work` block on the connection's descriptor. If this is cancelled, it finds the connection closed."""

    def run(connected: socket.socket) -> None:
        with connected:
            work(connected.fileno())

    try:
        await asyncio.get_running_loop().run_in_executor(threads, run, connection.dup())
    except asyncio.CancelledError:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        raise


async def _pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(_BUFFER):
            writer.write(data)
            await writer.drain()


async def relay(one: Streams, other: Streams) -> None:
    """Copy bytes both ways, until either side closes."""
    await until_first(_pipe(one[0], other[1]), _pipe(other[0], one[1]))


async def until_first(*work: Coroutine[None, None, None]) -> None:
    """Run them side by side, until one ends."""
    pipes = list(map(asyncio.create_task, work))
    try:
        done, _ = await asyncio.wait(pipes, return_when=asyncio.FIRST_COMPLETED)
        for pipe in done:
            pipe.result()
    finally:
        for pipe in pipes:
            pipe.cancel()
