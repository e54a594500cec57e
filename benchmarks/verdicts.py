"""How often the verdicts are right for the outside lab's clients. Run it again to resume.

DATA is the folder of public data. The clients come from `lab/make.py`, which shares no code with the observer. The
observer sees only `world.json` and, with --imaging-from, 32 of the lab's pairs. The truth is read only to count.
"""

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

import click
from measuring import publish

import pyfedpriv
from pyfedpriv.audit.whole_run import Place, whole_run
from pyfedpriv.cli import main as command
from pyfedpriv.core.output.folders import json_bytes, write_whole
from pyfedpriv.core.plugins import load_function

CODE = Path(__file__).with_name("lab")
FALSE_ALARMS = 0.05
Record = dict[str, Any]


def draw_priors(data: Path, world: Record, folder: Path) -> pyfedpriv.Priors:
    """Real pairs, pieces of the observer's designs, or tiles of a library where it has no design."""
    for name, own in world["classes"].items() if not (folder / ".done").exists() else ():
        for part in ("images", "masks") if "images" in own else ():
            (folder / name / part).mkdir(parents=True, exist_ok=True)
            for path in own[part]:
                shutil.copy(data / path, folder / name / part)
        if "layer" in own:
            source = [str(data / own["library"]), "--boundary", own["boundary"], "--select", "all"]
            if own["designs"]:
                source = [*(str(data / path) for path in own["designs"]), "--design", "--limit", "200"]
            scale = ["--size", str(world["size"]), "--nm-per-pixel", str(own["nm_per_pixel"])]
            layer = ["--layer", f"{name}={own['layer']}", "--out", str(folder), "--force"]
            command(["cells", *source, *scale, *layer], standalone_mode=False)
    (folder / ".done").touch()
    return pyfedpriv.read_priors(folder, world["size"])


def audit(data: Path, world: Path, recipe: str, imaging: bool, out: Path, replays: int | None) -> Record:
    """The rows of one recipe, each client alone, and each listed row as the page of a whole run."""
    known = json.loads((world / "world.json").read_bytes())
    rows = [row for row in known["recipes"] if row.endswith(recipe) and (world / row).exists()]
    model, train = load_function(str(CODE / known["model"]))(), known["recipes"][rows[0]]
    priors = draw_priors(data, known, out / "priors")
    task = pyfedpriv.make_task(model, priors, train=load_function(str(CODE / train)))
    pairs = world / "imaging" / train.partition(":")[2] if imaging else None
    updates = {
        row: [pyfedpriv.read_update(model, world / "before.safetensors", sent) for sent in files]
        for row in rows
        if (files := sorted((world / row).glob("*.safetensors")))
    }
    found = {}
    for use, clients in (("alone", 1), ("together", len(updates[rows[0]]))):
        settings = pyfedpriv.Unmixing(imaging_from=pairs, false_alarms=FALSE_ALARMS / clients, replays=replays)
        observer = pyfedpriv.Observer(task, priors, settings, device="cpu")
        found[use] = {row: [observer.attack(update).to_dict() for update in updates[row]] for row in rows}
    return found


def outcomes(result: Record, truth: Record, row: str) -> dict[str, list[bool]]:
    classes, layouts = result["classes"], result["layouts"]
    held = classes.keys() & truth["shares"]
    present, absent = ({n for n in classes if classes[n]["verdict"] == v} for v in ("present", "absent"))
    found = {"Line width within 20%": [bool(layouts) and abs(layouts["line_width"] / truth["line_width"] - 1) <= 0.2]}
    if not held:
        return {"An unlisted library: some class is `present`": [bool(present)]} | found
    intervals = {name: classes[name]["interval"] for name in held}
    return {
        "One class: it is `present`" if row.startswith("single") else "Two, 70:30: both are `present`": [
            held <= present
        ],
        "A wrong class is `present`": [bool(present - held)],
        "A held class is `absent`": [bool(held & absent)],
        "A class that is not held is `absent`": [name in absent for name in classes.keys() - held],
        "A held class's 90% interval holds its share": [
            low <= truth["shares"][name] <= high for name, (low, high) in intervals.items()
        ],
    } | found


def page_is_wrong(results: list[Record], truths: list[Record]) -> bool:
    page = whole_run({Place(1, (client,)): result for client, result in enumerate(results)}, FALSE_ALARMS)
    return any(set(row["present"]) - set(truth["shares"]) for row, truth in zip(page["clients"], truths, strict=True))


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), default="out/lab", help="Keeps the clients and each audit.")
@click.option("--split", type=click.Choice(["tune", "report"]), default="report")
@click.option("--world", "worlds", multiple=True, help="Only these federations.")
@click.option("--quick", is_flag=True, help="One row of one federation, with few shadow rounds.")
def main(data: Path, out: Path, split: str, worlds: list[str], quick: bool) -> None:
    worlds = ["design0"] if quick else worlds
    chosen = [*(f"--world={name}" for name in worlds), *["--row=single-sgd"] * quick]
    subprocess.run([sys.executable, CODE / "make.py", data, "--out", out, "--split", split, *chosen], check=True)
    counts: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for world in (out / split / name for name in worlds or sorted(path.name for path in (out / split).iterdir())):
        is_real, kept = world.name.startswith("real"), out / "audits" / f"{split}{'-quick' * quick}" / world.name
        for imaging, recipe in product([False] if is_real else [True, False], ["sgd"] if quick else ["sgd", "adamw"]):
            if not (path := kept / f"{recipe}{'-imaging' * imaging}.json").exists():
                write_whole(path, json_bytes(audit(data, world, recipe, imaging, kept, 8 if quick else None)))
            found = json.loads(path.read_bytes())
            observer = "Real pairs as priors" if is_real else "With `--imaging-from`" if imaging else "Without"
            for row, results in found["alone"].items():
                truths = list(json.loads((world / row / "truth.json").read_bytes()).values())
                for result, truth in zip(results, truths, strict=True):
                    for line, values in outcomes(result, truth, row).items():
                        counts[line][observer] += values
                if not row.startswith("unlisted"):
                    wrong = page_is_wrong(found["together"][row], truths)
                    counts["A page of 12 clients has a wrong class"][observer].append(wrong)
    rows = [
        {"The client": line} | {name: f"{sum(values)} of {len(values)}" for name, values in by_observer.items()}
        for line, by_observer in counts.items()
    ]
    publish("verdicts", {"Verdicts in the outside lab": rows})


if __name__ == "__main__":
    main()
