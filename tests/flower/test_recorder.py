import copy
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from isolated import isolated
from torch import nn

from pyfedpriv import InputError, record_flower
from pyfedpriv.chips.masks import write_masks
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.defences import parse_defence
from pyfedpriv.federated.runs import Run

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
flwr = pytest.importorskip("flwr", reason="needs the flower extra")
EXAMPLES = Path(__file__).parents[2] / "examples"
NODES = {70: 2, 31: 0, 55: 1}  # Each one's partition.


def build():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))


def trained(arrays, node):
    return [array + (3 if array.ndim == 0 else (NODES[node] + 1) / 64) + 0 * array for array in arrays]


def with_messages(watch, named=True):
    from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
    from flwr.serverapp.strategy import FedAvg

    def answer(message):
        if (node := message.metadata.dst_node_id) not in NODES:
            return Message(Error(0, "gone"), reply_to=message)
        given = message.content["arrays"]
        values = (Array(torch.as_tensor(array)) for array in trained(given.to_numpy_ndarrays(), node))
        metrics = MetricRecord({"num-examples": 1 + (node == 70), "partition-id": NODES[node]})
        content = {"arrays": ArrayRecord(dict(zip(given, values, strict=True))), "metrics": metrics}
        return Message(RecordDict(content), reply_to=message)

    grid = SimpleNamespace(
        get_node_ids=lambda: [*NODES, 99], send_and_receive=lambda messages, timeout: map(answer, messages)
    )
    state = build().state_dict()
    start = ArrayRecord(state if named else [value.numpy() for value in state.values()])
    return watch(FedAvg(fraction_evaluate=0)).start(grid, start, num_rounds=3).arrays.to_numpy_ndarrays()


def with_parameters(watch):
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import Server, SimpleClientManager
    from flwr.server.strategy import FedAvg

    def proxy(node):
        def fit(order, timeout, group_id):
            sent = ndarrays_to_parameters(trained(parameters_to_ndarrays(order.parameters), node))
            return FitRes(Status(Code.OK, ""), sent, 1 + (node == 70), {})

        return SimpleNamespace(cid=str(node), fit=fit)

    start, clients = [value.numpy() for value in build().state_dict().values()], SimpleClientManager()
    strategy = FedAvg(fraction_evaluate=0, initial_parameters=ndarrays_to_parameters(start), inplace=False)
    for node in NODES:
        clients.register(proxy(node))
    server = Server(client_manager=clients, strategy=watch(strategy))
    server.fit(3, None)
    return parameters_to_ndarrays(server.parameters)


@pytest.fixture(autouse=True)
def inside_a_run(monkeypatch):
    from flwr.supercore.task_identity import TaskIdentity

    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


@pytest.mark.parametrize("federate", [with_messages, lambda watch: with_messages(watch, False), with_parameters])
def test_updates_are_recorded_and_training_is_unchanged(federate, tmp_path):
    final = federate(lambda strategy: record_flower(strategy, build(), tmp_path, keep=2))
    torch.testing.assert_close(final, federate(lambda strategy: strategy))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["manifest.json", "round-0002", "round-0003"]
    assert json.loads((tmp_path / "manifest.json").read_text())["nodes"] == {str(k): str(n) for n, k in NODES.items()}
    for client in range(3):
        update = Run(tmp_path).update(build(), client)
        torch.testing.assert_close(update.sent["0.bias"] - update.before["0.bias"], torch.full([2], (client + 1) / 64))
        assert (update.round, int(update.sent["1.num_batches_tracked"])) == (3, 9)


def test_a_record_that_fails_is_logged_and_stops_nothing(tmp_path, caplog):
    final = with_parameters(lambda strategy: record_flower(strategy, nn.Linear(1, 1), tmp_path / "run"))
    torch.testing.assert_close(final, with_parameters(lambda strategy: strategy))
    assert "did not record node 31 in round 1: InputError: before lists 7 arrays" in caplog.text
    assert not (tmp_path / "run").exists()


def test_an_earlier_run_is_not_replaced_unasked(tmp_path):
    (tmp_path / "truth.json").write_text('{"format": 1}')
    with pytest.raises(InputError, match="force=True"):
        with_parameters(lambda strategy: record_flower(strategy, build(), tmp_path))
    with_parameters(lambda strategy: record_flower(strategy, build(), tmp_path, force=True))
    assert Run(tmp_path).held((0,)) is None


def test_force_keeps_a_truth_json_that_is_the_user_s(tmp_path):
    (tmp_path / "truth.json").write_text('{"chip 1": "metal"}')
    one_round(record_flower(legacy(), build(), tmp_path, force=True), 1, {5: {}})
    assert (tmp_path / "manifest.json").exists() and (tmp_path / "truth.json").read_text() == '{"chip 1": "metal"}'


