"""How often the verdicts are right. PRIORS is the folder that docs/sweeps.md draws. Run it again to resume.

The attack was tuned on sky130hd and nangate45, with seeds from 100.
"""

import json
import multiprocessing
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from measuring import RESULTS, machine
from verdict_clients import IMAGES, KEPT_ROUNDS, Setting, World, read_classes
from verdict_tables import print_tables, summarise

from pyfedpriv import Attack, Inversion, Observer, Unmixing
from pyfedpriv.attacks.unmixing.checkpoint import Checkpoint
from pyfedpriv.devices import choose_device
from pyfedpriv.outputs import write_whole
from pyfedpriv.scoring.metrics import cell_metrics, membership_metrics
from pyfedpriv.seeds import stream
from pyfedpriv.settings import Imaging, Training

# A kind of federation, and for each row the clients to draw from each such federation. A line's rows share an observer.
JOBS = [
    ("plain", {"sgd": 18, "momentum": 18, "70:30": 18}),
    ("adam", {"adam": 18}),
    ("plain", {"imaging": 18}),
    ("tiles", {"tiles": 18}),
    ("plain", {"noise": 18, "unrelated": 12}),
    ("adam", {"unrelated, adam": 6}),
    ("inverted", {"inverted": 18}),
    ("normalised", {"normalised": 18}),
    ("plain", {"unlisted": 18}),
    ("plain", {"single cells": 6}),
    ("plain", {"nodes": 18}),
    ("plain", {"inverted client": 6}),
    ("plain", {"many steps": 6}),
]
Record = dict[str, Any]
Job = tuple[Setting, dict[str, int]]


def federations(kind: str, seed: int) -> list[Setting]:
    """Six, of which a third are residual networks. Inverted and normalised input have three each."""
    shapes = [(norm, shape) for shape in ("unet", "unet", "residual") for norm in ("batch", "group")]
    settings = [Setting(kind, norm, seed + index, shape) for index, (norm, shape) in enumerate(shapes)]
    return [settings[index] for index in {"inverted": (0, 3, 4), "normalised": (0, 1, 5)}.get(kind, range(6))]


def audited(world: World, row: str, indices: range, observers: Any) -> Iterator[Record]:
    names = list(world.priors)
    for index in indices:
        update, truth = world.fresh(row, index)
        library = names[index % len(names)].split()[0]
        result = observers(tuple(n for n in names if row != "unlisted" or n.split()[0] != library)).attack(update)
        found = result.to_dict()
        yield {"truth": truth, "classes": found["classes"], "unmixing": found["unmixing"]}


def nodes(world: World, indices: range) -> Iterator[Record]:
    """The diffusion of two libraries, by unmixing and by inversion. The inversion's score is a mean Dice."""
    pair = [name for name in world.priors if name.endswith("diffusion")]
    priors, common = {name: world.priors[name] for name in (pair[0], pair[-1])}, {"device": world.device}
    inversions = {"inversion": Inversion(per_class=10), "inversion, untuned": Inversion(per_class=10, tune=False)}
    observers = {name: Observer(world.task, priors, own, **common) for name, own in inversions.items()}
    unmixing = Observer(world.task, priors, Unmixing(), **common)
    for index in indices:
        update, truth = world.fresh("nodes", index, list(priors))
        record = {"truth": truth, "scores": {"unmix": unmixing.attack(update).shares}, "within": {}}
        for name, observer in observers.items():
            result = observer.attack(update)
            record["scores"][name] = {label: float(scores.mean()) for label, scores in result.scores.items()}
            members = np.isin(result.reconstruction.classes, list(truth["shares"]))
            record["within"][name] = membership_metrics(result.reconstruction.scores, members)["auc"]
        yield record


