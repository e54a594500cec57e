"""A server: one party in a private network, and the gate through which members reach it.

The gate greets visitors as a party would, but insists on their certificates. A party lives as long as the
coordinator's connection, so all three start afresh whenever the coordinator calls again. Clients that make their own
shares upload them to the gate's pool, and those that need masks are put through to the party. Either way the
server's ledger decides whether a sum is opened, and tells any client which means were.
"""

import asyncio
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

from ..._core import Identity, Intake
from ...core.errors import ComputationError, InputError
from ...core.progress import Log
from ...mpc.spdz.parties import Parties
from ...mpc.spdz.program import Program
from ...mpc.spdz.workspace import Workspace
from ...settings import Secure
from ..config import COORDINATOR, SERVERS, Deployment
from ..network import dial_server, explain, holders, keep_alive, tls_context
from ..statements import Start, Statement, as_words
from . import streams
from .keeper import Keeper
from .ledger import Ledger
from .streams import Streams

_FAILURES = (OSError, EOFError, InputError, ComputationError)
_THREADS = 1000  # For uploads. Several times as many as the coordinator orders at once.
_MOST_ASKERS = 256  # Connections that are kept open between rounds, each with a file descriptor.


@dataclass
class _Life:
    """One life of the party, from the coordinator's call until it hangs up."""

    parties: Parties | None = None
    keeper: Keeper | None = None
    started: asyncio.Event = field(default_factory=asyncio.Event)
    tasks: set[asyncio.Task[None]] = field(default_factory=set)

    def join(self) -> None:
        """Tie the running task to this life, so that it is cancelled when that ends."""
        task = asyncio.current_task()
        assert task
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)


