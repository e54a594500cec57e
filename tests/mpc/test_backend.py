"""The mp-spdz back end: on stand-in parties, and on real ones where there are any."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from roles import parties_under, until
from safetensors.torch import load_file, save_file
from wire import call, frame, pack, read_frame

from pyfedpriv import ComputationError
from pyfedpriv.federated import fleet
from pyfedpriv.mpc.backends import secure_mean
from pyfedpriv.mpc.local import local_mean
from pyfedpriv.mpc.spdz import program as programs
from pyfedpriv.mpc.spdz import workspace as workspaces
from pyfedpriv.mpc.spdz.backend import Running
from pyfedpriv.mpc.spdz.parties import Parties, check_host
from pyfedpriv.mpc.spdz.program import Program
from pyfedpriv.mpc.spdz.session import give_input, linked
from pyfedpriv.mpc.spdz.workspace import temporary_workspace
from pyfedpriv.settings import Secure
from pyfedpriv.settings.protocols import PROTOCOLS

MODEL = """
from torch import nn
def build():
    return nn.Sequential(nn.Conv2d(3, 2, 3, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 12))
"""
VALUES = np.arange(4, dtype=np.uint64)


def states(count, seed=0):
    torch.manual_seed(seed)
    return [
        {"z": torch.randn(30, 7).T * 1e5, "half": torch.randn(3).half(), "n": torch.tensor(i), "none": torch.zeros(0)}
        for i in range(count)
    ]


def same_bits(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.fixture
def start(installation, request):
    def running(prepare=lambda workspace: None, **values):
        settings = Secure(backend="mp-spdz", **values)
        manager = temporary_workspace(check_host(settings))
        workspace = manager.__enter__()
        request.addfinalizer(lambda: manager.__exit__(None, None, None))
        prepare(workspace)
        started = Running(workspace, Program.fitting(settings, len(VALUES)), settings)
        request.addfinalizer(started.stop)
        return started

    return running


@pytest.mark.parametrize(("protocol", "inputs"), [(name, way) for name, one in PROTOCOLS.items() for way in one.inputs])
def test_every_sound_pairing_gives_the_bits_of_local(installation, monkeypatch, protocol, inputs):
    monkeypatch.setattr(programs, "_CHUNK", 64)
    short = [{"z": state["z"][:2]} for state in states(3)]
    with secure_mean(Secure(backend="mp-spdz", protocol=protocol, inputs=inputs), keeps=True) as mean:
        for given, weights in ((states(4), [1, 50, 7, 1000]), (short, [1, 2, 3]), (states(3, 1), [5, 5, 1])):
            same_bits(mean(given, weights), local_mean(given, weights, protocol))
        fixed, uploaded = states(4, 2), [mean.running.uploaded]
        for owners in ([0, 1, 3], [1, 2, 3], [0, 2, 3]):
            given = [fixed[owner] for owner in owners]
            same_bits(mean(given, [1] * 3, owners), local_mean(given, [1] * 3))
            uploaded.append(mean.running.uploaded)
    three, one, none = np.diff(uploaded)
    assert (three, none) == (3 * one, 0)


def test_spdz2k_starts_with_a_fresh_key_every_time(installation):
    settings, keys = Secure(backend="mp-spdz", protocol="spdz2k"), []
    with temporary_workspace(check_host(settings)) as workspace:
        for _ in range(2):
            running = Running(workspace, Program.fitting(settings, len(VALUES)), settings)
            running.stop()
            keys.append({path.read_bytes() for path in workspace.keys.rglob("Player-MAC-Keys-*")})
    assert len(keys[0]) >= 3 and not keys[0] & keys[1]


def test_the_parties_refuse_a_mean_of_too_few(start):
    running = start()
    for client in (1, 2):
        running.add(client, VALUES)
    with pytest.raises(ComputationError, match="refused: a mean needs at least 3 clients"), running.explaining():
        running.controller.open(4)
    # A server of a deployment has only its own party's log.
    assert all("refused: a mean needs" in log.read_text() for log in running.parties.logs.values())


@pytest.mark.parametrize(
    "said",
    ["timed out while waiting for client", "Timed out waiting for peer. See", "cannot connect from a to b:1 after 9"],
)
def test_the_wait_that_is_compiled_in_is_told_apart_from_our_timeout(tmp_path, said):
    (log := tmp_path / "log").write_text(f"{said}\nended with status 1\n")
    assert "for 60 s. timeout cannot raise that" in Parties.cause(SimpleNamespace(logs={1: log}))


def test_a_compiler_that_hangs_is_a_failure_with_its_cause(tmp_path, monkeypatch):
    (tmp_path / "compile.py").write_text("import time\ntime.sleep(60)")
    monkeypatch.setattr(workspaces, "_COMPILE_SECONDS", 0.05)
    monkeypatch.setattr(workspaces, "free_ports", range)
    with pytest.raises(ComputationError, match=r"did not compile our program within 0\.05 s"):
        workspaces.Workspace(tmp_path, tmp_path / "work").compile(Program.fitting(Secure(), 4))


@pytest.mark.parametrize("installation", ["real"], indirect=True)
def test_the_real_compiler_is_ended_at_its_limit_and_works_afterwards(start, scratch, monkeypatch):
    def hurry(workspace):
        with monkeypatch.context() as patch, pytest.raises(ComputationError, match=r"within 0\.2 s"):
            patch.setattr(workspaces, "_COMPILE_SECONDS", 0.2)
            workspace.compile(Program.fitting(Secure(), 2**24))
        assert not parties_under(scratch)

    start(hurry).add(1, VALUES)


def test_an_opened_sum_cannot_be_opened_with_one_more(start):
    running = start(min_clients=2)
    for client in (1, 2):
        running.add(client, VALUES)
    assert running.controller.open(4).tolist() == [0, 2, 4, 6]
    running.add(3, VALUES)
    with pytest.raises(ComputationError, match="at least 2 clients"), running.explaining():
        running.controller.open(4)


def test_a_client_cannot_count_twice(start):
    running = start()
    running.add(2, VALUES)
    with pytest.raises(ComputationError, match="cannot count twice"), running.explaining():
        running.add(2, VALUES)


@pytest.mark.parametrize(("client", "shift", "saying"), [(2, 0, "out of turn"), (1, 1, "another round")])
def test_only_the_invited_input_is_taken(start, client, shift, saying):
    running = start()
    ticket, own = running.controller.invite(1, 4), running.workspace.credentials(f"C{client}")
    with (
        pytest.raises(ComputationError, match=saying),
        running.explaining(),
        linked(running.route, running.program, client, own) as link,
    ):
        give_input(link, running.program, ticket ^ shift, VALUES)


def test_a_client_sends_nothing_to_parties_with_a_lower_minimum(start):
    running = start(min_clients=2)
    running.controller.invite(1, 4)
    wanted, own = Program.fitting(Secure(), 4), running.workspace.credentials("C1")
    with pytest.raises(ConnectionError, match="another min_clients"), linked(running.route, wanted, 1, own):
        pass


def test_a_changed_share_stops_psreplicated2k(start):
    running = start(protocol="psreplicated2k")
    for client in (1, 2):
        running.add(client, VALUES)
    ticket = running.controller.invite(3, 4)
    connections = [call(running.route.connect(party), b"3") for party in range(3)]
    for party, connection in enumerate(connections):
        with closing(connection):
            read_frame(connection), read_frame(connection)
            connection.sendall(frame(pack([ticket, 1])) + frame(pack([party == 1, *[0] * 7])))
            read_frame(connection)
    running.controller.confirm()
    with pytest.raises(ComputationError, match="a share was changed"), running.explaining():
        running.controller.open(4)


@pytest.mark.parametrize(
    ("how", "saying"), [(signal.SIGKILL, "party 1 was killed by signal 9"), (signal.SIGSTOP, "server 1 did not answer")]
)
def test_a_party_that_dies_or_stalls_is_named(start, scratch, how, saying):
    running = start(timeout=5)
    running.add(1, VALUES)
    os.kill(*parties_under(scratch, 1), how)
    with pytest.raises(ComputationError, match=saying), running.explaining():
        running.add(2, VALUES)
    assert not parties_under(scratch)


def test_a_wrong_certificate_is_named(start):
    def swap(workspace):
        workspace.credentials("P2")
        trusted = workspace.credentials("other")
        real = workspace.credentials
        workspace.credentials = lambda name: trusted if name == "P2" else real(name)

    with pytest.raises(ComputationError, match="server 2 did not present the certificate"):
        start(swap)


def test_isolated_parties_are_out_of_reach_and_mind_no_busy_port(start):
    busy = []
    running = start(lambda workspace: busy.append(socket.create_server(("127.0.0.1", workspace.client_ports[0]))))
    with busy[0], socket.socket() as outside:
        assert outside.connect_ex(("127.0.0.1", running.workspace.client_ports[1]))
        for client in (1, 2, 3):
            running.add(client, VALUES)
        assert running.controller.open(4).tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize("installation", ["stand-in"], indirect=True)  # Real parties would listen on every interface.
def test_without_isolation_a_busy_port_is_named(start):
    start(isolate=False).add(1, VALUES)
    busy = []
    with pytest.raises(ComputationError, match="party 2 found its port in use"):
        start(lambda space: busy.append(socket.create_server(("127.0.0.1", space.peer_ports[2]))), isolate=False)
    busy[0].close()


def test_parties_end_when_their_owner_is_killed(installation, scratch):
    script = """
