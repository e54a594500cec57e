"""Does cover hold for the outside lab's clients, what does it cost, and when does joining pay? Run it again to resume.

DATA is the folder of public data. The clients' pieces, microscopes, model and trainer are those of `lab/`. Each class
has a lab with a microscope of its own, so the imaging alone would name it. Pieces of designs have three labels: the
ground, the class's layer, and the contacts. The observer is that of `defend`, with priors from other designs or images.
"""

import copy
import sys
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from measuring import publish
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import pyfedpriv
from pyfedpriv.data.candidates import Masks, Pairs

sys.path.append(str(Path(__file__).with_name("lab")))
import layouts
import model as models
from families import instrument
from microscope import MARGIN, shrink
from pieces import LEAST, Kind, Lab, corners
from worlds import SETS, SIZE, seed, worlds

LAYERS = ("metal", "diffusion", "poly")
HELD, ROUNDS, PRIVATE_ROUNDS = 200, 16, 5
Data = tuple[Tensor, Tensor]


def build(outputs: int) -> nn.Module:
    torch.manual_seed(0)
    model = models.batch()
    model.head[-1] = nn.Conv2d(8, outputs, 1)
    return model


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    """One round: 16 steps of AdamW."""
    optimiser = torch.optim.AdamW(model.train().parameters(), 5e-3, fused=True)
    for batch in torch.randint(len(images), (16, 8)):
        optimiser.zero_grad()
        cross_entropy(model(images[batch]), labels[batch, 0].long()).backward()
        optimiser.step()