def test_force_leaves_nothing_of_a_longer_run_but_the_user_s_files(tmp_path):
    with_parameters(lambda strategy: record_flower(strategy, build(), tmp_path, keep=3))
    (tmp_path / "round-0003/notes.txt").touch()
    one_round(record_flower(legacy(), build(), tmp_path, force=True), 1, {5: {}})
    files = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*"))
    weights = [f"round-0001/{name}.safetensors" for name in ("before", "client-0")]
    assert files == ["manifest.json", *weights, "round-0003/notes.txt"]
    assert not (tmp_path / "round-0002").exists()


def legacy():
    from flwr.server.strategy import FedAvg

    return FedAvg(fraction_evaluate=0, min_fit_clients=1, min_available_clients=1, inplace=False)


def one_round(strategy, round, metrics):
    """A round of these nodes, each of which moves the weights by its own number over 1024."""
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
    from flwr.server import SimpleClientManager

    start, clients, results = [value.numpy() for value in build().state_dict().values()], SimpleClientManager(), []
    for node, own in metrics.items():
        clients.register(proxy := SimpleNamespace(cid=str(node)))
        sent = ndarrays_to_parameters([array + node / 1024 for array in start])
        results.append((proxy, FitRes(Status(Code.OK, ""), sent, 1, own)))
    strategy.configure_fit(round, ndarrays_to_parameters(start), clients)
    strategy.aggregate_fit(round, results, [])


def senders(folder, client):
    """The node behind each of a client's rounds, the latest first."""
    run = Run(folder)
    updates = [run.update(build(), client, round) for round in run.rounds(client, count=2)]
    return [round(float(each.sent["0.bias"][0] - each.before["0.bias"][0]) * 1024) for each in updates]


@pytest.mark.parametrize("kind", [int, float, str])
def test_a_partition_keeps_its_number_when_its_node_restarts(tmp_path, kind):
    strategy = record_flower(legacy(), build(), tmp_path, keep=2)
    for round, nodes in enumerate([{11: 0, 12: 1}, {13: 0, 12: 1}], 1):
        one_round(strategy, round, {node: {"partition-id": kind(number)} for node, number in nodes.items()})
    assert (senders(tmp_path, 0), senders(tmp_path, 1)) == ([13, 11], [12, 12])
    assert json.loads((tmp_path / "manifest.json").read_text())["nodes"] == {"0": "13", "1": "12"}


def test_a_node_without_a_partition_makes_way_and_two_of_one_partition_stay_apart(tmp_path):
    strategy, first = record_flower(legacy(), build(), tmp_path, keep=3), {"partition-id": 0}
    for round, nodes in enumerate([{11: {}}, {11: {}, 12: first, 13: first}, {11: {}, 12: first, 13: first}], 1):
        one_round(strategy, round, nodes)
    assert [senders(tmp_path, client) for client in range(3)] == [[12, 12], [11, 11], [13, 13]]
    assert Run(tmp_path).rounds(1, count=3) == [3, 2, 1]


def through_apps(strategy, mods, workflow=None):
    """Two rounds of Flower's own workflow and client apps, joined in this process. Returns the final arrays."""
    from flwr.app import ConfigRecord, Context, RecordDict
    from flwr.client import NumPyClient
    from flwr.clientapp import ClientApp
    from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.compat.common.recorddict_compat import arrayrecord_to_parameters, parameters_to_arrayrecord
    from flwr.server import LegacyContext
    from flwr.server.compat.grid_client_proxy import GridClientProxy
    from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
    from flwr.server.workflow.default_workflows import default_fit_workflow

    def client_fn(context):
        class Client(NumPyClient):
            def fit(self, arrays, config):
                return trained(arrays, context.node_id), 500, {"partition-id": NODES[context.node_id]}

        return Client().to_client()

    def send_and_receive(messages, timeout=None):
        return [app(copy.deepcopy(message), contexts[message.metadata.dst_node_id]) for message in messages]

    app, contexts = ClientApp(client_fn, mods), {node: Context(1, node, {}, RecordDict(), {}) for node in NODES}
    grid, context = SimpleNamespace(send_and_receive=send_and_receive), Context(1, 1, {}, RecordDict(), {})
    context, state = LegacyContext(context, strategy=strategy), context.state
    for node in NODES:
        context.client_manager.register(GridClientProxy(node, grid, 1))
    start = [value.numpy().astype(np.float32) + 100 * (value.ndim == 0) for value in build().state_dict().values()]
    state[MAIN_PARAMS_RECORD] = parameters_to_arrayrecord(ndarrays_to_parameters(start), True)
    for round in (1, 2):
        state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: round})
        (workflow or default_fit_workflow)(grid, context)
    return parameters_to_ndarrays(arrayrecord_to_parameters(state[MAIN_PARAMS_RECORD], True))


