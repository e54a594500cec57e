"""Make the clients of the outside-lab benchmark, with code that shares nothing with the observer.

    python benchmarks/lab/make.py DATA --out OUT --split tune|report [--world NAME] [--row NAME]

DATA holds cells/ (the libraries of layouts.py), designs/sky130/ and sem/SET/{images,masks}/. Each OUT/SPLIT/WORLD gets:

    world.json           all that the observer may know; its paths start at DATA, and its functions are in this folder
    imaging/RECIPE/      32 pairs of the first class, from the instrument of the rows with that recipe
    before.safetensors   the federation's last checkpoint
    ROW/NN.safetensors   a fresh client's state after one round from that checkpoint
    ROW/truth.json       what each client held, for scoring only; it is written when the row is complete
    federation.json      what the federation held, and its Dice on fresh clients' pieces; not for the observer either

The federations of the real worlds segment badly. Their three sets are different tasks: myelin is bright where the other
two mark the darker phase, and 32 pixels show too little of a coating. Read their figures with that in mind.

Files that exist are kept, so a stopped run can be started again. Use a new OUT after changing this code.
"""

import argparse
import io
import time
from pathlib import Path

import cv2
import model as models
import numpy as np
import recipes
import torch
from families import Instrument, Sitting, instrument
from files import write, write_json
from pieces import Kind, Lab
from PIL import Image
from safetensors.torch import load_file, save
from worlds import CLIENTS, HELD, RECIPES, ROWS, SIZE, SPLITS, World, seed, worlds

# The federation's rounds are short, so their rate is high: layouts are then segmented well by the last one.
ROUNDS, STEPS, RATE = 12, 25, 5e-3
IMAGING_PAIRS = 32


def instrument_of(lab: Lab, world: World, owner: str) -> Instrument:
    return instrument(world.family, lab.data, np.random.default_rng(seed(world.split, world.name, "instrument", owner)))


def line_width(masks: np.ndarray) -> float:
    """Twice the shapes' area over the length of their outlines, in pixels."""
    outline = (masks[..., 1:] != masks[..., :-1]).mean() + (masks[..., 1:, :] != masks[..., :-1, :]).mean()
    return round(float(2 * masks.mean() / outline), 3)


class Client:
    """One sitting at an instrument, and the pieces that it gave."""

    def __init__(self, lab: Lab, world: World, used: Instrument, shares: dict[Kind, float], *name: object) -> None:
        rng = np.random.default_rng(seed(world.split, world.name, *name))
        microscope, pairs, parts = Sitting.draw(used, rng), [], []
        for (kind, share), sources in zip(shares.items(), world.sources(list(shares), rng), strict=True):
            pairs += lab.cut(kind, sources, round(share * HELD), SIZE, microscope, rng)
            parts.append(
                {
                    "class": kind.name,
                    "listed": kind in world.classes,
                    "library": kind.library if kind.layer else None,
                    "layer": kind.layer,
                    "sources": sources,
                }
            )
        images, masks = (torch.from_numpy(np.stack(side)).float().unsqueeze(1) for side in zip(*pairs, strict=True))
        self.images, self.labels = images / 255, masks
        self.truth = {"shares": {kind.name: share for kind, share in shares.items()}, "parts": parts}
        self.truth |= {"fill": round(float(masks.mean()), 3), "line_width": line_width(masks.numpy())}


@torch.no_grad()
def dice(model: torch.nn.Module, client: Client) -> float:
    found = model.eval()(client.images) > 0
    return round(float(2 * (found * client.labels).sum() / (found.sum() + client.labels.sum())), 3)