def pieces(lab: Lab, split: str, kind: Kind, count: int, observer: bool) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Names, images and label maps, from all the designs or images on one side."""
    rng, found = np.random.default_rng(seed(split, "cover", kind.name, observer)), []
    microscope, sources = instrument("backscatter", lab.data, rng), worlds(lab.data, split)[0].material(kind, observer)
    for source in sources:
        cut = list(lab.real(source, SIZE, rng)) if not kind.layer else []
        bitmaps = [lab.layouts.bitmap(kind.library, source, name) for name in (kind.layer, "contact") if kind.layer]
        for y, x in corners(layouts.extent(bitmaps[0]), SIZE, MARGIN, rng)[:count] if bitmaps else ():
            top, contacts = (layouts.window(bitmap, y - MARGIN, x - MARGIN, SIZE + 2 * MARGIN) for bitmap in bitmaps)
            labels = np.where(shrink(contacts) >= 0.5, 2, shrink(top) >= 0.5)
            cut.append((microscope.image(np.maximum(0.8 * top, 1.6 * contacts), 0 * top, rng), labels))
        cut = [pair for pair in cut if LEAST < (pair[1] > 0).mean() < 1 - LEAST][: -(-count // len(sources))]
        found += [(f"{Path(source).name}#{number}", *pair) for number, pair in enumerate(cut)]
    names, images, labels = zip(*(found[index] for index in rng.permutation(len(found))), strict=True)
    return list(names), np.stack(images) / np.float32(255), np.stack(labels).astype(np.int8 if kind.layer else bool)


def world(lab: Lab, split: str, real: bool) -> tuple[pyfedpriv.Priors, dict[str, Data]]:
    """The observer's priors, and each class's lab."""
    priors, labs = {}, {}
    for kind in sorted(
        [Kind(name) for name in SETS] if real else [Kind("sky130hd", name) for name in LAYERS],
        key=lambda kind: kind.name,
    ):
        names, images, labels = pieces(lab, split, kind, 2 * HELD, True)
        priors[kind.name] = Pairs(tuple(names), labels, images) if real else Masks(tuple(names), labels)
        labs[kind.name] = tuple(
            torch.from_numpy(values)[:, None].float() for values in pieces(lab, split, kind, HELD, False)[1:]
        )
    return priors, labs


def bounds(auc: dict[str, Any] | None) -> str:
    return "{auc:.2f} ({low:.2f} to {high:.2f})".format(**auc) if auc else ""


def row_of(data: str, row: dict[str, Any]) -> dict[str, object]:
    watched = row["many_rounds"]
    return {
        "Data": data,
        "Defence": f"`{row['defence']}`",
        "Verdict": row["verdict"],
        "Strongest AUC": f"{bounds(row['strongest'])}, {row['trials']} clients",
        "Over ten rounds": f"{bounds(watched)}, {watched['clients']} clients" if watched else "",
        "Dice by label": ", ".join(f"{dice:.3f}" for dice in row["dice_by_label"].values()),
        "After the private rounds": ", ".join(f"{dice:.3f}" for dice in row["at_home"]["dice_by_label"].values()),
    }


def trained(start: nn.Module, clients: list[Data], rounds: int) -> nn.Module:
    """FedAvg."""
    model = copy.deepcopy(start)
    for _ in range(rounds):
        sent = [copy.deepcopy(model) for _ in clients]
        for local, data in zip(sent, clients, strict=True):
            train(local, *data)
        model.load_state_dict({key: sum(m.state_dict()[key] for m in sent) / len(sent) for key in model.state_dict()})
    return model


@torch.no_grad()
def worst_dice(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    found, labels = model.eval()(images).argmax(1), labels[:, 0]
    return min(
        float(2 * ((found == n) & (labels == n)).sum() / ((found == n).sum() + (labels == n).sum())) for n in (1, 2)
    )


def joining(priors: pyfedpriv.Priors, labs: dict[str, Data], pairs: int) -> dict[str, object]:
    """The worst label's Dice on a lab's own held-out pieces, after its private rounds, as a mean over the labs."""
    own, tests = (
        [tuple(side[part] for side in data) for data in labs.values()] for part in (np.s_[:pairs], np.s_[64:])
    )
    covers, start = [pyfedpriv.cover(data, priors, count=64).tensors for data in own], build(3)
    ways = {
        "Alone": [trained(start, [data], ROUNDS) for data in own],
        "Alone, with its cover": [trained(start, [data], ROUNDS) for data in covers],
        "Federated": [trained(start, own, ROUNDS)] * len(own),
        "Federated under cover": [trained(start, covers, ROUNDS)] * len(own),
    }
    row: dict[str, object] = {"A lab's pairs": pairs}
    for name, found in ways.items():
        at_home = [trained(model, [data], PRIVATE_ROUNDS) for model, data in zip(found, own, strict=True)]
        row[name] = f"{np.mean([worst_dice(model, *test) for model, test in zip(at_home, tests, strict=True)]):.3f}"
    return row


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), default="out/lab", help="Keeps each defence's trials.")
@click.option("--split", type=click.Choice(["tune", "report"]), default="report")
@click.option("--quick", is_flag=True, help="Only whether joining pays, for labs with 16 pairs.")
def main(data: Path, out: Path, split: str, quick: bool) -> None:
    lab, rows = Lab(data, out / "cache", seed(split)), []
    designs = world(lab, split, False)
    table = [joining(*designs, pairs) for pairs in ((16,) if quick else (4, 16, 64))]
    for real, keeps, minutes in () if quick else ((False, ("imaging", "layouts"), 36), (True, ("imaging",), 8)):
        priors, labs = world(lab, split, True) if real else designs
        datasets = {name: TensorDataset(*pairs) for name, pairs in labs.items()}
        result = pyfedpriv.defend(
            priors, datasets, [f"cover:keep={keep}" for keep in keeps],
            task=pyfedpriv.make_task(build(3 - real), priors, train=train), out=out / "cover" / split / f"real-{real}",
            rounds=ROUNDS, images=48, trials=200, minutes=minutes, force=True,
        )  # fmt: skip
        rows += [row_of("Real SEM sets" if real else "Designs", row) for row in result["defences"]]
    publish("cover", ({"Cover": rows} if rows else {}) | {"When joining pays: the worst label's Dice": table})


if __name__ == "__main__":
    main()
