"""Compares the AUC where the inversion stops by itself with the AUC after every fixed count of iterations."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import numpy as np
import torch
from measuring import RESULTS, machine
from sklearn.metrics import roc_auc_score

from pyfedpriv.attacks.inversion.descent import descend, starting_images
from pyfedpriv.attacks.inversion.dice import binarise, dice
from pyfedpriv.attacks.inversion.engines.selection import choose_engine
from pyfedpriv.attacks.inversion.reconstruction import prepare
from pyfedpriv.attacks.inversion.stopping import MOST_ITERATIONS
from pyfedpriv.chips.masks import read_priors
from pyfedpriv.cli.printing.display import table
from pyfedpriv.core.devices import choose_device
from pyfedpriv.federated.simulation import split_classes
from pyfedpriv.settings import Experiment
from pyfedpriv.studies.layers import attack_client, train_clients


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--device", "name", default="auto")
def main(folder: Path, name: str) -> None:
    priors, settings, device = (
        read_priors(folder),
        Experiment().updated({"method": "inversion", "tune": False}),
        choose_device(name),
    )
    inversion = settings.inversion
    runs: dict[str, list[dict[str, Any]]] = {label: [] for label in priors}
    for seed in (3, 4, 5):
        task, updates = train_clients(priors, settings.simulation, seed=seed, device=device)
        kept = {label: masks.shuffled(seed, "priors") for label, masks in split_classes(priors, seed)[1].items()}
        for label, update in zip(priors, updates, strict=True):
            result = attack_client(task, update, priors, settings, seed=seed, device=device)
            pixels = np.concatenate([masks.pixels for masks in result.reconstruction.priors.values()])
            masks = torch.from_numpy(pixels)[:, None].float().to(device)
            images, probes = (starting_images(pixels, task.image_shape, s, seed).to(device) for s in ("grey", "random"))
            engine, _ = choose_engine(prepare(task, update, kept, inversion, seed, device)[0], probes, masks)
            aucs = []
            for _ in zip(
                range(MOST_ITERATIONS), descend(engine, images, masks, inversion, seed, engine.graphed), strict=False
            ):
                found = binarise(images.cpu().numpy(), inversion.blur, inversion.morphology)
                aucs.append(roc_auc_score(result.members, dice(found, pixels)))
            runs[label].append({"stop": result.reconstruction.iterations, "auc": result.metrics["auc"], "fixed": aucs})
    summary = {}
    for label, own in runs.items():
        fixed = np.mean([run["fixed"] for run in own], 0)
        summary[label] = {
            "stopped_after": [run["stop"] for run in own],
            "auc_there": round(fmean(run["auc"] for run in own), 4),
            "best_fixed_count": int(fixed.argmax()) + 1,
            "auc_at_best": round(fixed.max(), 4),
            "auc_at_300": round(fixed[-1], 4),
        }
    record = {"format": 1, "machine": machine(device), "priors": folder.name, "members": summary}
    (RESULTS / "stopping.json").write_text(json.dumps(record, indent=1) + "\n")
    table(["member", *summary[label]], [[label, *row.values()] for label, row in summary.items()])


if __name__ == "__main__":
    main()