class Server:
    def __init__(self, deployment: Deployment, number: int, settings: Secure, workspace: Workspace, log: Log) -> None:
        self._deployment, self._number, self._settings = deployment, number, settings
        self._workspace, self._log = workspace, log
        # The name that each visitor gives before TLS. A party calls those with lower numbers.
        self._visitors = {str(at): name for at, name in enumerate((COORDINATOR, *deployment.clients))}
        self._visitors |= {str(-deployment.number(name)): name for name in deployment.clients}  # It only asks.
        self._visitors |= {f"P{peer}": SERVERS[peer] for peer in range(number + 1, len(SERVERS))}
        credentials, members = (
            deployment.credentials(SERVERS[number]),
            list(map(deployment.credentials, deployment.names())),
        )
        self._holders = holders(members)
        self._gate = tls_context(credentials, members, server=True)
        self._identity, self._threads = (
            Identity(None, str(credentials.certificate), str(credentials.key)),
            ThreadPoolExecutor(_THREADS),
        )
        self._pooled = Program.deployed(settings, 1).pooled
        self._peers = [
            tls_context(credentials, [deployment.credentials(name)], server=False) for name in SERVERS[:number]
        ]
        for name in SERVERS:
            workspace.trust(deployment.credentials(name).certificate)
        for suffix, path in (("pem", credentials.certificate), ("key", credentials.key)):
            (workspace.keys / f"P{number}.{suffix}").symlink_to(path.absolute())
        self._ledger = Ledger(deployment.ledgers / SERVERS[number], settings.min_clients)
        self._askers = 0
        self._life, self._hosting = _Life(), asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, listener: socket.socket) -> None:
        """Admit visitors until a signal asks the server to stop."""
        accepting = asyncio.create_task(streams.accept_forever(listener, self._visit, self._tasks))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, accepting.cancel)
        await asyncio.wait([accepting])

    async def _visit(self, connection: socket.socket, origin: str) -> None:
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(self._settings.timeout):
                    label = await streams.read_label(keep_alive(connection))
                    uploading = label.isdecimal() and self._visitors.get(label) in self._deployment.clients
                    outside = None if uploading and self._pooled else await self._admit(label, connection, stack)
                if outside is None:
                    with connection:
                        return await streams.in_thread(self._threads, connection, partial(self._take, label))
            except _FAILURES as error:
                connection.close()
                return self._log(f"Refused a connection from {origin}: {explain(error)}.")
            try:
                if label == "0":
                    await self._host(outside, stack)
                elif label.startswith("-"):
                    await self._give_receipts(outside)
                else:
                    (life := self._life).join()
                    if uploading:
                        await self._hear(life, self._visitors[label], outside)
                    await streams.relay(outside, await self._enter(life, label, stack))
            except _FAILURES as error:
                self._log(f"Lost {self._visitors[label]}: {explain(error).rstrip('.')}.")

    async def _give_receipts(self, client: Streams) -> None:
        """Answer a client's questions, round after round. Beyond so many clients, each must call again every time."""
        self._askers += 1
        try:
            with suppress(EOFError, ConnectionResetError):
                while True:
                    start = Start.parse(await streams.read_message(client[0]))
                    words = as_words(await asyncio.to_thread(self._ledger.receipts, start))
                    client[1].write(streams.frame(len(words)) + streams.frame(*words))
                    await client[1].drain()
                    if self._askers > _MOST_ASKERS:
                        return
        finally:
            self._askers -= 1

    async def _hear(self, life: _Life, name: str, client: Streams) -> None:
        async with asyncio.timeout(self._settings.timeout):
            statement = Statement.parse(await streams.read_message(client[0]))
        if not life.keeper:
            raise ConnectionError("no round is under way")
        life.keeper.hear(name, statement)

    def _take(self, label: str, descriptor: int) -> None:
        """Admit a client, and add its upload to the pool. The compiled core does both, in a thread of its own."""
        name = self._visitors[label]
        trusted = str(self._deployment.credentials(name).certificate)
        try:
            intake = Intake(descriptor, self._identity, trusted, self._settings.timeout)
        except ConnectionError as error:
            raise ConnectionError(f"it calls as {name}, but {error}") from error
        try:
            if not (keeper := self._life.keeper) or not keeper.pool:
                raise ConnectionError("no round is under way")
            keeper.pool.take(name, intake)
        except ConnectionError as error:
            self._log(f"Lost {name}: {error}.")

    async def _admit(self, label: str, connection: socket.socket, stack: AsyncExitStack) -> Streams:
        if label not in self._visitors:
            raise ConnectionError("it is not on the roster")
        try:
            reader, writer = await streams.answered(connection, stack, self._gate)
        except OSError as error:
            raise ConnectionError(f"it calls as {self._visitors[label]}, but {explain(error)}") from error
        holder = self._holders.get(writer.get_extra_info("ssl_object").getpeercert(binary_form=True))
        if holder != self._visitors[label]:
            raise ConnectionError(f"it calls as {self._visitors[label]}, with the certificate of {holder or 'nobody'}")
        return reader, writer

    async def _host(self, coordinator: Streams, stack: AsyncExitStack) -> None:
        earlier, self._life = self._life, (life := _Life())
        for task in earlier.tasks:
            task.cancel()
        life.join()
        async with self._hosting:
            (length,) = await streams.read_numbers(coordinator[0], 1)
            program = Program.deployed(self._settings, length)
            keeper = life.keeper = Keeper(program, self._ledger, self._deployment.clients, self._log)
            coordinator[1].write(streams.frame(*program.greeting().values()))
            await asyncio.to_thread(self._workspace.compile, program)
            parties = life.parties = Parties(self._workspace, program, [self._number], self._settings.isolate)
            try:
                for peer in range(self._number):
                    self._stand_in_for(peer, life, stack.enter_context(parties.new_socket()))
                life.started.set()
                inside = await self._enter(life, "0", stack)
                self._log(f"The party is running, for {length:,} values.")
                await streams.until_first(keeper.obey(coordinator, inside[1]), keeper.report(inside[0], coordinator[1]))
            finally:
                life.started.clear()
                life.keeper = None
                try:
                    await asyncio.to_thread(parties.stop)
                finally:
                    parties.stop()  # If this task was cancelled meanwhile, the thread may not have begun.
                    for task in life.tasks - {asyncio.current_task()}:
                        task.cancel()
                    cause = parties.cause()
                    self._log(f"Stopped: {cause}." if cause else "The party has stopped.")

    def _stand_in_for(self, peer: int, life: _Life, listener: socket.socket) -> None:
        """Open a tunnel from our party's loopback, where it looks for a peer, to that peer's gate."""

        async def tunnel(connection: socket.socket, origin: str) -> None:
            async with AsyncExitStack() as stack:
                try:
                    inside = await streams.plain(connection, stack)
                    remote = await asyncio.to_thread(dial_server, self._deployment, peer)
                    label, timeout = f"P{self._number}", self._settings.timeout
                    await streams.relay(inside, await streams.called(remote, stack, label, self._peers[peer], timeout))
                except _FAILURES as error:
                    self._log(f"Lost {SERVERS[peer]}: {explain(error)}.")

        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", self._workspace.peer_ports[peer]))
        listener.listen()
        life.tasks.add(asyncio.create_task(streams.accept_forever(listener, tunnel, life.tasks)))

    async def _enter(self, life: _Life, label: str, stack: AsyncExitStack) -> Streams:
        """A connection to our party, in a visitor's stead."""
        async with asyncio.timeout(self._settings.timeout):
            await life.started.wait()
        assert life.parties
        is_peer, workspace = label.startswith("P"), self._workspace
        port = (workspace.peer_ports if is_peer else workspace.client_ports)[self._number]
        connection = await asyncio.to_thread(life.parties.connect, port, self._settings.timeout)
        if is_peer:
            return await streams.plain(connection, stack)
        credentials = self._deployment.credentials(SERVERS[self._number])
        context = tls_context(workspace.credentials(f"C{label}"), [credentials], server=False)
        return await streams.called(connection, stack, label, context, self._settings.timeout)
