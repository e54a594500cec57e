"""Honest servers and clients, and a coordinator in the test's own process that cheats."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn

from pyfedpriv import ComputationError, join_fleet
from pyfedpriv.core.seeds import torch_stream
from pyfedpriv.core.task import Task
from pyfedpriv.deployment.config import read_deployment
from pyfedpriv.deployment.coordination.coordinator import secure_round
from pyfedpriv.deployment.coordination.course import Course
from pyfedpriv.deployment.coordination.errands import Errand, dismiss
from pyfedpriv.deployment.coordination.lobby import Lobby
from pyfedpriv.deployment.coordination.openings import Openings
from pyfedpriv.deployment.coordination.rounds import Rounds
from pyfedpriv.deployment.network import listen
from pyfedpriv.deployment.position import Position
from pyfedpriv.deployment.training import build_federation
from pyfedpriv.mpc.spdz.session import Controller
from pyfedpriv.settings.protocols import PROTOCOLS

NAMES = ["ada", "ben", "cy", "dee"]
# The stand-in has one path for shares and one for masks. Real parties are tried under every protocol.
PAIRINGS = [("stand-in", "spdz2k"), ("stand-in", "replicated2k"), *(("real", protocol) for protocol in PROTOCOLS)]
under_each_protocol = pytest.mark.parametrize(("installation", "protocol"), PAIRINGS, indirect=["installation"])
with_one_stand_in = pytest.mark.parametrize(("installation", "protocol"), PAIRINGS[1:], indirect=["installation"])


def build(seed):
    with torch_stream(seed, "weights"):
        return nn.Linear(4, 2)


def honest_client(name, model):
    """It adds its own number to every weight, and 1 to the bias. If that is frozen, dee alone still does."""
    with join_fleet("fleet.toml", name, model, 10) as fleet:
        fleet.explore(lambda: model.weight.data.add_(torch.arange(8.0).view(2, 4)))
        for _ in fleet.rounds():
            model.weight.data += NAMES.index(name) + 1
            model.bias.data += model.bias.requires_grad or name == "dee"
            model.load_state_dict(fleet.mean(model.state_dict()))
    return model


class Coordinator:
    """It keeps no record of its own, and has clients of its own in threads."""

    def __init__(self, stack, model):
        self.deployment, self.said, self._model = read_deployment(Path("fleet.toml")), [], model
        self._threads = stack.enter_context(ThreadPoolExecutor(8))
        self.lobby = stack.enter_context(closing(Lobby(self.deployment, self.said.append)))
        self.lobby.open(stack.enter_context(listen(self.deployment.coordinator)))
        self.clients = {}

    def call(self, *names):
        self.clients |= {name: self._threads.submit(honest_client, name, copy.deepcopy(self._model)) for name in names}
        self.lobby.wait_for_all(60)

    def course(self, seed, model=None):
        return Course(self.deployment, build_federation(self.deployment, Task(model or build(seed), ()), [], seed))

    @contextmanager
    def _rounds(self):
        rounds = Rounds(self.deployment, Openings(None), 10, self.said.append)
        try:
            yield rounds
        finally:
            rounds.hang_up()

    def honestly(self, course):
        with self._rounds() as rounds:
            return secure_round(course, self.lobby, rounds)

    def mean(self, course, errand):
        with self._rounds() as rounds:
            return rounds.mean(errand, course.position.round, "", course.position.layout())

    def errand(self, course):
        return Errand(course, self.lobby, course.key())


@pytest.fixture
def coordinating(hosts):
    @contextmanager
    def start(model=None, **settings):
        servers = hosts.serve(**{"clients": NAMES, "algorithm": "fedavg", "patience": 2} | settings)
        with ExitStack() as stack:
            coordinator = Coordinator(stack, model or build(99))
            coordinator.servers = servers
            coordinator.call(*NAMES)
            yield coordinator

    return start


def opened_means():
    """On each server's disk."""
    return [len(list(Path(f"certificates/ledgers/server{number}").glob("*-*.json"))) for number in range(3)]


@contextmanager
def refused(saying, monkeypatch):
    """The servers name the cause. The coordinator asks for the opening all the same, and gets nothing."""
    close, before, insisted = Controller.close, opened_means(), []

    def insisting(self, clients):
        answer = close(self, clients)
        with pytest.raises(ConnectionError):
            self.open(10)
        insisted.append(answer)
        return answer

    with monkeypatch.context() as patch, pytest.raises(ComputationError, match=f"servers refuse.*{saying}"):
        patch.setattr(Controller, "close", insisting)
        yield
    assert insisted and opened_means() == before


class Singling:
    """Treats dee otherwise than the rest: with another errand, with another order, or not at all."""

    def __init__(self, errand, for_dee=None, order=None, without=()):
        self._errand, self._for_dee, self._order, self._without = errand, for_dee or errand, order or {}, without

    def present(self):
        self._for_dee.present()
        return {name: count for name, count in self._errand.present().items() if name not in self._without}

    def ask(self, names, order):
        answers = {}
        for name in names:
            errand, changes = (self._for_dee, self._order) if name == "dee" else (self._errand, {})
            answers |= errand.ask([name], order and order | changes)
        return answers


