"""Measures whole rounds of a deployment on real MP-SPDZ, in MP_SPDZ_HOME. Time it on a quiet Linux machine.

The three servers are the real command, each client is a process that calls `join_fleet`, and this process is the
coordinator. A round runs from sending the last mean to the next weights. Its clients check it, and do not train.
"""

import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from measuring import digits, publish
from torch import nn

import pyfedpriv
from pyfedpriv.core.task import Task
from pyfedpriv.core.update import State, snapshot
from pyfedpriv.models import build_classifier, build_segmenter
from pyfedpriv.settings import Network, Secure

MODELS: dict[str, Callable[[], nn.Module]] = {
    "tiny": partial(nn.Linear, 100, 10),
    "twocnn": partial(build_classifier, 3, 43),
    "unet": partial(build_segmenter, Network(width=64, depth=4)),
}
SCALES = (("twocnn", 10, 9), ("twocnn", 100, 3), ("unet", 10, 1))  # Model, clients and rounds.
# For each value under Replicated2k: from a client, and at the opening, half between the servers and half from them.
SHARE_BYTES, OPENED_BYTES = 48, 48
MEAN_BYTES = 8  # For each value of the last mean, from which a client works out the weights.

Play = Callable[[Path, str, int], None]  # A client, given the file, its name and its number.


def size_of(model: nn.Module) -> tuple[int, int]:
    """Its values, and their bytes."""
    tensors = model.state_dict().values()
    return sum(value.numel() for value in tensors), sum(value.nbytes for value in tensors)


@contextmanager
def deployed(model: nn.Module, clients: int, play: Play, **settings: Any) -> Iterator[Callable[[], float]]:
    """Yields a function that runs the next round and returns its seconds. Under PPFLex the first is the guidance."""
    from pyfedpriv.deployment import config, network, training
    from pyfedpriv.deployment.coordination import coordinator, course, errands, lobby, openings, rounds
    from pyfedpriv.mpc.spdz.parties import check_host
    from pyfedpriv.mpc.spdz.workspace import free_ports, temporary_workspace

    def run() -> float:
        start = time.perf_counter()
        mean = coordinator.secure_round(training_course, hall, means)
        seconds = time.perf_counter() - start
        assert len(mean.clients) == clients and not mean.withheld
        if settings["algorithm"] == "fedavg":
            expected = shifted(first, training_course.position.round - 1)
            torch.testing.assert_close(federation.state, expected, rtol=0, atol=1e-6, check_dtype=False)
        return seconds

    with ExitStack() as stack:
        path = stack.enter_context(temporary_workspace(check_host(Secure()))).folder / "fleet.toml"
        places, names = [f"127.0.0.1:{port}" for port in free_ports(4)], [f"c{i:03}" for i in range(clients)]
        table = {"coordinator": places[0], "servers": places[1:], "clients": names, "timeout": 600} | settings
        path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items()))
        deployment = config.read_deployment(path)
        for name in deployment.names():
            deployment.credentials(name).create(deployment.common_name(name))
        for number in "012":
            command = [sys.executable, "-m", "pyfedpriv", "mpc", "server", str(path), number]
            server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
            stack.callback(server.terminate)
            assert server.stderr and any(b"listening" in line for line in server.stderr)
        listener, players = stack.enter_context(network.listen(deployment.coordinator)), []
        for number, name in enumerate(names):
            players.append(multiprocessing.get_context("fork").Process(target=play, args=(path, name, number)))
            players[-1].start()
            stack.callback(players[-1].kill)
        federation = training.build_federation(deployment, Task(model, ()), [], 0)
        first, training_course = snapshot(model), course.Course(deployment, federation)
        hall = stack.enter_context(closing(lobby.Lobby(deployment, lambda text: None)))
        means = rounds.Rounds(deployment, openings.Openings(path.with_name("openings.json")), size_of(model)[0], print)
        stack.callback(means.hang_up)
        hall.open(listener)
        hall.wait_for_all(300)
        yield run
        means.finish()
        errands.dismiss(training_course, hall)
        for player in players:
            player.join()