@pytest.mark.parametrize("plus", [True, False])
def test_secure_aggregation_is_one_update_of_all_the_clients(tmp_path, plus):
    from flwr.client.mod import secagg_mod, secaggplus_mod
    from flwr.server.workflow import SecAggPlusWorkflow, SecAggWorkflow

    mod, workflow = (secaggplus_mod, SecAggPlusWorkflow(3, 2)) if plus else (secagg_mod, SecAggWorkflow(2))
    final = through_apps(record_flower(legacy(), build(), tmp_path, keep=2), [mod], workflow)
    assert sorted(path.name for path in tmp_path.glob("round-0001/*")) == ["before.safetensors", "mean.safetensors"]
    update = Run(tmp_path).update(build(), 1)
    assert (update.round, update.clients, update.defence) == (2, (0, 1, 2), "secure")
    np.testing.assert_allclose(update.sent["0.bias"], final[1], atol=1e-6)
    np.testing.assert_allclose(update.sent["0.bias"] - update.before["0.bias"], 2 / 64, atol=1e-4)
    assert final[-1] < 100 and "1.num_batches_tracked" not in update.sent  # The protocol clipped the counter.


def test_local_noise_is_declared_when_recording_or_when_attacking(cli):
    from flwr.client.mod import LocalDpMod

    mod = LocalDpMod(clipping_norm=100.0, sensitivity=0.01, epsilon=5.0, delta=1e-5)
    for folder, declared in (("told", mod), ("untold", None)):
        through_apps(record_flower(legacy(), build(), folder, defence=declared), [mod])
    (noise,) = parse_defence(Run(Path("told")).update(build()).defence).steps
    assert (noise.sigma, noise.clip) == (pytest.approx(0.00969, abs=1e-5), 100)
    assert Run(Path("untold")).update(build()).defence is None
    with pytest.raises(InputError, match="no defence 'blur'"):
        record_flower(legacy(), build(), "bad", defence="blur")

    stored = Path(__file__).parents[1] / "promises" / "format-1"
    attack = "attack", f"--priors={stored}/tiles", "--method=unmix", "--batches=3", "--defence=noise:sigma=1e-5"
    cli(*attack, f"--run={stored}/flower", f"--model={stored}/model.py:segmenter")
    assert json.loads(Path("audit/result.json").read_text())["unmixing"]["defence"] == "noise:sigma=1e-05"
    cli.fails(*attack, f"--run={stored}/run", "--force", saying="simulated with the defence none")


def test_clipping_that_the_server_orders_is_recorded(tmp_path):
    from flwr.client.mod import fixedclipping_mod
    from flwr.server.strategy import DifferentialPrivacyClientSideFixedClipping as Clipping
    from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping as MessageClipping

    through_apps(record_flower(Clipping(legacy(), 0.0, 0.5, 3), build(), tmp_path / "a"), [fixedclipping_mod])
    with_messages(lambda strategy: record_flower(MessageClipping(strategy, 0.0, 0.5, 3), build(), tmp_path / "b"))
    assert {Run(tmp_path / name).update(build()).defence for name in "ab"} == {"noise:sigma=0,clip=0.5"}


def test_the_example_gets_the_right_verdicts(cli, priors_folder):
    pytest.importorskip("ray", reason="needs the ray extra")
    for name, masks in synthetic_priors(30, 24, seed=1).items():
        write_masks(masks, Path(name))
    with tempfile.TemporaryDirectory() as home:  # Short enough for the path of a socket.
        command = isolated(sys.executable, EXAMPLES / "flower_federation.py", "run", "metal", "diffusion")
        own = {"HOME": home, "RAY_TMPDIR": home, "RAY_worker_niceness": "0"}
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | own)
    assert done.returncode == 0, done.stderr
    told = ("--model", f"{EXAMPLES}/own_model.py:build", "--loss", "bce+dice", "--input-mean", 0.5, "--input-std", 0.5)
    cli("attack", "--priors", priors_folder, "--run", "run", *told, "--method=unmix", "--client=0", "--client=1")
    for client, held in enumerate(["metal", "diffusion"]):
        classes = json.loads(Path(f"audit/client-{client}/result.json").read_text())["classes"]
        assert [name for name in classes if classes[name]["verdict"] == "present"] == [held]
