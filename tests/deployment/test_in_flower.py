"""PPFLex in Flower's own strategies and client apps, joined in this process, over three servers."""

import copy
import os
import pickle
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pyfedpriv import ComputationError, InputError, flower_mod, flower_strategy
from pyfedpriv.deployment.coordination.rounds import Rounds

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
pytest.importorskip("flwr", reason="needs the flower extra")

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as strategies

NODES, SAMPLES = [70, 31, 55], [1, 1, 2]
SHAPE = torch.arange(150.0)[None] % 3  # Of every update. Its guidance is 0, 1/4 or 1, so nothing is ever rounded.


@pytest.fixture(autouse=True)
def inside_a_run(monkeypatch):
    """Recent releases of Flower make messages only inside a run."""
    with suppress(ImportError):
        from flwr.supercore.task_identity import TaskIdentity

        for name in ("_run_id", "_node_id", "_task_id"):
            monkeypatch.setattr(TaskIdentity, name, 1)


def build():
    model = nn.Linear(150, 1, bias=False)
    model.register_buffer("batches", torch.tensor(0))
    nn.init.zeros_(model.weight)
    return model


class Grid:
    """Three nodes, each of which moves the weights by its own multiple of SHAPE. It keeps every reply."""

    def __init__(self, steps, mods=None, named=True):
        self.app, self.heard, self.trained = ClientApp(mods=[flower_mod("fleet.toml")] if mods is None else mods), [], 0
        self.contexts = {node: Context(1, node, {"partition-id": i}, RecordDict(), {}) for i, node in enumerate(NODES)}
        self.app.evaluate()(lambda message, context: Message(message.content, reply_to=message))

        @self.app.train()
        def train(message, context):
            model, number = build(), context.node_config["partition-id"]
            arrays = message.content["arrays"].to_torch_state_dict().values()
            model.load_state_dict(dict(zip(model.state_dict(), arrays, strict=True)))
            model(-steps[number] * SHAPE).sum().backward()
            torch.optim.SGD(model.parameters(), 1).step()
            model.batches += 5
            self.trained += 1
            metrics = MetricRecord({"num-examples": SAMPLES[number], "loss": steps[number]})
            return Message(RecordDict({"arrays": record(model, named), "metrics": metrics}), reply_to=message)

    def get_node_ids(self):
        return NODES

    def send_and_receive(self, messages, timeout=None):
        replies = []
        for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
            try:
                replies.append(self.app(copy.deepcopy(message), self.contexts[message.metadata.dst_node_id]))
            except Exception as error:  # As Flower does.
                replies.append(Message(Error(2, str(error)), reply_to=message))
        self.heard += [
            (one.metadata.src_node_id, repr(one.error if one.has_error() else one.content)) for one in replies
        ]
        return replies


def record(model, named=True):
    return ArrayRecord(model.state_dict() if named else [value.numpy() for value in model.state_dict().values()])


def federate(grid, inner=None, named=True, rounds=2):
    strategy = flower_strategy(inner or strategies.FedAvg(), "fleet.toml")
    return list(strategy.start(grid, record(build(), named), rounds).arrays.to_torch_state_dict().values())


def test_two_sets_of_updates_with_one_mean_look_alike_to_the_server(installation, hosts, monkeypatch):
    """It has two sources, Flower's replies and what the parties open. Both are the same to the last bit."""
    hosts.serve()
    opened, mean, views = [], Rounds.mean, []
    monkeypatch.setattr(Rounds, "mean", lambda *given: opened.append(mean(*given)) or opened[-1])
    for steps in ([1, 3, 2], [8, -6, 3]):
        weight, batches = federate(grid := Grid(steps))
        assert weight.equal(2 * 2 * SHAPE * (SHAPE / 2) ** 2) and batches == 10  # Two guided rounds of the mean, 2.
        views.append(pickle.dumps((repr(grid.heard), [mean.total.tolist() for mean in opened])))
        assert len(opened) == 3 and "which stay on the node" in grid.heard[-1][1]
        opened.clear()
    assert views[0] == views[1]


