"""Three servers, a coordinator and four clients, as separate processes."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import cv2
import pytest
import torch
from roles import Role
from safetensors.torch import load_file
from wire import call, read_frame

from pyfedpriv.data.signs import synthetic_signs
from pyfedpriv.deployment.config import read_deployment
from pyfedpriv.deployment.training import build_federation, prepare
from pyfedpriv.federated.guidance import combined, explore
from pyfedpriv.federated.resuming import read_progress, restore
from pyfedpriv.mpc.certificates import Credentials
from pyfedpriv.mpc.local import local_mean
from pyfedpriv.mpc.spdz.workspace import free_ports
from pyfedpriv.settings.protocols import PROTOCOLS

CLIENTS = ["ada", "ben", "cy", "dee"]
HOSTS = ["coordinator", "server0", "server1", "server2", *CLIENTS]
MODEL = """
from torch import nn
def build():
    return nn.Sequential(nn.Conv2d(3, 6, 3, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(24, 3))
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def namespaces():
    """A network for each host, joined by a bridge that has one of its own."""
    names = {host: f"pyfedpriv-{os.getpid()}-{host}" for host in ("hub", *HOSTS)}
    try:
        ip("netns", "add", hub := names["hub"])
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip("-n", hub, "link", "add", "switch", "up", "type", "bridge")
        for number, host in enumerate(HOSTS, 1):
            ip("netns", "add", names[host])
            ip(
                "-n",
                hub,
                "link",
                "add",
                host,
                "up",
                "master",
                "switch",
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                names[host],
            )
            ip("-n", names[host], "address", "add", f"10.0.0.{number}/24", "dev", "eth0")
            ip("-n", names[host], "link", "set", "eth0", "up")
        yield names
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


class Fleet:
    """Each host has a folder of its own, with no key but its own."""

    def __init__(self, cli, namespaces, **settings):
        self.namespaces, self.roles = namespaces, []
        places = [f"10.0.0.{i}:7000" for i in (1, 2, 3, 4)] if namespaces else [f"127.0.0.1:{p}" for p in free_ports(4)]
        table = {"coordinator": places[0], "servers": places[1:], "clients": CLIENTS, "classes": [0, 4, 8]}
        table |= {"model": "model.py:build", "size": 8, "rounds": 3, "epochs": 4, "rate": 0.1, "timeout": 30} | settings
        Path("all").mkdir()
        Path("all/model.py").write_text(MODEL)
        Path("all/fleet.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items()))
        cli("mpc", "certificates", "all/fleet.toml")
        for host in HOSTS:
            shutil.copytree("all", host, ignore=shutil.ignore_patterns("*.key"))
            shutil.copy(f"all/certificates/{host}.key", f"{host}/certificates")
        signs = synthetic_signs(8, 40).train
        held = {"ada": (0, 4), "ben": (4, 8), "cy": (0, 4, 8), "dee": (8,), "coordinator": (0, 4, 8)}
        for turn, (host, labels) in enumerate(held.items()):
            for index in range(turn, len(signs), len(held)):
                if (label := signs.labels[index]) in labels:
                    Path(f"{host}/data/{label}").mkdir(parents=True, exist_ok=True)
                    cv2.imwrite(f"{host}/data/{label}/{index}.png", signs.images[index])
        self.deployment = read_deployment(Path("all/fleet.toml"))

    def start(self, host, *faults, flags=()):
        config, data = Path(host, "fleet.toml").absolute(), ("--data", Path(host, "data").absolute(), "--device", "cpu")
        if host == "coordinator":
            words = "coordinator", config, *data, "--seed", 1, "--out", Path("out").absolute(), *flags
        else:
            words = ("server", config, host[-1]) if host.startswith("server") else ("client", config, host, *data)
        environment = {name: os.environ[name] for name in ("MP_SPDZ_HOME", "TMPDIR")}
        log = Path(f"{host}-{len(self.roles)}.log").absolute()
        self.roles.append(Role(words, log, environment, self.namespaces.get(host), faults))
        return self.roles[-1]

    def start_all(self, **faults):
        return {host: self.start(host, *faults.get(host, ())) for host in HOSTS}

    def check_result(self, expected, progress=None):
        """The checkpoint is, bit for bit, that of one process training on those clients, or going on from a file."""
        result = json.loads(Path("out/result.json").read_text())
        assert [entry["clients"] for entry in result["rounds"]] == expected
        tasks, clients = zip(*(prepare(self.deployment, Path(name, "data"), 1, "cpu") for name in CLIENTS), strict=True)
        federation = build_federation(self.deployment, tasks[0], clients, 1)
        federation.aggregate, federation.participants = local_mean, lambda at: list(map(CLIENTS.index, expected[at]))
        matrices = list(explore(federation, federation.participants(0), self.deployment.fleet.exploration()))
        federation.guidance = combined(matrices, len(matrices), "both", local_mean, federation.state)
        if progress:
            restore(federation, *read_progress(progress, {}, len(expected)))
        for _ in expected[1 + federation.round :]:
            federation.step()
        saved = load_file("out/model.safetensors")
        torch.testing.assert_close(saved, federation.state, rtol=0, atol=0)
        federation.task.model.load_state_dict(saved)
        return result


@pytest.fixture
def fleet(installation, cli):
    made, threads = [], torch.get_num_threads()
    torch.set_num_threads(1)  # As in the roles, so that sums round alike.
    yield lambda namespaces=None, **settings: made.append(Fleet(cli, namespaces or {}, **settings)) or made[-1]
    torch.set_num_threads(threads)
    for role in made[-1].roles if made else ():
        role.process.kill()
        role.process.join()


def test_hosts_finish_without_a_client_that_never_comes_back(namespaces, fleet):
    hosts = fleet(namespaces)
    # ada is first on the roster, and stops in the middle of an upload until the last on it has finished its own.
    slow = "slow", 1, Path("dee-7.log").absolute(), "Round 1: sent"
    roles = hosts.start_all(ada=[slow], ben=[("upload", signal.SIGKILL, 2)])
    roles["coordinator"].ends(saying="ben did not finish its upload")
    for name in ("ada", "cy", "dee"):
        roles[name].ends(saying="gave input to 3 of its rounds")
    rest = ["ada", "cy", "dee"]
    assert hosts.check_result([CLIENTS, CLIENTS, rest, rest])["accuracy"] > 0.6
    assert sorted(path.name for path in Path("out").iterdir()) == ["model.safetensors", "openings.json", "result.json"]
    for number in range(3):
        roles[f"server{number}"].process.terminate()
        roles[f"server{number}"].ends()


def test_training_outlasts_a_stalled_client_and_a_killed_party(fleet):
    hosts = fleet(timeout=8, protocol="psreplicated2k", rounds=2)
    roles = hosts.start_all(cy=[("upload", signal.SIGSTOP, 1)], coordinator=[("party", 3, 1)])
    roles["coordinator"].ends(saying="Lost cy: it did not answer in time")
    assert "Round 2 is delayed" in roles["coordinator"].said
    assert "party 1 was killed" in roles["server1"].said
    hosts.check_result([CLIENTS, ["ada", "ben", "dee"], ["ada", "ben", "dee"]])


@pytest.mark.parametrize("installation", ["real"], indirect=True)
@pytest.mark.parametrize(("protocol", "inputs"), [(name, way) for name, one in PROTOCOLS.items() for way in one.inputs])
def test_every_protocol_outlasts_a_killed_client_and_killed_parties(fleet, protocol, inputs):
    hosts = fleet(protocol=protocol, inputs=inputs, timeout=120, epochs=1)
    faults = {
        "ben": [("upload", signal.SIGKILL, 1)],
        "cy": [("party in upload", 2, 0)],
        "coordinator": [("party", 4, 2)],
    }
    roles = hosts.start_all(**faults)
    roles["coordinator"].ends(saying="ben did not finish its upload")
    assert all(f"Round {round} is delayed" in roles["coordinator"].said for round in (1, 2, 3))
    assert all(f"party {number} was killed" in roles[f"server{number}"].said for number in (0, 2))
    hosts.check_result([CLIENTS, *[["ada", "cy", "dee"]] * 3])


def test_an_opened_round_is_repeated_only_with_the_same_clients(fleet):
    hosts = fleet(rounds=2, inputs="masks")
    roles = hosts.start_all(coordinator=[("opened", 3)])
    roles["coordinator"].ends(-signal.SIGKILL, "Round 1 is done")
    roles["dee"].process.kill()
    config = Path("coordinator/fleet.toml")
    original = config.read_text()
    config.write_text(original + "patience = 2\n")
    hosts.start("coordinator").ends(1, "dee must come back")
    config.write_text(original)
    coordinator, image = hosts.start("coordinator"), next(Path("dee/data/8").iterdir())
    picture = image.read_bytes()
    image.write_bytes(next(Path("ada/data/0").iterdir()).read_bytes())
    changed = hosts.start("dee")
    coordinator.says("dee must bring the same update")
    image.write_bytes(picture)
    hosts.start("dee")
    coordinator.ends(saying="Going on after round 1")
    hosts.check_result([CLIENTS] * 3)
    changed.ends(1, "Another process has joined as dee")

    config.write_text(original + "patience = 2\n")
    for name in CLIENTS[:3]:
        hosts.start(name)
    hosts.start("coordinator", flags=["--force"]).ends(1, "The guidance failed: its mean may have been opened already")


def test_a_training_of_the_first_release_goes_on_once_the_clients_have_its_digest(fleet):
    hosts = fleet(rounds=2, server_momentum=0.5)
    shutil.copytree(stored := Path(__file__).parents[1] / "promises/format-1/deployment", "out")
    roles = {host: hosts.start(host) for host in HOSTS[:4]}
    roles["coordinator"].says("to each client's file")
    line = re.search(r'first_weights = "\w+"', roles["coordinator"].said)[0]
    for name in CLIENTS:
        Path(name, "fleet.toml").write_text(Path("all/fleet.toml").read_text() + line)
        hosts.start(name)
    roles["coordinator"].ends(saying="Going on after round 1")
    hosts.check_result([CLIENTS] * 3, stored / "progress.safetensors")


def test_only_the_roster_gets_in(fleet):
    hosts = fleet(rounds=1)
    servers = [hosts.start(f"server{number}") for number in range(3)]
    coordinator = hosts.start("coordinator")
    coordinator.says("Listening")
    servers[0].says("listening")
    (stranger := Credentials(Path("stranger"), "ada")).create("pyfedpriv ada")
    ben = hosts.deployment.credentials("ben")
    visits = [(b"1", None), (b"1", stranger), (b"1", ben), (b"0", ben), (b"P1", ben), (b"5", ben), (b"9" * 99, ben)]
    for label, shown in visits:
        with socket.create_connection(hosts.deployment.servers[0], 60) as plain, pytest.raises((OSError, EOFError)):
            read_frame(call(plain, label, shown))
    shutil.copytree("stranger", "ada/certificates", dirs_exist_ok=True)
    hosts.start("ada").ends(1, "The coordinator does not accept")
    for suffix in ("pem", "key"):
        shutil.copy(f"all/certificates/ada.{suffix}", "ada/certificates")
    shutil.copy(stranger.certificate, "ada/certificates/coordinator.pem")
    hosts.start("ada").ends(1, "its certificate is not the one on file")
    shutil.copy("all/certificates/coordinator.pem", "ada/certificates")
    Path("ada/fleet.toml").write_text(Path("all/fleet.toml").read_text() + "min_clients = 4\n")
    hosts.start("ada").ends(2, "configuration differs in min_clients")
    shutil.copy("all/fleet.toml", "ada")
    coordinator.says("its configuration differs in 'min_clients'")
    hosts.start("server1").ends(1, "Address already in use")
    servers[2].process.terminate()
    servers[2].ends()
    Path("server2/fleet.toml").write_text(Path("all/fleet.toml").read_text() + "protocol = 'semi2k'\n")
    odd = hosts.start("server2")

    shutil.copy(stranger.certificate, "dee/certificates/server2.pem")
    clients = [hosts.start(name) for name in CLIENTS]
    coordinator.says("server 0 and server 2 gave different answers")
    odd.process.terminate()
    odd.ends()
    shutil.copy("all/fleet.toml", "server2")
    hosts.start("server2")
    coordinator.ends(saying="dee could not upload")
    clients[3].says("server 2 did not present the certificate")
    # The coordinator may also have called and hung up, while another server was down.
    assert len(re.findall("Refused a connection from [^:]*: it (calls|is not)", servers[0].said)) == len(visits)
    assert "it calls as coordinator, with the certificate of ben" in servers[0].said
    assert servers[0].said.count("it calls as ada, but it did not present the certificate") == 2
    hosts.check_result([CLIENTS[:3]] * 2)
