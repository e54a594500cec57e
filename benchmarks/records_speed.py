"""Time and memory of `records`, and of the audit of a whole run. Each command has a process of its own.

    python benchmarks/records_speed.py --out DIR [--size PX] [--only records|run]

The model is the built-in U-Net, and the cells are made up. The ten clients hold four classes by turns. The whole run
and the five single audits, one of each round, all use --method unmix. The result goes to DIR/records-speed.json.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

CLIENTS, ROUNDS, COUNTS = 10, 5, [200, 2000]


def prepare(out: Path, size: int) -> None:
    """A run with its priors, and folders of candidate pairs."""
    import cv2
    import numpy as np

    from pyfedpriv.chips.masks import write_masks
    from pyfedpriv.chips.sem.plain import renderer
    from pyfedpriv.chips.synthetic import synthetic_priors
    from pyfedpriv.federated.runs import RunWriter
    from pyfedpriv.federated.simulation import simulate, split_classes
    from pyfedpriv.settings import Simulation

    classes = {f"{layer}{at}": own for at in range(2) for layer, own in synthetic_priors(100, size, at).items()}
    (holdings, kept), settings = split_classes(classes, 0), Simulation().updated({"rounds": ROUNDS, "epochs": 1})
    for name, masks in kept.items():
        write_masks(masks, out / "priors" / name)
    for count in COUNTS:
        masks = np.resize(np.concatenate([own.pixels for own in classes.values()]), (count, size, size))
        for part, pictures in {
            "masks": masks,
            "images": renderer(settings.imaging)(masks, np.random.default_rng(0)),
        }.items():
            (folder := out / f"candidates{count}" / part).mkdir(parents=True, exist_ok=True)
            for index, picture in enumerate(pictures):
                cv2.imwrite(str(folder / f"{index}.png"), (255 * picture).astype(np.uint8))
    (out / "run").mkdir(exist_ok=True)
    writer, clients = RunWriter(out / "run"), [holdings[at % len(holdings)] for at in range(CLIENTS)]
    writer.finish(simulate(clients, settings, writer.add, rounds=range(1, ROUNDS + 1)), settings.network)


def child(arguments: list[str]) -> None:
    """The command as it is. Its own seconds leave out the imports, which five audits pay five times."""
    import torch
    from measuring import machine, peak_gb

    import pyfedpriv.report.attack  # noqa: F401
    from pyfedpriv.cli import main

    start, cpu = time.perf_counter(), torch.device("cpu")
    main([*arguments, "--force", "--device=cpu"], standalone_mode=False)
    print(json.dumps({"without_imports": time.perf_counter() - start, "gb": peak_gb(cpu), "machine": machine(cpu)}))


def timed(out: Path, *commands: str) -> dict:
    start, found = time.perf_counter(), []
    for command in commands:
        line = [sys.executable, str(Path(__file__).resolve()), "child", *command.split()]
        done = subprocess.run(line, cwd=out, stdout=subprocess.PIPE, text=True, check=True)
        found.append(json.loads(done.stdout.splitlines()[-1]))
    own = round(sum(each["without_imports"] for each in found), 1)
    return found[0] | {"seconds": round(time.perf_counter() - start, 1), "without_imports": own}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--only", choices=["records", "run"])
    args = parser.parse_args()
    cases = {}
    if not (args.out / "run/manifest.json").exists():
        prepare(args.out, args.size)
    for count in COUNTS if args.only != "run" else ():
        cases[f"{count} candidates"] = [f"records --candidates=candidates{count} --run=run --round={ROUNDS}"]
    if args.only != "records":
        attack = "attack --priors=priors --run=run --method=unmix"
        cases["five single audits"] = [f"{attack} --client={at} --round={at + 1}" for at in range(ROUNDS)]
        cases["ten clients by five rounds"] = [f"{attack} --client=all --round=all --out=whole"]
    results = {}
    for name, commands in cases.items():
        results[name] = own = timed(args.out, *commands)
        print(f"{name}: {own['seconds']} s ({own['without_imports']} s without imports), {own['gb']} GB", flush=True)
    (args.out / "records-speed.json").write_text(
        json.dumps({"format": 1, "size": args.size} | results, indent=1) + "\n"
    )


if __name__ == "__main__":
    child(sys.argv[2:]) if sys.argv[1:2] == ["child"] else main()
