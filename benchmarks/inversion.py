"""Times one iteration of the inversion, per prior, beside the alternatives. Run it on a quiet machine."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from contenders import Case
from flop_limit import limit
from measuring import digits, keep, publish

from pyfedpriv.attacks.inversion.engines.planned import Planned
from pyfedpriv.attacks.inversion.engines.selection import choose_engine
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.cli.printing.display import table
from pyfedpriv.core.devices import choose_device
from pyfedpriv.settings import Simulation
from pyfedpriv.studies.layers import train_clients

HERE = Path(__file__).resolve().parent
CONTENDERS = {
    "ours": "pyfedpriv",
    "reference": "Plain autograd",
    "graph": "As a CUDA graph",
    "breaching": "breaching",
    "vmap": "`vmap`",
    "compile": "`torch.compile`",
    "limit": "The arithmetic alone",
}
CASES: dict[str, dict[str, Any]] = {
    "small": {"architecture": "unet", "width": 8, "depth": 3, "size": 64, "priors": 100},
    "residual": {"architecture": "residual", "width": 8, "depth": 3, "size": 64, "priors": 100},
    "medium": {"architecture": "unet", "width": 16, "depth": 4, "size": 128, "priors": 20},
    "paper": {"architecture": "unet", "width": 64, "depth": 4, "size": 256, "priors": 2},
}
QUICK = {"architecture": "unet", "width": 4, "depth": 1, "size": 16, "priors": 4}


def contenders_for(label: str, device: torch.device) -> list[str]:
    """Those that run unless --only names others. torch.compile takes many minutes over each model."""
    if label == "quick":
        return ["ours", "reference"]
    if label == "paper" and device.type == "cpu":  # There every contender is slow.
        return ["ours", "reference", "limit"]
    return [name for name in CONTENDERS if name != "compile" and (name != "graph" or device.type == "cuda")]


@lru_cache(maxsize=1)
def _trained(settings: Simulation, priors: int, device: torch.device) -> dict[str, Any]:
    """One real update, from a short training on made-up cells."""
    task, updates = train_clients(synthetic_priors(40, settings.size), settings, device=device)
    classes = synthetic_priors(priors // 2, settings.size, seed=1).values()
    masks = torch.from_numpy(np.stack([masks.pixels for masks in classes], 1)).flatten(0, 1)[:, None].float()
    before, sent = ({k: v.cpu().clone() for k, v in state.items()} for state in (updates[0].before, updates[0].sent))
    # The first round starts without running statistics, so they are taken from noisy pictures of two masks.
    task.model.load_state_dict(before)
    pictures = 0.3 + 0.25 * masks[:2] + 0.2 * torch.randn(masks[:2].shape, generator=torch.Generator().manual_seed(0))
    torch.optim.swa_utils.update_bn([pictures], task.model, device)
    before |= {name: value.cpu() for name, value in task.model.state_dict().items() if ".running_" in name}
    return {"network": settings.network.flat(), "before": before, "sent": sent, "masks": masks}


def save_case(case: dict[str, Any], path: Path, device: torch.device) -> None:
    settings = Simulation().updated(case | {"rounds": 1, "epochs": 1, "images": 2 if case["size"] > 128 else 20})
    torch.save(_trained(settings, case["priors"], device) | {"statistics": case.get("statistics", "own")}, path)


def cosine(folder: Path, name: str) -> float | None:
    """Between a contender's first image gradient and the reference's, if both have run."""
    paths = [folder / f"{each}.pt" for each in (name, "reference")]
    if not all(path.exists() for path in paths):
        return None
    found, expected = (torch.load(path, weights_only=True).double().flatten() for path in paths)
    return round(float(found @ expected / found.norm() / expected.norm()), 5)


def measure(case: dict[str, Any], names: list[str], device: torch.device, breaching: str | None, timeout: int) -> Any:
    timings = {}
    with tempfile.TemporaryDirectory() as folder:
        save_case(case, Path(folder, "case.pt"), device)
        torch.cuda.empty_cache()
        for name in names:
            if name == "limit":
                timings[name] = limit(Simulation().updated(case).network, case["size"], device)
            else:
                timings[name] = contend(name, Path(folder, "case.pt"), device, breaching, timeout)
            click.echo(f"  {name}: {timings[name]}", err=True)
        for name in names:
            if (agreement := cosine(Path(folder), name)) is not None:
                timings[name]["cosine"] = agreement
    return timings


def profile(case: dict[str, Any], device: torch.device) -> None:
    """Print where our engine spends its time."""
    with tempfile.TemporaryDirectory() as folder:
        save_case(case, Path(folder, "case.pt"), device)
        loaded = Case(Path(folder, "case.pt"), device)
    chunked, choice = choose_engine(loaded.objective, loaded.images, loaded.masks)
    if device.type != "cpu" or not isinstance(chunked.engine, Planned):
        raise click.ClickException(f"Only the CPU kernels keep times by layer, and they did not run here: {choice}")
    step, program = loaded.loop(chunked, len(loaded.masks)), chunked.engine.passes.plan.program
    step()
    program.seconds, start, priors = defaultdict(float), time.perf_counter(), 0
    while (total := time.perf_counter() - start) < 3:
        step()
        priors += len(loaded.masks)
    layers, stages = (list(dict.fromkeys(names)) for names in zip(*program.seconds, strict=True))
    times = {layer: [program.seconds[layer, stage] for stage in stages] for layer in layers}
    rows = [
        [layer, *(f"{1000 * t / priors:.3f}" for t in own), f"{sum(own) / total:.1%}"] for layer, own in times.items()
    ]
    rest = f"{1 - sum(program.seconds.values()) / total:.1%}"
    table(["ms for a prior", *stages, "share"], [*rows, ["losses, Adam and Python", *[""] * len(stages), rest]])


def contend(name: str, path: Path, device: torch.device, breaching: str | None, timeout: int) -> dict[str, Any]:
    if name == "breaching" and not breaching:
        return {"error": "not run: give --breaching"}
    python, script = (breaching, "contender_breaching.py") if name == "breaching" else (sys.executable, "contenders.py")
    command = [python, HERE / script, path, name, str(device), str(torch.get_num_threads())]
    search = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE.parent)]))
    environment = os.environ | ({"PYTHONPATH": search} if name == "breaching" else {})
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment)
    except subprocess.TimeoutExpired:
        return {"error": f"not finished in {timeout} s"}
    if done.returncode:
        click.echo(done.stderr[-3000:], err=True)
        return {"error": f"failed with status {done.returncode}"}
    return json.loads(done.stdout.splitlines()[-1])


def row_of(case: dict[str, Any]) -> dict[str, object]:
    kind = {"unet": "U-Net", "residual": "Residual"}[case["architecture"]]
    times = {CONTENDERS[name]: entry.get("error") or digits(entry["ms"]) for name, entry in case["timings"].items()}
    return {"Model": "{}, width {width}, depth {depth}, {size} px".format(kind, **case)} | times


@click.command(help=__doc__)
@click.option("--breaching", metavar="PYTHON", help="The interpreter of an environment that has breaching.")
@click.option("--case", "labels", type=click.Choice(list(CASES)), multiple=True, help="Only these cases.")
@click.option("--only", type=click.Choice(list(CONTENDERS)), multiple=True, help="Only these contenders.")
@click.option("--running", is_flag=True, help="With BatchNorm in evaluation mode. It needs --case.")
@click.option("--device", default="auto")
@click.option("--timeout", default=900, show_default=True, help="Seconds for one contender on one case.")
@click.option("--result", type=click.Path(path_type=Path), help="Also write the figures there, after each case.")
@click.option("--profile", "by_layer", is_flag=True, help="Store nothing: print our times by layer and pass.")
@click.option("--quick", is_flag=True, help="A tiny model, beside plain autograd.")
def main(
    breaching: str | None, labels: tuple[str, ...], only: tuple[str, ...], running: bool, device: str, timeout: int,
    result: Path | None, by_layer: bool, quick: bool,
) -> None:  # fmt: skip
    chosen, measured = choose_device(device), {}
    if running and not labels:
        raise click.UsageError("--running needs --case.")
    cases = {"quick": QUICK} if quick else {label: CASES[label] for label in labels or CASES}
    for label, case in cases.items():
        click.echo(label, err=True)
        case = (
            case | ({"statistics": "running"} if running else {}) | ({"priors": 100} if chosen.type == "cuda" else {})
        )
        if by_layer:
            profile(case, chosen)
            continue
        names = list(only) or contenders_for(label, chosen)
        measured[label] = case | {"timings": measure(case, names, chosen, breaching, timeout)}
        tables = {"Milliseconds for each prior and iteration of the inversion": list(map(row_of, measured.values()))}
        if result:
            keep(result, "inversion", tables, chosen, measured)
    if measured:
        publish("inversion", tables, chosen, measured)


if __name__ == "__main__":
    main()
