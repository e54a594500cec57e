"""Does cover hold for the outside lab's clients, and what does it cost? Run it again to resume.

DATA is the folder of public data. The clients' pieces, microscopes, model and trainer are those of `lab/`, and they
call `pyfedpriv.cover` as any lab would. The observer knows the defence and the recipe, has pairs of its own from other
designs or images, and replays covered rounds. The covers' random numbers are secret, so no two runs agree exactly.
"""

import json
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import cv2
import numpy as np
import torch
from measuring import RESULTS, machine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from torch import Tensor, nn

import pyfedpriv
from pyfedpriv.attacks.replay.replayer import Replayer
from pyfedpriv.attacks.unmixing.unmixer import Unmixer
from pyfedpriv.audit.auc import auc_of
from pyfedpriv.cli.printing.display import table
from pyfedpriv.core.output.folders import json_bytes, write_whole
from pyfedpriv.core.update import State, snapshot
from pyfedpriv.data.candidates import Pairs
from pyfedpriv.defences import parse_defence
from pyfedpriv.federated.local import Client

sys.path.append(str(Path(__file__).with_name("lab")))
import model as models
import recipes
from microscope import Microscope
from pieces import Kind, Lab
from worlds import SIZE, World, seed, worlds

WORLDS = {"design": ("design0", "design1", "design4", "design5"), "real": ("real0", "real1")}
KEEPS = ("none", "pairs", "layouts", "imaging")  # What a client keeps of its own data under cover.
HELD, HELD_OUT, ROUNDS, STEPS, RATE = 64, 64, 12, 20, 5e-3
# Fresh clients a federation. A leak shows in few, and a bound on the AUC needs many.
TRIALS = {"design": {"none": 12, "pairs": 40, "layouts": 80, "imaging": 80}, "real": dict.fromkeys(KEEPS, 18)}
POOLED_CLIENTS, POOLED_ROUNDS, REPLAYS, MICROSCOPES = 10, 10, 40, 32
FEW_REPLAYS = 12  # For each class, without a defence and on the real sets, whose classes show at once.
Data = tuple[Tensor, Tensor]


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    """The round that is attacked."""
    recipes.adamw(model, images, labels, STEPS)


def observer_priors(lab: Lab, world: World, path: Path) -> pyfedpriv.Priors:
    """The observer's pairs, whose masks are also the public layouts. Each microscope images every class."""
    if not path.exists():
        arrays = {}
        for kind in world.classes:
            pool, rng = world.material(kind, observer=True), np.random.default_rng(seed(world.split, "observer"))
            scopes = [Microscope.draw(rng) for _ in range(MICROSCOPES if kind.layer else len(pool))]
            cuts = [lab.cut(kind, [pool[at % len(pool)]], HELD, SIZE, own, rng) for at, own in enumerate(scopes)]
            arrays[kind.name] = np.array(cuts, np.uint8).reshape(-1, 2, SIZE, SIZE)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **arrays)
    return {
        name: Pairs(tuple(f"{at // HELD}#{at}" for at in range(len(own))), own[:, 1] > 0, own[:, 0] / np.float32(255))
        for name, own in sorted(np.load(path).items())
    }


def pieces(lab: Lab, world: World, kind: Kind, count: int, *name: object) -> Data:
    """One lab's pairs, from a design and a microscope of its own."""
    rng = np.random.default_rng(seed(world.split, world.name, "cover", *name))
    pairs = lab.cut(kind, world.sources([kind], rng)[0], count, SIZE, Microscope.draw(rng), rng)
    images, masks = torch.from_numpy(rng.permutation(np.array(pairs, np.float32))).split(1, 1)
    return images / 255, masks


def defended(own: Data, priors: pyfedpriv.Priors, keep: str) -> Data:
    """The public function has no naive way, and refuses pairs that it cannot draw. Both are measured all the same."""
    if keep == "none":
        return own
    with suppress(pyfedpriv.InputError):
        return pyfedpriv.cover(own, priors, keep=keep).tensors
    forced = Client(*own).prepared(parse_defence(f"cover:keep={keep}"), priors, np.random.default_rng())
    return forced.images, forced.labels


def federated(world: World, clients: list[Data]) -> nn.Module:
    torch.manual_seed(seed(world.split, world.name))
    state = snapshot(model := getattr(models, world.model)())
    for _ in range(ROUNDS):
        sent = []
        for own in clients:
            model.load_state_dict(state)
            recipes.adamw(model, *own, STEPS, RATE)
            sent.append(snapshot(model))
        state = {key: (sum(each[key] for each in sent) / len(sent)).to(value.dtype) for key, value in state.items()}
    model.load_state_dict(state)
    return model