import os, signal
from pyfedpriv.mpc.spdz import parties, program, workspace
from pyfedpriv.settings import Secure
with workspace.temporary_workspace(parties.check_host(Secure())) as space:
    for party in range(3):
        space.credentials(f"P{party}")
    running = parties.Parties(space, program.Program.fitting(Secure(), 4), range(3), True)
    running.connect(space.client_ports[2], 60)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    until(lambda: not parties_under(scratch), 20)


def test_train_resumes_after_a_killed_party_to_the_model_of_local(installation, cli, scratch, monkeypatch):
    Path("model.py").write_text(MODEL)
    train = "train", "--algorithm", "ppflex", "--model", "model.py:build", "--size", 8, "--clients", 4, "--rounds", 4
    train, save = (*train, "--per-round", 3, "--refresh", "--batch-size", 200), fleet.save_progress
    cli(*train, "--out", "local")

    def save_and_kill(path, federation, *rest):
        save(path, federation, *rest)
        if federation.round == 2:
            os.kill(*parties_under(scratch, 0), signal.SIGKILL)

    monkeypatch.setattr(fleet, "save_progress", save_and_kill)
    cli.fails(*train, "--backend", "mp-spdz", "--out", "real", saying="party 0 was killed", code=1)
    done = cli(*train, "--backend", "mp-spdz", "--out", "real")
    assert "Training: 2/4" in done.stderr
    assert "one process holds every update" in done.stdout
    same_bits(load_file("real/model.safetensors"), load_file("local/model.safetensors"))


