"""A client's side of a deployment, for any training loop: hand in a state dict, and get the mean back."""

import logging
import operator
import secrets
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...core.errors import ComputationError, InputError
from ...core.progress import Log
from ...core.update import State, listing
from ...defences.payload import Payload
from ...federated.averaging import check_averageable
from ...federated.steering import steer
from ...models.checking import check_parts
from ..config import COORDINATOR, Deployment, read_deployment
from ..coordination.rounds import round_name
from ..messages import LONGEST_BODY, VERSION, MessageSocket, unpacked
from ..network import explain, keep_alive, tls_context
from ..position import Position
from .contributor import Contribution, Contributor, check_shapes, refuse_own_training
from .follower import Follower, MistrustError

Optimiser = TypeVar("Optimiser", bound=torch.optim.Optimizer)

_MOST_FAILURES = 5  # In a row, to reach the servers.
_PAUSE = 0.5
_SIGNS_OF_LIFE = 4  # To the coordinator during an upload, within each timeout.
_HINT = "If that lasts, check that this host and the servers have each other's current certificates."
_LOG = logging.getLogger("pyfedpriv")


class Participant:
    """A client that has joined a deployment. `join_fleet` makes one, and a `with` block closes it.

    It talks to the coordinator only inside `explore` and `mean`, and calls a lost one again.
    """

    def __init__(self, deployment: Deployment, name: str, model: nn.Module, samples: int, log: Log, warn: Log) -> None:
        self.contributor = Contributor(deployment, name)
        self.contributor.defence.check(model)
        self._deployment, self._model, self._samples, self._log, self._warn = deployment, model, samples, log, warn
        self._context = tls_context(self.contributor.own, [deployment.credentials(COORDINATOR)], server=False)
        self._process, self._failures = secrets.token_hex(), 0
        self._messages: MessageSocket | None = None
        self._train: Callable[[], object] | None = None
        self._means = 0  # Calls of `mean` so far.
        self._follower = Follower(deployment, self.contributor.own, model)
        self._position: Position | None = None  # The last one that this client has checked.
        self._request: str | None = None  # The coordinator's name for what it asks now. There is none after the end.
        self.guidance: State = {}  # Always this very dict, which guided optimisers hold.
        self.given: set[int] = set()  # The rounds that it has uploaded to.

    @property
    def position(self) -> Position:
        assert self._position
        return self._position

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Leave. The others go on without this client, which may join again."""
        self._hang_up()
        self._follower.hang_up()
        self._request = None

    def start(self) -> Self:
        """Wait for the first request, and load its weights into the model."""
        self._advance(None)
        self._model.load_state_dict(self.position.state)
        return self

    def explore(self, train: Callable[[], object]) -> None:
        """Work out FedLEx's guidance with the others, then put the global weights back into the model.

        `train` trains the model in place, as for one round. It is not called if the fleet needs no guidance or has it.
        """
        self._train = train
        if self._exploring():
            self._explore()
            self._model.load_state_dict(self.position.state)

    def guided(self, optimiser: Optimiser) -> Optimiser:
        """Multiply each later step of an optimiser of the model by the guidance, and return that optimiser."""
        parameter_ids = set(map(id, self._model.parameters()))
        if not any(
            id(value) in parameter_ids for group in getattr(optimiser, "param_groups", ()) for value in group["params"]
        ):
            raise InputError("guided takes a torch optimiser of the very model that was given to join_fleet.")
        steer(optimiser, self._model, self.guidance)
        return optimiser

    def rounds(self) -> Iterator[int]:
        """The number of each round that this client is asked to train in. Call `mean` once in each."""
        while self._request:
            self._require_guidance()
            round, means = self.position.round, self._means
            yield round
            if self._request and self._means == means:
                raise InputError(f"Round {round} ended without a call of mean. Hand it the trained state dict.")

    def mean(self, state: Mapping[str, Tensor]) -> State:
        """Give this client's weights to the round, and return the next global weights, on the CPU.

        They are the mean over the clients, each weighted by its samples, with BatchNorm's buffers. It waits for them.
        """
        if not self._request:
            raise InputError("The training is over, or this client has left. Call mean once in each of rounds().")
        self._require_guidance()
        if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
            raise InputError("mean takes tensors by name. Give it model.state_dict().")
        check_shapes(state := dict(state), self._model.state_dict(), "The state given to mean", "the model")
        self._means += 1
        self._advance(self._contribution(state))
        self._explore()  # A coordinator that was started afresh asks for that again.
        mean = dict(self.position.state)
        if self.contributor.defence.keeps_statistics:
            mean |= {name: state[name] for name in Payload(self._model, self.contributor.defence).statistics}
        return {name: mean[name].to("cpu", copy=True) for name in self._model.state_dict()}

    def _exploring(self) -> bool:
        return self._request is not None and self.position.round == 0

    def _require_guidance(self) -> None:
        if self._exploring():
            raise InputError("The fleet needs its guidance first. Call explore, or set algorithm to fedavg.")

    def _explore(self) -> None:
        while self._exploring() and self._train:
            self._model.load_state_dict(self.position.state)
            self._train()
            self._advance(self._contribution(self._model.state_dict()))

    def _contribution(self, state: State) -> Contribution:
        start, before = self.position.start(self._deployment), self.position.state
        defend = partial(self.contributor.defended, self._model, before)
        return self.contributor.contribution(start, before, state, defend, self.position.origin.explored)

    def _advance(self, result: Contribution | None) -> None:
        """Answer the present request with the result, as often as it is repeated, until another comes."""
        address, patience = self._deployment.coordinator, self._deployment.waiting.patience
        end, told = time.monotonic() + patience, ""
        try:
            while True:
                joined = False
                try:
                    if self._messages and result:
                        joined = True
                        self._messages.send({"mark": result.mark, "moved": result.moved})
                    messages, joined = self._messages or self._call(), True
                    return self._obey(messages, result)
                except OSError as error:
                    self._hang_up()
                    self._refuse_mistrust(error)
                    if joined:
                        end, told = time.monotonic() + patience, ""
                    if time.monotonic() > end:
                        cause = explain(error)
                        raise ComputationError(f"Gave up on the coordinator at {address}: {cause}.") from error
                    if told != (told := explain(error)):
                        self._warn(f"Waiting for the coordinator at {address}: {told}.")
                    time.sleep(_PAUSE)
        except BaseException:
            self.close()
            raise

    def _refuse_mistrust(self, error: OSError) -> None:
        if isinstance(error, ssl.SSLCertVerificationError):
            address = self._deployment.coordinator
            raise ComputationError(f"The coordinator at {address} is not trusted: {explain(error)}.") from error
        if "ALERT" in (getattr(error, "reason", None) or ""):
            raise ComputationError(
                f"The coordinator does not accept {self.contributor.own.certificate} ({explain(error)}). "
                "Hand it to the coordinator and the servers, and have this client put on their roster."
            ) from error

    def _hang_up(self) -> None:
        if self._messages:
            self._messages.close()
        self._messages = None

    def _call(self) -> MessageSocket:
        timeout = self._deployment.secure.timeout
        connection = keep_alive(socket.create_connection(self._deployment.coordinator, timeout))
        messages = self._messages = MessageSocket(self._context.wrap_socket(connection), timeout)
        greeting, _ = messages.receive(timeout)
        if greeting.get("version") != VERSION:
            raise InputError("The coordinator runs another release of pyfedpriv. Install the same on every host.")
        if other := self._deployment.differing(greeting["terms"]):
            messages.send({"differs": listing(other)})
            raise InputError(f"The coordinator's configuration differs in {listing(other)}. Use the same file as it.")
        messages.send({"samples": self._samples, "process": self._process})
        self._log(f"Joined with {self._samples:,} samples.")
        return messages

    def _obey(self, messages: MessageSocket, result: Contribution | None) -> None:
        offered: Position | None = None  # For a client that is new, or has missed a round.
        while True:
            message, body = messages.receive(None, LONGEST_BODY)
            if message["do"] == "leave":
                name = self.contributor.own.name
                raise ComputationError(f"Another process has joined as {name}. Run each client only once.")
            if message["do"] == "hold":
                offered = Position.unpack(message, unpacked(message, body))
                check_shapes(offered.state, self._model.state_dict(), "The coordinator's model", "this host's")
            elif result and message["do"] == "upload":
                self._upload(messages, result, message)
            elif result and message["do"] == "train" and message["id"] == self._request:
                offered = None
                messages.send({"mark": result.mark, "moved": result.moved})  # The same, as an opened round requires.
            elif self._follow(messages, offered or self.position, unpacked(message, body).get("opened")):
                self._request = message.get("id")
                if message["do"] == "finish":
                    messages.send({})
                    self.close()
                return

    def _follow(self, messages: MessageSocket, position: Position, opened: Tensor | None) -> bool:
        """Go to the position that the coordinator asks for, if it holds up and the servers can be asked."""
        try:
            self._follower.follow(position, None if opened is None else opened.numpy().view(np.uint64))
        except MistrustError as error:
            with suppress(OSError):
                messages.send({"refused": str(error)})
            raise
        except ConnectionError as error:
            self._fail(messages, "The last mean could not be checked", error)
            return False
        self._position, like = position, self._model.state_dict()
        self.guidance.clear()
        self.guidance |= {name: factors.to(like[name].device) for name, factors in position.guidance.items()}
        return True

    def _fail(self, messages: MessageSocket, what: str, error: ConnectionError) -> None:
        self._failures += 1
        self._warn(f"{what}: {error}. {_HINT}")
        messages.send({"failed": str(error)})
        if self._failures == _MOST_FAILURES:
            raise ComputationError(
                f"{_MOST_FAILURES} calls to the servers failed in a row. The last: {error}."
            ) from error

    def _upload(self, messages: MessageSocket, result: Contribution, order: dict[str, Any]) -> None:
        last = time.monotonic()

        def going() -> None:
            nonlocal last
            if time.monotonic() > last + self._deployment.secure.timeout / _SIGNS_OF_LIFE:
                messages.send({"going": True})
                last = time.monotonic()

        try:
            sent = self.contributor.upload(result, self._samples, order, going)
        except ConnectionError as error:
            self._fail(messages, "The upload failed", error)
        else:
            self._failures = 0
            self.given.add(result.start.round)
            self._log(f"{round_name(result.start.round)}: sent {sent / 1e6:.1f} MB of shares.")
            messages.send({})


def join_fleet(config: str | Path, name: str, model: nn.Module, samples: int) -> Participant:
    """Join the deployment that the file `config` describes, as the client `name`, which holds that many samples.

    It waits until the coordinator starts a round, and loads the global weights into the model.
    """
    deployment = read_deployment(Path(config))
    refuse_own_training(deployment)
    check_parts(model)
    check_averageable(model.state_dict(), secure=True)
    if not hasattr(samples, "__index__") or samples < 1:
        raise InputError(f"samples is {samples!r:.50}. Give the number of this client's examples, which weighs it.")
    for warning in deployment.secure.warnings(deployment.secure.min_clients):
        _LOG.warning(warning)
    return Participant(deployment, name, model, operator.index(samples), _LOG.info, _LOG.warning).start()
