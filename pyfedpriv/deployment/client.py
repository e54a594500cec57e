"""A client, which trains on its own folder and sends nothing of the result but shares."""

import hashlib
import hmac
import secrets
import socket
import ssl
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..core.errors import ComputationError, InputError
from ..core.progress import Log
from ..core.seeds import digest
from ..core.update import State, check_state, listing
from ..federated.classification import as_client
from ..federated.guidance import explore, normalised
from ..federated.resuming import restore
from ..mpc.spdz.program import Program
from ..mpc.spdz.session import give_input, linked
from .config import COORDINATOR, Deployment
from .messages import LONGEST_BODY, VERSION, MessageSocket
from .network import explain, keep_alive, route_to_servers, tls_context
from .rounds import round_name
from .training import build_federation, layout_of, read_images

_MOST_FAILURES = 5  # Uploads in a row.
_PAUSE = 0.5
_HINT = "If that lasts, check that this host and the servers have each other's current certificates."


class Participant:
    def __init__(self, deployment: Deployment, name: str, data: Path, device: torch.device, log: Log) -> None:
        if name not in deployment.clients:
            raise InputError(f"{name} is not on the roster. The clients are {listing(deployment.clients, 20)}.")
        self._deployment, self._own, self._log = deployment, deployment.credentials(name), log
        self._context = tls_context(self._own, [deployment.credentials(COORDINATOR)], server=False)
        self._route, self._number = route_to_servers(deployment), deployment.number(name)
        split = read_images(deployment, data)
        self._hello: dict[str, Any] = {"samples": len(split), "process": secrets.token_hex()}
        # Its place in the list picks its random streams, as in a simulated federation. It trains no other.
        self._federation = build_federation(deployment, [as_client(split, device)] * self._number, 0, device)
        self._program = Program.fitting(deployment.secure, layout_of(self._federation, 1).length)
        self._request, self._mark, self._failures = "", "", 0
        self._result: State = {}
        self.rounds: set[int] = set()

    def run(self) -> None:
        """Take part until the training is over. A lost coordinator is called again."""
        address, timeout = self._deployment.coordinator, self._deployment.secure.timeout
        end, told = time.monotonic() + self._deployment.waiting.patience, ""
        while True:
            joined = False
            try:
                connection = self._context.wrap_socket(keep_alive(socket.create_connection(address, timeout)))
                with closing(MessageSocket(connection, timeout)) as messages:
                    self._join(messages)
                    joined = True
                    return self._obey(messages)
            except ssl.SSLCertVerificationError as error:
                raise ComputationError(f"The coordinator at {address} is not trusted: {explain(error)}.") from error
            except OSError as error:
                if "ALERT" in (getattr(error, "reason", None) or ""):
                    raise ComputationError(
                        f"The coordinator does not accept {self._own.certificate} ({explain(error)}). "
                        "Hand it to the coordinator and the servers, and have this client put on their roster."
                    ) from error
                if joined:
                    end, told = time.monotonic() + self._deployment.waiting.patience, ""
                if time.monotonic() > end:
                    raise ComputationError(f"Gave up on the coordinator at {address}: {explain(error)}.") from error
                if told != (told := explain(error)):
                    self._log(f"Waiting for the coordinator at {address}: {told}.")
                time.sleep(_PAUSE)

    def _join(self, messages: MessageSocket) -> None:
        greeting, _ = messages.receive(self._deployment.secure.timeout)
        if greeting.get("version") != VERSION:
            raise InputError("The coordinator runs another release of pyfedpriv. Install the same on every host.")
        if other := [key for key, value in self._deployment.terms().items() if greeting["terms"].get(key) != value]:
            messages.send({"differs": listing(other)})
            raise InputError(f"The coordinator's configuration differs in {listing(other)}. Use the same file as it.")
        messages.send(self._hello)
        self._log(f"Joined with {self._hello['samples']:,} images.")

    def _obey(self, messages: MessageSocket) -> None:
        while True:
            message, body = messages.receive(None, LONGEST_BODY)
            if message["do"] == "finish":
                return
            if message["do"] == "leave":
                raise ComputationError(f"Another process has joined as {self._own.name}. Run each client only once.")
            if message["do"] == "train":
                self._train(message, body)
                messages.send({"mark": self._mark})
                continue
            try:
                self._upload(message)
            except ConnectionError as error:
                self._failures += 1
                self._log(f"The upload failed: {error}. {_HINT}")
                messages.send({"failed": str(error)})
                if self._failures == _MOST_FAILURES:
                    raise ComputationError(f"{_MOST_FAILURES} uploads in a row failed. The last: {error}.") from error
            else:
                self._failures = 0
                messages.send({})

    def _train(self, message: dict[str, Any], body: bytes) -> None:
        """Train, or explore in round 0. A repeated request gets the same result, as an opened round requires."""
        federation, request = self._federation, digest(message, hashlib.sha256(body).digest())
        if request == self._request:
            return
        tensors = safetensors.torch.load(body)
        sent = {key.removeprefix("state/"): value for key, value in tensors.items() if key.startswith("state/")}
        check_state(sent, federation.state, "The coordinator's model", other="this host's")
        restore(federation, message, tensors)
        federation.seed = message["seed"]
        if federation.round:
            self._result = federation.train(self._number - 1, federation.decayed())
        else:
            self._result = normalised(*explore(federation, [self._number - 1], self._deployment.fleet.exploration()))
        try:  # Now, so that the others do not have to upload again for it.
            values = layout_of(federation, federation.round).encode(self._result, 1.0)
        except InputError as error:
            raise ComputationError(f"Training diverged: {error} Lower the rate.") from error
        self._request, self._mark = request, hmac.digest(self._own.key.read_bytes(), values.data, "sha256").hex()

    def _upload(self, message: dict[str, Any]) -> None:
        round = self._federation.round
        weight = self._hello["samples"] / message["samples"] if round else 1 / message["clients"]
        values = layout_of(self._federation, round).encode(self._result, weight)
        with linked(self._route, self._program, self._number, self._own) as link:
            give_input(link, self._program, message["ticket"], values)
        self.rounds.add(round)
        self._log(f"{round_name(round)}: sent {link.sent / 1e6:.1f} MB of shares.")
