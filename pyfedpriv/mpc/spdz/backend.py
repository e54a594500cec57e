"""The `mp-spdz` back end: three real parties on this host, with this process as every client."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from ...core.errors import ComputationError
from ...core.update import State
from ...settings import Secure
from ..shares import PARTIES, check_company
from ..vectors import VectorLayout
from .parties import Parties
from .program import Program
from .session import Controller, Route, give_input, linked
from .workspace import Workspace


class Running:
    """Three parties, and their controller. Any failure stops them all, and names its cause."""

    def __init__(self, workspace: Workspace, program: Program, settings: Secure) -> None:
        self.workspace, self.program = workspace, program
        self.uploaded = self.downloaded = 0  # Bytes, by the clients that gave input.
        trusted = [workspace.credentials(f"P{party}").certificate for party in range(PARTIES)]
        ports, timeout = workspace.client_ports, settings.timeout
        self.parties = Parties(workspace, program, range(PARTIES), settings.isolate)
        self.route = Route(lambda party: self.parties.connect(ports[party], timeout), trusted, timeout)
        self._stack = ExitStack()
        self._stack.callback(self.parties.stop)
        with self.explaining():
            link = self._stack.enter_context(linked(self.route, program, 0, workspace.credentials("C0")))
        self.controller = Controller(link, program)

    def stop(self) -> None:
        self._stack.close()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except ConnectionError as error:
            self.parties.stop()  # Before our sockets close, or the parties would blame that.
            self.stop()
            cause = self.parties.cause()
            raise ComputationError(f"The secure mean failed: {error}" + (f"; {cause}." if cause else ".")) from error
        except BaseException:
            self.stop()
            raise

    def add(self, client: int, values: np.ndarray, slot: int = -1) -> None:
        credentials = self.workspace.credentials(f"C{client}")
        ticket = self.controller.invite(client, len(values), slot)
        with linked(self.route, self.program, client, credentials) as link:
            give_input(link, self.program, ticket, values)
        self.controller.confirm()
        self.uploaded, self.downloaded = self.uploaded + link.sent, self.downloaded + link.received


class SpdzMean:
    """The aggregator on MP-SPDZ. Its parties start with the first mean, and serve all later ones that fit."""

    def __init__(self, workspace: Workspace, settings: Secure, keeps: bool = False) -> None:
        self._workspace, self._settings, self._keeps = workspace, settings, keeps
        self.running: Running | None = None
        self._slots: dict[tuple[int, float], int] = {}

    def stop(self) -> None:
        if self.running:
            self.running.stop()
        self.running, self._slots = None, {}

    def fitting(self, length: int) -> Running:
        if self.running is None or self.running.program.chunks_for(length) > self.running.program.chunks:
            self.stop()
            program = Program.fitting(self._settings, length, self._keeps)
            self.running = Running(self._workspace, program, self._settings)
        return self.running

    def __call__(self, states: Iterable[State], weights: Sequence[int], owners: Sequence[int] = ()) -> State:
        """The weighted mean. With `owners`, each one's state is uploaded once, and the parties keep its shares."""
        check_company(len(weights))
        layout, samples = None, sum(weights)
        try:
            for client, (state, weight) in enumerate(zip(states, weights, strict=True), 1):
                layout = layout or VectorLayout(state)
                running, share = self.fitting(layout.length), weight / samples
                key = (owners[client - 1], share) if owners else None
                with running.explaining():
                    if key in self._slots:
                        running.controller.recall(client, layout.length, self._slots[key])
                    else:
                        slot = self._slots.setdefault(key, len(self._slots)) if key else -1
                        running.add(client, layout.encode(state, share), slot)
            assert layout
            with running.explaining():
                return layout.decode(running.controller.open(layout.length))
        except BaseException:
            self.stop()  # Half a sum must not find its way into the next.
            raise
