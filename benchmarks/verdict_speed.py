"""Time and memory of the verdicts. Each case has its own process, and all share a new cache of shadow rounds.

PRIORS is as in docs/guide/research.md. Without it the cells are made up, and their libraries are all alike.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import click

from pyfedpriv.cli.printing.display import table

RECIPE = f"{Path(__file__).with_name('lab')}/recipes.py:adamw100"
FOUR, UNMIX = ["nangate45", "sky130hd"], ["--method", "unmix"]
# The libraries, the simulation's settings, and the attack's flags.
CASES = {
    "four classes, unmix": (FOUR, {}, UNMIX),
    "four classes, auto": (FOUR, {}, []),
    "four classes, by replay": (FOUR, {"size": 32}, [*UNMIX, "--size", "32", "--train", RECIPE]),
    "four classes, by replay again": (FOUR, {"size": 32}, [*UNMIX, "--size", "32", "--train", RECIPE]),
    "two classes, 31 M parameters": (["sky130hd"], {"width": 64, "depth": 4}, [*UNMIX, "--batches", "3"]),
}


def prepare(
    priors: Path | None, libraries: list[str], network: dict[str, int], folder: Path, size: int, device: str
) -> None:
    """A run folder, and priors that its clients did not hold."""
    from verdict_clients import read_classes

    from pyfedpriv.chips.masks import write_masks
    from pyfedpriv.chips.synthetic import synthetic_priors
    from pyfedpriv.core.devices import choose_device
    from pyfedpriv.federated.runs import MANIFEST, RunWriter
    from pyfedpriv.federated.simulation import simulate, split_classes
    from pyfedpriv.settings import Simulation

    if (folder / MANIFEST).exists():
        return
    if priors:
        classes = read_classes(priors, libraries, False)
    else:
        made_up = (synthetic_priors(100, size, seed) for seed in range(len(libraries)))
        classes = {f"library{at} {layer}": masks for at, own in enumerate(made_up) for layer, masks in own.items()}
    holdings, kept = split_classes({name: masks.resized(network.get("size")) for name, masks in classes.items()}, 0)
    for name, masks in kept.items():
        write_masks(masks, folder / "priors" / name)
    settings = Simulation().updated(network | ({"rounds": 1, "images": 10} if "width" in network else {"rounds": 3}))
    writer = RunWriter(folder)
    simulated = simulate(
        holdings, settings, writer.add, rounds=[settings.training.rounds], device=choose_device(device)
    )
    writer.finish(simulated, settings.network)


def measure(device: str, *arguments: str) -> None:
    """Runs in the child: the command as it is, with a clock on each update."""
    import torch
    from measuring import machine, peak_gb

    from pyfedpriv import Observer
    from pyfedpriv.cli import main

    attack, seconds = Observer.attack, []

    def timed(*given: Any, **named: Any) -> Any:
        start, result = time.perf_counter(), attack(*given, **named)
        seconds.append(round(time.perf_counter() - start, 1))
        return result

    Observer.attack = timed
    main([*arguments, f"--device={device}"], standalone_mode=False)
    used = torch.device(device)
    click.echo(json.dumps({"peak_gb": peak_gb(used), "each_update_s": seconds, "machine": machine(used)}))


@click.command(help=__doc__)
@click.argument("priors", type=click.Path(path_type=Path), required=False)
@click.option("--out", type=click.Path(path_type=Path), required=True, help="Keeps the run folders.")
@click.option("--only", type=click.Choice(list(CASES)), multiple=True)
@click.option("--device", default="cpu", show_default=True)
@click.option("--size", default=64, show_default=True, help="Of made-up cells.")
@click.option("--result", type=click.Path(path_type=Path), help="[default: results/verdict-speed.json]")
def main(priors: Path | None, out: Path, only: list[str], device: str, size: int, result: Path | None) -> None:
    from measuring import RESULTS

    path = result or RESULTS / "verdict-speed.json"
    cases = json.loads(path.read_bytes())["cases"] if path.exists() else {}
    shutil.rmtree(out / "cache", ignore_errors=True)
    os.environ["PYFEDPRIV_CACHE"] = str(out / "cache")
    for name in only or CASES:
        libraries, network, flags = CASES[name]
        prepare(
            priors, libraries, network, run := out / "-".join([*libraries, *map(str, network.values())]), size, device
        )
        clients = [f"--client={client}" for client in range(1 if "width" in network or "again" in name else 4)]
        command = ["attack", f"--priors={run}/priors", f"--run={run}", f"--out={out}/{name}", "--force"]
        start = time.perf_counter()
        output = subprocess.check_output(
            [sys.executable, __file__, "--child", device, *command, *clients, *flags], text=True
        )
        cases[name] = {"whole_command_s": round(time.perf_counter() - start, 1)} | json.loads(output.splitlines()[-1])
        path.write_text(json.dumps({"format": 1, "cases": cases}, indent=1) + "\n")
    keys = ["whole_command_s", "each_update_s", "peak_gb"]
    table(["case", *keys], [[name, *map(case.get, keys)] for name, case in cases.items()])


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
