"""What stands between the coordinator and a server's party. No command reaches the party as it came.

The coordinator gathers a sum, closes it, and has it opened. At the closing, the ledger checks the clients' statements.
"""

import asyncio
from contextlib import suppress
from pathlib import Path

import numpy as np
from blake3 import blake3

from ...core.progress import Log
from ...mpc.spdz.program import Program
from ...mpc.spdz.session import ADD, CLOSE, OPEN, POOL, STOP
from ..statements import RefusedError, Statement
from .ledger import Ledger
from .pool import Pool
from .streams import Streams, frame, read_frame, read_numbers

_GREETING_FRAMES = 2  # The party's domain, and its program's arguments.


class _Opening:
    """A sum that the ledger has approved, and the digest of as much of its mean as has come out."""

    def __init__(self, record: Path, clients: int, length: int, pooled: np.ndarray | None) -> None:
        self.record, self.clients, self.length, self.pooled = record, clients, length, pooled
        self.digest, self._unread = blake3(), 8 * length

    def absorb(self, payload: bytes) -> None:
        self.digest.update(memoryview(payload)[: self._unread])  # The last frame is padded.
        self._unread = max(self._unread - len(payload), 0)


class Keeper:
    """For one life of a party. Clients' shares go into its `pool`, or if it has none, to the party itself."""

    def __init__(self, program: Program, ledger: Ledger, clients: tuple[str, ...], log: Log) -> None:
        self._program, self._ledger, self._clients, self._log = program, ledger, clients, log
        self.pool = Pool(program) if program.pooled else None
        self._invited: dict[str, int] = {}  # Without a pool: the chunks that the party takes from each client,
        self._statements: dict[str, Statement] = {}  # and what each has said.
        self._opening: _Opening | None = None
        self._awaited, self._answered = _GREETING_FRAMES, asyncio.Event()

    def hear(self, name: str, statement: Statement) -> None:
        """Take the statement of a client that is about to be put through to the party."""
        if name in self._statements:
            raise ConnectionError("a client cannot count twice")
        self._statements[name] = statement

    async def obey(self, coordinator: Streams, party: asyncio.StreamWriter) -> None:
        """Carry out the coordinator's commands until it hangs up, each once the party has answered the last."""
        with suppress(EOFError):
            while True:
                command, number, chunks, ticket, _ = await read_numbers(coordinator[0], 5)
                await self._answered.wait()
                if command == POOL and self.pool and 1 <= chunks <= self._program.chunks:
                    self.pool.begin(ticket, chunks)
                    coordinator[1].write(frame(ticket))
                elif command == ADD and not self.pool and 1 <= number <= len(self._clients):
                    self._invited[self._clients[number - 1]] = chunks
                    self._expect(1)
                    party.write(frame(ADD, number, chunks, ticket, -1))
                elif command == CLOSE:
                    await self._close_and_open(number, coordinator, party)
                elif command == STOP:
                    party.write(frame(STOP, 0, 0, 0, 0))
                else:
                    raise ConnectionError("it sent a command that makes no sense")

    async def report(self, party: asyncio.StreamReader, coordinator: asyncio.StreamWriter) -> None:
        """Pass the party's answers on. A mean is in the ledger before its last frame leaves."""
        with suppress(EOFError, ConnectionError):
            while True:
                payload = await read_frame(party)
                self._awaited -= 1
                if opening := self._opening:
                    opening.absorb(payload)
                    if not self._awaited:
                        await asyncio.to_thread(self._ledger.record_mean, opening.record, opening.digest.hexdigest())
                        self._opening = None
                coordinator.writelines([len(payload).to_bytes(4, "little"), payload])
                if not self._awaited:
                    self._answered.set()
                await coordinator.drain()

    def _expect(self, frames: int) -> None:
        self._awaited = frames
        self._answered.clear()

    async def _close(self, clients: int) -> _Opening:
        """End the sum, so that it cannot be opened again with one more client, and have it approved."""
        if self.pool:
            pooled, statements = self.pool.close(clients)
            chunks = {len(pooled)}
        else:
            pooled, statements, chunks = None, self._statements, set(self._invited.values())
            if statements.keys() != self._invited.keys():
                raise ConnectionError("it asks for a mean of other clients than have uploaded")
            self._invited, self._statements = {}, {}
        if any({self._program.chunks_for(said.length)} != chunks for said in statements.values()):
            raise ConnectionError("it asks for a mean of another length than its clients gave")
        record = await asyncio.to_thread(self._ledger.approve, statements)
        return _Opening(record, len(statements), next(iter(statements.values())).length, pooled)

    async def _close_and_open(self, clients: int, coordinator: Streams, party: asyncio.StreamWriter) -> None:
        opening = None
        try:
            opening = await self._close(clients)
            coordinator[1].write(frame(0))
        except RefusedError as error:
            self._log(f"Refused to open a mean: {error}.")
            coordinator[1].write(frame(error.code))
        # After a refusal too, since a party that stops takes along the others, whose servers have yet to answer.
        command, *_ = await read_numbers(coordinator[0], 5)
        if command != OPEN or opening is None:
            raise ConnectionError("it went on with a sum that was closed")
        self._opening, chunks = opening, self._program.chunks_for(opening.length)
        self._expect(chunks)
        party.write(frame(OPEN, opening.clients, chunks, 0, 0))
        for chunk in () if opening.pooled is None else opening.pooled:
            party.writelines([chunk.nbytes.to_bytes(4, "little"), chunk.data.cast("B")])
            await party.drain()
