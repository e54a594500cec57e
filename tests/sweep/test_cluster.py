"""What the sweep asks of Ray, on a mock of it. The only socket is one that the test opens on loopback."""

import socket
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from pyfedpriv import InputError
from pyfedpriv.sweep.executors import Cluster

CPU, GPU = {"CPU": 4}, {"CPU": 4, "GPU": 1}


@pytest.fixture
def start(monkeypatch):
    ray = Mock()
    monkeypatch.setitem(sys.modules, "ray", ray)
    with socket.create_server(("127.0.0.1", 0)) as head:

        def started(device="auto", up=CPU, may_start=None):
            """What it tells the user, and the options of its tasks."""
            ray.nodes.return_value, ray.cluster_resources.return_value = [{"Resources": up, "Alive": True}], up
            config = may_start and SimpleNamespace(node_group_configs=[SimpleNamespace(**may_start)])
            ray._private.state.state.get_cluster_config.return_value, said = config, []
            Cluster(f"127.0.0.1:{head.getsockname()[1]}", device, None, 1, said.append)
            return " ".join(said), ray.remote.call_args.kwargs

        started.ray = ray
        yield started


def test_ray_retries_nothing_and_a_gpu_worker_takes_one_task(start):
    assert start(up=GPU) == ("", {"num_cpus": 1, "num_gpus": 1, "max_calls": 1, "max_retries": 0})
    assert start("cpu", up=GPU) == ("", {"num_cpus": 1, "num_gpus": 0, "max_calls": 0, "max_retries": 0})


def test_gpus_that_the_autoscaler_may_start_are_waited_for_and_cpus_are_never_silent(start):
    for device in ("auto", "cuda"):
        said, options = start(device, may_start={"resources": GPU, "max_count": 2})
        assert options["num_gpus"] == 1 and "wait for the autoscaler" in said
    for may_start in (None, {"resources": GPU, "max_count": 0}):
        said, options = start(may_start=may_start)
        assert options["num_gpus"] == 0 and "run on CPUs" in said
    with pytest.raises(InputError, match="has 1 CPU and 1 GPU"):
        start("cuda")


def test_off_the_cluster_the_machine_is_blamed(start):
    start.ray._private.services.find_node_ids.return_value = set()
    with pytest.raises(InputError, match="this machine is none of its nodes"):
        start()
    start.ray.init.assert_not_called()
    start.ray._private.services.find_node_ids.return_value = {"of another cluster"}
    start.ray.init.side_effect = RuntimeError("No node info found matching attributes: ''")
    with pytest.raises(InputError, match="this machine is none of its nodes"):
        start()


def test_the_installed_ray_has_the_private_names_that_are_used():
    ray = pytest.importorskip("ray", reason="needs the ray extra")
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    assert callable(ray._private.services.find_node_ids) and callable(ray._private.state.state.get_cluster_config)
    (group,) = ClusterConfig(node_group_configs=[{"resources": GPU, "max_count": 2}]).node_group_configs
    assert (dict(group.resources), group.max_count) == (GPU, 2)