def shifted(state: State, round: int) -> State:
    """What all clients give in a round: weights that have moved since the last one."""
    return {name: value + 0.001 * (round % 2) if value.is_floating_point() else value for name, value in state.items()}


def giving(model: nn.Module) -> Play:
    """Clients that give one of two states in each round. Forked, they share one copy of those."""
    from pyfedpriv.mpc.vectors import VectorLayout

    state, join = snapshot(model), pyfedpriv.join_fleet
    states = state, shifted(state, 1)
    VectorLayout(state).encode(state, 1.0)  # numba loads its code once, and not in every client.

    def play(path: Path, name: str, number: int) -> None:
        with join(path, name, model, 100 + number) as fleet:
            for round in fleet.rounds():
                fleet.mean(states[round % 2])

    return play


def against_tls(kind: str, clients: int, repeats: int) -> dict[str, Any]:
    """Rounds and bare transfers of their bytes take turns, so that both meet the same noise."""
    from mpc_baselines import plain_tls

    from pyfedpriv.mpc.spdz.workspace import temporary_workspace

    values, _ = size_of(model := MODELS[kind]())
    up, down, seconds, bare = clients * values * SHARE_BYTES, values * (clients * MEAN_BYTES + OPENED_BYTES), [], []
    with (
        temporary_workspace(Path()) as workspace,
        plain_tls(workspace, up // 3, down // 3) as transfer,
        deployed(model, clients, giving(model), algorithm="fedavg") as run,
    ):
        run()  # The parties start in this one.
        for _ in range(repeats):
            bare.append(transfer())
            seconds.append(run())
    return {
        "Clients": clients,
        "Parameters": f"{values / 1e6:.1f} M",
        "GB sent": f"{(up + down) / 1e9:.1f}",
        "The round, s": digits(statistics.median(seconds)),
        "The same bytes over plain TLS, s": digits(statistics.median(bare)),
    }


def _bytes_of(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def measured_client(path: Path, name: str) -> None:
    """Write down how much more memory PPFLex takes than plain training, with the libraries that it loads."""
    model = MODELS["unet"]()
    for value in model.parameters():
        value.grad = torch.rand_like(value)
    torch.optim.SGD(model.parameters(), 0.01).step()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = _bytes_of("VmRSS")
    with pyfedpriv.join_fleet(path, name, model, 100) as fleet:
        optimiser = fleet.guided(torch.optim.SGD(model.parameters(), 0.01))
        fleet.explore(optimiser.step)
        for _ in fleet.rounds():
            optimiser.step()
            model.load_state_dict(fleet.mean(model.state_dict()))
    path.with_name(f"{name}.peak").write_text(str(_bytes_of("VmHWM") - before))


def memory() -> list[dict[str, object]]:
    """The worse of two clients, each a fresh Python, through the exploration and two guided rounds."""
    _, size = size_of(model := MODELS["unet"]())
    rows, peaks = [], multiprocessing.SimpleQueue()

    def play(path: Path, name: str, number: int) -> None:
        (client := multiprocessing.get_context("spawn").Process(target=measured_client, args=(path, name))).start()
        client.join()
        peaks.put(int(path.with_name(f"{name}.peak").read_text()) if client.exitcode == 0 else None)

    for defence in ("none", "noise:sigma=0.001"):
        with deployed(model, 2, play, algorithm="ppflex", min_clients=2, defence=defence) as run:
            for _ in range(3):
                run()
        extra = max(peaks.get(), peaks.get())
        rows.append(
            {"Defence": f"`{defence}`", "Extra MB": digits(extra / 1e6), "Times the model": f"{extra / size:.1f}"}
        )
    return rows


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="One round of three clients, with a tiny model.")
def main(quick: bool) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Threads do not survive a fork.
    rounds = [against_tls(*scale) for scale in ([("tiny", 3, 1)] if quick else SCALES)]
    tables = {"A deployed round on real MP-SPDZ, under Replicated2k": rounds}
    if not quick:
        tables["A deployed client's memory beyond plain training, with 31 M parameters"] = memory()
    torch.set_num_threads(threads)
    publish("mpc_rounds", tables)


if __name__ == "__main__":
    main()
