"""What a server's pool refuses. Each refusal is an error at the coordinator, and never a wrong sum."""

from pathlib import Path

import numpy as np
import pytest

from pyfedpriv.core.seeds import digest
from pyfedpriv.deployment.config import read_deployment
from pyfedpriv.deployment.network import route_to_servers
from pyfedpriv.deployment.statements import Start, Statement, as_words
from pyfedpriv.mpc.spdz.program import Program
from pyfedpriv.mpc.spdz.session import Controller, give_input, linked

VALUES = np.arange(128, dtype=np.uint64)
START = Start(digest(), 1, digest(), digest())


def test_only_a_whole_sum_of_enough_clients_is_opened_and_only_once(installation, hosts):
    servers = hosts.serve(clients=["ada", "ben", "cy", "dee"], protocol="semi2k")
    deployment = read_deployment(Path("fleet.toml"))
    route, program = route_to_servers(deployment), Program.deployed(deployment.secure, len(VALUES))

    def give(name, ticket, half=False):
        statement = as_words(Statement(START, len(VALUES), 1, 3, "1", "0", digest(name)))
        with linked(route, program, deployment.number(name), deployment.credentials(name), (), statement) as link:
            if half:
                link.send([ticket, 2])
                return link.upload(VALUES[:64], program.chunk, program.method)
            give_input(link, program, ticket, VALUES)

    def refused(saying, act):
        with linked(route, program, 0, deployment.credentials("coordinator"), [len(VALUES)]) as link:
            ticket = (controller := Controller(link, program)).pool(len(VALUES))
            give("cy", ticket), give("ada", ticket)
            count = act(controller, ticket)
            with pytest.raises(ConnectionError):
                controller.close(count)
                controller.open(len(VALUES))
        for server in servers:
            server.says(saying)

    def twice(controller, ticket):
        for name, shown, saying in (("ada", ticket, "cannot count twice"), ("ben", ticket ^ 1, "another round")):
            with pytest.raises(ConnectionError):
                give(name, shown)
            servers[0].says(saying)
        give("ben", ticket)
        assert controller.close(3) == 0 and controller.open(len(VALUES)).tolist() == (3 * VALUES).tolist()
        with pytest.raises(ConnectionError):
            give("dee", ticket)
        return 4

    def half(controller, ticket):
        give("ben", ticket), give("dee", ticket, half=True)
        for server in servers:
            server.says("Lost dee: it closed")
        return 3

    refused("over fewer clients than min_clients", lambda *_: 2)
    refused("a mean of 3 clients, but 4 began to upload and 3 finished", half)
    refused("a mean of 4 clients, but 0 began", twice)
