"""The two kinds of client that `mean.mpc` has: the controller, and those that give input."""

import secrets
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..._core import Link, LinkError
from ...settings.protocols import PROTOCOLS
from ..certificates import Credentials
from .program import Program

STOP, ADD, RECALL, OPEN, POOL, CLOSE = range(6)  # The last two are for a deployment's servers, and reach no party.


@dataclass(frozen=True)
class Route:
    """How to reach the three parties, and the certificates that they must show."""

    connect: Callable[[int], socket.socket]
    trusted: Sequence[Path]
    timeout: float


def _check_greeting(link: Link, program: Program) -> None:
    expected = program.greeting()
    greeting = dict(zip(expected, link.receive(len(expected)), strict=True))
    if other := [name for name in expected if greeting[name] != expected[name]]:
        raise LinkError(f"the servers run with another {' and '.join(other)}")


@contextmanager
def bare_link(route: Route, client: int, credentials: Credentials, share_bits: int = 64) -> Iterator[Link]:
    """A link on which nothing has been said yet."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(route.connect(party)).fileno() for party in range(len(route.trusted))]
        files = str(credentials.certificate), str(credentials.key), list(map(str, route.trusted))
        yield Link(sockets, client, *files, share_bits, route.timeout)


@contextmanager
def linked(
    route: Route,
    program: Program,
    client: int,
    credentials: Credentials,
    preface: Sequence[int] = (),
    statement: Sequence[int] = (),
) -> Iterator[Link]:
    """A link to parties that all run this program.

    A deployment's servers answer the coordinator's `preface`, and then start their parties. From a client they first
    take a `statement` on its input.
    """
    with bare_link(route, client, credentials, PROTOCOLS[program.protocol].share_bits) as link:
        if statement:
            link.send([len(statement)])
            link.send(statement)
        if preface:
            link.send(preface)
            _check_greeting(link, program)
        link.check_domain()
        _check_greeting(link, program)
        yield link


def give_input(link: Link, program: Program, ticket: int, values: np.ndarray) -> None:
    """Upload encoded values, and return once all three parties have added them."""
    give_pieces(link, program, ticket, len(values), [values])


def give_pieces(link: Link, program: Program, ticket: int, length: int, pieces: Iterable[np.ndarray]) -> None:
    """The same for `length` values that come in pieces. All but the last must be whole chunks."""
    link.send([ticket, program.chunks_for(length)])
    for piece in pieces:
        link.upload(piece, program.chunk, program.method)
    link.receive(1)


@dataclass(frozen=True)
class Controller:
    link: Link
    program: Program

    def invite(self, client: int, length: int, slot: int = -1) -> int:
        """Announce a client's input, and return the ticket that it must show. Clients come in rising order."""
        ticket = secrets.randbits(63)
        self.link.send([ADD, client, self.program.chunks_for(length), ticket, slot])
        return ticket

    def pool(self, length: int) -> int:
        """Have the servers of a pooled program begin a sum, and return the ticket that all its clients must show."""
        ticket = secrets.randbits(63)
        self.link.send([POOL, 0, self.program.chunks_for(length), ticket, 0])
        self.link.receive(1)
        return ticket

    def confirm(self) -> None:
        """Wait until the invited client's input is in."""
        self.link.receive(1)

    def recall(self, client: int, length: int, slot: int) -> None:
        """Add an input that was stored in that slot."""
        self.link.send([RECALL, client, self.program.chunks_for(length), 0, slot])
        self.confirm()

    def close(self, clients: int) -> int:
        """Have a deployment's servers check a sum of that many clients. They answer 0 if it may be opened next."""
        self.link.send([CLOSE, clients, 0, 0, 0])
        return self.link.receive(1)[0]

    def open(self, length: int) -> np.ndarray:
        """The sum, on which all three parties must agree."""
        self.link.send([OPEN, 0, 0, 0, 0])
        return self.link.download(length, self.program.chunk)

    def stop(self) -> None:
        self.link.send([STOP, 0, 0, 0, 0])