def test_a_server_optimiser_a_list_of_arrays_and_a_defence(installation, hosts):
    hosts.serve(algorithm="fedavg", defence="noise:sigma=0.01")
    inner = strategies.FedAvgM(server_learning_rate=0.5, fraction_evaluate=0)
    weight, batches = federate(Grid([1, 3, 2], named=False), inner, named=False, rounds=1)
    assert (weight - SHAPE).std() == pytest.approx(0.5 * 0.01 * 6**0.5 / 4, rel=0.35) and batches == 0


class Steps(nn.Module):
    """As a Lightning module often is: it is never called itself, and its optimiser takes a closure."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(2, momentum=0.5), nn.Linear(2, 1))

    def fit(self, images):
        torch.optim.SGD(self.parameters(), 0.01).step(lambda: self.layers(images).square().mean().backward())


def test_a_model_that_is_never_called_keeps_its_own_statistics_under_a_custom_start(installation, hosts):
    hosts.serve(defence="local-bn")
    grid, evaluated = Grid([]), {}
    grid.app = ClientApp(mods=[flower_mod("fleet.toml")])

    def loaded(message):
        (model := Steps()).load_state_dict(message.content["arrays"].to_torch_state_dict())
        return model

    @grid.app.train()
    def train(message, context):
        (model := loaded(message)).fit(torch.tensor([[-1.0, 2], [1, -2]]) + 8 * context.node_config["partition-id"])
        content = {"arrays": record(model), "metrics": MetricRecord({"num-examples": 2})}
        return Message(RecordDict(content), reply_to=message)

    @grid.app.evaluate()
    def evaluate(message, context):
        evaluated[context.node_config["partition-id"]] = loaded(message).layers[0].running_mean[0].item()
        return Message(RecordDict({"metrics": MetricRecord({"num-examples": 2})}), reply_to=message)

    class TwoRounds(strategies.FedAvg):
        def start(self, grid, initial_arrays, note):
            return note, strategies.Strategy.start(self, grid, initial_arrays, 2).arrays.to_torch_state_dict()

    first, inner = Steps(), TwoRounds()
    note, last = flower_strategy(inner, "fleet.toml").start(grid, record(first), note="it ran")
    assert note == "it ran" and "configure_train" not in vars(inner)
    assert evaluated == {0: 0, 1: 6, 2: 12}  # Halfway to the node's own mean, twice.
    assert not last["layers.0.running_mean"].any() and not last["layers.1.weight"].equal(first.layers[1].weight)


def test_a_server_that_singles_a_node_out_gets_no_mean(installation, hosts):
    hosts.serve(algorithm="fedavg")
    other = build()
    other.weight.data += 1

    class Singling(strategies.FedAvg):
        def configure_train(self, *arguments):
            messages = list(super().configure_train(*arguments))
            messages[0].content = RecordDict(dict(messages[0].content) | changed)
            return messages

    for changed in ({"arrays": record(other)}, {"config": ConfigRecord({"rate": 1e-9})}):  # noqa: B007
        with pytest.raises(
            ComputationError, match=r"servers refuse.*were sent different weights, guidance or settings"
        ):
            federate(Grid([1, 3, 2]), Singling())


def test_no_update_is_sent_when_either_half_is_missing_or_training_diverges(hosts):
    hosts.configure(algorithm="fedavg")
    with pytest.raises(ComputationError, match="0 of the 3 nodes that were asked run flower_mod"):
        federate(bare := Grid([1, 3, 2], mods=[]))
    strategies.FedAvg(fraction_evaluate=0).start(plain := Grid([1, 3, 2]), record(build()), 1)
    assert bare.trained == plain.trained == 0 and all("only as shares" in said for _, said in plain.heard)
    with pytest.raises(ComputationError, match=r"2 of the 3 nodes that were asked trained.*own log says where"):
        federate(Grid([1, 1e12, 2]))


def test_a_strategy_that_needs_single_updates_is_refused(hosts):
    hosts.configure()
    clipping = strategies.DifferentialPrivacyServerSideFixedClipping(strategies.FedAvg(), 1, 1, 3)
    for inner in (strategies.Krum(), strategies.FedMedian(), clipping):
        with pytest.raises(InputError, match="needs each client's own reply"):
            flower_strategy(inner, "fleet.toml")
    with pytest.raises(InputError, match="no strategy of Flower's Message API"):
        flower_strategy(SimpleNamespace(), "fleet.toml")
