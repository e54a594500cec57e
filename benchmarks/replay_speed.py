"""Time and memory of an audit with --train. WORLD is a federation of `lab/make.py`, and PRIORS its folder of priors."""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from joblib.externals.loky import get_reusable_executor

import pyfedpriv
from pyfedpriv.core.plugins import load_function

CODE = Path(__file__).with_name("lab")


def main(world: Path, folder: Path) -> None:
    known, priors = json.loads((world / "world.json").read_bytes()), pyfedpriv.read_priors(folder)
    model, train = load_function(str(CODE / known["model"]))(), load_function(str(CODE / known["recipes"]["adamw100"]))
    updates = [
        pyfedpriv.read_update(model, world / "before.safetensors", world / f"adamw100/0{n}.safetensors") for n in (0, 1)
    ]
    marks = [time.perf_counter()]
    observer = pyfedpriv.Observer(pyfedpriv.make_task(model, priors, train=train), priors, pyfedpriv.Unmixing())
    for update in updates:
        replays = observer.attack(update).to_dict()["unmixing"]["replays"]
        marks.append(time.perf_counter())
    workers = torch.get_num_threads()
    torch.set_num_threads(1)
    for _ in range(3):
        train(model, torch.rand(100, 1, 32, 32), torch.rand(100, 1, 32, 32).round())
    bare = (time.perf_counter() - marks[-1]) / 3 * replays / workers
    get_reusable_executor(reuse=True).shutdown()  # So that the workers' memory is counted.
    own, worker = (resource.getrusage(who).ru_maxrss / 1e6 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    first, further = marks[1] - marks[0], marks[2] - marks[1]
    print(f"{replays} rounds: {first:.0f} s, {first / bare:.2f} of the bare training; a further client {further:.2f} s")
    print(f"Peak memory: {own:.2f} GB, and {worker:.2f} GB in each of {workers} workers")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
