"""Property inference on GTSRB: did a client hold dark or bright photographs? DATA is the folder of public data.

A track is 30 photographs of one sign, and is dark if its mean is below the median track's. The two splits share no
track, and nor do the starting model, the priors and the clients within one. A client holds 100 photographs of 10
tracks. The lab's code trains it by a short SGD round or 100 steps of AdamW, on each of three classifiers.
"""

import copy
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import click
import numpy as np
import torch
from measuring import publish
from torch.utils.data import TensorDataset

import pyfedpriv

sys.path.append(str(Path(__file__).with_name("lab")))
import model as models
import recipes

CLIENTS = 12  # For each model and recipe.
MODELS = {"No normalisation": models.signs_plain, "BatchNorm": models.signs_batch, "GroupNorm": models.signs_group}
RECIPES = {"short SGD": recipes.short_sgd, "100 steps of AdamW": recipes.adamw100}
COLUMNS = {
    "held leads": "The held class leads",
    "held present": "It is `present`",
    "held absent": "It is `absent`",
    "other present": "The other is `present`",
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--split", type=click.Choice(["tune", "report"]), default="report", show_default=True)
@click.option("--guess", is_flag=True, help="The observer is not told the training function.")
@click.option("--quick", is_flag=True, help="Two clients of one model, with few shadow rounds.")
def main(data: Path, split: str, guess: bool, quick: bool) -> None:
    with np.load(data / "signs/gtsrb.npz") as arrays:
        pixels, labels, tracks = (arrays[f"{key}_train"] for key in ("x", "y", "track"))
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    tracks = np.unique(tracks * 100 + labels, return_inverse=True)[1]
    light = np.bincount(tracks, images.mean((1, 2, 3)).numpy()) / np.bincount(tracks)
    generator = np.random.default_rng(0)
    public, observers, clients = np.array_split(generator.permutation(len(light))[int(split == "report") :: 2], 3)
    kinds = {"bright": light >= np.median(light), "dark": light < np.median(light)}

    def photographs(chosen: np.ndarray, count: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        numbers = np.flatnonzero(np.isin(tracks, chosen))
        numbers = generator.choice(numbers, count, replace=False) if count else numbers
        return images[numbers].contiguous(), torch.from_numpy(labels[numbers]).long()

    priors = pyfedpriv.read_priors(
        {name: TensorDataset(*photographs(observers[kind[observers]])) for name, kind in kinds.items()}
    )
    rows, starts, count = [], {}, 2 if quick else CLIENTS
    settings = pyfedpriv.Unmixing(replays=8 if quick else None)
    for (model, build), (recipe, train) in list(product(MODELS.items(), RECIPES.items()))[: 1 if quick else None]:
        torch.manual_seed(len(rows))
        if build not in starts:
            recipes.adamw(starts.setdefault(build, build()), *photographs(public), 500)
        start, counts = starts[build], Counter[str]()
        observer = pyfedpriv.Observer(
            pyfedpriv.make_task(start, priors, train=None if guess else train), priors, settings
        )
        for number in range(count):
            (held, other), trained = sorted(kinds, reverse=bool(number % 2)), copy.deepcopy(start)
            train(trained, *photographs(generator.choice(clients[kinds[held][clients]], 10, replace=False), 100))
            result = observer.attack(pyfedpriv.read_update(start, start.state_dict(), trained.state_dict()))
            counts.update([f"held {result.verdicts[held]}", f"other {result.verdicts[other]}"])
            counts["held leads"] += result.shares[held] > result.shares[other]
        cells = {title: f"{counts[key]} of {count}" for key, title in COLUMNS.items()}
        rows.append({"Model and training": f"{model}, {recipe}"} | cells)
        click.echo(rows[-1], err=True)
    publish("properties", {"Dark against bright photographs of GTSRB": rows})


if __name__ == "__main__":
    main()