def test_kill_leaves_no_keys_or_shares_behind(installation, cli, scratch, monkeypatch):
    monkeypatch.setattr(fleet, "save_progress", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    Path("model.py").write_text(MODEL)
    train = "train", "--algorithm", "ppflex", "--model", "model.py:build", "--size", 8, "--clients", 3
    cli(*train, "--backend", "mp-spdz", "--batch-size", 400, "--out", "out", code=1)
    assert not [*scratch.glob("pyfedpriv-*"), *Path().glob("out")]


def test_aggregate(installation, cli):
    for name, state in zip("abc", states(3), strict=True):
        save_file({key: value.contiguous() for key, value in state.items()}, name)
    real = "--backend", "mp-spdz", "--protocol", "PSReplicated2k"
    cli("aggregate", *"abc", "--samples", "3,1,9", "--out", "local")
    cli("aggregate", *"abc", "--samples", "3,1,9", *real, "--out", "real")
    assert Path("real").read_bytes() == Path("local").read_bytes()
    cli.fails("aggregate", *"ab", *real, "--out", "two", saying="no mean of fewer than 3")
    assert "Warning: A mean over two" in cli("aggregate", *"ab", *real, "--min-clients", 2, "--out", "two").stderr


def test_what_cannot_run_is_refused_before_any_work(cli, monkeypatch):
    train = "train", "--algorithm", "ppflex", "--backend", "mp-spdz", "--out", "out"
    cli.fails(*train, "--protocol", "spdz2k", "--inputs", "shares", saying="spdz2k cannot take shares")
    cli.fails(*train, "--per-round", 2, saying="per_round is 2")
    cli.fails(*train, "--algorithm", "fedavg", saying="Set algorithm to ppflex")
    monkeypatch.delenv("MP_SPDZ_HOME", raising=False)
    cli.fails(*train, saying="MP_SPDZ_HOME is not set")
    monkeypatch.setenv("MP_SPDZ_HOME", ".")
    cli.fails(*train, saying="has no compile.py")
    Path("compile.py").touch()
    cli.fails(*train, saying="replicated-ring-party.x")
    assert not Path("out").exists()
