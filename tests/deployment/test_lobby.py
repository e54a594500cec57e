"""The coordinator's lobby, with clients that only say hello."""

import socket
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from pyfedpriv.deployment.config import COORDINATOR, Address, read_deployment
from pyfedpriv.deployment.coordination.lobby import Lobby
from pyfedpriv.deployment.messages import MessageSocket
from pyfedpriv.deployment.network import listen, tls_context

CONFIG = """
coordinator = "127.0.0.1:7000"
servers = ["127.0.0.1:7001", "127.0.0.1:7002", "127.0.0.1:7003"]
clients = ["ada", "ben", "cy"]
classes = 3
"""


def test_a_replaced_client_is_told_to_leave_without_calling_again(cli):
    Path("fleet.toml").write_text(CONFIG)
    cli("mpc", "certificates", "fleet.toml")
    deployment = read_deployment(Path("fleet.toml"))
    context = tls_context(deployment.credentials("ada"), [deployment.credentials(COORDINATOR)], server=False)
    with ExitStack() as stack:
        listener = stack.enter_context(listen(Address("127.0.0.1", 0)))
        lobby = stack.enter_context(closing(Lobby(deployment, print)))
        lobby.open(listener)

        def join(process):
            connection = context.wrap_socket(socket.create_connection(listener.getsockname(), 60))
            messages = stack.enter_context(closing(MessageSocket(connection, 60)))
            messages.receive(60)
            messages.send({"samples": 1, "process": process})
            for _ in range(6000):
                if [member.process for member in lobby.present()] == [process]:
                    return messages
                lobby.wait_for_all(0.01)
            pytest.fail(f"The {process} process was not admitted.")

        first = join("first")
        join("second")
        assert first.receive(60)[0] == {"do": "leave"}
