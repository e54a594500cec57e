"""`labels` on checkpoints of the lab's classifier, from clients that are trained by code which it does not share.

    python benchmarks/records_labels.py DATA LAB/report

Each client holds 300 GTSRB images of 1 to 4 classes, in Dirichlet proportions at 0.2, and trains for one epoch.
"""

import argparse
import copy
from pathlib import Path
from runpy import run_path

import numpy as np
import torch
from safetensors.torch import load_file

import pyfedpriv
from pyfedpriv.studies.labels import labels_of

MODELS = run_path(str(Path(__file__).parent / "lab/model.py"))
OPTIMISERS = {"SGD": (torch.optim.SGD, 0.01), "Adam": (torch.optim.Adam, 1e-3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("lab", type=Path)
    parser.add_argument("--clients", type=int, default=40)
    args = parser.parse_args()
    with np.load(args.data / "signs/gtsrb.npz") as archive:
        images, labels = torch.from_numpy(archive["x_train"]).permute(0, 3, 1, 2), torch.from_numpy(archive["y_train"])
    for checkpoint in ("batch", "group-late"):
        start = MODELS[f"signs_{checkpoint.removesuffix('-late')}"]()
        start.load_state_dict(load_file(args.lab / f"signs/{checkpoint}.safetensors"))
        for name, (kind, rate) in OPTIMISERS.items():
            rng, named, errors = np.random.default_rng(0), 0, []
            for _ in range(args.clients):
                classes = rng.permutation(43)[: rng.integers(1, 5)]
                wanted = rng.choice(classes, 300, p=rng.dirichlet([0.2] * len(classes)))
                held = torch.tensor([rng.choice(np.flatnonzero(labels.numpy() == label)) for label in wanted])
                optimiser = kind((model := copy.deepcopy(start)).parameters(), rate)
                for batch in held.split(32):
                    optimiser.zero_grad()
                    torch.nn.functional.cross_entropy(model(images[batch] / 255), labels[batch]).backward()
                    optimiser.step()
                found = labels_of(start, pyfedpriv.read_update(start, start.state_dict(), model.state_dict()))
                truth = np.bincount(wanted, minlength=43) / len(wanted)
                named += found["dominant"] == str(truth.argmax())
                errors.append(np.abs(list(found["histogram"].values()) - truth).sum() / 2)
            print(f"{checkpoint}, {name}: {named} of {args.clients} named, error {np.mean(errors):.2f}", flush=True)


if __name__ == "__main__":
    main()