def federate(lab: Lab, world: World, folder: Path) -> None:
    """FedAvg, with a client for each class."""
    owned = {kind: instrument_of(lab, world, kind.name) for kind in world.classes}
    clients = [Client(lab, world, owned[kind], {kind: 1.0}, "member", kind.name) for kind in world.classes]
    torch.manual_seed(seed(world.split, world.name))
    model = getattr(models, world.model)()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    for _ in range(ROUNDS):
        total = {key: torch.zeros_like(value) for key, value in state.items()}
        for client in clients:
            model.load_state_dict(state)
            recipes.adamw(model, client.images, client.labels, STEPS, RATE)
            for key, value in model.state_dict().items():
                total[key] += value
        state = {key: (value / len(clients)).to(value.dtype) for key, value in total.items()}
    model.load_state_dict(state)
    scores = {kind.name: dice(model, Client(lab, world, owned[kind], {kind: 1.0}, "test", kind.name)) for kind in owned}
    write_json(folder / "federation.json", {"dice": scores, "clients": [client.truth for client in clients]})
    write(folder / "before.safetensors", save(state))
    print(f"{world.split}/{world.name}: Dice {scores}", flush=True)


def imaging(lab: Lab, world: World, recipe: str, folder: Path) -> None:
    """The lab's own pairs. They are all of one class, which three clients in four do not hold."""
    rng, kind = np.random.default_rng(seed(world.split, world.name, "imaging", recipe)), world.classes[0]
    sitting = Sitting.draw(instrument_of(lab, world, recipe), rng)
    pairs = lab.cut(kind, world.material(kind, observer=True)[:1], IMAGING_PAIRS, SIZE, sitting, rng)
    for index, (image, mask) in enumerate(pairs):
        for side, pixels in (("images", image), ("masks", mask.astype(np.uint8) * 255)):
            content = io.BytesIO()
            Image.fromarray(pixels).save(content, "PNG")
            write(folder / side / f"{index:02}.png", content.getvalue())


def train_row(lab: Lab, world: World, row: str, folder: Path) -> None:
    recipe, start = ROWS[row], time.perf_counter()
    used = instrument_of(lab, world, recipe)
    model, before, truth = getattr(models, world.model)(), load_file(folder / "before.safetensors"), {}
    for index in range(CLIENTS):
        client, path = (
            Client(lab, world, used, world.shares(row, index), row, index),
            folder / row / f"{index:02}.safetensors",
        )
        truth[path.stem] = client.truth
        if not path.exists():
            model.load_state_dict(before)
            torch.manual_seed(seed(world.split, world.name, row, index))
            getattr(recipes, recipe)(model, client.images, client.labels)
            write(path, save(model.state_dict()))
    write_json(folder / row / "truth.json", truth)
    print(f"{world.split}/{world.name}/{row}: {CLIENTS} clients in {time.perf_counter() - start:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", choices=SPLITS, required=True)
    parser.add_argument("--world", action="append", help="such as design0 or real1; may be repeated (default: all)")
    parser.add_argument("--row", action="append", choices=list(ROWS), help="may be repeated (default: all)")
    args = parser.parse_args()
    known = {world.name: world for world in worlds(args.data, args.split)}
    if unknown := set(args.world or ()) - set(known):
        parser.error(f"{args.split} has no world {', '.join(sorted(unknown))}; it has {', '.join(known)}")
    jobs = [(known[name], row) for row in args.row or ROWS for name in args.world or known if row in known[name].rows]
    if not jobs:
        parser.error("none of those worlds has such a row")
    public = {world.name: world.public() for world, _ in jobs}  # Missing designs or images stop the run here.

    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    lab = Lab(args.data, args.out / "cache", seed(args.split))
    for world, row in jobs:
        folder = args.out / world.split / world.name
        if not (folder / "before.safetensors").exists():
            for recipe in RECIPES.values() if world.classes[0].layer else ():
                imaging(lab, world, recipe, folder / "imaging" / recipe)
            write_json(folder / "world.json", public[world.name])
            federate(lab, world, folder)
        if not (folder / row / "truth.json").exists():
            train_row(lab, world, row, folder)


if __name__ == "__main__":
    main()