def single_cells(world: World, classes: dict, indices: range) -> Iterator[Record]:
    """As `Observer.attack` pools rounds, but with all clients at each checkpoint, which then simulates once."""
    large = [name for name, masks in classes.items() if len(masks) >= 2 * IMAGES]
    label, generator = large[world.setting.seed % len(large)], stream(world.setting.seed, "study", "cells")
    cells = classes[label].shuffled(world.setting.seed, "candidates")[: 2 * IMAGES]
    priors = {name: masks for name, masks in classes.items() if name.split()[0] == label.split()[0]} | {label: cells}
    held = [cells[generator.permutation(len(cells))[:IMAGES].tolist()] for _ in indices]
    clients = [world.client(masks.pixels, Imaging(), generator) for masks in held]
    found, weights = [], []
    for round in range(-1, -1 - min(KEPT_ROUNDS, len(world.states)), -1):
        updates = [world.update(client, Training(), generator, round) for client in clients]
        checkpoint = Checkpoint(world.task, updates[0], priors, Attack(), 0, world.device)
        found = found or [checkpoint.unmix(update) for update in updates]
        weights.append([checkpoint.cell_weights(u, label, f) for u, f in zip(updates, found, strict=True)])
    for masks, own in zip(held, np.swapaxes(weights, 0, 1), strict=True):
        members = np.isin(checkpoint.cells(label).fingerprints(), masks.fingerprints())
        yield {"class": label, "rounds": {n: cell_metrics(own[:n].mean(0), members) for n in (1, 3, KEPT_ROUNDS)}}


class Study:
    def __init__(self, priors: Path, libraries: list[str], out: Path, device: str, part: float) -> None:
        self.priors, self.libraries, self.out, self.device, self.part = priors, libraries, out, device, part

    def world(self, setting: Setting) -> tuple[World, dict]:
        classes = read_classes(self.priors, self.libraries, setting.kind == "tiles")
        world, path = World(setting, classes, choose_device(self.device)), self.out / f"{setting}.pt"
        if path.exists():
            world.states = torch.load(path, world.device, weights_only=True)
        else:
            world.train()
            torch.save(world.states, partial := path.with_suffix(".partial"))
            partial.replace(path)
        return world, classes

    def path(self, setting: Setting, row: str) -> Path:
        return self.out / f"{setting} {row.replace(':', '-')}.json"

    def __call__(self, job: Job) -> str:
        (setting, rows), start = job, time.monotonic()
        world, classes = self.world(setting)

        @cache
        def observers(names: tuple[str, ...]) -> Observer:
            return Observer(world.task, {name: world.priors[name] for name in names}, Unmixing(), device=world.device)

        for row, count in rows.items():
            indices = range(max(1, round(count * self.part)))
            special = {"nodes": nodes(world, indices), "single cells": single_cells(world, classes, indices)}
            records = special.get(row) or audited(world, row, indices, observers)
            about = {"row": row, "federation": str(setting), "norm": setting.norm}
            content = {"machine": machine(world.device), "records": [about | record for record in records]}
            write_whole(self.path(setting, row), json.dumps(content).encode())
        return f"{setting}: {', '.join(rows) or 'trained'} in {time.monotonic() - start:.0f} s"


@click.command(help=__doc__)
@click.argument("priors", type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), required=True, help="Keeps the federations and each audit.")
@click.option("--library", "libraries", multiple=True, default=["asap7", "nangate45", "sky130hd"])
@click.option("--row", "only", multiple=True, help="Run only these rows.")
@click.option("--seed", default=0, help="The first federation's.")
@click.option("--part", default=1.0, help="Draw only this part of the clients.")
@click.option("--workers", default=1)
@click.option("--device", default="auto")
def main(
    priors: Path, out: Path, libraries: list[str], only: list[str], seed: int, part: float, workers: int, device: str
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    study = Study(priors, list(libraries), out, device, part)
    jobs = [
        (
            setting,
            {row: n for row, n in rows.items() if row in (only or rows) and not study.path(setting, row).exists()},
        )
        for kind, rows in JOBS
        for setting in federations(kind, seed)
    ]
    jobs = [job for job in jobs if job[1]]
    with multiprocessing.get_context("spawn").Pool(workers, torch.set_num_threads, [1]) as pool:
        for stage in ([(setting, {}) for setting in dict(jobs)], jobs):
            for line in pool.imap_unordered(study, stage):
                click.echo(line, err=True)
    parts = [json.loads(path.read_bytes()) for path in sorted(out.glob("*.json"))]
    summary = summarise([record for each in parts for record in each["records"]])
    machines = list({json.dumps(each["machine"]): each["machine"] for each in parts}.values())
    about = {"format": 1, "machines": machines, "libraries": libraries, "seed": seed}
    write_whole(RESULTS / "verdicts.json", (json.dumps(about | summary, indent=1) + "\n").encode())
    print_tables(summary)


if __name__ == "__main__":
    main()
