import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from isolated import isolated
from torch import nn

from pyfedpriv import InputError, record_flower
from pyfedpriv.data.masks import write_masks
from pyfedpriv.data.synthetic import synthetic_priors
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
    (tmp_path / "truth.json").write_text("{}")
    with pytest.raises(InputError, match="force=True"):
        with_parameters(lambda strategy: record_flower(strategy, build(), tmp_path))
    with_parameters(lambda strategy: record_flower(strategy, build(), tmp_path, force=True))
    assert Run(tmp_path).held((0,)) is None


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
