"""Run as a script, this is what happens in the cluster's network namespace."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

WITNESS = """
import os, pathlib
def term(images, masks, logits):
    import ray
    if ray.is_initialized():
        pathlib.Path({folder!r}, f"{{ray.get_runtime_context().get_node_id()}} {{os.getpid()}}").touch()
    return images.mean((1, 2, 3))
"""
RECIPE = """
def train(model, images, labels):
    (model(images) - labels).square().mean().backward()
    for value in model.parameters():
        value.data -= 0.1 * value.grad
"""


def on_two_nodes():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 2**27, "node_ip_address": "127.0.0.1"}
    with tempfile.TemporaryDirectory() as folder:  # Short enough for the path of a socket.
        os.environ.update(HOME=folder, RAY_TMPDIR=folder)
        cluster = Cluster(True, head_node_args=node | {"include_dashboard": False})
        cluster.add_node(**node)
        command = [sys.executable, "-m", "pyfedpriv", "sweep", "sweep.toml", "--ray", cluster.address, "--out", "ray"]
        with subprocess.Popen(command) as sweep:
            while not (workers := list(Path("workers").iterdir())):
                assert sweep.poll() is None
                time.sleep(0.01)
            # From here on, no node can read the inputs from a disk.
            shutil.rmtree("scll")
            Path("witness.py").unlink()
            Path("recipe.py").unlink()
            os.kill(int(workers[0].name.split()[1]), signal.SIGKILL)
        cluster.shutdown()
    sys.exit(sweep.returncode)


def test_two_nodes_with_a_worker_killed(cli, sweeps):
    pytest.importorskip("ray", reason="needs the ray extra")
    from isolated import isolated

    command = isolated(sys.executable, __file__)
    Path("workers").mkdir()
    Path("witness.py").write_text(WITNESS.format(folder=str(Path("workers").resolve())))
    Path("recipe.py").write_text(RECIPE)
    sweeps.write("term = 'witness.py:term'\ntrain = 'recipe.py:train'\n[grid]\nclient = [0, 1]\n")
    cli("sweep", "sweep.toml", "--out", "local", "--device", "cpu")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "CUDA_VISIBLE_DEVICES": ""}
    quiet["RAY_worker_niceness"] = "0"  # At Ray's low priority, its workers starve on a busy machine.
    subprocess.run(command, env=os.environ | quiet, check=True, timeout=400)
    workers = [path.name.split() for path in Path("workers").iterdir()]
    assert len({node for node, _ in workers}) == 2
    assert len(workers) > 2
    assert Path("ray/results.csv").read_text() == Path("local/results.csv").read_text()


def test_no_cluster_at_the_address(cli, sweeps):
    pytest.importorskip("ray", reason="needs the ray extra")
    sweeps.write()
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        cli.fails("sweep", "sweep.toml", "--ray", address, "--out", "out", saying="No Ray cluster answers")


if __name__ == "__main__":
    on_two_nodes()
