"""Getting one mean out of clients and servers, any of which may fail."""

import hashlib
import json
import time
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from ..core.errors import ComputationError
from ..core.progress import Log
from ..mpc.spdz.program import Program
from ..mpc.spdz.session import Controller, linked
from .config import COORDINATOR, Deployment
from .lobby import Lobby, Member
from .network import route_to_servers
from .openings import Openings

_TURNS = 2  # A failed upload may be a server's fault. After a second, the round goes on without that client.
_PAUSE = 1.0


def round_name(round: int) -> str:
    return f"Round {round}" if round else "The guidance"


class Rounds:
    def __init__(self, deployment: Deployment, lobby: Lobby, openings: Openings, length: int, log: Log) -> None:
        self._deployment, self._lobby, self._openings, self._log = deployment, lobby, openings, log
        self._route, self._length = route_to_servers(deployment), length
        self._program = Program.fitting(deployment.secure, length)
        self._stack = ExitStack()
        self._controller: Controller | None = None

    def mean(self, request: dict[str, Any], weights: bytes, length: int) -> tuple[np.ndarray, list[str]]:
        """The encoded mean of what clients make of the request, and who they were."""
        name, failures = round_name(request["round"]), Counter[str]()
        end, causes = 0.0, set[str]()
        while True:
            try:
                return self._attempt(request, weights, length, failures)
            except ConnectionError as error:
                if str(error) not in causes:  # Patience is for one fault that lasts, and not for several that pass.
                    causes.add(str(error))
                    end = time.monotonic() + self._deployment.waiting.patience
                    self._log(f"{name} is delayed: {error}. Trying again.")
                elif time.monotonic() > end:
                    raise ComputationError(
                        f"{name} failed: {error}. The servers' and clients' own messages may say more. "
                        "Repeat this command, without --force, to go on from the last finished round."
                    ) from error
                time.sleep(_PAUSE)

    def _attempt(
        self, request: dict[str, Any], weights: bytes, length: int, failures: Counter[str]
    ) -> tuple[np.ndarray, list[str]]:
        round, controller = hashlib.sha256(json.dumps(request).encode() + weights).hexdigest(), self._connected()
        members = [member for member in self._lobby.present() if failures[member.name] < _TURNS]
        try:
            members = self._enough(round, members)
        except ConnectionError:
            failures.clear()  # Nobody can be spared.
            raise
        marks = self._trained(members, request, weights)
        members = self._enough(round, [member for member in members if member.name in marks])
        self._openings.check(round, marks)
        totals = {"clients": len(members), "samples": sum(member.samples for member in members)}
        try:
            for member in members:
                try:
                    self._upload(controller, member, length, totals)
                except ConnectionError:
                    failures[member.name] += 1
                    raise
            self._openings.record(round, marks)
            try:
                return controller.open(length), [member.name for member in members]
            except ConnectionError as error:
                raise ConnectionError(f"{error} at the opening, where a changed share stops the parties") from error
        except ConnectionError:
            self.hang_up()  # The servers then drop their parties, and with them the half-made sum.
            raise

    def _connected(self) -> Controller:
        if self._controller is None:
            own = self._deployment.credentials(COORDINATOR)
            link = self._stack.enter_context(linked(self._route, self._program, 0, own, [self._length]))
            self._controller = Controller(link, self._program)
        return self._controller

    def _enough(self, round: str, members: list[Member]) -> list[Member]:
        allowed = self._openings.allowed(round, {member.name for member in members})
        members, fewest = [m for m in members if m.name in allowed], self._deployment.secure.min_clients
        if len(members) < fewest:
            raise ConnectionError(f"a mean needs {fewest} clients, and {len(members)} can take part")
        return members

    def _trained(self, members: list[Member], request: dict[str, Any], weights: bytes) -> dict[str, str]:
        """The mark of each client that finished in time."""
        asked, marks = [], {}
        for member in members:
            try:
                member.messages.send({"do": "train"} | request, weights)
                asked.append(member)
            except OSError as error:
                self._lobby.drop(member, error)
        end = time.monotonic() + self._deployment.waiting.train_timeout
        for member in asked:
            try:
                answer, _ = member.messages.receive(end - time.monotonic())
                marks[member.name] = f"{member.samples} {answer.get('mark')}"
            except OSError as error:
                self._lobby.drop(member, error)
        return marks

    def _upload(self, controller: Controller, member: Member, length: int, totals: dict[str, int]) -> None:
        ticket = controller.invite(self._deployment.number(member.name), length)
        try:
            member.messages.send({"do": "upload", "ticket": ticket} | totals)
            answer, _ = member.messages.receive(self._deployment.secure.timeout)
        except OSError as error:
            self._lobby.drop(member, error)
            raise ConnectionError(f"{member.name} did not finish its upload") from error
        if "failed" in answer:
            raise ConnectionError(f"{member.name} could not upload ({answer['failed']!r:.300})")
        controller.confirm()

    def hang_up(self) -> None:
        self._controller = None
        self._stack.close()

    def finish(self) -> None:
        """Let the parties and the clients go."""
        with suppress(ConnectionError):
            if self._controller:
                self._controller.stop()
        for member in self._lobby.present():
            with suppress(OSError):
                member.messages.send({"do": "finish"})
