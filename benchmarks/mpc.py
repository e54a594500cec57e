"""Times secure means of the TwoCNN on real MP-SPDZ parties, in MP_SPDZ_HOME. Run it on a quiet Linux machine."""

import json
import re
import ssl
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import torch
from measuring import RESULTS, machine, spread
from mpc_baselines import against_stock_client, plain_tls

from pyfedpriv.cli.printing.display import table
from pyfedpriv.core.update import State
from pyfedpriv.federated.guidance import normalised
from pyfedpriv.models import build_classifier
from pyfedpriv.mpc.local import local_mean
from pyfedpriv.mpc.spdz.backend import SpdzMean
from pyfedpriv.mpc.spdz.parties import check_host
from pyfedpriv.mpc.spdz.workspace import temporary_workspace
from pyfedpriv.settings import Secure
from pyfedpriv.settings.protocols import PROTOCOLS

PARTS = ("round", "stock", "protocols", "clients")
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


def cpu_seconds(folder: Path) -> list[float]:
    """This process's, and the parties' together."""
    threads = (thread for process in party_processes(folder) for thread in process.glob("task/*/schedstat"))
    return [time.process_time(), sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9]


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


def headline(repeats: int = 9) -> dict[str, Any]:
    """Rounds and bare transfers take turns, so that both meet the same noise."""
    states, seconds, bare, used = models(CLIENTS), [], [], []
    with parties("replicated2k", "shares", length_of(states[0])) as mean:
        mean(states, [1] * CLIENTS)
        running = mean.running
        up, down = running.uploaded // 3, running.controller.link.received // 3
        with plain_tls(running.workspace, up, down) as transfer:
            for _ in range(repeats):
                bare.append(transfer())
                before, start = cpu_seconds(running.workspace.folder), time.perf_counter()
                mean(states, [1] * CLIENTS)
                seconds.append(time.perf_counter() - start)
                used.append(
                    [now - then for now, then in zip(cpu_seconds(running.workspace.folder), before, strict=True)]
                )
        client, party = (round(statistics.median(column), 2) for column in zip(*used, strict=True))
        return {
            "round": spread(seconds),
            "plain_tls": spread(bare),
            "ratio": round(statistics.median(seconds) / statistics.median(bare), 2),
            "mb": round(3 * (up + down) / 1e6),
            "cpu_seconds": {"client": client, "parties": party},
            "party_peak_mb": peak_mb(running.workspace.folder),
        }


def cost(protocol: str, inputs: str, clients: int, job: str) -> dict[str, Any]:
    """The mean of a few rounds. Preprocessing is what MP-SPDZ itself counts as such; the rest is online."""
    whole, slow = length_of(models(1)[0]), protocol == "spdz2k" or (protocol, inputs) == ("psreplicated2k", "masks")
    states = models(clients, SPDZ2K_VALUES if protocol == "spdz2k" else None)
    repeats, scale = 1 if slow or clients > CLIENTS else 3, whole / length_of(states[0])
    weights = [1] * clients if job == "guidance" else list(range(100, 100 + clients))

    def given() -> Iterator[State]:
        return (normalised(state) if job == "guidance" else state for state in states)

    expected = local_mean(given(), weights)
    with parties(protocol, inputs, length_of(states[0])) as mean:
        running, start = mean.running, time.perf_counter()
        results = [mean(given(), weights) for _ in range(repeats)]
        seconds, peak = time.perf_counter() - start, peak_mb(running.workspace.folder)
        torch.testing.assert_close(results, [expected] * repeats, rtol=0, atol=0)
        opened = running.controller.link.received
        running.controller.stop()
        while party_processes(running.workspace.folder):
            time.sleep(0.05)
        logs = [log.read_text() for log in running.parties.logs.values()]
    phases = r"Spent \S+ seconds \((\S+) MB.*? on the online phase and (\S+) seconds (?:\((\S+) MB)?"
    counted = [[float(number or 0) for number in re.search(phases, log).groups()] for log in logs]
    online_mb, offline_seconds, offline_mb = zip(*counted, strict=True)
    figures = {
        "preprocessing_s": max(offline_seconds),
        "online_s": seconds - max(offline_seconds),
        "preprocessing_mb": sum(offline_mb),
        "online_between_parties_mb": sum(online_mb),
        "client_up_mb": running.uploaded / clients / 1e6,
        "client_down_mb": running.downloaded / clients / 1e6,
        "opened_mb": opened / 1e6,
    }
    row = {"protocol": protocol, "inputs": inputs, "clients": clients, "job": job}
    row |= {name: round(value * scale / repeats, 2) for name, value in figures.items()}
    row |= {"party_peak_mb": peak, "scaled_by": round(scale, 1)}
    click.echo(row, err=True)
    return row


def measure(part: str) -> Any:
    if part == "round":
        return headline()
    if part == "stock":
        return against_stock_client()
    if part == "protocols":
        pairings = [(name, inputs) for name, protocol in PROTOCOLS.items() for inputs in protocol.inputs]
        return [cost(*pairing, CLIENTS, job) for pairing in pairings for job in ("guidance", "averaging")]
    quick = ("replicated2k", "semi2k", "psreplicated2k")
    return [cost(name, "shares", count, "averaging") for name in quick for count in (5, 20, 50, 100)]


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(PARTS), multiple=True, help="Measure these again, and keep the others.")
def main(only: tuple[str, ...]) -> None:
    path = RESULTS / "mpc.json"
    record = json.loads(path.read_text()) if only and path.exists() else {}
    record |= {"format": 1, "machine": machine(torch.device("cpu")), "openssl": ssl.OPENSSL_VERSION}
    for part in only or PARTS:
        found = record[part] = measure(part)
        path.write_text(json.dumps(record, indent=1) + "\n")
        if isinstance(found, list):
            table(list(found[0]), [list(row.values()) for row in found])
        else:
            click.echo(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
