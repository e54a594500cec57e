"""`records` on the outside lab's clients, beside the published scores on the same updates. Run it again to resume.

DATA is the folder of public data, and the clients come from `lab/members.py`. The published scores have the model in
evaluation mode:

\b
    cosine      of a candidate's whole gradient, at the round's start, with the update (Li, Li and Ribeiro, ICLR 2023)
    loss drop   its loss before the round, less its loss after it
    FedMIA      where that cosine lies in a normal distribution fitted to the other clients' updates, leaving out those
                more than three deviations above their mean (Zhu et al., arXiv:2402.06289)
"""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path
from runpy import run_path

import click
import numpy as np
import torch
from measuring import publish
from scipy.special import ndtr

import pyfedpriv
from pyfedpriv.audit.metrics import record_metrics

LAB = Path(__file__).parent / "lab"
MODELS, RECIPES = run_path(str(LAB / "model.py")), run_path(str(LAB / "recipes.py"))
ROWS = {
    "sgd": "One SGD epoch",
    "sgd-batch": "The same, with BatchNorm",
    "adam": "Two epochs of Adam",
    "adamw": "100 steps of AdamW with augmentation",
    "dpsgd-1": "DP-SGD at sigma 1",
    "control": "A control that holds none",
}
WORLDS = {"SEM": ("axons", "coating", "superalloy"), "GTSRB": ("signs",)}
CLIENTS = 12  # For each cell of the table.
EVERY = {"adamw": 2, "dpsgd-1": 4}  # Of those, these slow rows audit every second and every fourth.


@cache
def update_of(model: torch.nn.Module, path: Path) -> pyfedpriv.Update:
    row = path.parent.parent.name
    defence = f"dpsgd:sigma={row.partition('-')[2]}" if row.startswith("dpsgd") else None
    return pyfedpriv.read_update(model, path.with_name("before.safetensors"), path, defence=defence)


@cache
def model_of(world: str, row: str) -> torch.nn.Module:
    return MODELS["signs_" * (world == "signs") + ("batch" if "batch" in row else "group")]().eval()


def published(model: torch.nn.Module, path: Path, images: torch.Tensor, labels: torch.Tensor) -> dict[str, np.ndarray]:
    def loss(weights: dict, buffers: dict, image: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return RECIPES["loss"](torch.func.functional_call(model, (weights, buffers), image[None]), label[None])

    def each(function: object, state: dict) -> object:
        weights = {name: state[name] for name in names}
        buffers = {name: value for name, value in state.items() if name not in weights}
        return torch.vmap(function, (None, None, 0, 0), chunk_size=50)(weights, buffers, images, labels)

    names, own = [name for name, _ in model.named_parameters()], update_of(model, path)
    others = [update_of(model, other) for other in sorted(path.parent.glob("[0-9]*")) if other != path]
    changes = torch.stack([torch.cat([(u.before[k] - u.sent[k]).flatten() for k in names]) for u in (own, *others)])
    gradients, losses = each(torch.func.grad_and_value(loss), own.before)
    rows = torch.cat([gradients[name].flatten(1) for name in names], 1)
    cosines = (torch.nn.functional.normalize(changes) @ torch.nn.functional.normalize(rows).T).double().numpy()
    cosine, rest = cosines[0], cosines[1:]
    rest = np.where(rest < rest.mean(0) + 3 * rest.std(0) + 1e-12, rest, np.nan)
    return {
        "cosine": cosine,
        "loss drop": (losses - each(loss, own.before | own.sent)).numpy(),
        "FedMIA": ndtr((cosine - np.nanmean(rest, 0)) / np.sqrt(np.nanvar(rest, 0) + 1e-8)),
    }


def audit(world: Path, row: str, sent: Path) -> dict[str, dict[str, float]]:
    """For each score, how well it tells one client's members from its other candidates."""
    model = model_of(world.name, row)
    candidates = pyfedpriv.read_candidates(world / "candidates" / sent.stem, model)
    task = pyfedpriv.make_task(model, candidates, train=RECIPES["adamw100"] if row == "adamw" else None)
    found = pyfedpriv.records(task, update_of(model, sent), candidates, members=world / "members" / f"{sent.stem}.txt")
    images, labels = torch.from_numpy(candidates.images), torch.from_numpy(candidates.labels)
    scores = {"records": found.scores} | published(
        model, sent, images, labels if labels.ndim == 1 else labels[:, None].float()
    )
    return {name: record_metrics(values, found.members) for name, values in scores.items()}


def cells(data_name: str, clients: list[dict[str, dict[str, float]]]) -> dict[str, object]:
    """Means over the clients. The baseline is the published score with the best mean."""

    def mean(name: str, figure: str) -> float:
        return float(np.mean([client[name][figure] for client in clients]))

    return {
        "Clients": len(clients),
        f"{data_name}: `records`": f"{mean('records', 'auc'):.3f} ({mean('records', 'tpr_at_1_percent'):.0%})",
        f"{data_name}: baseline": f"{max(mean(name, 'auc') for name in clients[0] if name != 'records'):.3f}",
    }


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), default="out/lab", help="Keeps the clients and each audit.")
@click.option("--split", type=click.Choice(["tune", "report"]), default="report")
@click.option("--row", "rows", type=click.Choice(list(ROWS)), multiple=True, help="Only these ways to train.")
@click.option("--quick", is_flag=True, help="One client of one SEM set.")
def main(data: Path, out: Path, split: str, rows: list[str], quick: bool) -> None:
    rows, worlds = (["sgd"], {"SEM": ("axons",)}) if quick else (rows or list(ROWS), WORLDS)
    chosen = [*(f"--world={name}" for names in worlds.values() for name in names), *(f"--row={row}" for row in rows)]
    making = [data, "--out", out / "members", "--split", split, f"--clients={CLIENTS}", "--rounds=1", *chosen]
    subprocess.run([sys.executable, LAB / "members.py", *making], check=True)
    table, folder = [], out / "members" / split
    for row in rows:
        table.append({"The client": ROWS[row]})
        for data_name, names in worlds.items():
            sent = [(name, path) for name in names for path in sorted((folder / name / row).glob("01/[0-9]*"))]
            clients = []
            for name, path in sent[:1] if quick else sent[:: EVERY.get(row, 1)]:
                if not (kept := path.parents[1] / f"audit-{path.stem}.json").exists():
                    kept.write_text(json.dumps(audit(folder / name, row, path)))
                clients.append(json.loads(kept.read_text()))
            table[-1] |= cells(data_name, clients)
    publish("records", {"Membership inference: the AUC, and the members found at 1% false positives": table})


if __name__ == "__main__":
    main()
