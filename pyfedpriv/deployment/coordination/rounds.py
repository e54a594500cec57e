"""Getting one mean out of clients and servers, any of which may fail."""

import time
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import NamedTuple, Protocol

import numpy as np

from ...core.errors import ComputationError
from ...core.progress import Log
from ...core.update import listing
from ...mpc.spdz.program import Program
from ...mpc.spdz.session import Controller, linked
from ...mpc.vectors import VectorLayout
from ..config import COORDINATOR, Deployment
from ..network import route_to_servers
from ..statements import Refusal, moved_by, to_withhold
from .openings import Openings

_TURNS = 2  # A failed upload may be a server's fault. After a second, the round goes on without that client.
_PAUSE = 1.0


def round_name(round: int) -> str:
    return f"Round {round}" if round else "The guidance"


class Answer(NamedTuple):
    mark: str = ""
    """A keyed hash of the client's result."""
    moved: str = ""
    """The tensors that its training changed, as in `statements.py`."""
    failed: str | None = None
    """Why it could not upload, if it could not."""


class Mean(NamedTuple):
    total: np.ndarray
    """The mean, still encoded."""
    clients: list[str]
    moved: str
    """The tensors that take it. The others keep their values."""
    withheld: list[str]
    """The names of those that too few clients trained."""


Order = dict[str, int | str]


class Clients(Protocol):
    """The clients of one round, over our own connections or over Flower's."""

    def present(self) -> dict[str, int]:
        """The samples of each client that can be asked now, in the roster's order."""

    def ask(self, names: Collection[str], order: Order | None) -> dict[str, Answer]:
        """Have them train, unless they have, and with an `order` upload. Those that are lost give no answer."""


class Rounds:
    """Means of up to `longest` values. `advice` ends the message of a round that fails for good."""

    def __init__(self, deployment: Deployment, openings: Openings, longest: int, log: Log, advice: str = "") -> None:
        self._deployment, self._openings, self._log, self._advice = deployment, openings, log, advice
        self._route, self._longest = route_to_servers(deployment), longest
        self._program = Program.deployed(deployment.secure, longest)
        self._stack = ExitStack()
        self._controller: Controller | None = None

    def mean(self, clients: Clients, round: int, key: str, layout: VectorLayout) -> Mean:
        """The mean of the clients' results. The `key` is a digest of what they were sent."""
        name, failures = round_name(round), Counter[str]()
        end, causes = 0.0, set[str]()
        while True:
            try:
                return self._attempt(clients, round, key, layout, failures)
            except ConnectionError as error:
                if str(error) not in causes:  # Patience is for one fault that lasts, and not for several that pass.
                    causes.add(str(error))
                    end = time.monotonic() + self._deployment.waiting.patience
                    self._log(f"{name} is delayed: {error}. Trying again.")
                elif time.monotonic() > end:
                    raise ComputationError(
                        f"{name} failed: {error}. The servers' and clients' own messages may say more.{self._advice}"
                    ) from error
                time.sleep(_PAUSE)

    def _attempt(self, clients: Clients, round: int, key: str, layout: VectorLayout, failures: Counter[str]) -> Mean:
        controller, fewest = self._connected(), self._deployment.secure.min_clients
        try:
            samples = self._enough(key, {name: n for name, n in clients.present().items() if failures[name] < _TURNS})
        except ConnectionError:
            failures.clear()  # Nobody can be spared.
            raise

        def marks() -> dict[str, str]:
            return {name: f"{count} {answers[name].mark}" for name, count in samples.items()}

        def scarce() -> str:
            return to_withhold([answer.moved for answer in answers.values()], fewest)

        # A party waits only a minute for an invited client, and a repeat must not begin with other results.
        withheld = "0" * len(layout.names)
        if not self._program.pooled or key in self._openings:
            answers = clients.ask(samples, None)
            if any(answer.failed for answer in answers.values()):
                self.hang_up()  # A server may be down, and the clients are not asked again until it is back.
                _require_all(answers, answers, failures)
            samples = self._enough(key, {name: count for name, count in samples.items() if name in answers})
            self._openings.check(key, marks())
            withheld = scarce()
        order: Order = {"round": round, "longest": self._longest}
        order |= {"clients": len(samples), "samples": sum(samples.values())}
        try:
            answers = self._gather(clients, samples, order | {"withheld": withheld}, layout.length, failures)
            if withheld != scarce():  # Clients upload as soon as they have trained, so that shows only now.
                withheld = scarce()
                answers = self._gather(clients, samples, order | {"withheld": withheld}, layout.length, failures)
            self._openings.check(key, marks())
            if refusal := controller.close(len(samples)):
                self.hang_up()
                cause = list(Refusal)[refusal - 1].value
                raise ComputationError(f"{round_name(round)} failed. The servers refuse to open its mean: {cause}.")
            self._openings.record(key, marks())
            try:
                total = controller.open(layout.length)
            except ConnectionError as error:
                raise ConnectionError(f"{error} at the opening, so a party died or found a changed share") from error
        except ConnectionError:
            self.hang_up()  # The servers then drop their parties, and with them the half-made sum.
            raise
        names = [name for name, flag in zip(layout.names, withheld, strict=True) if flag == "1"]
        if names:
            self._log(
                f"{round_name(round)}: fewer than {fewest} clients changed {listing(names)}, so a mean would show "
                "their updates. That was not opened, and stays as it was. Train the same layers on all clients."
            )
        moved = moved_by([answer.moved for answer in answers.values()], fewest, len(answers))
        return Mean(total, list(samples), moved, names)

    def _gather(
        self, clients: Clients, names: Collection[str], order: Order, length: int, failures: Counter[str]
    ) -> dict[str, Answer]:
        """Have all these clients upload to one sum."""
        controller = self._connected()
        if self._program.pooled:
            return _require_all(names, clients.ask(names, order | {"ticket": controller.pool(length)}), failures)
        answers: dict[str, Answer] = {}
        for name in names:
            ticket = controller.invite(self._deployment.number(name), length)
            answers |= _require_all([name], clients.ask([name], order | {"ticket": ticket}), failures)
            controller.confirm()
        return answers

    def _connected(self) -> Controller:
        if self._controller is None:
            credentials = self._deployment.credentials(COORDINATOR)
            link = self._stack.enter_context(linked(self._route, self._program, 0, credentials, [self._longest]))
            self._controller = Controller(link, self._program)
        return self._controller

    def _enough(self, key: str, samples: dict[str, int]) -> dict[str, int]:
        allowed, fewest = self._openings.allowed(key, samples), self._deployment.secure.min_clients
        if len(samples := {name: count for name, count in samples.items() if name in allowed}) < fewest:
            raise ConnectionError(f"a mean needs {fewest} clients, and {len(samples)} can take part")
        return samples

    def hang_up(self) -> None:
        self._controller = None
        self._stack.close()

    def finish(self) -> None:
        """Let the parties go."""
        with suppress(ConnectionError):
            if self._controller:
                self._controller.stop()


def _require_all(names: Collection[str], answers: dict[str, Answer], failures: Counter[str]) -> dict[str, Answer]:
    """Everyone's answer. One that is missing or failed spoils the sum, since each weighed its values among all."""
    lost, failed = [name for name in names if name not in answers], [k for k, v in answers.items() if v.failed]
    failures.update(lost + failed)
    if lost:
        raise ConnectionError(f"{listing(lost)} did not finish {'its' if len(lost) == 1 else 'their'} upload")
    if failed:
        raise ConnectionError(f"{listing(failed)} could not upload ({answers[failed[0]].failed!r:.300})")
    return answers
