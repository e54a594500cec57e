import json
import os
from pathlib import Path

import pytest
from installations import installation, scratch  # noqa: F401
from roles import CHUNK, Role

from pyfedpriv.deployment.clients import contributor
from pyfedpriv.mpc.spdz import program
from pyfedpriv.mpc.spdz.workspace import free_ports


class Hosts:
    """A deployment of ada, ben and cy in one folder, for clients that run in the test's own process."""

    def __init__(self, cli):
        self._cli, self._places, self.roles = cli, [f"127.0.0.1:{port}" for port in free_ports(4)], []

    def configure(self, **settings):
        table = {"coordinator": self._places[0], "servers": self._places[1:], "clients": ["ada", "ben", "cy"]}
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in (table | {"patience": 20} | settings).items()]
        Path("fleet.toml").write_text("".join(lines))
        if not Path("certificates").exists():
            self._cli("mpc", "certificates", "fleet.toml")

    def start(self, role, *words, config="fleet.toml"):
        environment = {name: os.environ[name] for name in ("MP_SPDZ_HOME", "TMPDIR")}
        log = Path(f"{role}-{len(self.roles)}.log").absolute()
        self.roles.append(Role([role, Path(config).absolute(), *words], log, environment))
        return self.roles[-1]

    def serve(self, **settings):
        self.configure(**settings)
        servers = [self.start("server", number) for number in range(3)]
        for server in servers:
            server.says("listening")
        return servers


@pytest.fixture
def hosts(cli, monkeypatch):
    monkeypatch.setattr(program, "_CHUNK", CHUNK)
    monkeypatch.setattr(contributor, "_PIECE", CHUNK)
    yield (made := Hosts(cli))
    for role in made.roles:
        role.process.kill()
        role.process.join()
