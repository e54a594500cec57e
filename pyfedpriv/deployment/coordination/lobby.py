"""The clients that are connected to the coordinator just now."""

import socket
import threading
from contextlib import closing, suppress
from dataclasses import dataclass

from ...core.progress import Log
from ..config import COORDINATOR, Deployment
from ..messages import VERSION, MessageSocket
from ..network import explain, holders, keep_alive, tls_context
from ..statements import Start


@dataclass(eq=False)
class Member:
    name: str
    messages: MessageSocket
    samples: int
    process: str
    holds: Start | None = None
    """The position that it has reached on this connection."""


class Lobby:
    def __init__(self, deployment: Deployment, log: Log) -> None:
        clients = [deployment.credentials(name) for name in deployment.clients]
        self._deployment, self._log, self._holders = deployment, log, holders(clients)
        self._context = tls_context(deployment.credentials(COORDINATOR), clients, server=True)
        self._members: dict[str, Member] = {}
        self._replaced: set[str] = set()
        self._leaving: list[Member] = []
        self._changed, self._closed = threading.Condition(), threading.Event()

    def open(self, listener: socket.socket) -> None:
        def accept() -> None:
            while not self._closed.is_set():
                with suppress(OSError):
                    connection, origin = listener.accept()
                    threading.Thread(target=self._admit, args=(connection, origin[0]), daemon=True).start()
                    continue
                self._closed.wait(0.1)

        listener.settimeout(0.2)
        threading.Thread(target=accept, daemon=True).start()

    def _admit(self, connection: socket.socket, origin: str) -> None:
        timeout = self._deployment.secure.timeout
        try:
            connection.settimeout(timeout)
            connection = secured = self._context.wrap_socket(keep_alive(connection), server_side=True)
            if (name := self._holders.get(secured.getpeercert(binary_form=True) or b"")) is None:
                raise ConnectionError("it is not on the roster")
            messages, origin = MessageSocket(secured, timeout), name
            messages.send({"version": VERSION, "terms": self._deployment.terms()})
            hello, _ = messages.receive(timeout)
            if "differs" in hello:
                raise ConnectionError(f"its configuration differs in {hello['differs']!r:.200}")
            if (process := str(hello.get("process"))) in self._replaced:
                messages.send({"do": "leave"})
                raise ConnectionError("another process has joined under that name since")
            if type(hello.get("samples")) is not int or hello["samples"] < 1:
                raise ConnectionError("it has no samples")
        except OSError as error:
            connection.close()
            return self._log(f"Refused a connection from {origin}: {explain(error)}.")
        self._log(f"{name} joined.")
        with self._changed:
            if name in self._members and self._members[name].process != process:
                self._replaced.add(self._members[name].process)
                self._leaving.append(self._members[name])
            self._members[name] = Member(name, messages, hello["samples"], process)
            self._changed.notify_all()

    def present(self) -> list[Member]:
        """The connected clients, in the roster's order. Call it only between exchanges with them.

        Those that were replaced are told to leave here, since the training may be over before they call again.
        """
        with self._changed:
            while self._leaving:
                with suppress(OSError), closing(self._leaving.pop().messages) as messages:
                    messages.send({"do": "leave"})
            return [self._members[name] for name in sorted(self._members)]

    def wait_for_all(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._members) == len(self._deployment.clients), seconds)

    def drop(self, member: Member, error: OSError) -> None:
        """Disconnect a client, which may connect again."""
        member.messages.close()
        with self._changed:
            if self._members.get(member.name) is member:
                del self._members[member.name]
        if not self._closed.is_set():
            self._log(f"Lost {member.name}: {explain(error)}.")

    def close(self) -> None:
        self._closed.set()
        for member in self.present():
            member.messages.close()
