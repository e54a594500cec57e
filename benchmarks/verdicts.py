"""How often the verdicts are right. PRIORS is the folder that docs/sweeps.md draws. Run it again to resume.

The attack was tuned on sky130hd and nangate45, with seeds from 100.
"""

import json
import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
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
from pyfedpriv.attacks.unmixing.cells import cell_weights
from pyfedpriv.attacks.unmixing.unmixer import Unmixer
from pyfedpriv.audit.metrics import cell_metrics, membership_metrics
from pyfedpriv.core.devices import choose_device
from pyfedpriv.core.output.folders import write_whole
from pyfedpriv.core.seeds import stream
from pyfedpriv.settings import Imaging, Training

# A kind of federation, and each row's clients, which its federations divide. The rows of a line share an observer.
JOBS = [
    ("plain", {"imaging": 108}),
    ("tiles", {"tiles": 108}),
    ("plain", {"sgd": 54, "momentum": 54, "70:30": 108, "noise": 108, "unrelated": 72}),
    ("adam", {"adam": 108, "unrelated, adam": 36}),
    ("inverted", {"inverted": 36}),
    ("normalised", {"normalised": 72}),
    ("plain", {"single cells": 12}),
    ("plain", {"nodes": 108}),
    ("plain", {"unlisted": 108}),
    ("plain", {"inverted client": 36, "many steps": 36}),
]
_DEVICE = "VERDICTS_DEVICE"
Record = dict[str, Any]
Job = tuple[Setting, dict[str, int]]


def federations(kind: str, seed: int, count: int, rounds: int) -> list[Setting]:
    """BatchNorm and GroupNorm by turns, and every third a residual network. Inverted and normalised input share."""
    settings = [
        Setting(kind, ("batch", "group")[index % 2], seed + index, "residual" if index % 3 == 2 else "unet", rounds)
        for index in range(count)
    ]
    return {"inverted": settings[::3], "normalised": settings[1::3] + settings[2::3]}.get(kind, settings)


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
    """Each client keeps its images for all rounds. As `Observer.attack` pools them, but scored after each number."""
    large = [name for name, masks in classes.items() if len(masks) >= 2 * IMAGES]
    for index in indices:
        label, generator = large[index % len(large)], stream(world.setting.seed, "study", "cells", index)
        cells = classes[label].shuffled(world.setting.seed, "candidates")[: 2 * IMAGES]
        priors = {name: masks for name, masks in classes.items() if name.split()[0] == label.split()[0]}
        held = cells[generator.permutation(len(cells))[:IMAGES].tolist()]
        client = world.client(held.pixels, Imaging(), generator)
        updates = [world.update(client, Training(), generator, -back) for back in range(1, len(world.states) + 1)]
        unmixer = Unmixer(world.task, updates[0], priors | {label: cells}, Attack(), 0, world.device)
        fitted, _ = unmixer.fit(updates[0])
        weights = np.stack([cell_weights(unmixer, update, label, fitted) for update in updates])
        members = np.isin(unmixer.classes[unmixer.names.index(label)].fingerprints(), held.fingerprints())
        yield {"class": label, "rounds": {n: cell_metrics(weights[:n].mean(0), members) for n in (1, 3, KEPT_ROUNDS)}}


