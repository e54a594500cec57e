"""Times secure means of the TwoCNN on real MP-SPDZ parties, in MP_SPDZ_HOME. Run it on a quiet Linux machine.

These are Tables II and III of Yuca et al. A protocol whose party has not been built there is left out.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import torch
from measuring import digits, publish

from pyfedpriv.core.update import State
from pyfedpriv.models import build_classifier
from pyfedpriv.mpc.local import local_mean
from pyfedpriv.mpc.spdz.backend import SpdzMean
from pyfedpriv.mpc.spdz.parties import check_host
from pyfedpriv.mpc.spdz.workspace import temporary_workspace
from pyfedpriv.settings import Secure
from pyfedpriv.settings.protocols import PROTOCOLS

CLIENTS = 10
SPDZ2K_VALUES = 4096  # The whole model would take hours.


def models(count: int, values: int | None = None) -> list[State]:
    states = [build_classifier(3, 43, seed).state_dict() for seed in range(min(count, CLIENTS))]
    if values:
        states = [{"part": state["hidden.weight"].flatten()[:values]} for state in states]
    return [states[client % CLIENTS] for client in range(count)]


def party_processes(folder: Path) -> list[Path]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink() == folder and (process / "exe").readlink().suffix == ".x":
                found.append(process)
        except OSError:
            continue
    return found


def peak_mb(folder: Path) -> float:
    peaks = [(process / "status").read_text().partition("VmHWM:")[2].split()[0] for process in party_processes(folder)]
    return round(max(map(int, peaks)) * 1024 / 1e6, 1)


@contextmanager
def parties(protocol: str, inputs: str, length: int) -> Iterator[SpdzMean]:
    settings = Secure(backend="mp-spdz", protocol=protocol, inputs=inputs, timeout=600)
    with temporary_workspace(check_host(settings)) as workspace:
        mean = SpdzMean(workspace, settings)
        try:
            mean.fitting(length)
            yield mean
        finally:
            mean.stop()


def length_of(state: State) -> int:
    return sum(value.numel() for value in state.values())


def cost(protocol: str, inputs: str, clients: int, values: int | None = None) -> dict[str, Any]:
    """The mean of a few rounds. Preprocessing is what MP-SPDZ itself counts as such; the rest is online."""
    whole, slow = length_of(models(1)[0]), protocol == "spdz2k" or (protocol, inputs) == ("psreplicated2k", "masks")
    states = models(clients, SPDZ2K_VALUES if protocol == "spdz2k" else values)
    repeats, scale = 1 if slow or clients > CLIENTS else 3, whole / length_of(states[0])
    weights = list(range(100, 100 + clients))
    expected = local_mean(states, weights)
    with parties(protocol, inputs, length_of(states[0])) as mean:
        running, start = mean.running, time.perf_counter()
        results = [mean(states, weights) for _ in range(repeats)]
        seconds, peak = time.perf_counter() - start, peak_mb(running.workspace.folder)
        torch.testing.assert_close(results, [expected] * repeats, rtol=0, atol=0)
        running.controller.stop()
        while party_processes(running.workspace.folder):
            time.sleep(0.05)
        logs = [log.read_text() for log in running.parties.logs.values()]
    phases = r"Spent \S+ seconds \((\S+) MB.*? on the online phase and (\S+) seconds (?:\((\S+) MB)?"
    counted = [[float(number or 0) for number in re.search(phases, log).groups()] for log in logs]
    online_mb, offline_seconds, offline_mb = zip(*counted, strict=True)
    figures = {
        "Preprocessing, s": max(offline_seconds),
        "Online, s": seconds - max(offline_seconds),
        "Between the servers, MB": sum(offline_mb) + sum(online_mb),
        "From and to a client, MB": (running.uploaded + running.downloaded) / clients / 1e6,
    }
    row = {"Protocol": f"`{protocol}`" + f", scaled up from {length_of(states[0]):,} values" * (scale > 1)}
    row |= {"Inputs": inputs, "Clients": clients}
    row |= {name: digits(value * scale / repeats) if value > 1e-3 else "0" for name, value in figures.items()}
    click.echo(row, err=True)
    return row | {"A party's memory, MB": digits(peak)}


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="A few values, under the default protocol.")
def main(quick: bool) -> None:
    home = check_host(Secure())
    built = [name for name, protocol in PROTOCOLS.items() if (home / protocol.binary).exists()]
    cases = [(name, inputs, CLIENTS) for name in built for inputs in PROTOCOLS[name].inputs]
    cases += [("replicated2k", "shares", clients) for clients in (5, 20, 50, 100)]
    rows = [cost("replicated2k", "shares", 3, 1000)] if quick else [cost(*case) for case in cases]
    publish("mpc", {"A secure mean of 1.7 million parameters, by protocol and number of clients": rows})


if __name__ == "__main__":
    main()