@under_each_protocol
def test_no_mean_is_opened_over_clients_that_were_treated_differently(
    installation, coordinating, protocol, monkeypatch
):
    with coordinating(protocol=protocol, model=build(1).double()) as coordinator:
        course = coordinator.course(1)
        with refused("not weighed by their shares", monkeypatch):
            coordinator.mean(course, Singling(coordinator.errand(course), order={"samples": 10}))
        with refused("would not withhold just those tensors", monkeypatch):
            coordinator.mean(course, Singling(coordinator.errand(course), order={"withheld": "01"}))
        # Both models pass a client's own check: each follows from the seed, in one of two precisions.
        course, other = coordinator.course(2), coordinator.course(2, build(2).double())
        with refused("were sent different weights", monkeypatch):
            coordinator.mean(course, Singling(coordinator.errand(course), coordinator.errand(other)))
        with refused("name different trainings or rounds", monkeypatch):
            coordinator.mean(course, Singling(coordinator.errand(course), coordinator.errand(coordinator.course(3))))
        for server in coordinator.servers:
            server.says("Refused to open a mean: its clients were sent different weights")
        assert opened_means() == [0, 0, 0]
        dismiss(coordinator.course(4), coordinator.lobby)


@with_one_stand_in
def test_no_second_mean_differs_by_a_client_even_after_a_restart(
    installation, hosts, coordinating, protocol, monkeypatch
):
    with coordinating(protocol=protocol) as coordinator:
        course = coordinator.course(1)
        first = coordinator.mean(course, coordinator.errand(course))
        for number, server in enumerate(coordinator.servers):
            server.process.terminate()
            server.ends()
            hosts.start("server", number).says("listening")
        with refused("was opened over other clients", monkeypatch):
            coordinator.mean(course, Singling(coordinator.errand(course), without=["dee"]))
        assert coordinator.honestly(course).total.tolist() == first.total.tolist()
        dismiss(course, coordinator.lobby)
    for client in coordinator.clients.values():
        torch.testing.assert_close(client.result().weight, build(1).weight + 2.5)


@with_one_stand_in
def test_clients_train_on_no_weights_that_the_coordinator_made_up(installation, coordinating, protocol):
    def refusal(name, course):
        errand = coordinator.errand(course)
        errand.present()
        assert errand.ask([name], None) == {}
        cause = str(coordinator.clients[name].exception(60))
        assert cause[:60] in coordinator.said[-1].replace("\\'", "'")
        return cause

    with coordinating(protocol=protocol, algorithm="ppflex", server_momentum=0.5) as coordinator:
        crafted = build(1)
        crafted.weight.data[0, 0] += 1e-6
        assert "first weights do not follow from its seed" in refusal("ada", coordinator.course(1, crafted))
        coordinator.call("ada")
        course = coordinator.course(1)
        for _ in range(3):
            coordinator.honestly(course)
        last, before = course.previous, opened_means()

        forged = copy.copy(course)
        forged.opened = course.opened + 1
        assert "the servers opened another mean" in refusal("ada", forged)
        forged.opened = course.opened
        for name, part in (("ben", "velocity"), ("cy", "guidance")):
            parts = {"state": last.state, "velocity": last.velocity, "guidance": last.guidance}
            parts[part] = parts[part] | {"weight": torch.ones(2, 4)}
            forged.previous = Position(last.origin, last.round, **parts)
            assert "the servers have no record" in refusal(name, forged)
        forged.previous = forged.opened = None
        assert "follow from no opened mean" in refusal("dee", forged)
        assert opened_means() == before

        coordinator.call(*NAMES)  # They are new, and catch up from the last mean alone.
        coordinator.honestly(course)
        dismiss(course, coordinator.lobby)
    for client in coordinator.clients.values():
        torch.testing.assert_close(client.result().state_dict(), course.position.state, rtol=0, atol=0)


@under_each_protocol
def test_a_layer_that_one_client_alone_trains_is_not_opened(installation, coordinating, protocol, monkeypatch):
    model = build(1)
    model.bias.requires_grad_(False)
    with coordinating(protocol=protocol, model=model) as coordinator:
        course = coordinator.course(1, copy.deepcopy(model))
        with refused("would not withhold just those tensors", monkeypatch), monkeypatch.context() as patch:
            patch.setattr("pyfedpriv.deployment.coordination.rounds.to_withhold", lambda *_: "00")
            coordinator.honestly(course)
        mean = coordinator.honestly(course)
        assert mean.withheld == ["bias"] and not mean.total[:2].any()
        assert "fewer than 3 clients changed bias" in coordinator.said[-1]
        dismiss(course, coordinator.lobby)
    trained = coordinator.clients["dee"].result()
    assert trained.bias.equal(model.bias) and trained.weight.allclose(model.weight + 2.5)
    assert json.loads(next(Path("certificates/ledgers/server0").glob("*-*.json")).read_text())["moved"] == "01"