@dataclass(frozen=True)
class Study:
    priors: Path
    libraries: list[str]
    out: Path

    def world(self, setting: Setting) -> tuple[World, dict]:
        classes = read_classes(self.priors, self.libraries, setting.kind == "tiles")
        world, path = World(setting, classes, choose_device(os.environ[_DEVICE])), self.out / f"{setting}.pt"
        if path.exists():
            world.states = torch.load(path, world.device, weights_only=True)
        else:
            world.train()
            torch.save(world.states, partial := path.with_suffix(".partial"))
            partial.replace(path)
        return world, classes

    def path(self, setting: Setting, row: str) -> Path:
        return self.out / f"{setting} {row.replace(':', '-')}.json"

    def done(self, setting: Setting, row: str) -> list[Record]:
        return json.loads(path.read_bytes())["records"] if (path := self.path(setting, row)).exists() else []

    def __call__(self, job: Job) -> str:
        """A job that fails does not stop the others, and the next run tries it again."""
        (setting, rows), start = job, time.monotonic()
        try:
            self.run(setting, rows)
        except Exception:
            return f"{setting} failed: {traceback.format_exc()}"
        return f"{setting}: {', '.join(rows) or 'trained'} in {time.monotonic() - start:.0f} s on {os.environ[_DEVICE]}"

    def run(self, setting: Setting, rows: dict[str, int]) -> None:
        world, classes = self.world(setting)
        hardware = machine(world.device)

        @cache
        def observers(names: tuple[str, ...]) -> Observer:
            return Observer(world.task, {name: world.priors[name] for name in names}, Unmixing(), device=world.device)

        for row, count in rows.items():
            done = self.done(setting, row)
            # Where few clients can be afforded, each federation starts at another library.
            first = 2 * setting.seed * (row in ("imaging", "unlisted"))
            indices = range(first + len(done), first + count)
            special = {"nodes": nodes(world, indices), "single cells": single_cells(world, classes, indices)}
            for record in special.get(row) or audited(world, row, indices, observers):
                done.append({"row": row, "federation": str(setting), "norm": setting.norm} | record)
                write_whole(self.path(setting, row), json.dumps({"machine": hardware, "records": done}).encode())


def start_worker(devices: Any) -> None:
    torch.set_num_threads(1)
    os.environ[_DEVICE] = devices.get()


@click.command(help=__doc__)
@click.argument("priors", type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), required=True, help="Keeps the federations and each audit.")
@click.option("--library", "libraries", multiple=True, default=["asap7", "nangate45", "sky130hd"])
@click.option("--row", "only", multiple=True, help="Run only these rows.")
@click.option("--seed", default=0, help="The first federation's.")
@click.option("--federations", "count", default=3, help="Of each kind.")
@click.option("--rounds", default=KEPT_ROUNDS, help="Of one epoch, before the fresh clients join.")
@click.option("--clients", type=(str, int), multiple=True, metavar="ROW N", help="Another number for one row.")
@click.option("--name", default="verdicts", help="Of the result file.")
@click.option("--workers", default=1)
@click.option("--device", "devices", multiple=True, default=["auto"], help="Workers take these by turns.")
def main(
    priors: Path, out: Path, libraries: list[str], only: list[str], seed: int, count: int, rounds: int,
    clients: list[tuple[str, int]], name: str, workers: int, devices: list[str],
) -> None:  # fmt: skip
    out.mkdir(parents=True, exist_ok=True)
    study, jobs = Study(priors, list(libraries), out), []
    for kind, rows in JOBS:
        for setting in (settings := federations(kind, seed, count, rounds)):
            wanted = {
                row: dict(clients).get(row, n) // len(settings) for row, n in rows.items() if row in (only or rows)
            }
            if missing := {row: n for row, n in wanted.items() if len(study.done(setting, row)) < n}:
                jobs.append((setting, missing))
    context = multiprocessing.get_context("spawn")
    queue = context.SimpleQueue()
    for index in range(workers):
        queue.put(devices[index % len(devices)])
    with context.Pool(workers, start_worker, [queue]) as pool:
        for stage in ([(setting, {}) for setting in dict(jobs)], jobs):
            for line in pool.imap_unordered(study, stage):
                click.echo(line, err=True)
    parts = [json.loads(path.read_bytes()) for path in sorted(out.glob("*.json"))]
    summary = summarise([record for each in parts for record in each["records"]])
    machines = list({json.dumps(each["machine"]): each["machine"] for each in parts}.values())
    about = {"format": 1, "machines": machines, "libraries": libraries, "seed": seed}
    write_whole(RESULTS / f"{name}.json", (json.dumps(about | summary, indent=1) + "\n").encode())
    print_tables(summary)


if __name__ == "__main__":
    main()
