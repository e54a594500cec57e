"""Audit the clients that `lab/make.py` made, as an observer who sees only `world.json`. Run it again to resume.

DATA is the folder of public data, and LAB the folder that `lab/make.py` wrote. The truth is read only to count.
"""

import json
import shutil
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import torch
from measuring import RESULTS, machine

import pyfedpriv
from pyfedpriv.cli import main as command
from pyfedpriv.cli.printing.display import table
from pyfedpriv.core.output.folders import json_bytes, write_whole
from pyfedpriv.core.plugins import load_function

CODE = Path(__file__).with_name("lab")
Record = dict[str, Any]


def draw_priors(data: Path, world: Record, folder: Path, libraries_only: bool) -> pyfedpriv.Priors:
    """Real pairs, pieces of the observer's designs, or tiles of a library where it has or may use no design."""
    for name, own in world["classes"].items() if not (folder / ".done").exists() else ():
        for part in ("images", "masks") if "images" in own else ():
            (folder / name / part).mkdir(parents=True, exist_ok=True)
            for path in own[part]:
                shutil.copy(data / path, folder / name / part)
        if "layer" in own:
            source = [str(data / own["library"]), "--boundary", own["boundary"], "--select", "all"]
            if own["designs"] and not libraries_only:
                source = [*(str(data / path) for path in own["designs"]), "--design", "--limit", "200"]
            scale = ["--size", str(world["size"]), "--nm-per-pixel", str(own["nm_per_pixel"])]
            layer = ["--layer", f"{name}={own['layer']}", "--out", str(folder), "--force"]
            command(["cells", *source, *scale, *layer], standalone_mode=False)
    (folder / ".done").touch()
    return pyfedpriv.read_priors(folder, world["size"])


def audit(data: Path, world: Path, row: str, knowledge: str, out: Path, observers: dict[Any, Any]) -> list[Record]:
    """One row of one federation. Rows that the observer knows the same of share its simulations."""
    path = out / world.name / f"{row} {knowledge}.json"
    if path.exists():
        return json.loads(path.read_bytes())
    known = json.loads((world / "world.json").read_bytes())
    model, recipe = load_function(str(CODE / known["model"]))(), known["recipes"][row] * (knowledge == "train")
    if (key := (recipe, knowledge)) not in observers:
        libraries = knowledge == "libraries"
        priors = draw_priors(data, known, out / world.name / ("tiles" if libraries else "priors"), libraries)
        task = pyfedpriv.make_task(model, priors, **({"train": load_function(str(CODE / recipe))} if recipe else {}))
        observers[key] = pyfedpriv.Observer(task, priors, pyfedpriv.Unmixing(), device="cpu")
    records = []
    for update in sorted((world / row).glob("*.safetensors")):
        start = time.perf_counter()
        found = observers[key].attack(pyfedpriv.read_update(model, world / "before.safetensors", update)).to_dict()
        records.append({"client": update.stem, "seconds": time.perf_counter() - start} | found)
    write_whole(path, json_bytes(records))
    return records


def count(audits: list[tuple[Record, Record]]) -> dict[str, str]:
    """From each audit's result and its client's truth."""
    outcomes = defaultdict(list)
    for found, truth in audits:
        classes = found["classes"]
        held = classes.keys() & truth["shares"]
        present, absent = ({n for n in classes if classes[n]["verdict"] == v} for v in ("present", "absent"))
        if held:
            outcomes["top class"].append(
                max(classes, key=lambda n: classes[n]["share"]) == max(held, key=truth["shares"].get)
            )
            outcomes["held present"].append(held <= present)
            outcomes["held absent"].append(bool(held & absent))
            outcomes["others absent"] += [name in absent for name in classes.keys() - held]
        outcomes["wrong present"].append(bool(present - held))
    columns = ("top class", "held present", "wrong present", "held absent", "others absent")
    return {name: f"{sum(outcomes[name])}/{len(outcomes[name])}" if outcomes[name] else "" for name in columns}


# The kind of federation, the clients' row, and what the observer has besides priors like theirs.
CASES = [
    *(
        ("real", "sgd", "plain"),
        ("real", "adamw100", "train"),
        ("design", "sgd", "plain"),
        ("design", "sgd", "libraries"),
    ),
    *(("design", row, "train") for row in ("adamw100", "mixed", "unlisted", "twin", "adamw300", "adamw1000")),
    *((kind, "sgd", "train") for kind in ("real", "design")),
    *(("design", row, "plain") for row in ("unlisted-sgd", "adamw100", "adamw300")),
]


@click.command(help=__doc__)
@click.argument("data", type=click.Path(path_type=Path))
@click.argument("lab", type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), required=True, help="Keeps the priors and each audit.")
@click.option("--split", type=click.Choice(["tune", "report"]), default="report")
@click.option("--only", multiple=True, help="Only the cases whose name, such as 'real sgd plain', has this in it.")
@click.option("--world", "worlds", multiple=True, help="Only these federations.")
@click.option("--count-only", is_flag=True, help="Run nothing, and count the audits that are finished.")
def main(data: Path, lab: Path, out: Path, split: str, only: list[str], worlds: list[str], count_only: bool) -> None:
    audits = defaultdict(list)
    for world in sorted(path.parent for path in (lab / split).glob("*/world.json")):
        observers: dict[Any, Any] = {}
        known = json.loads((world / "world.json").read_bytes())
        for kind, row, knowledge in CASES:
            name, truth = f"{kind} {row} {knowledge}", world / row / "truth.json"
            wanted = any(part in name for part in only or [""]) and world.name in (worlds or [world.name])
            wanted &= not count_only or (out / split / world.name / f"{row} {knowledge}.json").exists()
            if wanted and world.name.startswith(kind) and truth.exists():
                records = audit(data, world, row, knowledge, out / split, observers)
                own = [(record, json.loads(truth.read_bytes())[record["client"]]) for record in records]
                click.echo(f"{world.name} {row} {knowledge}: {count(own)}", err=True)
                audits[name] += own
                audits[f"{name}, {'BatchNorm' if 'batch' in known['model'] else 'GroupNorm'}"] += own
                if name in ("design sgd plain", "design sgd train") and all(
                    each["designs"] for each in known["classes"].values()
                ):
                    audits[f"{name}, four layers"] += own
    rows = {name: count(own) for name, own in sorted(audits.items())}
    table(["case", *next(iter(rows.values()))], [[name, *row.values()] for name, row in rows.items()])
    if split == "report" and not (only or worlds):
        write_whole(
            RESULTS / "lab.json", json_bytes({"format": 1, "machine": machine(torch.device("cpu")), "cases": rows})
        )


if __name__ == "__main__":
    main()
