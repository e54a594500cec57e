"""Times one iteration of the inversion, per prior, beside the alternatives. Run it on a quiet machine."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from matplotlib.figure import Figure
from measuring import RESULTS, machine

from pyfedpriv.cli.display import table
from pyfedpriv.core.devices import choose_device
from pyfedpriv.data.synthetic import synthetic_priors
from pyfedpriv.experiments.layers import train_clients
from pyfedpriv.report.figures import drawing, png
from pyfedpriv.settings import Simulation

HERE = Path(__file__).resolve().parent
CONTENDERS = {
    "reference": "plain autograd",
    "breaching": "breaching",
    "vmap": "torch.func.vmap",
    "compile": "torch.compile",
    "ours": "pyfedpriv",
    "limit": "5 forward passes",
}
CASES: dict[str, dict[str, Any]] = {
    "small": {"architecture": "unet", "width": 8, "depth": 3, "size": 64, "priors": 100},
    "medium": {"architecture": "unet", "width": 16, "depth": 4, "size": 128, "priors": 20},
    "residual": {"architecture": "residual", "width": 8, "depth": 3, "size": 64, "priors": 100},
    "tenfold": {"architecture": "unet", "width": 8, "depth": 3, "size": 64, "priors": 1000},
    "paper": {"architecture": "unet", "width": 64, "depth": 4, "size": 256, "priors": 2},
}
# torch.compile takes many minutes over each model, and at the paper's scale every contender is slow.
_UNCOMPILED = [name for name in CONTENDERS if name != "compile"]
ON_A_CPU = {"medium": _UNCOMPILED, "residual": _UNCOMPILED, "paper": ["ours"]}
ON_A_GPU = dict.fromkeys(["medium", "residual", "paper"], _UNCOMPILED)


def save_case(case: dict[str, Any], path: Path, device: torch.device) -> None:
    """One real update, from a short training on made-up cells."""
    settings = Simulation().updated(case | {"rounds": 1, "epochs": 1, "images": 2 if case["size"] > 128 else 20})
    _, updates = train_clients(synthetic_priors(40, case["size"]), settings, device=device)
    classes = synthetic_priors(case["priors"] // 2, case["size"], seed=1).values()
    masks = torch.from_numpy(np.stack([masks.pixels for masks in classes], 1)).flatten(0, 1)[:, None].float()
    before, sent = ({k: v.cpu() for k, v in state.items()} for state in (updates[0].before, updates[0].sent))
    torch.save({"network": settings.network.flat(), "before": before, "sent": sent, "masks": masks}, path)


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
        figure = Figure((3.4 * len(cases) + 0.6, 2.8), layout="constrained")
        figure.suptitle(f"Milliseconds per prior and iteration (median and quartiles; {hardware})")
        for plot, case in zip(figure.subplots(1, len(cases), squeeze=False)[0], cases, strict=True):
            times = {name: entry for name, entry in case["timings"].items() if "ms" in entry}
            medians = [entry["ms"] for entry in times.values()]
            errors = [[abs(entry[end] - entry["ms"]) for entry in times.values()] for end in ("low", "high")]
            colours = [{"ours": "tab:blue", "limit": "gainsboro"}.get(name, "darkgrey") for name in times]
            bars = plot.barh([CONTENDERS[name] for name in times], medians, xerr=errors, color=colours)
            plot.bar_label(bars, [f"{value:.3g}" for value in medians], padding=3)
            plot.invert_yaxis()
            plot.set_xlim(0, 1.25 * max(medians))
            plot.set_title("{architecture}, width {width}, depth {depth}, {size} px".format(**case), size=9)
        return png(figure)


def report(results: dict[str, Any]) -> None:
    rows = []
    for label, case in results["cases"].items():
        ours = case["timings"].get("ours", {}).get("ms", float("nan"))
        for name, entry in case["timings"].items():
            if "error" in entry:
                rows.append([label, name, "", "", "", "", entry["error"]])
                continue
            times = [f"{entry['ms']:.4g}", f"{entry['low']:.4g}-{entry['high']:.4g}", f"{entry['ms'] / ours:.2f}"]
            rows.append([label, name, *times, entry["peak_gb"], entry["variant"]])
    table(["case", "contender", "ms", "quartiles", "times ours", "peak GB", "best variant"], rows)


@click.command(help=__doc__)
@click.option("--breaching", metavar="PYTHON", help="The interpreter of an environment that has breaching.")
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, help="Only these cases.")
@click.option("--only", type=click.Choice(list(CONTENDERS)), multiple=True, help="Only these contenders.")
@click.option("--device", default="auto")
@click.option("--timeout", default=900, show_default=True, help="Seconds for one contender on one case.")
@click.option("--out", type=click.Path(path_type=Path), help="[default: results/inversion-DEVICE.json]")
@click.option("--redraw", is_flag=True, help="Time nothing: print the stored file and draw its chart.")
def main(
    breaching: str | None,
    cases: tuple[str, ...],
    only: tuple[str, ...],
    device: str,
    timeout: int,
    out: Path | None,
    redraw: bool,
) -> None:
    chosen = choose_device(device)
    out, cuda = out or RESULTS / f"inversion-{chosen.type}.json", chosen.type == "cuda"
    if not redraw:
        measured = {}
        for label in cases or CASES:
            case = CASES[label] | ({"priors": 100} if cuda and label in ("medium", "paper") else {})
            names = ["ours"] if label == "tenfold" else (ON_A_GPU if cuda else ON_A_CPU).get(label, CONTENDERS)
            timings = {}
            with tempfile.TemporaryDirectory() as folder:
                save_case(case, Path(folder, "case.pt"), chosen)
                torch.cuda.empty_cache()
                for name in (name for name in names if name in (only or CONTENDERS)):
                    timings[name] = contend(name, Path(folder, "case.pt"), chosen, breaching, timeout)
                    click.echo(f"{label}, {name}: {timings[name]}", err=True)
            measured[label] = case | {"timings": timings}
            out.write_text(json.dumps({"format": 1, "machine": machine(chosen), "cases": measured}, indent=1) + "\n")
    results = json.loads(out.read_text())
    report(results)
    if any(len(case["timings"]) > 2 for case in results["cases"].values()):
        out.with_suffix(".png").write_bytes(chart(results))


if __name__ == "__main__":
    main()
