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
from matplotlib.figure import Figure
from measuring import RESULTS, machine

from pyfedpriv.attacks.inversion.engines.planned import Planned
from pyfedpriv.attacks.inversion.engines.selection import choose_engine
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.cli.printing.display import table
from pyfedpriv.core.devices import choose_device
from pyfedpriv.report.figures import drawing, png
from pyfedpriv.settings import Simulation
from pyfedpriv.studies.layers import train_clients

HERE = Path(__file__).resolve().parent
CONTENDERS = {
    "reference": "plain autograd",
    "graph": "plain autograd as a CUDA graph",
    "breaching": "breaching",
    "vmap": "torch.func.vmap",
    "compile": "torch.compile",
    "ours": "pyfedpriv",
    "limit": "the limit",
}
CASES: dict[str, dict[str, Any]] = {
    "small": {"architecture": "unet", "width": 8, "depth": 3, "size": 64, "priors": 100},
    "medium": {"architecture": "unet", "width": 16, "depth": 4, "size": 128, "priors": 20},
    "residual": {"architecture": "residual", "width": 8, "depth": 3, "size": 64, "priors": 100},
    "tenfold": {"architecture": "unet", "width": 8, "depth": 3, "size": 64, "priors": 1000},
    "paper": {"architecture": "unet", "width": 64, "depth": 4, "size": 256, "priors": 2},
}
# The same with BatchNorm in evaluation mode.
CASES |= {f"{label}-running": CASES[label] | {"statistics": "running"} for label in ("medium", "paper")}
# torch.compile takes many minutes over each model, and at the paper's scale every contender is slow.
_UNCOMPILED = [name for name in CONTENDERS if name != "compile"]
ON_A_CPU = {"medium": _UNCOMPILED, "residual": _UNCOMPILED, "paper": ["reference", "ours", "limit"]}
ON_A_GPU = dict.fromkeys(["medium", "residual", "paper"], _UNCOMPILED)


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
                if (agreement := cosine(Path(folder), name)) is not None:
                    timings[name]["cosine"] = agreement
            click.echo(f"  {name}: {timings[name]}", err=True)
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


def chart(results: dict[str, Any]) -> bytes:
    cases = [case for case in results["cases"].values() if len(case["timings"]) > 2]
    hardware = results["machine"]["gpu"] or f"{results['machine']['threads']} threads of {results['machine']['cpu']}"
    with drawing():
        columns = min(3, len(cases))
        rows = -(-len(cases) // columns)
        figure = Figure((3.4 * columns + 0.6, 2.8 * rows), layout="constrained")
        figure.suptitle(f"Milliseconds per prior and iteration (median and quartiles; {hardware})")
        for place, case in enumerate(cases, 1):
            plot = figure.add_subplot(rows, columns, place)
            times = {name: entry for name, entry in case["timings"].items() if "ms" in entry}
            medians = [entry["ms"] for entry in times.values()]
            errors = [[abs(entry[end] - entry["ms"]) for entry in times.values()] for end in ("low", "high")]
            colours = [{"ours": "tab:blue", "limit": "gainsboro"}.get(name, "darkgrey") for name in times]
            bars = plot.barh([CONTENDERS[name] for name in times], medians, xerr=errors, color=colours)
            plot.bar_label(bars, [f"{value:.3g}" if value < 1000 else f"{value:,.0f}" for value in medians], padding=3)
            plot.invert_yaxis()
            plot.set_xlim(0, 1.25 * max(medians))
            mode = ",\nrunning statistics" if case.get("statistics") == "running" else ""
            plot.set_title("{architecture}, width {width}, depth {depth}, {size} px".format(**case) + mode, size=9)
        return png(figure)


def report(results: dict[str, Any]) -> None:
    rows = []
    for label, case in results["cases"].items():
        ours, least = (case["timings"].get(name, {}).get("ms", float("nan")) for name in ("ours", "limit"))
        for name, entry in case["timings"].items():
            if "error" in entry:
                rows.append([label, name, *[""] * 6, entry["error"]])
                continue
            times = [f"{entry['ms']:.4g}", f"{entry['low']:.4g}-{entry['high']:.4g}"]
            ratios = [f"{entry['ms'] / other:.2f}" for other in (ours, least)]
            rows.append(
                [label, name, *times, *ratios, *(entry.get(key, "") for key in ("cosine", "peak_gb", "variant"))]
            )
    table(["case", "contender", "ms", "quartiles", "x ours", "x limit", "cosine", "peak GB", "best variant"], rows)


@click.command(help=__doc__)
@click.option("--breaching", metavar="PYTHON", help="The interpreter of an environment that has breaching.")
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, help="Only these cases.")
@click.option("--only", type=click.Choice(list(CONTENDERS)), multiple=True, help="Only these contenders.")
@click.option("--device", default="auto")
@click.option("--timeout", default=900, show_default=True, help="Seconds for one contender on one case.")
@click.option("--out", type=click.Path(path_type=Path), help="[default: results/inversion-DEVICE.json]")
@click.option("--redraw", is_flag=True, help="Time nothing: print the stored file and draw its chart.")
@click.option("--profile", "by_layer", is_flag=True, help="Store nothing: print our times by layer and pass.")
def main(
    breaching: str | None,
    cases: tuple[str, ...],
    only: tuple[str, ...],
    device: str,
    timeout: int,
    out: Path | None,
    redraw: bool,
    by_layer: bool,
) -> None:
    chosen = choose_device(device)
    out, cuda = out or RESULTS / f"inversion-{chosen.type}.json", chosen.type == "cuda"
    if by_layer:
        for label in cases or ["medium"]:
            click.echo(label)
            profile(CASES[label], chosen)
        return
    if not redraw:
        measured = {}
        for label in cases or CASES:
            click.echo(label, err=True)
            model = label.removesuffix("-running")
            case = CASES[label] | ({"priors": 100} if cuda and model in ("medium", "paper") else {})
            names = ["ours", "limit"] if model == "tenfold" else (ON_A_GPU if cuda else ON_A_CPU).get(model, CONTENDERS)
            names = [name for name in names if name in (only or CONTENDERS) and (cuda or name != "graph")]
            measured[label] = case | {"timings": measure(case, names, chosen, breaching, timeout)}
            out.write_text(json.dumps({"format": 1, "machine": machine(chosen), "cases": measured}, indent=1) + "\n")
    results = json.loads(out.read_text())
    report(results)
    if any(len(case["timings"]) > 2 for case in results["cases"].values()):
        out.with_suffix(".png").write_bytes(chart(results))


if __name__ == "__main__":
    main()