@torch.no_grad()
def dice(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    found = model.eval()(images) > 0
    return float(2 * (found * labels).sum() / (found.sum() + labels.sum()).clamp_min(1))


def look(images: Tensor, labels: Tensor) -> list[float]:
    """What someone who was handed the whole training set would measure: its greys, its noise and its shapes."""
    solid, traits = labels > 0, []
    for axis in (2, 3):
        edges, steps = solid.diff(dim=axis), images.diff(dim=axis)
        traits += [edges.float().mean(), steps[edges].abs().mean().log(), steps[~edges].std().log()]
    traits += [moment(images[part]) for part in (solid, ~solid) for moment in (torch.mean, torch.std)]
    return [float(each) for each in (*traits, solid.float().mean())]


def study(lab: Lab, world: World, priors: pyfedpriv.Priors, keep: str) -> dict[str, Any]:
    """One federation under one setting: its Dice, and the observer's scores for fresh clients."""
    members = [pieces(lab, world, kind, HELD + HELD_OUT, "member", kind.name) for kind in world.classes]
    clients = [defended((images[:HELD], labels[:HELD]), priors, keep) for images, labels in members]
    tests = [(images[HELD:], labels[HELD:]) for images, labels in members]
    model = federated(world, clients)
    record: dict[str, Any] = {"dice": np.mean([dice(model, *test) for test in tests]), "trials": []}
    if keep in ("none", "imaging"):
        alone = [federated(world, [own]) for own in clients]
        scores = np.array([[dice(each, *test) for test in tests] for each in alone])
        record |= {"alone_own": scores.diagonal().mean(), "alone_all": scores.mean()}
    before, defence, replayer = snapshot(model), None if keep == "none" else f"cover:keep={keep}", None
    task = pyfedpriv.make_task(getattr(models, world.model)(), priors, train=train)
    for number in range(TRIALS[world.name[:-1]][keep]):
        kind, rounds = world.classes[number % len(world.classes)], []
        own = defended(pieces(lab, world, kind, HELD, "trial", number), priors, keep)
        # Each federation begins its pooled clients at another class, so that they are even over the four.
        pooled = keep in KEEPS[2:] and 0 <= number - 2 * (world.model == "group") < POOLED_CLIENTS
        for _ in range(POOLED_ROUNDS if pooled else 1):
            model.load_state_dict(before)
            train(model, *own)
            sent: State = snapshot(model)
            update = pyfedpriv.Update(before, sent, defence=defence)
            replays = REPLAYS if defence and kind.layer else FEW_REPLAYS
            settings = pyfedpriv.Attack().updated({"client_size": len(own[0]), "replays": replays})
            replayer = replayer or Replayer(Unmixer(task, update, priors, settings, 0, torch.device("cpu")), update)
            rounds.append(dict(zip(replayer.unmixer.names, replayer.shares(update).tolist(), strict=False)))
        record["trials"].append({"held": kind.name, "rounds": rounds, "look": look(*own)})
    return record


def worst(held: np.ndarray, scores: dict[str, np.ndarray]) -> dict[str, Any]:
    """The AUC of the class that shows most, and how often the held class has the highest score."""
    found = max((auc_of(held == name, own) for name, own in scores.items()), key=lambda auc: auc.high + auc.auc)
    top = np.array(list(scores))[np.argmax(list(scores.values()), 0)]
    return found._asdict() | {"clients": len(held), "top_right": int((top == held).sum())}


def counted(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Trials are counted over all federations, each of whose scores have their own mean and spread taken out."""
    row = {key: float(np.mean([each[key] for each in records])) for key in records[0] if key != "trials"}
    row["dice_by_federation"] = [each["dice"] for each in records]
    for name, rounds in (("one_round", 1), ("pooled", POOLED_ROUNDS)):
        held, scores = [], defaultdict(list)
        for record in records:
            trials = [each for each in record["trials"] if len(each["rounds"]) >= rounds]
            held += [each["held"] for each in trials]
            for kind in trials[0]["rounds"][0] if trials else ():
                own = np.array([np.mean([found[kind] for found in each["rounds"][:rounds]]) for each in trials])
                scores[kind] += ((own - own.mean()) / own.std()).tolist()
        row[name] = worst(np.array(held), {kind: np.array(own) for kind, own in scores.items()}) if held else None
    trials = [(place, each["held"], each["look"]) for place, record in enumerate(records) for each in record["trials"]]
    groups, held, looks = map(np.array, zip(*trials, strict=True))
    if len(records) > 1:
        reader = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
        found = cross_val_predict(reader, looks, held, groups=groups, cv=LeaveOneGroupOut(), method="predict_proba")
        row["shown_the_data"] = worst(held, dict(zip(sorted(set(held)), found.T, strict=True)))
    return row


def cell(value: Any) -> str:
    if isinstance(value, dict):
        return "{auc:.2f} ({low:.2f} to {high:.2f}), top {top_right}/{clients}".format(**value)
    return "" if value is None else f"{value:.3f}"


@click.command(help=__doc__)
@click.argument("data", type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), required=True, help="Keeps the priors and each study.")
@click.option("--split", type=click.Choice(["tune", "report"]), default="report")
@click.option("--only", multiple=True, help="Only the studies whose name, such as 'design0 imaging', has this in it.")
def main(data: Path, out: Path, split: str, only: list[str]) -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    lab, known = Lab(data, out / "cache", seed(split)), {world.name: world for world in worlds(data, split)}
    records = defaultdict(list)
    for kind, names in WORLDS.items():
        for world, keep in ((known[name], keep) for keep in KEEPS for name in names if name in known):
            path = out / split / f"{world.name} {keep}.json"
            if not path.exists() and any(part in path.stem for part in only or [""]):
                priors = observer_priors(lab, world, out / split / f"{kind}.npz")
                write_whole(path, json_bytes(study(lab, world, priors, keep)))
                click.echo(f"Finished {path.stem}", err=True)
            if path.exists():
                records[f"{kind} {keep}"].append(json.loads(path.read_bytes()))
    rows = {name: counted(own) for name, own in records.items()}
    columns = ("dice", "alone_own", "alone_all", "one_round", "pooled", "shown_the_data")
    table(["case", *columns], [[name, *(cell(row.get(key)) for key in columns)] for name, row in rows.items()])
    if split == "report" and not only:
        result = {"format": 1, "machine": machine(torch.device("cpu")), "cases": rows}
        write_whole(RESULTS / "cover.json", json_bytes(result))


if __name__ == "__main__":
    main()
